"""Depthwise convolution, in which each lane of a vector sums over its own channel.

It also takes groups so small that several fit in a vector. A shuffle then gives each lane one of
its group's inputs at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tvm import tirx

from fusetune.arrays import ceil_div
from fusetune.operators.conv.cpu.output import Output
from fusetune.operators.conv.cpu.staging import Input, unravel
from fusetune.operators.conv.cpu.tiling import Tiling
from fusetune.sizes import is_varying
from fusetune.spaces.codegen.registers import zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    index,
    larger,
    let,
    loop,
    opaque,
    share,
    smaller,
)

MOST_PADDING = 8  # the tiles that touch the padding each have their own code
_MOST_UNROLLED_TAPS = 9  # LLVM unrolls so small a window itself, but only if the sizes are fixed


def depthwise(tiling: Tiling, source: Input, w: Memory, output: Output, thread: Expr) -> None:
    """Emit one thread's share of the convolution, one line of y at a time."""
    conv, lanes, (line_parts, channel_parts) = source.conv, tiling.lanes, tiling.split
    lines, (whole, rest) = (conv.batch, *conv.out_size[:-1]), divmod(conv.out_channels, lanes)
    first, end = share(ceil_div(conv.out_channels, lanes), channel_parts, thread % channel_parts)

    def all_channels(
        line: Expr, places: list[Expr], left: Expr, count: int, checks: bool = False
    ) -> None:
        tile = partial(_tile, source, w, output, line, places, left, count, checks)
        if whole:
            with loop(first, smaller(end, whole)) as vector:
                tile(vector, lanes)
        if rest:
            branch(end > whole, partial(tile, whole, rest))

    with loop(*share(opaque(math.prod(lines)), line_parts, thread // channel_parts)) as line:
        each_tile = _each_tile_of_any_width if is_varying(conv.size[-1]) else _each_tile
        each_tile(source, tiling.height, partial(all_channels, line, unravel(line, lines)))


def _each_tile(source: Input, size: int, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(first pixel, count)` along a line. Tiles clear of the padding are in a loop."""
    conv = source.conv
    width, stride, before = conv.out_size[-1], conv.stride[-1], conv.padding[conv.rank - 1]
    last_inside = (conv.size[-1] + before - conv.reach[-1]) // stride
    tiles = ceil_div(width, size)
    first = min(tiles, ceil_div(ceil_div(before, stride), size))
    end = max(first, min(last_inside + 1, width) // size)
    for tile in range(first):
        body(tile * size, min(size, width - tile * size))
    if end > first:
        with loop(first, end) as tile:
            body(let(tile * size), size)
    for tile in range(end, tiles):
        body(tile * size, min(size, width - tile * size))


def _each_tile_of_any_width(
    source: Input, size: int, body: Callable[[Expr, int, bool], None]
) -> None:
    """Emit `body(first pixel, count, whether it may reach beyond x)` along a line that varies."""
    conv = source.conv
    span = (size - 1) * conv.stride[-1] + conv.reach[-1]
    with loop(0, (conv.out_size[-1] + size - 1) // size) as tile:
        left = opaque(index(tile * size))
        leftmost = left * conv.stride[-1] - conv.padding[conv.rank - 1]
        is_inside = (leftmost >= 0) & (leftmost + span <= index(conv.size[-1]))
        branch(
            opaque(is_inside.astype("int64")) > 0,
            partial(body, left, size, False),
            partial(body, left, size, True),
        )


def _tile(
    source: Input,
    w: Memory,
    output: Output,
    line: Expr,
    places: list[Expr],
    left: Expr,
    count: int,
    checks: bool,
    vector: Expr,
    valid: int,
) -> None:
    """Emit `count` pixels from `left` on, in the line at `places`, for one vector of channels.

    If it `checks`, each call finds which of its columns lie within x, and which pixels within y.
    """
    conv, lanes = source.conv, w.lanes
    inputs, outputs, taps = conv.group_inputs, conv.group_outputs, conv.kernel[-1]
    sums, leftmost = zeroed(count, "float32", lanes), left * conv.stride[-1]
    leftmost -= conv.padding[conv.rank - 1]
    uses: dict[int, list[tuple[int, int]]] = {}  # the pixels and taps that read each column of x
    for pixel in range(count):
        for tap in range(taps):
            column = pixel * conv.stride[-1] + tap * conv.dilation[-1]
            if not isinstance(left, int) or 0 <= leftmost + column < conv.size[-1]:
                uses.setdefault(column, []).append((pixel, tap))

    def add_column(x_at: Expr, channel: int, weights: list[Expr], column: int) -> None:
        picks = [lane // outputs * inputs + channel for lane in range(lanes)]
        x = source.load(x_at + column * source.strides[-2], valid // outputs * inputs)
        x = let(tirx.Shuffle([x], picks) if outputs > 1 else x)
        for pixel, tap in uses[column]:
            sums.store(pixel * lanes, x * weights[tap] + sums.load(pixel * lanes))

    def is_within(column: int) -> Expr:
        is_before_end = below(leftmost + column, conv.size[-1])
        may_be_padding = column < conv.padding[conv.rank - 1]
        return is_before_end & (leftmost + column >= 0) if may_be_padding else is_before_end

    def window_line(x_at: Expr, number: Expr) -> None:
        for channel in range(inputs):
            w_at = let((number * inputs + channel) * (taps * lanes))
            weights = [let(w.load(w_at + tap * lanes)) for tap in range(taps)]
            for column in sorted(uses):
                add = partial(add_column, x_at, channel, weights, column)
                branch(is_within(column) if checks else True, add)

    def along(axis: int, x_at: Expr, number: Expr) -> None:
        """Loop over the taps of one of the outer axes that lie within x."""
        if axis == conv.rank - 1:
            window_line(let(x_at), number)
            return
        start, step = places[1 + axis] * conv.stride[axis] - conv.padding[axis], conv.dilation[axis]
        first, end = 0, conv.kernel[axis]
        if any(conv.padding[axis :: conv.rank]):
            first = let(larger(0, (step - 1 - start) // step))
            end = let(larger(first, smaller(end, (conv.size[axis] - start + step - 1) // step)))

        def take(tap: Expr) -> None:
            offset = (start + tap * step) * source.strides[1 + axis]
            along(axis + 1, x_at + offset, number * conv.kernel[axis] + tap)

        if is_varying(conv.pixels) and conv.taps <= _MOST_UNROLLED_TAPS:
            for tap in range(conv.kernel[axis]):
                branch(below(first, tap + 1), partial(branch, below(tap, end), partial(take, tap)))
            return
        with loop(first, end) as tap:
            take(tap)

    origin = places[0] * source.strides[0] + leftmost * source.strides[-2]
    along(0, origin + vector * (lanes // outputs * inputs), vector)
    kept = opaque(smaller(count, conv.out_size[-1] - left)) if checks else count
    first = let(line * conv.out_size[-1] + left)
    output.write_tile(sums, first, count, let(vector * lanes), valid, kept)
