"""An analytic model of an attention kernel's time, and the space that it ranks.

Its constants are round figures for NVIDIA's recent GPUs. It has not been measured on a GPU.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fusetune.arrays import ITEM_BYTES, ceil_div, round_up
from fusetune.devices.cuda.ranges import steps_over
from fusetune.devices.cuda.source import WARP_SIZE
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.formatting import show
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.gpu.model import (
    L2_BYTES_PER_CYCLE_ALONE,
    LATENCY_CYCLES,
    LAUNCH_CYCLES,
    MAX_WORKSPACE_BYTES,
    Blocking,
    bottleneck,
    exceeded,
    register_limit,
)
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

SCHEDULERS = 4  # of a multiprocessor. Each starts one instruction of one warp in a cycle.
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_MOST_INDEX = 2**31 - 1
_GUESSES = 5
# ptxas needs up to about 20 registers more than the estimate. Nearer the limit, it may spill.
_SAFE_REGISTERS, _MOST_REGISTERS = 236, 255


@dataclass(frozen=True)
class Tiling:
    """How a config divides an attention among blocks, and what a block needs.

    A *matrix* holds the queries of all the heads that share a head of k and v, as its rows. A
    *step* is a block's work on `keys` keys.
    """

    attention: Attention
    warps: int
    warp_rows: int
    keys: int
    splits: int  # the shares of the keys
    registers: int  # an estimate, for one thread
    shared_bytes: int
    step_cycles: float  # a step's time on a whole multiprocessor that other warps keep busy
    steps_in_flight: float  # the steps whose loads are under way while one is computed
    slices: int = 1  # the blocks that share a row of y

    @property
    def threads(self) -> int:
        return WARP_SIZE * self.warps

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def matrices(self) -> int:
        return self.attention.batch * self.attention.kv_heads

    @property
    def tiles(self) -> int:
        """The blocks down a matrix."""
        return steps_over(matrix_rows(self.attention), self.rows)

    @property
    def blocks(self) -> int:
        return self.matrices * self.tiles * self.splits * self.slices

    @property
    def partial_sums(self) -> int:
        """The size of the workspace, whose rows end with a largest score and a total weight."""
        rows = self.splits * self.matrices * matrix_rows(self.attention)
        return rows * (round_up(self.attention.head_size, 2) + 2) if self.splits > 1 else 0

    def band(self, target: CudaTarget) -> int:
        """Return the number of matrices whose blocks take turns to start."""
        if not self.attention.causal:
            return 1
        held = target.l2_bytes // 2 // (self.attention.kv_length * _key_bytes(self.attention))
        return ceil_div(self.matrices, ceil_div(self.matrices, max(1, held)))

    def resident(self, target: CudaTarget) -> int:
        """Return the number of blocks that fit on a multiprocessor at once."""
        registers = min(_MOST_REGISTERS, self.registers + _MOST_REGISTERS - _SAFE_REGISTERS)
        resources = self.threads, registers, self.shared_bytes
        return Blocking(self.rows, self.keys, 1, *resources, 1, 1, 0, 0).resident(target)

    def steps(self) -> tuple[float, int]:
        """Return about the mean number of a block's steps, and the most."""
        attention = self.attention
        seen = attention.kv_length
        if attention.diagonal is None:
            mean = float(ceil_div(seen, self.keys))
        else:  # A block goes as far as its last query sees.
            seen = min(seen, attention.length + attention.diagonal)
            beyond = (min(self.rows / attention.group, attention.length) + self.keys) / 2
            mean = (attention.visible_pairs / attention.length + beyond) / self.keys
        most = ceil_div(seen, self.keys)
        return min(mean, most) / self.splits, ceil_div(most, self.splits)


def matrix_rows(attention: Attention) -> int:
    return attention.length * attention.group


def _key_bytes(attention: Attention) -> int:
    """Return the size of a key and its value."""
    return 2 * attention.head_size * ITEM_BYTES[attention.dtype]


def split_choices(attention: Attention, target: CudaTarget) -> tuple[int, ...]:
    """Return the choices of `key_splits`, as far as large blocks would leave the GPU short."""
    tiles = attention.batch * attention.kv_heads * ceil_div(matrix_rows(attention), 128)
    most = min(attention.kv_length // 64, 8 * target.multiprocessors // tiles)
    return (1, *(each for each in _SPLITS[1:] if each <= most))


def _limits(tiling: Tiling, target: CudaTarget, size_knob: str) -> list[Problem]:
    """Return the limits that a tiling exceeds. `size_knob` is blamed for its shared memory."""
    steps, threads = ceil_div(tiling.attention.kv_length, tiling.keys), tiling.threads
    registers = f"registers in each of {threads} threads"
    return exceeded(
        [
            (size_knob, "bytes of shared memory", tiling.shared_bytes, target.shared_bytes),
            ("warp_queries", registers, tiling.registers, register_limit(threads)),
            ("query_warps", "blocks", tiling.blocks, _MOST_INDEX),
            ("key_splits", "steps of keys, one for each share", tiling.splits, steps),
            ("key_splits", "shares of the keys", tiling.splits, _SPLITS[-1]),
            (
                "key_splits",
                "bytes for partial sums",
                4 * tiling.partial_sums,
                MAX_WORKSPACE_BYTES,
            ),
        ]
    )


def too_large(attention: Attention) -> list[Problem]:
    """Return a problem if the kernels' 32-bit numbers of rows would overflow."""
    rows = attention.batch * attention.heads * attention.length
    message = f"batch × heads × length is {rows}, and on CUDA it can be at most {_MOST_INDEX}."
    return [Problem("length", message)] if rows > _MOST_INDEX else []


def _estimated_ms(tiling: Tiling, target: CudaTarget) -> float:
    """Estimate the kernel's time from its arithmetic, its memory traffic and their latencies."""
    attention, chip = tiling.attention, target.chip
    turns = ceil_div(tiling.blocks, target.multiprocessors)
    together = min(turns, tiling.resident(target))
    crowding = min(1, tiling.blocks / target.multiprocessors)
    l2_rate = min(L2_BYTES_PER_CYCLE_ALONE, chip.l2_bytes_per_cycle / crowding)

    # A warp's softmax overlaps only with another warp's products, and best another block's.
    warps_each = tiling.warps * together / SCHEDULERS
    stalls = (1 + 0.3 / max(1, warps_each) + 0.1 / together) / min(1, warps_each)
    step_bytes = tiling.keys * _key_bytes(attention) * (tiling.slices + 1) / 2
    if attention.mask:
        mask_rows = tiling.rows if "query" in attention.mask else 1
        step_bytes += mask_rows * tiling.keys * ITEM_BYTES[attention.dtype]
    busy = bottleneck(tiling.step_cycles * stalls, step_bytes / l2_rate)
    if tiling.steps_in_flight:
        step = bottleneck(busy, LATENCY_CYCLES / (tiling.steps_in_flight * together))
    else:  # Each thread waits for its loads, four at a time.
        waits = max(2, step_bytes / (64 * tiling.threads))
        step = bottleneck(busy, (waits * LATENCY_CYCLES + busy) / together)

    mean_steps, most_steps = tiling.steps()
    load = tiling.blocks / target.multiprocessors + 0.25 if attention.causal else turns
    ends = 3 * LATENCY_CYCLES + tiling.rows * _key_bytes(attention) / l2_rate
    cycles = max(load * mean_steps, most_steps) * step + turns / together * ends
    memory_bytes = sum(each.nbytes for each in attention.arguments)
    cycles = LAUNCH_CYCLES + bottleneck(cycles, memory_bytes / chip.memory_bytes_per_cycle)
    if tiling.splits > 1:
        all_l2_rate = chip.l2_bytes_per_cycle * target.multiprocessors
        cycles += LAUNCH_CYCLES + 40 * tiling.splits + 8 * tiling.partial_sums / all_l2_rate
    return cycles / (chip.gigahertz * 1e6)


def _features(tiling: Tiling, target: CudaTarget) -> dict[str, float]:
    """Return what the search's cost model learns from, under GEMM's names where they apply."""
    attention, resident = tiling.attention, tiling.resident(target)
    turns = ceil_div(tiling.blocks, target.multiprocessors)
    computed = tiling.blocks * tiling.steps()[0] * tiling.rows * tiling.keys
    return {
        "block_m": tiling.rows,
        "block_n": tiling.keys,
        "block_threads": tiling.threads,
        "shared_bytes": tiling.shared_bytes,
        "registers": tiling.registers,
        "occupancy": min(resident, turns) * tiling.threads / target.chip.resident_threads,
        "waves": tiling.blocks / (resident * target.multiprocessors),
        "busy_share": tiling.blocks / (turns * target.multiprocessors),
        "useful_share": attention.batch * attention.heads * attention.visible_pairs / computed,
        "estimated_ms": _estimated_ms(tiling, target),
    }


def modelled_space(
    target: CudaTarget,
    choices: Mapping[str, tuple[Any, ...]],
    supported: Mapping[str, tuple[int, ...]],
    tiling: Callable[[Config], Tiling],
    size_knob: str,
) -> Space:
    """Build a space whose default and guesses are the best-ranked configs of different shapes.

    The default has registers to spare, since a kernel that spills isn't timed.
    `supported` has the values that a spec may pin, for the knobs that don't take any size.
    """

    def problems(config: Config) -> list[Problem]:
        unsupported = [
            Problem(name, f"{name} is {show(config[name])}, and must be one of: {listed}.")
            for name, values in supported.items()
            if config[name] not in values
            for listed in [", ".join(map(str, values))]
        ]
        return unsupported or _limits(tiling(config), target, size_knob)

    def estimate(config: Config) -> float:
        return math.inf if problems(config) else _estimated_ms(tiling(config), target)

    every = (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))
    ranked = sorted(every, key=estimate)
    ranked = [*itertools.takewhile(lambda config: not problems(config), ranked)] or ranked[:1]
    first = next((each for each in ranked if tiling(each).registers <= _SAFE_REGISTERS), ranked[0])
    by_shape: dict[tuple[int, ...], Config] = {}
    for config in (first, *ranked):
        blocks = tiling(config)
        by_shape.setdefault((blocks.warps, blocks.warp_rows, blocks.keys), config)
    return Space(
        tuple(Knob(name, values, first[name]) for name, values in choices.items()),
        problems,
        features=lambda config: _features(tiling(config), target),
        guesses=tuple(by_shape.values())[1:_GUESSES],
        estimate_ms=estimate,
    )
