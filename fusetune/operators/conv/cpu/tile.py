"""The loops and the register tile that the direct and Winograd kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from fusetune.arrays import ITEM_BYTES, ceil_div, evenly
from fusetune.operators.conv.cpu.output import LINE_BYTES
from fusetune.operators.conv.cpu.tiling import Tiling
from fusetune.sizes import is_varying
from fusetune.spaces.codegen.registers import add_outer_product, zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_run,
    index,
    let,
    loop,
    opaque,
    share,
    smaller,
)
from fusetune.workloads.graph.layout import Runs

Cursor = tuple[Memory, Expr]  # an array, and a place in it


@dataclass(frozen=True)
class Band:
    """The rows of tiles from `first` up to `end`, which pass over each block together."""

    tiling: Tiling
    first: Expr
    end: Expr

    def first_row(self, tile: Expr) -> Expr:
        tiling = self.tiling
        if is_varying(tiling.rows):
            return opaque(smaller(tile * tiling.height, tiling.rows))
        if tiling.tall_tiles == tiling.row_tiles:
            return let(tile * tiling.height)
        return let(tile * (tiling.height - 1) + smaller(tile, tiling.tall_tiles))

    def each_row_of_tiles(self, body: Callable[[Expr, Expr, int], None]) -> None:
        """Emit `body(turn, first row, height)` for each, where turns count from 0."""
        tiling = self.tiling
        if is_varying(tiling.rows):
            self._each_whole_row_and_the_rest(body)
            return
        with loop(self.first, self.end) as tile:
            emit = partial(body, tile - self.first, self.first_row(tile))
            is_tall = tiling.tall_tiles == tiling.row_tiles or tile < tiling.tall_tiles
            branch(is_tall, partial(emit, tiling.height), partial(emit, tiling.height - 1))

    def _each_whole_row_and_the_rest(self, body: Callable[[Expr, Expr, int], None]) -> None:
        """The rest is cut into powers of two, whose code together is about that of one tile."""
        rows, height = self.tiling.rows, self.tiling.height
        whole = opaque(smaller(self.end, rows // height))
        with loop(self.first, whole) as tile:
            body(tile - self.first, opaque(tile * height), height)
        if rows % height == 0:
            return
        rest = opaque(smaller(self.end * height, rows) - whole * height)
        for bit in reversed(range((height - 1).bit_length())):
            first = whole * height + rest // (2 << bit) * (2 << bit)
            emit = partial(body, whole - self.first, opaque(first), 1 << bit)
            branch(below(0, opaque(rest // (1 << bit) % 2)), emit)


@contextmanager
def each_band(tiling: Tiling, thread: Expr) -> Iterator[Band]:
    """Emit the loop over one thread's bands."""
    first, end = share(opaque(tiling.row_tiles), tiling.split[0], thread // tiling.split[1])
    if is_varying(tiling.rows):
        count = opaque(end - first)
        with loop(0, bands := opaque((count + tiling.band_tiles - 1) // tiling.band_tiles)) as band:
            yield Band(tiling, *(opaque(first + each) for each in share(count, bands, band)))
        return
    with loop(0, (end - first + tiling.band_tiles - 1) // tiling.band_tiles) as band:
        start = let(first + band * tiling.band_tiles)
        yield Band(tiling, start, let(smaller(start + tiling.band_tiles, end)))


def own_blocks(tiling: Tiling, thread: Expr) -> tuple[Expr, Expr]:
    """Return the range of blocks of output channels, over all groups, that a thread takes."""
    return share(tiling.conv.groups * tiling.out_blocks, tiling.split[1], thread % tiling.split[1])


def each_panel(tiling: Tiling, out_block: Expr, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(place in the block, width)` for a block's whole panels, then for a narrow one."""
    whole, rest = divmod(tiling.conv.group_outputs, tiling.columns)
    left = let(whole - out_block * tiling.block_panels)
    if whole:
        is_even = not rest and whole % tiling.block_panels == 0
        with loop(0, tiling.block_panels if is_even else smaller(tiling.block_panels, left)) as at:
            body(at, tiling.columns)
    if rest:
        branch(left < tiling.block_panels, partial(body, left, rest))


class Sums:
    """One tile's sums in registers, which take a panel's steps in order.

    With lookahead, the tile also fetches its share of the next block's panel, by its `turn` in the
    band.
    """

    def __init__(
        self, tiling: Tiling, w: Memory, panel: Expr, height: int, width: int, turn: Expr
    ) -> None:
        self._tiling, self._w, self._width = tiling, w, width
        size = tiling.panel_size
        self._start = let(panel * size)
        self._ahead = let(
            self._start + tiling.block_size + turn * ceil_div(size, tiling.fetching_tiles)
        )
        self.registers = self._initial(height)

    def _initial(self, height: int) -> Memory:
        lanes = self._tiling.lanes
        return zeroed(height * ceil_div(self._width, lanes), "float32", lanes)

    def add(self, rows: Sequence[Cursor], steps: Runs, done: Expr = 0, offset: Expr = 0) -> None:
        """Emit the outer products for `steps`, which lead on from each row's cursor plus `offset`.

        `done` counts the times that as many steps have been taken before.
        """
        (extent, stride), *inner = steps or ((1, 1),)
        if inner:
            with loop(0, extent) as place:
                self.add(rows, tuple(inner), done * extent + place, offset + place * stride)
            return
        self._run(rows, extent, stride, done * extent, offset)

    def _run(
        self, rows: Sequence[Cursor], length: int, stride: int, done: Expr, offset: Expr
    ) -> None:
        """Emit `length` steps that lie `stride` apart in x, and follow `done` others."""
        tiling, w, size = self._tiling, self._w, self._tiling.step_size

        def unrolled(first: Expr, count: int) -> None:
            a_at, passed = let(offset + first * stride), let((done + first) * size)
            if tiling.lookahead:
                parts = tiling.fetching_tiles
                ahead = let(self._ahead + tirx.truncdiv(index(passed), index(parts)))
                line = LINE_BYTES // ITEM_BYTES[w.dtype]
                for at in range(0, ceil_div(count * size, parts), line):
                    w.prefetch(ahead + at, locality=2)
            for n in range(count):
                cursors = [(a, at + a_at + n * stride) for a, at in rows]
                self._multiply(cursors, self._start + passed + n * size)

        each_run(length, evenly(length, tiling.unroll), unrolled)

    def _multiply(self, rows: Sequence[Cursor], w_at: Expr) -> None:
        """Emit one step."""
        vectors = [let(self._w.load(w_at + at)) for at in range(0, self._width, self._w.lanes)]
        add_outer_product(self.registers, (a.scalar(at) for a, at in rows), vectors)
