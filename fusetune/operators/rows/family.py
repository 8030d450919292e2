"""The one family of row kernels."""

from __future__ import annotations

import math

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES
from fusetune.devices.cuda.ranges import sure_factor
from fusetune.devices.target import CpuTarget, Target
from fusetune.errors import Problem
from fusetune.operators.rows.kernel import RowKernel
from fusetune.sizes import least, most
from fusetune.spaces.family import Family, Lowered, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

MOST_KEPT_BYTES = 64 * 1024
ELEMENTS_PER_THREAD = 4096  # with fewer, waking a thread costs more than it saves


def cpu_knobs(kernel: RowKernel, target: CpuTarget) -> list[Knob]:
    """Return the knobs. If the sizes vary, the defaults suit the largest."""
    (rows, columns), formula = map(most, kernel.shape), kernel.formula
    vectors = columns // target.unit.lanes
    counts = tuple(n for n in (1, 2, 4, 8) if n <= max(1, vectors))
    threads = max(1, min(target.threads, rows, rows * columns // ELEMENTS_PER_THREAD))
    knobs = [
        Knob("unroll", counts, 2 if vectors >= 8 else 1),
        Knob("threads", tuple(sorted({1, threads, min(target.threads, rows) or 1})), threads),
    ]
    if formula.reductions():  # independent accumulators hide an addition's latency
        knobs.append(Knob("partial_sums", counts, 4 if vectors >= 16 else 1))
    if formula.reused() and 4 * least(kernel.shape[1]) * len(formula.reused()) <= MOST_KEPT_BYTES:
        knobs.append(Knob("keep", (True, False), True))
    return knobs


def _cuda_knobs(kernel: RowKernel) -> list[Knob]:
    widest = max(ITEM_BYTES[each.dtype] for each in kernel.arguments)
    run = math.gcd(sure_factor(kernel.shape[1]), GPU_ALIGNMENT_BYTES // widest)
    runs = tuple(n for n in (1, 2, 4, 8, 16) if n <= run)
    return [Knob("threads", (32, 64, 128, 256, 512), 128), Knob("vector", runs, run)]


def _space(kernel: RowKernel, target: Target) -> Space:
    knobs = cpu_knobs(kernel, target) if isinstance(target, CpuTarget) else _cuda_knobs(kernel)

    size = "{} rows of {}".format(*kernel.shape)

    def problems(config: Config) -> list[Problem]:
        return [
            Problem(
                k.name, f"for {size}, {k.name} must be one of: {', '.join(map(str, k.choices))}."
            )
            for k in knobs
            if config[k.name] not in k.choices
        ]

    return Space(tuple(knobs), problems)


def _lower(kernel: RowKernel, target: Target, config: Config) -> Lowered:
    import tvm

    from fusetune.operators.rows.cpu import row_function
    from fusetune.operators.rows.cuda import row_program

    config = {**_space(kernel, target).default, **config}
    if not isinstance(target, CpuTarget):
        return row_program(kernel, config["threads"], config["vector"])
    function = row_function(kernel, target, config)
    return Program(tvm.IRModule({kernel.function: function}), "tirx")


ROWS = Family("rows", 1, RowKernel.op, ("cpu", "cuda"), _space, _lower, in_models=True)
