"""Row kernels for the CPU: softmax, norms, elementwise chains and copies.

A row takes one pass for each reduction, and one more to write it. A value that a later pass needs
again may be kept in L1 and not recomputed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from fusetune.devices.target import CpuTarget
from fusetune.operators.rows.kernel import RowKernel
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import Expr, Memory, each_thread, function, let, loop, share
from fusetune.spaces.space import Config
from fusetune.workloads.graph.layout import address, is_flat

_DTYPE = "float32"


def row_function(kernel: RowKernel, target: CpuTarget, config: Config) -> Any:
    with function(kernel.function) as builder:
        emit_rows(kernel, config, Memory.parameters(kernel.arguments, _DTYPE, target.unit.lanes))
    return builder.get()


def emit_rows(kernel: RowKernel, config: Config, arrays: Sequence[Memory]) -> None:
    """Emit the kernel's loop, with its rows divided among threads."""
    threads = config["threads"]
    with each_thread(threads) as thread, loop(*share(kernel.shape[0], threads, thread)) as row:
        passes = _Passes(kernel, config, arrays, let(row))
        for place in kernel.formula.reductions():
            passes.reduce(place)
        passes.write()


class _Passes:
    """Emits the passes over one row, and tracks the terms that earlier passes have computed."""

    def __init__(
        self, kernel: RowKernel, config: Config, arrays: Sequence[Memory], row: Expr
    ) -> None:
        self._config = config
        self._formula, self._columns = kernel.formula, kernel.shape[1]
        *operands, self._output = arrays
        self._lanes = lanes = self._output.lanes
        self._functions = Functions(_DTYPE, lanes)
        self._row = Row(kernel.formula, operands, row, _DTYPE, lanes)
        self._start = let(kernel.output.layout.offset + address(kernel.output.layout.axes[0], row))
        self._writes_one = is_flat(kernel.output.layout.axes[1])
        self._fixed: dict[int, Expr] = {}  # terms that are constant along the row
        keep = kernel.formula.reused() if config.get("keep") else set()
        self._kept = {n: Memory.stack(self._columns + lanes, _DTYPE, lanes) for n in sorted(keep)}
        self._filled: set[int] = set()

    def reduce(self, place: int) -> None:
        """Emit the pass that computes reduction `place`, and leave its result in every lane."""
        op, (argument,), _ = self._formula.terms[place]
        functions, lanes = self._functions, self._lanes
        identity = functions.constant(0 if op == "sum" else -math.inf)
        join = {"sum": functions.add, "max": functions.maximum, "max_number": functions.at_least}[
            op
        ]
        count = self._config["partial_sums"]
        partial = Memory.stack(count * lanes, _DTYPE, lanes)
        for slot in range(count):
            partial.store(slot * lanes, identity)

        def take(value: Expr, column: Expr, valid: int, slot: int) -> None:
            if valid < lanes:
                value = tirx.Shuffle([value, identity], [*range(valid), *[lanes] * (lanes - valid)])
            value = value if op == "sum" else functions.hold(value)
            partial.store(slot * lanes, join(partial.load(slot * lanes), value))

        self._sweep(argument, count, take)
        parts = [partial.load(slot * lanes) for slot in range(count)]
        while len(parts) > 1:
            parts = [*parts[2:], functions.hold(join(*parts[:2]))]
        self._fixed[place] = functions.across_lanes(join, parts[0])

    def write(self) -> None:
        """Emit the last pass, which stores the row's result."""

        def store(value: Expr, column: Expr, valid: int, slot: int) -> None:
            self._output.store(self._start + column, value, valid)

        result = len(self._formula.terms) - 1
        if self._writes_one:
            store(self._row.compute(result, self._fixed, 0, 1), 0, 1, 0)
        else:
            self._sweep(result, self._config["unroll"], store)

    def _sweep(self, place: int, unroll: int, use: Callable[[Expr, Expr, int, int], None]) -> None:
        """Emit a loop along the row that computes term `place` a vector at a time.

        `use` is called with each vector, its column, its count of valid lanes and its unrolled
        slot.
        """
        lanes, varying = self._lanes, self._formula.varying()
        needed = self._formula.needs(place, self._fixed.keys() | self._filled)
        for each in (n for n in needed if n not in varying):
            self._fixed[each] = self._functions.hold(self._row.compute(each, self._fixed, 0, lanes))
        fills = [each for each in needed if each in self._kept]

        def vector(column: Expr, valid: int, slot: int) -> None:
            known = self._fixed | {n: self._kept[n].load(column) for n in self._filled}
            for each in fills:
                self._kept[each].store(column, self._row.compute(each, known, column, valid))
                known[each] = self._kept[each].load(column)
            use(self._row.compute(place, known, column, valid), column, valid, slot)

        vectors, rest = divmod(self._columns, lanes)
        if vectors >= unroll:
            with loop(0, vectors // unroll) as group:
                for slot in range(unroll):
                    vector((group * unroll + slot) * lanes, lanes, slot)
        if vectors % unroll:
            with loop(vectors - vectors % unroll, vectors) as each:
                vector(each * lanes, lanes, 0)
        if rest:
            vector(vectors * lanes, rest, 0)
        self._filled.update(fills)
