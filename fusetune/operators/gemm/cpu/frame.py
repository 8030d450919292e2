"""What the CPU's GEMM kernels share: the module, each thread's share of the tiles, and panels.

Where a size is known only at run time, the kernel works out here what a fixed one has as constants.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import tvm
from tvm import tirx

from fusetune.arrays import Argument, ceil_div
from fusetune.operators.gemm.cpu.tiling import FEW_SHARES, Tiles
from fusetune.sizes import is_varying, most, symbols_of
from fusetune.spaces.codegen.vector import (
    Expr,
    below,
    branch,
    divided,
    each_thread,
    index,
    larger,
    loop,
    opaque,
    share,
    smaller,
)
from fusetune.spaces.family import Program

Span = tuple[Expr, Expr]
AnyTiles = TypeVar("AnyTiles", bound=Tiles)

_FRACTION_BITS = 16
_TURNS = (8, 4, 2, 1)  # the counts that a varying one is rounded down to, to unroll its prefetches


def program_of(
    tiles: AnyTiles,
    gemm_function: Callable[[AnyTiles], Any],
    pack_function: Callable[[AnyTiles, Argument], Any],
) -> Program:
    """Build the program of `gemm(a, b, *operands, c)`.

    If `gemm` takes B packed, a standalone module also has `pack_b(b, packed_b)`.
    """
    functions = {"gemm": gemm_function(tiles)}
    if tiles.packed_b and not tiles.in_model:  # a model's weights are packed as it is built
        functions["pack_b"] = pack_function(tiles, tiles.packed_b)
    return Program(tvm.IRModule(functions), "tirx", tiles.packed_b, tiles.pack, tiles.extensions)


@dataclass(frozen=True)
class Turns:
    """The number of rows of tiles that pass over a block of B, and take turns to fetch the next."""

    count: Expr
    inverse: Expr = None  # in fixed point, if the count varies, so that no inner loop divides

    @classmethod
    def of(cls, count: Expr) -> Turns:
        if isinstance(count, int):
            return cls(count)
        return cls(count, opaque(larger(divided(1 << _FRACTION_BITS, count), 1)))

    def part(self, amount: Expr) -> Expr:
        """Return one turn's part of an amount, rounded down."""
        if self.inverse is None:
            return tirx.truncdiv(index(amount), index(self.count))
        return amount * self.inverse >> index(_FRACTION_BITS)

    def whole_part(self, amount: int) -> Expr:
        """Return one turn's part of an amount, rounded up."""
        if self.inverse is None:
            return ceil_div(amount, self.count)
        return (amount * self.inverse + ((1 << _FRACTION_BITS) - 1)) >> index(_FRACTION_BITS)

    def each_in_part(self, count: int, body: Callable[[int], None], fewest: int = 1) -> None:
        """Emit `body(number)` for one turn's part of `count` items, given `fewest` turns or more.

        If the turns vary, the part is rounded up to one of a few sizes. Each is a branch that is
        always predicted, where a loop within the tile's own would slow it down.
        """
        if self.inverse is None:
            for number in range(ceil_div(count, self.count)):
                body(number)
            return

        def rung(done: int, bounds: Sequence[int]) -> None:
            least_turns, *fewer = bounds
            for number in range(done, part := ceil_div(count, least_turns)):
                body(number)
            if fewer and part < ceil_div(count, fewer[-1]):
                branch(self.count < least_turns, partial(rung, part, fewer))

        rung(0, [each for each in _TURNS if each >= fewest])


@dataclass(frozen=True)
class Share:
    """The entries of the batch, the rows of tiles and the panels that one thread takes.

    C's first `tall_tiles` rows of tiles have `height` rows. The rest have one fewer, so that none
    is tiny.
    """

    tiles: Tiles
    batches: Span
    row_tiles: Span
    panels: Span
    height: Expr
    tall_tiles: Expr
    most_row_tiles: Expr  # that any thread takes

    def block_tiles(self, limit: int) -> Expr:
        """Return the size of even blocks of a thread's rows of tiles, within a limit."""
        count = self.most_row_tiles
        return opaque(divided_up(count, divided_up(count, limit)))

    def first_row(self, row_tile: Expr) -> Expr:
        return row_tile * (self.height - 1) + smaller(row_tile, self.tall_tiles)

    def at_its_height(self, row_tile: Expr, emit: Callable[[Expr, Expr], None]) -> None:
        """Call `emit(first row, height)` for a row of tiles.

        If m is fixed, the height is a constant, under a branch if there are two.
        """
        height, tall_tiles = self.height, self.tall_tiles
        if is_varying(self.tiles.gemm.m):
            is_short = (tall_tiles <= row_tile).astype("int64")
            emit(opaque(self.first_row(row_tile)), opaque(height - is_short))
            return
        branch(
            tall_tiles == self.tiles.row_tiles or row_tile < tall_tiles,
            lambda: emit(row_tile * height, height),
            lambda: emit(row_tile * (height - 1) + tall_tiles, height - 1),
        )


def each_share(tiles: Tiles, emit: Callable[[Share], None]) -> None:
    """Emit the code that every thread runs on its share, unless C is empty."""

    def threads() -> None:
        with each_thread(tiles.threads) as thread:
            emit(_share_of(tiles, thread))

    gemm = tiles.gemm
    branch(below(0, gemm.batch * gemm.m * gemm.n), threads)


def _share_of(tiles: Tiles, thread: Expr) -> Share:
    gemm, (batch_parts, row_parts, column_parts) = tiles.gemm, tiles.split
    row_tiles: Expr = tiles.row_tiles
    height: Expr = tiles.rows
    if is_varying(gemm.batch):
        batch_parts, column_parts = _parts(gemm.batch, batch_parts, tiles.panels, column_parts)
    if is_varying(gemm.m):
        row_tiles = opaque(divided_up(index(gemm.m), tiles.rows))
        height = opaque(divided_up(index(gemm.m), row_tiles))
        row_parts, column_parts = _parts(row_tiles, row_parts, tiles.panels, column_parts)
    outer = divided(thread, column_parts)
    batch_part = divided(outer, row_parts)
    spans = [
        share(gemm.batch, batch_parts, batch_part),
        share(row_tiles, row_parts, outer - batch_part * row_parts),
        share(tiles.panels, column_parts, thread - outer * column_parts),
    ]
    if symbols_of(gemm):
        spans = [(opaque(start), opaque(stop)) for start, stop in spans]
    batches, own_tiles, panels = spans
    tall_tiles = opaque(gemm.m - row_tiles * (height - 1))
    most_tiles = opaque(divided_up(row_tiles, row_parts))
    return Share(tiles, batches, own_tiles, panels, height, tall_tiles, most_tiles)


def _parts(count: Expr, parts: int, panels: Expr, column_parts: Expr) -> tuple[Expr, Expr]:
    """Return how many threads share `count` items, and how many share the panels.

    If the items turn out to be few, their threads take panels instead where that is more even.
    """
    if parts == 1:
        return parts, column_parts
    count, panels = index(count), index(panels)
    as_split = divided_up(count, parts) * divided_up(panels, column_parts)
    by_columns = count * divided_up(panels, parts * column_parts)
    moves = tirx.all(count < FEW_SHARES * parts, by_columns < as_split)
    kept = opaque(tirx.Select(moves, index(1), index(parts)))
    return kept, opaque(divided(parts * column_parts, kept))


def divided_up(count: Expr, divisor: Expr) -> Expr:
    return divided(count + divisor - 1, divisor)


def each_panel(tiles: Tiles, span: Span, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(panel, width)` for a span's whole panels, then for the last, narrow one."""
    (first, end), n, columns = span, tiles.gemm.n, tiles.columns
    whole, rest = n // columns, n % columns
    if most(whole):
        with loop(first, end if rest == 0 else smaller(end, whole)) as panel:
            body(panel, columns)
    if rest != 0:
        branch(below(whole, end), lambda: body(whole, rest))
