"""The register tile: sum over one block of K in registers, then write to C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusetune.arrays import ceil_div
from fusetune.operators.gemm.cpu.packing import Block
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES, Tiling
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.registers import add_outer_product, zeroed
from fusetune.spaces.codegen.vector import Expr, Memory, branch, lane_sum, let, loop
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
    count: int
    a_start: Expr
    a_stride: int


# Emits prefetches for part of the next block of B, given the panel, a step of K and a step count.
Lookahead = Callable[[Expr, Expr, int], None]


def outer_tile(
    block: Block, arrays: Operands, rows: Rows, ahead: Lookahead | None, panel: Expr, width: int
) -> None:
    """Emit a tile as outer products, broadcasting values of A against vectors of B's columns."""
    tiling, lanes = block.tiling, block.tiling.lanes
    starts = range(0, width, lanes)
    sums = _zeroed(tiling, rows.count * len(starts))
    packed = tiling.method == "packed"
    b_stride = tiling.columns if packed else tiling.matmul.b.row_stride * tiling.k_stride
    b_start = let(
        block.packed_offset(panel) if packed else block.b_offset(0, panel * tiling.columns)
    )
    c_start = let(c_offset(block, rows, panel))

    def b_vector_at(k: Expr, row_at: Expr, column: int) -> Expr:
        if arrays.unpacked_b is None:
            return let(arrays.b.load(row_at + column, None if packed else width - column))
        source = block.b_offset(k, panel * tiling.columns + column)
        vector = let(arrays.unpacked_b.load(source, width - column))
        arrays.b.store(row_at + column, vector)
        return vector

    def steps(k: Expr, count: int) -> None:
        a_at, b_at = let(rows.a_start + k * tiling.k_stride), let(b_start + k * b_stride)
        if ahead:
            ahead(panel, k, count)
        for step in range(count):
            b_row = [b_vector_at(k + step, b_at + step * b_stride, at) for at in starts]
            offsets = (row * rows.a_stride + step * tiling.k_stride for row in range(rows.count))
            add_outer_product(sums, (arrays.a.scalar(a_at + at) for at in offsets), b_row)

    if tiling.depth >= _PREFETCH_C_DEPTH:
        prefetch_c(tiling, arrays.c, c_start, rows.count, width)
    depth = let(block.depth)
    if tiling.depth >= tiling.unroll:
        with loop(0, depth // tiling.unroll) as group:
            steps(let(group * tiling.unroll), tiling.unroll)
    if tiling.gemm.k % (tiling.unroll if tiling.k_stride == 1 else tiling.depth):
        with loop(depth // tiling.unroll * tiling.unroll, depth) as k:
            steps(k, 1)
    _write_back(block, arrays, sums, c_start, rows, panel, width)


def dot_tile(
    block: Block, arrays: Operands, rows: Rows, ahead: Lookahead | None, panel: Expr, width: int
) -> None:
    """Emit a tile as dot products: multiply vectors along K, and add up their lanes at the end.

    B needs no packing.
    """
    tiling, lanes, depth = block.tiling, block.tiling.lanes, block.tiling.gemm.k
    b_stride = tiling.matmul.b.row_stride
    partial_sums = _zeroed(tiling, rows.count * width)
    b_start = let(block.b_offset(0, panel * tiling.columns))

    def steps(k: Expr, count: int) -> None:
        a_at, b_at = let(rows.a_start + k), let(b_start + k)
        if ahead:
            ahead(panel, k, count)
        for step in range(0, count, lanes):
            valid = count - step
            b_rows = [let(arrays.b.load(b_at + (j * b_stride + step), valid)) for j in range(width)]
            for row in range(rows.count):
                a_vector = let(arrays.a.load(a_at + (row * rows.a_stride + step), valid))
                for column, b_vector in enumerate(b_rows):
                    at = (row * width + column) * lanes
                    partial_sums.store(at, a_vector * b_vector + partial_sums.load(at))

    span = tiling.unroll * lanes
    if depth >= span:
        with loop(0, depth // span) as group:
            steps(let(group * span), span)
    if depth % span:
        steps(depth - depth % span, depth % span)

    sums = _zeroed(tiling, rows.count)
    for row in range(rows.count):
        for column in range(width):
            vector = let(partial_sums.load((row * width + column) * lanes))
            sums.store_scalar(row * lanes + column, lane_sum(vector, lanes))
    _write_back(block, arrays, sums, let(c_offset(block, rows, panel)), rows, panel, width)


# In a shallower block, the tile is done before a prefetch of C would arrive.
_PREFETCH_C_DEPTH = 32


def _zeroed(tiling: Tiling, vectors: int) -> Memory:
    return zeroed(vectors, tiling.gemm.sum_dtype, tiling.lanes)


def c_offset(block: Block, rows: Rows, panel: Expr) -> Expr:
    return block.tiling.matmul.c.row_start(block.batch, rows.first) + panel * block.tiling.columns


def prefetch_c(tiling: Tiling, c: Memory, start: Expr, height: int, width: int) -> None:
    for row in range(height):
        for column in (*range(0, width - 1, CACHE_LINE_BYTES // 4), width - 1):
            c.prefetch(start + (row * tiling.matmul.c.row_stride + column))


def _write_back(
    block: Block, arrays: Operands, sums: Memory, start: Expr, rows: Rows, panel: Expr, width: int
) -> None:
    """Emit the store of a tile's sums to C.

    It adds what earlier blocks of K left there, and applies the epilogue after the last block.
    """
    tiling, lanes = block.tiling, block.tiling.lanes
    height, pitch = rows.count, ceil_div(width, lanes) * lanes
    c_stride, epilogue = tiling.matmul.c.row_stride, tiling.matmul.epilogue
    places = [
        (row * pitch + column, start + (row * c_stride + column), width - column)
        for row in range(height)
        for column in range(0, width, lanes)
    ]

    def add_earlier() -> None:
        for at, c_at, valid in places:
            sums.store(at, sums.load(at) + arrays.c.load(c_at, valid))

    def store() -> None:
        for at, c_at, valid in places:
            arrays.c.store(c_at, sums.load(at), valid)

    def finish() -> None:
        # Copy the sums and loop over them: an unrolled gelu per register triples the build time.
        staged = Memory.stack(height * pitch, sums.dtype, lanes)
        for at, _, _ in places:
            staged.store(at, sums.load(at))
        with loop(0, height) as row:
            products = [staged.load(row * pitch + at) for at in range(0, width, lanes)]
            finish_row(
                block, arrays, products, start + row * c_stride, rows.first + row, panel, width
            )

    branch(block.k_block > 0, add_earlier)
    branch(len(epilogue.terms) > 1 and block.k_block >= tiling.k_blocks - 1, finish, store)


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
    for column, product in zip(range(0, width, lanes), products, strict=True):
        known = {epilogue.terms.index(Term("product")): product}
        at, aligned = panel * tiling.columns + column, tiling.columns % lanes == 0
        value = line.compute(len(epilogue.terms) - 1, known, at, width - column, aligned)
        arrays.c.store(start + column, value, width - column)
