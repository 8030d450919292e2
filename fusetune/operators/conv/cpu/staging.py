"""Copy x to channels last with its padding, and y from channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import and_

from tvm import tirx

from fusetune.arrays import numpy_dtype
from fusetune.operators.conv.cpu.output import Output
from fusetune.operators.conv.workload import Conv
from fusetune.sizes import symbols_of
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    divided,
    each_run,
    each_thread,
    index,
    let,
    loop,
    opaque,
    share,
    splat,
    transpose,
)
from fusetune.workloads.graph.layout import Layout, Shape, stride_of

_MOST_INTERLEAVED = 4  # so few planes are shuffled together, with no whole transpose


@dataclass(frozen=True)
class Input:
    """The array that a kernel reads, and the convolution that is left to do on it."""

    x: Memory
    strides: Shape  # of the batch, each axis and the channels
    conv: Conv
    shift: int = 0  # is added to each value of x as it is loaded

    def load(self, at: Expr, valid: Expr) -> Expr:
        x, vector = self.x, self.x.load(at, valid)
        return vector + splat(self.shift, x.sum_dtype, x.lanes) if self.shift else vector

    def offset(self, places: Sequence[Expr]) -> Expr:
        """Return the offset of a place in the batch and along the first axes."""
        return sum(at * stride for at, stride in zip(places, self.strides, strict=False))

    def holds(self, places: Sequence[Expr]) -> Expr:
        """Return whether a place along the first axes lies within x, and not in its padding."""
        pairs = zip(map(index, places), self.conv.size, strict=False)
        return reduce(and_, ((at >= 0) & (at < index(size)) for at, size in pairs))


def strides_of(layout: Layout) -> Shape:
    return tuple(stride_of(runs) or 0 for runs in layout.axes)


def unravel(number: Expr, shape: Shape) -> list[Expr]:
    """Return the indices of the element that has this number in an array of `shape`."""
    places = []
    for extent in reversed(shape[1:]):
        if symbols_of(shape[1:]) and extent != 1:
            quotient = opaque(divided(number, opaque(extent)))
            places.append(opaque(number - quotient * extent))
            number = quotient
            continue
        places.append(let(number % extent) if extent != 1 else 0)
        number = let(number // extent) if extent != 1 else number
    return [number if shape[0] != 1 else 0, *reversed(places)]


def unravel_run(first: Expr, count: int, shape: Shape) -> Iterator[list[Expr]]:
    """Yield the indices of `count` elements from number `first` on.

    To divide by a size that varies is slow, so the later ones are then found by counting.
    """
    if not symbols_of(shape[1:]):
        yield from (unravel(let(first + n), shape) for n in range(count))
        return
    yield (places := unravel(let(first), shape))
    extents = [*map(opaque, shape)]
    for _ in range(count - 1):
        places, carry = [*places], index(1)
        for axis in reversed(range(len(shape))):
            place = places[axis] + carry
            wraps = tirx.const(False) if axis == 0 else place >= index(extents[axis])
            places[axis] = opaque(tirx.Select(wraps, index(0), place))
            carry = wraps.astype("int64")
        yield places


def _filling(memory: Memory) -> Memory:
    """View an array with as many lanes as fill a register."""
    return replace(memory, lanes=memory.lanes * 4 // numpy_dtype(memory.sum_dtype).itemsize)


def stage(source: Input, threads: int, pads: bool, zero: int = 0, spare: int = 0) -> Input:
    """Emit a copy of x that is dense and channels last, in the type that x is loaded as.

    If it `pads`, the padding holds `zero`. `spare` more elements after the copy may be read.
    """
    conv, lanes, dtype = source.conv, source.x.lanes, source.x.sum_dtype
    size = conv.padded_size if pads else conv.size
    before = conv.padding[: conv.rank] if pads else (0,) * conv.rank
    shape = (conv.batch, *size, conv.in_channels)
    copy, line_size = (
        Memory.scratch(opaque(math.prod(shape) + spare), dtype, lanes),
        math.prod(shape[-2:]),
    )

    def clear(start: Expr, length: int) -> None:
        wide = _filling(copy)
        zeros = splat(zero, dtype, wide.lanes)
        each_run(length, wide.lanes, lambda at, valid: wide.store(start + at, zeros, valid))

    clear(math.prod(shape), spare)
    with (
        each_thread(threads) as thread,
        loop(*share(opaque(math.prod(shape[:-2])), threads, thread)) as line,
    ):
        image, *padded = unravel(line, shape[:-2])
        places = [at - zeros for at, zeros in zip(padded, before, strict=False)]
        start = let(line * line_size)

        def copy_line() -> None:
            left, length = before[-1] * conv.in_channels, conv.size[-1] * conv.in_channels
            clear(start, left)
            _copy_line(source, let(source.offset([image, *places])), copy, let(start + left))
            clear(start + left + length, line_size - left - length)

        is_inside = size[:-1] == conv.size[:-1] or source.holds(places)
        branch(is_inside, copy_line, partial(clear, start, line_size))
    left_to_do = replace(conv, size=size, padding=(0, 0) * conv.rank) if pads else conv
    return Input(copy, strides_of(Layout.dense(shape)), left_to_do)


def _copy_line(source: Input, origin: Expr, copy: Memory, start: Expr) -> None:
    x, (pixel_stride, channel_stride) = source.x, source.strides[-2:]
    pixels, channels = source.conv.size[-1], source.conv.in_channels
    if channel_stride == 1:
        runs, length = (1, pixels * channels) if pixel_stride == channels else (pixels, channels)
        wide, store_wide = replace(source, x=_filling(x)), _filling(copy).store
        with loop(0, runs) as run:
            here, there = let(origin + run * pixel_stride), let(start + run * length)
            each_run(
                length,
                wide.x.lanes,
                lambda at, n: store_wide(there + at, wide.load(here + at, n), n),
            )
    elif pixel_stride == 1 and channels <= _MOST_INTERLEAVED and x.sum_dtype != "float32":

        def interleave(pixel: Expr, count: int) -> None:
            starts = (origin + n * channel_stride + pixel for n in range(channels))
            planes = [let(source.load(at, count)) for at in starts]
            order = [n * x.lanes + at for at in range(x.lanes) for n in range(channels)]
            whole, values = replace(copy, lanes=len(order)), tirx.Shuffle(planes, order)
            whole.store(start + pixel * channels, values, count * channels)

        each_run(pixels, x.lanes, interleave)
    elif pixel_stride == 1:

        def store(pixel: Expr, channel: Expr, vector: Expr, valid: int) -> None:
            copy.store(start + pixel * channels + channel, vector, valid)

        _transposed(source, origin, channel_stride, (channels, pixels), store)
    else:
        with loop(0, pixels) as pixel, loop(0, channels) as channel:
            value = source.load(origin + pixel * pixel_stride + channel * channel_stride, 1)
            copy.store(start + pixel * channels + channel, value, 1)


def write_channels_first(conv: Conv, sums: Memory, output: Output, threads: int) -> None:
    """Emit the copy of channels-last sums to `output`, which has a row for each image's channel."""
    pixels, channels = math.prod(conv.out_size), conv.out_channels
    lanes, whole = sums.lanes, channels // sums.lanes

    def strip(image: Expr, first: Expr, count: int) -> None:
        def store(channel: Expr, pixel: Expr, vector: Expr, valid: int) -> None:
            output.row(let(image * channels + first + channel))(pixel, vector, valid)

        _transposed(sums, let(image * pixels * channels + first), channels, (pixels, count), store)

    if whole:
        with each_thread(threads) as thread, loop(*share(conv.batch * whole, threads, thread)) as n:
            strip(n // whole, n % whole * lanes, lanes)
    if channels % lanes:
        with loop(0, conv.batch) as image:
            strip(image, whole * lanes, channels % lanes)


def _transposed(
    source: Input | Memory,
    start: Expr,
    pitch: int,
    shape: Shape,
    store: Callable[[Expr, Expr, Expr, int], None],
) -> None:
    """Emit `store(column, first row, vector, valid lanes)` for the columns of a matrix."""
    memory = source.x if isinstance(source, Input) else source
    lanes = memory.lanes

    def square(column: Expr, width: Expr, row: Expr, height: Expr) -> None:
        if not isinstance(height, int):  # the rest of a length that varies
            with loop(0, height) as n:
                square(column, width, row + n, 1)
            return
        corner = let(start + row * pitch + column)
        rows = [let(source.load(corner + n * pitch, width)) for n in range(height)]
        turned = Memory.stack(lanes * lanes, memory.sum_dtype, lanes)
        columns = transpose([*rows, *rows[:1] * (lanes - height)])
        for n, vector in enumerate(columns[:width] if isinstance(width, int) else columns):
            turned.store(n * lanes, vector)
        with loop(0, width) as n:
            store(column + n, row, turned.load(n * lanes), height)

    each_run(shape[1], lanes, lambda at, n: each_run(shape[0], lanes, partial(square, at, n)))
