"""Copy a block of B into panels that the register tile reads front to back.

An A that is stored transposed is copied into rows here too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from fusetune.operators.gemm.cpu.frame import Share, Span, each_panel
from fusetune.operators.gemm.cpu.tiling import Tiling
from fusetune.sizes import least, most
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    choose,
    each_run,
    let,
    loop,
    smaller,
    splat,
    transpose,
)


@dataclass(frozen=True)
class Block:
    """A block of B: the panels from `first_panel` up to `end_panel`, over one block of K.

    It lies within one entry of the batch. With `steps`, it is a slice of those steps of the block.
    """

    tiling: Tiling
    batch: Expr
    k_block: Expr
    first_panel: Expr
    end_panel: Expr
    steps: Span | None = None

    @property
    def skipped(self) -> Expr:
        return self.steps[0] if self.steps else 0

    @property
    def first_k(self) -> Expr:
        return self.k_block * (self.tiling.depth if self.tiling.k_stride == 1 else 1) + self.skipped

    @property
    def adds_to_earlier(self) -> Expr:
        return self.k_block + self.skipped > 0

    @property
    def ends_k(self) -> Expr:
        if self.steps:
            return below(self.tiling.gemm.k - 1, self.first_k + self.depth)
        return self.k_block >= self.tiling.k_blocks - 1

    @property
    def depth(self) -> Expr:
        """The number of steps of K in this block, which is fewer if the blocks don't divide K."""
        if self.steps:
            return self.steps[1] - self.steps[0]
        tiling = self.tiling
        if tiling.gemm.k % tiling.depth == 0 and least(tiling.gemm.k):
            return tiling.depth
        if tiling.k_stride > 1:
            return (tiling.gemm.k + tiling.k_stride - 1 - self.k_block) // tiling.k_stride
        return smaller(tiling.depth, tiling.gemm.k - self.first_k)

    def b_offset(self, k: Expr, column: Expr) -> Expr:
        """Return the offset in the unpacked B of this column, at step `k` of the block."""
        tiling = self.tiling
        if tiling.gemm.b_transposed:
            return tiling.matmul.b.row_start(self.batch, column) + self.first_k + k
        return tiling.matmul.b.row_start(self.batch, self.first_k + k * tiling.k_stride) + column

    def packed_offset(self, panel: Expr) -> Expr:
        """Return this panel's offset in the packed constant, or else in the thread's scratch."""
        tiling = self.tiling
        if tiling.packed_b:
            place = (self.batch * tiling.k_blocks + self.k_block) * tiling.panels + panel
        else:
            place = panel - self.first_panel
        return place * tiling.panel_size + self.skipped * tiling.columns

    def each_panel(self, body: Callable[[Expr, int], None]) -> None:
        each_panel(self.tiling, (self.first_panel, self.end_panel), body)


def pack_block(block: Block, b: Memory, packed: Memory) -> None:
    """Emit the copy of one block of B into `packed`."""
    if block.tiling.gemm.b_transposed:
        block.each_panel(partial(_pack_transposed_panel, block, b, packed))
        return
    # Copy a few rows at a time, to read B in long runs and write each panel in whole cache lines.
    depth = let(block.depth)
    with loop(0, (depth + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE) as group:
        first = let(group * _ROWS_AT_ONCE)
        end = let(smaller(first + _ROWS_AT_ONCE, depth))
        block.each_panel(partial(_pack_rows, block, b, packed, first, end))


_ROWS_AT_ONCE = 8


def _pack_rows(
    block: Block, b: Memory, packed: Memory, first: Expr, end: Expr, panel: Expr, width: int
) -> None:
    tiling = block.tiling
    with loop(first, end) as k:
        source = let(block.b_offset(k, panel * tiling.columns))
        target = let(block.packed_offset(panel) + k * tiling.columns)
        for column in range(0, most(width), tiling.lanes):
            packed.store(target + column, b.load(source + column, width - column))


def _pack_transposed_panel(
    block: Block, b: Memory, packed: Memory, panel: Expr, width: int
) -> None:
    """Emit the packing of one panel of a transposed B, by transposing squares in registers."""
    tiling, lanes = block.tiling, block.tiling.lanes
    depth, ragged = let(block.depth), tiling.gemm.k % lanes

    def square(k: Expr, steps: int, column: Expr, valid: int) -> None:
        source = block.b_offset(k, panel * tiling.columns + column)
        vectors = load_transposed(b, source, tiling.matmul.b.row_stride, valid, steps)
        target = let(block.packed_offset(panel) + k * tiling.columns + column)
        for step, vector in enumerate(vectors):
            packed.store(target + step * tiling.columns, vector)

    def strip(column: Expr, valid: int) -> None:
        if tiling.depth >= lanes:
            with loop(0, depth // lanes) as whole:
                square(whole * lanes, lanes, column, valid)
        if ragged != 0:
            branch(below(0, depth % lanes), lambda: square(depth - ragged, ragged, column, valid))

    each_run(width, lanes, strip)


def first_copied_row(share: Share, first_row_tile: Expr) -> Expr:
    """Return the row that a thread's copy of a transposed A starts with."""
    return let(share.first_row(first_row_tile) // share.tiles.lanes * share.tiles.lanes)


def transpose_a(
    tiling: Tiling, a: Memory, copy: Memory, batch: Expr, first: Expr, end: Expr
) -> None:
    """Emit a copy of A's rows from `first` up to `end`, for an A that is stored transposed.

    `first` is a multiple of the lanes. The copy's rows are `tiling.transposed_a_stride` apart.
    """
    gemm, lanes, layout = tiling.gemm, tiling.lanes, tiling.matmul.a
    whole, rest = gemm.m // lanes, gemm.m % lanes

    def square(row: Expr, height: int, k: Expr, steps: int) -> None:
        vectors = load_transposed(
            a, layout.row_start(batch, k) + row, layout.row_stride, steps, height
        )
        target = let((row - first) * tiling.transposed_a_stride + k)
        for down, vector in enumerate(vectors):
            copy.store(target + down * tiling.transposed_a_stride, vector)

    def strip(k: Expr, steps: int) -> None:
        if most(whole):
            with loop(first // lanes, smaller((end + lanes - 1) // lanes, whole)) as vector:
                square(vector * lanes, lanes, k, steps)
        if rest != 0:
            branch(below(whole * lanes, end), partial(square, whole * lanes, rest, k, steps))

    each_run(gemm.k, lanes, strip)


def load_transposed(
    memory: Memory, start: Expr, stride: int, rows: int, columns: int
) -> list[Expr]:
    """Load up to a square of values, and return a vector for each column, padded with zeros.

    If the number of columns varies, there are vectors for the most that there may be.
    """
    start, zero = let(start), splat(0, memory.sum_dtype, memory.lanes)
    valid = (choose(below(row, rows), columns, 0) for row in range(most(rows)))
    loaded = [let(memory.load(start + row * stride, count)) for row, count in enumerate(valid)]
    return transpose(loaded + [zero] * (memory.lanes - len(loaded)))[: most(columns)]
