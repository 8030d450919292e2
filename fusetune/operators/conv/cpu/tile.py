"""The loops and the register tile that the direct and Winograd kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from fusetune.arrays import ceil_div
from fusetune.operators.conv.cpu.tiling import Tiling, evenly
from fusetune.spaces.codegen.registers import add_outer_product, zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_run,
    index,
    let,
    loop,
    share,
    smaller,
)
from fusetune.workloads.graph.layout import Runs

LINE = 16  # the float32 values in a cache line

Cursor = tuple[Memory, Expr]  # an array, and a place in it


@dataclass(frozen=True)
class Band:
    """The rows of tiles from `first` up to `end`, which pass over each block together."""

    tiling: Tiling
    first: Expr
    end: Expr

    def first_row(self, tile: Expr) -> Expr:
        tiling = self.tiling
        if tiling.tall_tiles == tiling.row_tiles:
            return let(tile * tiling.height)
        return let(tile * (tiling.height - 1) + smaller(tile, tiling.tall_tiles))

    def each_row_of_tiles(self, body: Callable[[Expr, Expr, int], None]) -> None:
        """Emit `body(turn, first row, height)` for each, where turns count from 0."""
        tiling = self.tiling
        with loop(self.first, self.end) as tile:
            emit = partial(body, tile - self.first, self.first_row(tile))
            is_tall = tiling.tall_tiles == tiling.row_tiles or tile < tiling.tall_tiles
            branch(is_tall, partial(emit, tiling.height), partial(emit, tiling.height - 1))


@contextmanager
def each_band(tiling: Tiling, thread: Expr) -> Iterator[Band]:
    """Emit the loop over one thread's bands."""
    first, end = share(tiling.row_tiles, tiling.split[0], thread // tiling.split[1])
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
        size = tiling.depth * tiling.columns
        self._start = let(panel * size)
        self._ahead = let(
            self._start + tiling.block_size + turn * ceil_div(size, tiling.band_tiles)
        )
        self.registers = zeroed(height * ceil_div(width, tiling.lanes), "float32", tiling.lanes)

    def add(self, rows: Sequence[Cursor], steps: Runs, done: Expr = 0, offset: Expr = 0) -> None:
        """Emit the outer products for `steps`, which lead on from each row's cursor plus `offset`.

        `done` counts the times that as many steps have been taken before.
        """
        (extent, stride), *inner = steps or ((1, 1),)
        if inner:
            with loop(0, extent) as place:
                self.add(rows, tuple(inner), done * extent + place, offset + place * stride)
            return

        def unrolled(first: Expr, count: int) -> None:
            tiling, w, columns = self._tiling, self._w, self._tiling.columns
            a_at, passed = let(offset + first * stride), let((done * extent + first) * columns)
            if tiling.lookahead:
                ahead = let(self._ahead + tirx.truncdiv(index(passed), index(tiling.band_tiles)))
                for at in range(0, ceil_div(count * columns, tiling.band_tiles), LINE):
                    w.prefetch(ahead + at, locality=2)
            for n in range(count):
                starts = range(n * columns, n * columns + self._width, tiling.lanes)
                vectors = [let(w.load(self._start + passed + at)) for at in starts]
                values = (a.scalar(at + a_at + n * stride) for a, at in rows)
                add_outer_product(self.registers, values, vectors)

        each_run(extent, evenly(extent, self._tiling.unroll), unrolled)
