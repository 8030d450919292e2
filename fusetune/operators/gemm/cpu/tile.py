"""The register tile: sum over one block of K in registers, then write to C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fusetune.arrays import round_up
from fusetune.operators.gemm.cpu.packing import Block
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES, Tiles, Tiling
from fusetune.sizes import most
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.registers import add_outer_product, zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_run,
    lane_sum,
    let,
    loop,
    smaller,
    switch,
)
from fusetune.workloads.graph.formula import Term


@dataclass(frozen=True)
class Operands:
    """The arrays that a tile works on. `b` is packed unless the method reads it in place."""

    a: Memory
    b: Memory
    others: Sequence[Memory]  # the epilogue's operands
    c: Memory
    unpacked_b: Memory | None = None  # if given, the tile reads this, and fills `b` as it goes


@dataclass(frozen=True)
class Rows:
    """The rows of A that one row of tiles uses."""

    first: Expr
    count: Expr  # a constant, unless m varies
    a_start: Expr
    a_stride: int


# Emits prefetches for part of the next block of B, given the panel, a step of K and a step count.
Lookahead = Callable[[Expr, Expr, int], None]


def tile(
    block: Block, arrays: Operands, rows: Rows, ahead: Lookahead | None, panel: Expr, width: int
) -> None:
    """Emit a tile's sums over a block, and their store to C.

    It adds what earlier blocks of K left there, and applies the epilogue after the last block.
    """
    tiling, lanes = block.tiling, block.tiling.lanes
    start, c_stride = let(c_offset(block, rows, panel)), tiling.matmul.c.row_stride
    columns, is_dot = range(0, most(width), lanes), tiling.method == "dot"
    finishes = len(tiling.matmul.epilogue.terms) > 1 and block.ends_k
    if tiling.depth >= _PREFETCH_C_DEPTH and not is_dot:
        branch(block.skipped < 1, partial(prefetch_c, tiling, arrays.c, start, rows.count, width))
    staged = Staged.allocate(tiling, rows.count, width, tiling.gemm.sum_dtype)

    def finish_all() -> None:
        with loop(0, rows.count) as row:
            c_at = start + row * c_stride
            finish_row(block, arrays, staged.row(row), c_at, rows.first + row, panel, width)

    def at_height(height: int) -> None:
        multiply = _dot_sums if is_dot else _outer_sums
        sums = multiply(block, arrays, replace(rows, count=height), ahead, panel, width)
        places = [
            (row * staged.pitch + column, start + (row * c_stride + column), width - column)
            for row in range(height)
            for column in columns
        ]

        def add_earlier() -> None:
            for at, c_at, valid in places:
                sums.store(at, sums.load(at) + arrays.c.load(c_at, valid))

        def store() -> None:
            for at, c_at, valid in places:
                arrays.c.store(c_at, sums.load(at), valid)

        branch(block.adds_to_earlier, add_earlier)
        branch(finishes, partial(staged.fill, sums, height), store)

    at_each_height(tiling, rows.count, at_height)
    branch(finishes, finish_all)


def at_each_height(tiles: Tiles, height: Expr, emit: Callable[[int], None]) -> None:
    """Emit a tile's code for a constant height, or else for each that it may turn out to be."""
    switch(height, [height] if isinstance(height, int) else tiles.heights, emit)


@dataclass(frozen=True)
class Staged:
    """A copy of a tile's sums, which the epilogue loops over whatever the tile's height.

    An unrolled gelu for each register would triple the build time.
    """

    memory: Memory
    pitch: int

    @classmethod
    def allocate(cls, tiles: Tiles, height: Expr, width: int, dtype: str) -> Staged:
        pitch = round_up(most(width), tiles.lanes)
        rows = height if isinstance(height, int) else tiles.rows
        return cls(Memory.stack(rows * pitch, dtype, tiles.lanes), pitch)

    def fill(self, sums: Memory, height: int) -> None:
        for at in range(0, height * self.pitch, sums.lanes):
            self.memory.store(at, sums.load(at))

    def row(self, row: Expr) -> list[Expr]:
        starts = range(0, self.pitch, self.memory.lanes)
        return [self.memory.load(row * self.pitch + at) for at in starts]


def _outer_sums(
    block: Block, arrays: Operands, rows: Rows, ahead: Lookahead | None, panel: Expr, width: int
) -> Memory:
    """Sum a tile as outer products, broadcasting values of A against vectors of B's columns."""
    tiling, lanes = block.tiling, block.tiling.lanes
    starts = range(0, most(width), lanes)
    sums = _zeroed(tiling, rows.count * len(starts))
    packed, is_lone_row = tiling.method == "packed", tiling.streams_b and rows.count == 1
    b_stride = tiling.columns if packed else tiling.matmul.b.row_stride * tiling.k_stride
    b_start = let(
        block.packed_offset(panel) if packed else block.b_offset(0, panel * tiling.columns)
    )

    def b_vector_at(k: Expr, row_at: Expr, column: int) -> Expr:
        if arrays.unpacked_b is None:
            return let(arrays.b.load(row_at + column, None if packed else width - column))
        source = block.b_offset(k, panel * tiling.columns + column)
        vector = let(arrays.unpacked_b.load(source, width - column))
        arrays.b.store(row_at + column, vector)
        return vector

    def steps(k: Expr, count: int) -> None:
        a_at, b_at = let(rows.a_start + k * tiling.k_stride), let(b_start + k * b_stride)
        if ahead and not is_lone_row:
            ahead(panel, k, count)
        for step in range(count):
            b_row = [b_vector_at(k + step, b_at + step * b_stride, at) for at in starts]
            offsets = (row * rows.a_stride + step * tiling.k_stride for row in range(rows.count))
            add_outer_product(sums, (arrays.a.scalar(a_at + at) for at in offsets), b_row)

    depth, unroll = let(block.depth), tiling.unroll_at(rows.count)
    if is_lone_row:
        length = let(depth // _STREAMS)
        with loop(0, length) as k:
            for stream in range(_STREAMS):
                steps(let(stream * length + k), 1)
        with loop(length * _STREAMS, depth) as k:
            steps(k, 1)
        return sums
    if tiling.depth >= unroll:
        with loop(0, depth // unroll) as group:
            steps(let(group * unroll), unroll)
    if tiling.gemm.k % (unroll if tiling.k_stride == 1 else tiling.depth) != 0:
        with loop(depth // unroll * unroll, depth) as k:
            steps(k, 1)
    return sums


def _dot_sums(
    block: Block, arrays: Operands, rows: Rows, ahead: Lookahead | None, panel: Expr, valid: int
) -> Memory:
    """Sum a tile as dot products: multiply vectors along K, and add up their lanes at the end.

    B needs no packing. If fewer columns turn out to be `valid`, the last of them is repeated.
    """
    tiling, lanes, width = block.tiling, block.tiling.lanes, most(valid)
    b_offsets = [smaller(j, valid - 1) * tiling.matmul.b.row_stride for j in range(width)]
    partial_sums = _zeroed(tiling, rows.count * width)
    b_start = let(block.b_offset(0, panel * tiling.columns))

    def steps(k: Expr, count: int) -> None:
        a_at, b_at = let(rows.a_start + k), let(b_start + k)
        if ahead:
            ahead(panel, k, most(count))
        for step in range(0, most(count), lanes):
            left = count - step
            b_rows = [let(arrays.b.load(b_at + (at + step), left)) for at in b_offsets]
            for row in range(rows.count):
                a_vector = let(arrays.a.load(a_at + (row * rows.a_stride + step), left))
                for column, b_vector in enumerate(b_rows):
                    at = (row * width + column) * lanes
                    partial_sums.store(at, a_vector * b_vector + partial_sums.load(at))

    each_run(tiling.gemm.k, tiling.unroll_at(rows.count) * lanes, steps)
    sums = _zeroed(tiling, rows.count)
    for row in range(rows.count):
        for column in range(width):
            vector = let(partial_sums.load((row * width + column) * lanes))
            sums.store_scalar(row * lanes + column, lane_sum(vector, lanes))
    return sums


# One row reads a streamed panel in this many places at once, with no prefetches. The hardware's
# prefetcher stops at the end of each page, and the other streams then keep the memory busy.
_STREAMS = 4
# In a shallower block, the tile is done before a prefetch of C would arrive.
_PREFETCH_C_DEPTH = 32


def _zeroed(tiling: Tiling, vectors: int) -> Memory:
    return zeroed(vectors, tiling.gemm.sum_dtype, tiling.lanes)


def c_offset(block: Block, rows: Rows, panel: Expr) -> Expr:
    return block.tiling.matmul.c.row_start(block.batch, rows.first) + panel * block.tiling.columns


def prefetch_c(tiling: Tiling, c: Memory, start: Expr, height: Expr, width: int) -> None:
    def fetch(row: Expr) -> None:
        for column in (*range(0, most(width) - 1, CACHE_LINE_BYTES // 4), width - 1):
            c.prefetch(start + (row * tiling.matmul.c.row_stride + column))

    if isinstance(height, int):
        for row in range(height):
            fetch(row)
        return
    with loop(0, height) as row:
        fetch(row)


def finish_row(
    block: Block,
    arrays: Operands,
    products: Sequence[Expr],
    start: Expr,
    row: Expr,
    panel: Expr,
    width: int,
) -> None:
    """Emit the epilogue of one row of a tile, and its store to C at `start`."""
    tiling, lanes, epilogue = block.tiling, block.tiling.lanes, block.tiling.matmul.epilogue
    line = Row(
        epilogue, arrays.others, block.batch * tiling.gemm.m + row, arrays.c.sum_dtype, lanes
    )
    for column, product in zip(range(0, most(width), lanes), products, strict=True):
        known = {epilogue.terms.index(Term("product")): product}
        at, aligned = panel * tiling.columns + column, tiling.columns % lanes == 0
        value = line.compute(len(epilogue.terms) - 1, known, at, width - column, aligned)
        arrays.c.store(start + column, value, width - column)
