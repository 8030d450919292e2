"""Row kernels for the CPU: softmax, norms, elementwise chains and copies.

A row takes one pass for each reduction, and one more to write it. A value that a later pass needs
again may be kept in L1 and not recomputed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tvm.script.ir_builder import tirx as T

from fusetune.devices.target import CpuTarget
from fusetune.operators.rows.family import ELEMENTS_PER_THREAD, MOST_KEPT_BYTES
from fusetune.operators.rows.kernel import RowKernel
from fusetune.sizes import exact_quotient, is_varying, most, symbols_of
from fusetune.spaces.codegen.evaluation import Row, offset
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_thread,
    function,
    index,
    larger,
    let,
    loop,
    opaque,
    share,
    smaller,
)
from fusetune.spaces.space import Config
from fusetune.workloads.graph.layout import Runs, is_flat, merged

_DTYPE = "float32"


def row_function(kernel: RowKernel, target: CpuTarget, config: Config) -> Any:
    with function(kernel.function) as builder:
        emit_rows(kernel, config, Memory.parameters(kernel.arguments, _DTYPE, target.unit.lanes))
    return builder.get()


def emit_rows(kernel: RowKernel, config: Config, arrays: Sequence[Memory]) -> None:
    """Emit the kernel's loop, with its rows divided among threads.

    If its sizes vary, each call wakes only as many threads as it has work for.
    """
    (rows, columns), threads = kernel.shape, config["threads"]
    emit = partial(_emit_share, kernel, config, arrays)
    work = rows * columns
    if threads > 1 and is_varying(work):
        count = opaque(smaller(smaller(index(work) // ELEMENTS_PER_THREAD, rows), threads))

        def in_parallel() -> None:
            with T.parallel(index(0), count) as thread:
                emit(*share(rows, count, thread))

        branch(count > 1, in_parallel, partial(emit, 0, rows))
    else:
        with each_thread(threads) as thread:
            emit(*share(rows, threads, thread))


def _emit_share(
    kernel: RowKernel, config: Config, arrays: Sequence[Memory], first: Expr, end: Expr
) -> None:
    """Emit one thread's rows."""
    rows, columns = kernel.shape
    axes = [each.layout.axes[0] for each in (*kernel.formula.operands, kernel.output)]

    def emit() -> None:
        kept = _kept_rows(kernel, config, arrays[-1].lanes)
        with _each_row(axes, first, end) as starts:
            passes = _Passes(kernel, config, arrays, starts, kept)
            for place in kernel.formula.reductions():
                passes.reduce(place)
            passes.write()

    branch(below(0, rows if is_flat(kernel.output.layout.axes[1]) else rows * columns), emit)


def _kept_rows(kernel: RowKernel, config: Config, lanes: int) -> dict[int, Memory]:
    """Allocate a row for each term that is kept between passes."""
    keep, size = kernel.formula.reused() if config.get("keep") else set(), kernel.shape[1] + lanes
    if 4 * most(kernel.shape[1]) * len(keep) > MOST_KEPT_BYTES:
        return {n: Memory.scratch(size, _DTYPE, lanes) for n in sorted(keep)}
    return {n: Memory.stack(most(size), _DTYPE, lanes) for n in sorted(keep)}


@contextmanager
def _each_row(axes: Sequence[Runs], first: Expr, end: Expr) -> Iterator[list[Expr]]:
    """Emit a loop over some rows, and yield where each starts along each of the arrays' axes.

    To divide by a size that varies takes longer than a short row does. So then an inner loop takes
    the rows that are evenly spaced in every array, and only the outer one divides.
    """
    inner = _common_run(axes) if symbols_of([runs[1:] for runs in axes]) else 1
    if inner == 1:
        with loop(first, end) as row:
            row = let(row)
            yield [offset(runs, row) for runs in axes]
        return
    length = opaque(inner)
    with loop(let(first // length), let((end + length - 1) // length)) as outer:
        starts = [offset(_every(inner, runs), outer) for runs in axes]
        before = let(outer * inner)
        with loop(let(larger(first - before, 0)), let(smaller(end - before, inner))) as row:
            yield [let(start + row * runs[-1][1]) for start, runs in zip(starts, axes, strict=True)]


def _common_run(axes: Sequence[Runs]) -> int:
    """Return a length that divides the innermost run of every axis."""
    extents = [runs[-1][0] for runs in axes]
    dividing = (a for a in extents if all(exact_quotient(b, a) is not None for b in extents))
    return next(dividing, 1)


def _every(step: int, runs: Runs) -> Runs:
    """Return the axis that takes one place in every `step`, which divides the innermost run."""
    *outer, (extent, stride) = runs
    return merged([*outer, (extent // step, stride * step)])


class _Passes:
    """Emits the passes over one row, and tracks the terms that earlier passes have computed."""

    def __init__(
        self,
        kernel: RowKernel,
        config: Config,
        arrays: Sequence[Memory],
        starts: list[Expr],
        kept: dict[int, Memory],
    ) -> None:
        self._config = config
        self._formula, self._columns = kernel.formula, kernel.shape[1]
        *operands, self._output = arrays
        self._lanes = lanes = self._output.lanes
        self._functions = Functions(_DTYPE, lanes)
        self._row = Row(kernel.formula, operands, starts[:-1], _DTYPE, lanes)
        self._start = let(kernel.output.layout.offset + starts[-1])
        self._writes_one = is_flat(kernel.output.layout.axes[1])
        self._fixed: dict[int, Expr] = {}  # terms that are constant along the row
        self._kept = kept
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
        sums = Memory.stack(count * lanes, _DTYPE, lanes)
        for slot in range(count):
            sums.store(slot * lanes, identity)

        def take(value: Expr, column: Expr, valid: Expr, slot: int) -> None:
            if below(valid, lanes) is not False:
                value = functions.first_lanes(valid, value, identity)
            value = value if op == "sum" else functions.hold(value)
            sums.store(slot * lanes, join(sums.load(slot * lanes), value))

        self._sweep(argument, count, take)
        parts = [sums.load(slot * lanes) for slot in range(count)]
        while len(parts) > 1:
            parts = [*parts[2:], functions.hold(join(*parts[:2]))]
        self._fixed[place] = functions.across_lanes(join, parts[0])

    def write(self) -> None:
        """Emit the last pass, which stores the row's result."""

        def store(value: Expr, column: Expr, valid: Expr, slot: int) -> None:
            self._output.store(self._start + column, value, valid)

        result = len(self._formula.terms) - 1
        if self._writes_one:
            store(self._row.compute(result, self._fixed, 0, 1), 0, 1, 0)
        else:
            self._sweep(result, self._config["unroll"], store)

    def _sweep(self, place: int, unroll: int, use: Callable[[Expr, Expr, Expr, int], None]) -> None:
        """Emit a loop along the row that computes term `place` a vector at a time.

        `use` is called with each vector, its column, its count of valid lanes and its unrolled
        slot.
        """
        lanes, varying = self._lanes, self._formula.varying()
        needed = self._formula.needs(place, self._fixed.keys() | self._filled)
        for each in (n for n in needed if n not in varying):
            self._fixed[each] = self._functions.hold(self._row.compute(each, self._fixed, 0, lanes))
        fills = [each for each in needed if each in self._kept]

        def vector(column: Expr, valid: Expr, slot: int) -> None:
            known = self._fixed | {n: self._kept[n].load(column) for n in self._filled}
            for each in fills:
                self._kept[each].store(column, self._row.compute(each, known, column, valid))
                known[each] = self._kept[each].load(column)
            use(self._row.compute(place, known, column, valid), column, valid, slot)

        columns = self._columns
        vectors, groups = columns // lanes, columns // (lanes * unroll)
        if most(groups):
            with loop(0, groups) as group:
                for slot in range(unroll):
                    vector((group * unroll + slot) * lanes, lanes, slot)
        if vectors != groups * unroll:
            with loop(groups * unroll, vectors) as each:
                vector(each * lanes, lanes, 0)
        rest = columns - vectors * lanes
        branch(below(0, rest), partial(vector, vectors * lanes, rest, 0))
        self._filled.update(fills)
