"""Prepare a block of A's rows for the register tile: in place, copied, or rounded to int8."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from fusetune.arrays import ceil_div
from fusetune.operators.gemm.grouped.blocking import Blocking
from fusetune.operators.gemm.quantising import TINY
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    each_run,
    lane_sum,
    let,
    loop,
    splat,
    transpose,
)

_LEVELS = 127
_LINE = 64  # elements, which make whole cache lines of any type
# Adding this to a small whole float32 leaves the number in the low bits, even if it is NaN.
_TO_INTEGER = np.float32(1.5 * 2**23)


@dataclass(frozen=True)
class Rounding:
    """What the tile needs to know of each group of rounded activations, as [row, group]."""

    steps: Memory  # the value of one level
    starts: Memory  # the integer sum to start from, which cancels the weights' bias
    sums: Memory  # of the levels, for the zero points to multiply


@dataclass(frozen=True)
class Activations:
    """Rows of A, padded with zeros to `Blocking.length`. Their array starts with the row `top`."""

    values: Memory
    stride: int
    top: Expr = 0
    rounding: Rounding | None = None

    def start(self, row: Expr) -> Expr:
        return (row - self.top) * self.stride


def prepare(blocking: Blocking, a: Memory, top: Expr, bottom: Expr) -> Activations:
    """Emit whatever makes the rows from `top` up to `bottom` ready to multiply."""
    rows = Activations(a, blocking.matmul.a.row_stride)
    if blocking.gemm.a_transposed:
        rows = _transposed(blocking, a, top, bottom)
    elif blocking.length > blocking.gemm.k and not blocking.dot:
        rows = _padded(blocking, rows, top, bottom)
    return _rounded(blocking, rows, top, bottom) if blocking.dot else rows


def _allocate(blocking: Blocking, dtype: str, top: Expr) -> Activations:
    """Allocate a block of rows, at a stride that spreads them over the sets of L1."""
    stride = (ceil_div(blocking.length, _LINE) | 1) * _LINE
    height = blocking.block_tiles * blocking.rows
    return Activations(Memory.scratch(height * stride, dtype, blocking.lanes), stride, top)


def _clear_padding(blocking: Blocking, rows: Activations, row: Expr) -> None:
    lanes = blocking.lanes
    for k in range(ceil_div(blocking.gemm.k, lanes) * lanes, blocking.length, lanes):
        rows.values.store(rows.start(row) + k, splat(0, rows.values.dtype, lanes))


def _padded(blocking: Blocking, rows: Activations, top: Expr, bottom: Expr) -> Activations:
    copy = _allocate(blocking, "float32", top)
    with loop(top, bottom) as row:
        source, target = let(rows.start(row)), let(copy.start(row))

        def move(k: Expr, valid: int) -> None:
            copy.values.store(target + k, rows.values.load(source + k, valid))

        each_run(blocking.gemm.k, blocking.lanes, move)
        _clear_padding(blocking, copy, row)
    return copy


def _transposed(blocking: Blocking, a: Memory, top: Expr, bottom: Expr) -> Activations:
    """Copy the rows of an A that is stored transposed: by squares, and the last few one by one."""
    copy, lanes = _allocate(blocking, "float32", top), blocking.lanes
    stride, zero = blocking.matmul.a.row_stride, splat(0, "float32", lanes)
    squares = 0
    if blocking.block_tiles * blocking.rows >= lanes:
        squares = let((bottom - top) // lanes)

    def strip(k: Expr, steps: int) -> None:
        if not isinstance(squares, int) or squares:
            with loop(0, squares) as square:
                row = let(top + square * lanes)
                loaded = [let(a.load((k + step) * stride + row)) for step in range(steps)]
                for down, vector in enumerate(transpose(loaded + [zero] * (lanes - steps))):
                    copy.values.store(copy.start(row + down) + k, vector)
        with loop(top + squares * lanes, bottom) as row:
            target = let(copy.start(row) + k)
            if steps < lanes:
                copy.values.store(target, zero)
            for step in range(steps):
                copy.values.store_scalar(target + step, a.scalar((k + step) * stride + row))

    each_run(blocking.gemm.k, lanes, strip)
    with loop(top, bottom) as row:
        _clear_padding(blocking, copy, row)
    return copy


def _bits(value: np.float32 | float, lanes: int) -> Expr:
    return splat(int(np.float32(value).view(np.int32)), "int32", lanes)


def _greatest_in_each_lane(vector: Expr, lanes: int) -> Expr:
    span = lanes // 2
    while span:
        vector = let(tirx.max(vector, tirx.Shuffle([vector], [n ^ span for n in range(lanes)])))
        span //= 2
    return vector


def _rounded(blocking: Blocking, rows: Activations, top: Expr, bottom: Expr) -> Activations:
    """Round rows to int8 with the float32 operations of `quantising.by_group`."""
    lanes, size = blocking.lanes, blocking.block_tiles * blocking.rows * blocking.groups
    levels = _allocate(blocking, f"int{32 // blocking.part_steps}", top)
    rounding = Rounding(*(Memory.scratch(size, t, lanes) for t in ("float32", "int32", "float32")))
    floats, integers = f"float32x{lanes}", f"int32x{lanes}"
    most = splat(_LEVELS, "float32", lanes)

    def round_group(row: Expr, first: Expr, count: int) -> None:
        source, target = let(rows.start(row) + first), let(levels.start(row) + first)
        # Sizes are compared as integers, which puts infinity and then NaN above every number.
        largest, total = (Memory.stack(lanes, "int32", lanes) for _ in range(2))
        largest.store(0, _bits(TINY, lanes))
        total.store(0, splat(0, "int32", lanes))

        def measure(k: Expr, valid: int) -> None:
            sizes = tirx.reinterpret(integers, tirx.abs(rows.values.load(source + k, valid)))
            largest.store(0, tirx.max(largest.load(0), sizes))

        each_run(count, lanes, measure)
        span_bits = _greatest_in_each_lane(let(largest.load(0)), lanes)
        span = let(tirx.reinterpret(floats, span_bits))
        inverse = let(most / span)

        def write(k: Expr, valid: int) -> None:
            whole = tirx.nearbyint(rows.values.load(source + k, valid) * inverse)
            raised = whole + splat(float(_TO_INTEGER), "float32", lanes)
            level = let(tirx.reinterpret(integers, raised) - _bits(_TO_INTEGER, lanes))
            levels.values.store(target + k, level)
            total.store(0, total.load(0) + level)

        each_run(count, lanes, write)
        at = let((row - top) * blocking.groups + first // blocking.group)
        is_finite = span_bits < _bits(math.inf, lanes)
        step = tirx.Select(is_finite, span / most, splat(math.nan, "float32", lanes))
        rounding.steps.store(at, step, 1)
        added = let(lane_sum(let(total.load(0)), lanes))
        rounding.starts.store_scalar(at, added * -blocking.bias)
        if blocking.gemm.b_zero_points:
            rounding.sums.store_scalar(at, added.astype("float32"))

    with loop(top, bottom) as row:
        each_run(blocking.gemm.k, blocking.group, lambda k, count: round_group(row, k, count))
        _clear_padding(blocking, levels, row)
    return replace(levels, rounding=rounding)
