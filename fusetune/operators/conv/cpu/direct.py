"""Direct convolution, as a GEMM whose rows are read from x in place.

A band of pixels and a block of weights stay in L2 while their tiles are summed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller, mul

from fusetune.arrays import round_up
from fusetune.operators.conv.cpu.output import Output
from fusetune.operators.conv.cpu.staging import Input, unravel, unravel_run
from fusetune.operators.conv.cpu.tile import Sums, each_band, each_panel, own_blocks
from fusetune.operators.conv.cpu.tiling import Tiling
from fusetune.sizes import least, symbols_of
from fusetune.spaces.codegen.vector import Expr, Memory, below, branch, choose, let, loop, opaque
from fusetune.workloads.graph.layout import Runs, address, merged

_PREFETCH_DEPTH = 32  # in a shallower block, the tile is done before a prefetch of y would arrive

Summing = Callable[[Tiling, Memory, Expr, int, int, Expr], Sums]


def direct(
    tiling: Tiling, source: Input, w: Memory, output: Output, thread: Expr, summing: Summing = Sums
) -> None:
    """Emit one thread's share of the convolution. `summing` starts each tile's sums."""
    conv, (image_stride, *strides, channel_stride) = source.conv, source.strides

    def along_axes(extents: tuple[int, ...], steps: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(n, step * stride) for n, step, stride in zip(extents, steps, strides, strict=True)]

    pixels = merged([(conv.batch, image_stride), *along_axes(conv.out_size, conv.stride)])
    steps = tiling.steps(tuple(along_axes(conv.kernel, conv.dilation)), channel_stride)

    if any(conv.padding):
        zeros = Memory.zeros(tiling.chunk, tiling.lanes)

    def row_of_tiles(block: Expr, in_block: Expr, turn: Expr, first: Expr, height: int) -> None:
        group, out_block = block // tiling.out_blocks, block % tiling.out_blocks
        if conv.groups == 1:
            group, out_block = 0, block
        channel = group * conv.group_inputs + in_block * tiling.chunk
        if any(conv.padding):
            add = _padded_rows(tiling, source, zeros, first, height, channel)
        else:
            starts = _row_starts(tiling, pixels, first, height, channel * channel_stride)
            add = methodcaller("add", [(source.x, start) for start in starts], steps)
        first_panel = let((block * tiling.in_blocks + in_block) * tiling.block_panels)

        def tile(place: Expr, width: int) -> None:
            panel = out_block * tiling.block_panels + place
            column = let(group * conv.group_outputs + panel * tiling.columns)
            if tiling.depth >= _PREFETCH_DEPTH:
                output.prefetch(first, height, column, width)
            add(sums := summing(tiling, w, first_panel + place, height, width, turn))
            _write_back(tiling, output, in_block, sums.registers, first, height, column, width)

        each_panel(tiling, out_block, tile)

    with (
        each_band(tiling, thread) as band,
        loop(*own_blocks(tiling, thread)) as block,
        loop(0, tiling.in_blocks) as in_block,
    ):
        band.each_row_of_tiles(partial(row_of_tiles, block, in_block))


def _padded_rows(
    tiling: Tiling, source: Input, zeros: Memory, first: Expr, height: int, channel: Expr
) -> Callable[[Sums], None]:
    """Return a function that sums a tile, and points a row at `zeros` for a tap in the padding."""
    conv, windows = source.conv, []
    for image, *places in unravel_run(first, height, (conv.batch, *conv.out_size)):
        corner = [
            let(n * s - p) for n, s, p in zip(places, conv.stride, conv.padding, strict=False)
        ]
        windows.append((let(source.offset([image, *corner]) + channel), corner))

    def add(sums: Sums) -> None:
        with loop(0, conv.taps) as tap:
            shifts = [
                let(n * d) for n, d in zip(unravel(tap, conv.kernel), conv.dilation, strict=True)
            ]
            moved, rows = let(source.offset([0, *shifts])), []
            for start, corner in windows:
                inside = source.holds(
                    [at + shift for at, shift in zip(corner, shifts, strict=True)]
                )
                rows.append((source.x.either(inside, start + moved, zeros, tiling.chunk), 0))
            sums.add(rows, ((tiling.chunk, 1),), tap)

    return add


def _row_starts(tiling: Tiling, pixels: Runs, first: Expr, height: int, offset: Expr) -> list[Expr]:
    """Return where each of a tile's windows starts in x.

    If no tile crosses from one line to the next, the rows are a constant apart and share a
    register.
    """
    if len(pixels) > 1 and pixels[-1][0] % tiling.height != 0:
        extents, strides = zip(*pixels, strict=True)
        if symbols_of(extents) and least(extents[-1]) >= height > 2:
            return _across_one_end(pixels, first, height, offset)
        if symbols_of(extents[1:]):
            rows, strides = unravel_run(first, height, extents), tuple(map(opaque, strides))
            return [let(sum(map(mul, places, strides)) + offset) for places in rows]
        return [let(address(pixels, let(first + row)) + offset) for row in range(height)]
    start = let(address(pixels, first) + offset)
    return [start + address(pixels[-1:], row) for row in range(height)]


def _across_one_end(pixels: Runs, first: Expr, height: int, offset: Expr) -> list[Expr]:
    """Do as `_row_starts` does, for a tile on two lines at most. Only its end rows are divided."""
    (extents, strides), last = zip(*pixels, strict=True), height - 1
    ends = [unravel(let(first + row), extents) for row in (0, last)]
    head, tail = (opaque(sum(map(mul, places, strides)) + offset) for places in ends)
    on_first_line, step = opaque(extents[-1] - ends[0][-1]), strides[-1]
    bases = (choose(below(row, on_first_line), head, tail - last * step) for row in range(height))
    return [opaque(base + row * step) for row, base in enumerate(bases)]


def _write_back(
    tiling: Tiling,
    output: Output,
    in_block: Expr,
    sums: Memory,
    first: Expr,
    height: int,
    column: Expr,
    width: int,
) -> None:
    """Add what earlier blocks of inputs left in y, and apply the epilogue after the last."""
    held = output.unfinished or output.y

    def add_earlier() -> None:
        for row in range(height):
            for at in range(0, width, sums.lanes):
                own = row * round_up(width, sums.lanes) + at
                earlier = held.load((first + row) * output.pitch + column + at, width - at)
                sums.store(own, sums.load(own) + earlier)

    place, partial_sums = (sums, first, height, column, width), Output(held, output.pitch)
    branch(in_block > 0, add_earlier)
    branch(
        (held is output.y and len(output.epilogue.terms) == 1) or in_block >= tiling.in_blocks - 1,
        partial(output.write_tile, *place),
        partial(partial_sums.write_tile, *place),
    )
