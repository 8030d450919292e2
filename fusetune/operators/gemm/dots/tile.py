"""The register tile: sum over all of K with the dot-product instruction, then write to C."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.operators.gemm.cpu.packing import Block
from fusetune.operators.gemm.cpu.tile import Operands, Rows, c_offset, finish_row, prefetch_c
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES
from fusetune.operators.gemm.dots.converting import RowScales
from fusetune.operators.gemm.dots.packing import column_sums
from fusetune.operators.gemm.dots.tiling import DotTiling
from fusetune.spaces.codegen.dots import add_dot, broadcast_a, load_b
from fusetune.spaces.codegen.registers import zeroed
from fusetune.spaces.codegen.vector import Expr, Memory, each_run, let, loop, splat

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

    def tile(self, panel: Expr, width: int) -> None:
        tiling, dot, lanes = self.tiling, self.tiling.dot, self.tiling.lanes
        arrays, rows, columns = self.arrays, self.rows, range(0, width, self.tiling.lanes)
        b_start, c_start = (
            let(self.block.packed_offset(panel)),
            let(c_offset(self.block, rows, panel)),
        )
        sums = self._first_sums(b_start, columns)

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
                for row in range(rows.count):
                    offset = row * rows.a_stride + each * dot.steps
                    a_word = let(broadcast_a(dot, arrays.a, a_at + offset))
                    for place, b_vector in enumerate(b_row, row * len(columns)):
                        total = add_dot(dot, sums.load(place * lanes), a_word, b_vector, lanes)
                        sums.store(place * lanes, total)

        prefetch_c(tiling, arrays.c, c_start, rows.count, width)
        each_run(tiling.words, tiling.unroll, words)
        self._write_back(sums, c_start, panel, width)

    def _first_sums(self, b_start: Expr, columns: range) -> Memory:
        """Start each sum at minus what the shift and the zero point of its row will add to it."""
        tiling, lanes = self.tiling, self.tiling.lanes
        sums = zeroed(self.rows.count * len(columns), tiling.dot.sum_dtype, lanes)
        if tiling.header_size:
            totals = [let(column_sums(self.arrays.b, b_start, column)) for column in columns]
            for row in range(self.rows.count):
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
        if tiling.streams_b:
            ahead, per_word, locality = _AHEAD_BYTES // item_bytes, tiling.word_size, 3
        else:
            share = self.turn * ceil_div(tiling.panel_size, tiling.block_tiles)
            ahead = tiling.block_panels * tiling.panel_size + share
            per_word, locality = ceil_div(tiling.word_size, tiling.block_tiles), 2
        start = let(b_start + ahead + word * per_word)
        for at in range(0, count * per_word, CACHE_LINE_BYTES // item_bytes):
            self.arrays.b.prefetch(start + at, locality)

    def _write_back(self, sums: Memory, start: Expr, panel: Expr, width: int) -> None:
        tiling, lanes, rows = self.tiling, self.tiling.lanes, self.rows
        pitch, terms = ceil_div(width, lanes) * lanes, tiling.matmul.epilogue.terms

        def finish(source: Memory, row: Expr) -> None:
            products = [
                source.load(row * pitch + at).astype(f"{tiling.gemm.epilogue_dtype}x{lanes}")
                for at in range(0, width, lanes)
            ]
            if self.scales:
                step = let(splat(self.scales.steps.scalar(self.place + row), "float32", lanes))
                products = [each * step for each in products]
            c_at, products = start + row * tiling.matmul.c.row_stride, [*map(let, products)]
            finish_row(self.block, self.arrays, products, c_at, rows.first + row, panel, width)

        if len(terms) <= _MOST_SHORT_TERMS and {term.op for term in terms} <= _SHORT_OPERATIONS:
            for row in range(rows.count):
                finish(sums, row)
            return
        staged = Memory.stack(rows.count * pitch, sums.dtype, lanes)
        for at in range(0, rows.count * pitch, lanes):
            staged.store(at, sums.load(at))
        with loop(0, rows.count) as row:
            finish(staged, row)
