"""The register tile: sum over all of K with the dot-product instruction, then write to C."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.operators.gemm.cpu.frame import Turns
from fusetune.operators.gemm.cpu.packing import Block
from fusetune.operators.gemm.cpu.tile import (
    Operands,
    Rows,
    Staged,
    at_each_height,
    c_offset,
    finish_row,
    prefetch_c,
)
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES
from fusetune.operators.gemm.dots.converting import RowScales
from fusetune.operators.gemm.dots.packing import column_sums
from fusetune.operators.gemm.dots.tiling import DotTiling
from fusetune.spaces.codegen.dots import add_dot, broadcast_a, load_b
from fusetune.spaces.codegen.registers import zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_run,
    let,
    loop,
    splat,
)

# An epilogue of only these is applied to the sums in their registers. Any other runs in a loop.
_SHORT_OPERATIONS = {"product", "load", "constant", "add", "subtract", "multiply", "maximum"}
_MOST_SHORT_TERMS = 8
_AHEAD_BYTES = 1024


@dataclass(frozen=True)
class RowOfTiles:
    """The tiles that multiply the same rows of A by each panel of a block of B."""

    tiling: DotTiling
    block: Block
    arrays: Operands
    rows: Rows
    scales: RowScales | None
    place: Expr  # of its first row, in its block of rows
    turn: Expr  # its own number in that block
    turns: Turns

    def tile(self, panel: Expr, width: int) -> None:
        tiling, rows = self.tiling, self.rows
        start, terms = let(c_offset(self.block, rows, panel)), tiling.matmul.epilogue.terms
        is_short = len(terms) <= _MOST_SHORT_TERMS and {t.op for t in terms} <= _SHORT_OPERATIONS
        finish = partial(self._finish, start, panel, width)
        prefetch_c(tiling, self.arrays.c, start, rows.count, width)
        staged = Staged.allocate(tiling, rows.count, width, tiling.dot.sum_dtype)
        # The epilogue is unrolled only for the two heights that any but a small m has.
        least_unrolled = tiling.rows - 1 if is_short else tiling.rows + 1

        def at_height(height: int) -> None:
            sums = self._sums(height, panel, width)
            if height < least_unrolled:
                staged.fill(sums, height)
                return
            for row in range(height):
                finish(replace(staged, memory=sums), row)

        def finish_all() -> None:
            with loop(0, rows.count) as row:
                finish(staged, row)

        at_each_height(tiling, rows.count, at_height)
        if tiling.heights[0] < least_unrolled:
            branch(not is_short or below(rows.count, least_unrolled), finish_all)

    def _sums(self, height: int, panel: Expr, width: int) -> Memory:
        tiling, dot, lanes = self.tiling, self.tiling.dot, self.tiling.lanes
        arrays, rows, columns = self.arrays, self.rows, range(0, width, self.tiling.lanes)
        b_start = let(self.block.packed_offset(panel))
        sums = self._first_sums(height, b_start, columns)

        def words(word: Expr, count: int) -> None:
            a_at = let(rows.a_start + word * dot.steps)
            b_at = let(b_start + tiling.header_size + word * tiling.word_size)
            if tiling.prefetch and tiling.packed_b:
                self._prefetch_b(b_start, word, count)
            for each in range(count):
                b_row = [
                    let(load_b(dot, arrays.b, b_at + (each * tiling.word_size + at * dot.steps)))
                    for at in columns
                ]
                for row in range(height):
                    offset = row * rows.a_stride + each * dot.steps
                    a_word = let(broadcast_a(dot, arrays.a, a_at + offset))
                    for place, b_vector in enumerate(b_row, row * len(columns)):
                        total = add_dot(dot, sums.load(place * lanes), a_word, b_vector, lanes)
                        sums.store(place * lanes, total)

        each_run(tiling.words, tiling.unroll_at(height), words)
        return sums

    def _first_sums(self, height: int, b_start: Expr, columns: range) -> Memory:
        """Start each sum at minus what the shift and the zero point of its row will add to it."""
        tiling, lanes = self.tiling, self.tiling.lanes
        sums = zeroed(height * len(columns), tiling.dot.sum_dtype, lanes)
        if tiling.header_size:
            totals = [let(column_sums(self.arrays.b, b_start, column)) for column in columns]
            for row in range(height):
                zero = self.scales.zeros.scalar(self.place + row) if self.scales else 0
                excess = let(splat(-tiling.a_shift - zero, "int32", lanes))
                for place, total in enumerate(totals, row * len(columns)):
                    sums.store(place * lanes, excess * total)
        return sums

    def _prefetch_b(self, b_start: Expr, word: Expr, count: int) -> None:
        """Emit prefetches of the next block of B, of which each row of tiles fetches a share.

        With one or two rows of tiles that would crowd out their own loads, so they look just ahead.
        """
        tiling, item_bytes = self.tiling, ITEM_BYTES[self.tiling.dot.b_dtype]
        turns, line = self.turns, CACHE_LINE_BYTES // item_bytes
        b, lines = self.arrays.b, ceil_div(count * tiling.word_size, line)

        def near() -> None:
            start = let(b_start + _AHEAD_BYTES // item_bytes + word * tiling.word_size)
            for number in range(lines):
                b.prefetch(start + number * line)

        def far() -> None:
            share = self.turn * turns.whole_part(tiling.panel_size)
            ahead = tiling.block_panels * tiling.panel_size + share
            start = let(b_start + ahead + word * turns.whole_part(tiling.word_size))
            turns.each_in_part(lines, lambda n: b.prefetch(start + n * line, 2), fewest=2)

        branch(below(turns.count, 3), near, far)

    def _finish(self, start: Expr, panel: Expr, width: int, sums: Staged, row: Expr) -> None:
        tiling, lanes = self.tiling, self.tiling.lanes
        products = [each.astype(f"{tiling.gemm.epilogue_dtype}x{lanes}") for each in sums.row(row)]
        if self.scales:
            step = let(splat(self.scales.steps.scalar(self.place + row), "float32", lanes))
            products = [each * step for each in products]
        c_at, products = start + row * tiling.matmul.c.row_stride, [*map(let, products)]
        finish_row(self.block, self.arrays, products, c_at, self.rows.first + row, panel, width)
