"""The loops and the register tile that the direct and Winograd kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from fusetune.arrays import ceil_div
from fusetune.operators.conv.cpu.tiling import Tiling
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


def sum_tile(
    tiling: Tiling,
    a: Memory,
    rows: Sequence[Expr],
    steps: Runs,
    w: Memory,
    panel_start: Expr,
    width: int,
    turn: Expr,
) -> Memory:
    """Emit one tile's sum of outer products, and return its registers.

    Each of `rows` is where a row starts in `a`, and `steps` leads from there along the sum. With
    lookahead, the tile also fetches its share of the next block's panel, by its `turn` in the band.
    """
    lanes, columns, turns = tiling.lanes, tiling.columns, tiling.band_tiles
    sums = zeroed(len(rows) * ceil_div(width, lanes), "float32", lanes)
    ahead = let(panel_start + tiling.block_size + turn * ceil_div(tiling.depth * columns, turns))

    def unrolled(offset: Expr, stride: int, first_step: Expr, start: Expr, count: int) -> None:
        a_at, step = let(offset + start * stride), let(first_step + start)
        w_at = let(panel_start + step * columns)
        if tiling.lookahead:
            fetched = let(ahead + tirx.truncdiv(index(step * columns), index(turns)))
            for at in range(0, ceil_div(count * columns, turns), LINE):
                w.prefetch(fetched + at, locality=2)
        for n in range(count):
            vectors = [let(w.load(w_at + (n * columns + at))) for at in range(0, width, lanes)]
            add_outer_product(sums, (a.scalar(row + a_at + n * stride) for row in rows), vectors)

    def along(runs: Runs, offset: Expr, step: Expr) -> None:
        (extent, stride), *inner = runs
        if not inner:
            each_run(extent, tiling.unroll, partial(unrolled, offset, stride, step * extent))
            return
        with loop(0, extent) as place:
            along(tuple(inner), offset + place * stride, step * extent + place)

    along(steps or ((1, 1),), 0, 0)
    return sums
