"""The register tile: add the products over one block of K to a tile's totals in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from fusetune.operators.gemm.grouped.activations import Activations
from fusetune.operators.gemm.grouped.blocking import PMADDUBSW
from fusetune.operators.gemm.grouped.weights import Block, float_part, integer_part
from fusetune.spaces.codegen.dots import add_dot, broadcast_a
from fusetune.spaces.codegen.registers import add_outer_product, zeroed
from fusetune.spaces.codegen.vector import Expr, Memory, let, loop, smaller, splat
from fusetune.spaces.dots import Dot

_DEQUANTISED_UNROLL = 4
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PMADDWD = Dot("pmaddwd", "int16", "int8", "int32", 2)


@dataclass(frozen=True)
class Rows:
    """One row of tiles: its rows of A, and the totals of its sums over the block's columns."""

    block: Block
    a: Activations
    first: Expr
    count: Expr  # a constant within a tile
    totals: Memory
    totals_start: Expr
    totals_stride: int

    def total_at(self, row: Expr, panel: Expr) -> Expr:
        columns = (panel - self.block.first_panel) * self.block.blocking.columns
        return self.totals_start + row * self.totals_stride + columns

    def places(self, panel: Expr, width: int) -> Iterator[tuple[int, int, int, Expr]]:
        """Yield each vector's row, its place in the row, and its offsets in sums and totals."""
        lanes, start = self.totals.lanes, let(self.total_at(0, panel))
        vectors = len(range(0, width, lanes))
        for row in range(self.count):
            for place in range(vectors):
                at = (row * vectors + place) * lanes
                yield row, place, at, start + (row * self.totals_stride + place * lanes)

    def a_values(self, start: Expr, step: int) -> Iterator[Expr]:
        return (self.a.values.scalar(start + (n * self.a.stride + step)) for n in range(self.count))


def dequantised_tile(rows: Rows, floats: Memory, panel: Expr, width: int) -> None:
    """Emit a tile as outer products with a block of B that is already float32."""
    block, blocking = rows.block, rows.block.blocking
    starts = range(0, width, blocking.lanes)
    sums = zeroed(rows.count * len(starts), "float32", blocking.lanes)
    a_start, b_start = let(rows.a.start(rows.first) + block.first_k), let(block.float_offset(panel))
    with loop(0, block.depth // _DEQUANTISED_UNROLL) as turn:
        k = let(turn * _DEQUANTISED_UNROLL)
        a_at, b_at = let(a_start + k), let(b_start + k * blocking.columns)
        for step in range(_DEQUANTISED_UNROLL):
            b_row = [let(floats.load(b_at + (step * blocking.columns + at))) for at in starts]
            add_outer_product(sums, rows.a_values(a_at, step), b_row)
    for _, _, at, total in rows.places(panel, width):
        rows.totals.store(total, rows.totals.load(total) + sums.load(at))


@contextmanager
def _each_group(block: Block) -> Iterator[tuple[Expr, Expr]]:
    """Emit a loop over a block's groups. Yield each one's number, and its start in the block."""
    size = block.blocking.group
    with loop(0, (block.depth + size - 1) // size) as place:
        yield let(block.first_k // size + place), let(place * size)


@contextmanager
def _each_turn(rows: Rows, group: Expr, first: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Emit the unrolled loop over a group. Yield the offset in A, and the word in the panel."""
    blocking = rows.block.blocking
    size: Expr = blocking.group
    if blocking.length % size:
        size = smaller(size, blocking.length - group * size)
    with loop(0, size // blocking.unroll) as turn:
        k = let(first + turn * blocking.unroll)
        yield let(rows.a.start(rows.first) + rows.block.first_k + k), let(k // blocking.word_steps)


def float_tile(rows: Rows, panel: Expr, width: int) -> None:
    """Emit a tile that converts weights in registers, and scales the sum of each group."""
    block, blocking, weights = rows.block, rows.block.blocking, rows.block.weights
    vectors = len(range(0, width, blocking.lanes))
    with _each_group(block) as (group, first):
        sums = zeroed(rows.count * vectors, "float32", blocking.lanes)
        zeros = block.load_group(weights.zeros, panel, group, width) or [None] * vectors
        with _each_turn(rows, group, first) as (a_at, first_word):
            for word in range(blocking.unroll // blocking.word_steps):
                words = block.load_words(panel, first_word + word, width)
                for part in range(blocking.word_steps):
                    pairs = zip(words, zeros, strict=True)
                    b_row = [float_part(blocking, each, part, zero) for each, zero in pairs]
                    a_values = rows.a_values(a_at, word * blocking.word_steps + part)
                    add_outer_product(sums, a_values, b_row)
        scales = block.load_group(weights.scales, panel, group, width)
        for _, place, at, total in rows.places(panel, width):
            rows.totals.store(total, sums.load(at) * scales[place] + rows.totals.load(total))


def integer_tile(rows: Rows, panel: Expr, width: int) -> None:
    """Emit a tile that sums each group in int32, and then scales that sum."""
    block, blocking, weights = rows.block, rows.block.blocking, rows.block.weights
    lanes, dot, rounding = blocking.lanes, blocking.dot, rows.a.rounding
    assert dot
    assert rounding
    vectors = len(range(0, width, lanes))
    parts = range(blocking.word_steps // dot.steps)
    # The 16-bit sums of pmaddubsw are widened once for all the parts of a word.
    batches = [parts] if dot == PMADDUBSW else [range(part, part + 1) for part in parts]

    with _each_group(block) as (group, first):
        group_at = let((rows.first - rows.a.top) * blocking.groups + group)

        def of_rows(array: Memory) -> list[Expr]:
            values = (array.scalar(group_at + row * blocking.groups) for row in range(rows.count))
            return [splat(value, array.dtype, lanes) for value in values]

        sums, starts = Memory.stack(rows.count * vectors * lanes, "int32", lanes), rounding.starts
        for row, start in enumerate(of_rows(starts)):
            for place in range(vectors):
                sums.store((row * vectors + place) * lanes, start)
        with _each_turn(rows, group, first) as (a_at, first_word):
            for word in range(blocking.unroll // blocking.word_steps):
                words = block.load_words(panel, first_word + word, width)
                for batch in batches:
                    b_row = [[integer_part(blocking, each, n) for n in batch] for each in words]
                    for row in range(rows.count):
                        start = a_at + (row * rows.a.stride + word * blocking.word_steps)
                        a = [
                            let(broadcast_a(dot, rows.a.values, start + n * dot.steps))
                            for n in batch
                        ]
                        for place, b in enumerate(b_row):
                            at = (row * vectors + place) * lanes
                            sums.store(at, _add_products(dot, sums.load(at), b, a, lanes))
        scales = block.load_group(weights.scales, panel, group, width)
        zeros = block.load_group(weights.zeros, panel, group, width)
        steps, level_sums = of_rows(rounding.steps), of_rows(rounding.sums)
        for row, place, at, total in rows.places(panel, width):
            value = sums.load(at).astype(f"float32x{lanes}")
            if zeros:
                value = value - zeros[place] * level_sums[row]
            rows.totals.store(
                total, let(value * scales[place]) * steps[row] + rows.totals.load(total)
            )


def _add_products(
    dot: Dot, sums: Expr, weights: Sequence[Expr], levels: Sequence[Expr], lanes: int
) -> Expr:
    """Add the products of parts of words. The weights take the place of the unsigned operand."""
    if dot != PMADDUBSW:
        return add_dot(dot, sums, weights[0], levels[0], lanes)
    name, halves = f"llvm.x86.{_PMADDUBSW[lanes]}", f"int16x{2 * lanes}"
    pairs = (
        [tirx.reinterpret(f"int8x{4 * lanes}", each) for each in pair]
        for pair in zip(weights, levels, strict=True)
    )
    products = reduce(add, (tirx.call_llvm_pure_intrin(halves, name, *pair) for pair in pairs))
    return add_dot(_PMADDWD, sums, products, splat(1, "int16", 2 * lanes), lanes)
