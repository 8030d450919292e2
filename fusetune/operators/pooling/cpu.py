"""Generate a pooling kernel, which takes a few vectors of channels over one window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tvm

from fusetune.devices.target import CpuTarget
from fusetune.operators.conv.cpu.output import BARE, Output
from fusetune.operators.conv.cpu.staging import strides_of, unravel
from fusetune.operators.pooling.kernel import Pool
from fusetune.sizes import most, symbols_of
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_run,
    each_thread,
    function,
    index,
    larger,
    let,
    loop,
    opaque,
    share,
    smaller,
    splat,
)
from fusetune.workloads.graph.layout import Layout, Shape
from fusetune.workloads.graph.nodes import BYTES

_VECTORS = 4
_ELEMENTS_PER_THREAD = 16384  # with fewer, waking a thread costs more than it saves


def pool_module(pool: Pool, target: CpuTarget) -> Any:
    lanes, pixels, channels = target.unit.lanes, math.prod(pool.y[:-1]), pool.y[-1]
    shares = pixels, math.prod(pool.x) // _ELEMENTS_PER_THREAD  # each bounds the threads
    threads = max(1, min(target.threads, *map(most, shares)))
    dtype, on_x86 = "float32", target.unit.machine == "x86_64"
    if pool.dtype in BYTES and pool.epilogue == BARE and not pool.averages:
        dtype, lanes = pool.dtype, 4 * lanes  # bytes are compared as they are
    with function(pool.function) as builder:
        x, *operands, y = Memory.parameters(pool.arguments, dtype, lanes)
        output = Output(y, channels, pool.epilogue, operands, on_x86=on_x86)

        def on(count: int) -> None:
            with each_thread(count) as thread:
                _each_pixel(pool.y[:-1], share(opaque(pixels), count, thread), all_channels)

        def all_channels(pixel: Expr, places: list[Expr]) -> None:
            each_run(channels, _VECTORS * lanes, partial(_window, pool, x, output, pixel, places))

        branch(threads == 1 or below(smaller(*shares), 2), partial(on, 1), partial(on, threads))
    return tvm.IRModule({pool.function: builder.get()})


def _each_pixel(
    shape: Shape, span: tuple[Expr, Expr], body: Callable[[Expr, list[Expr]], None]
) -> None:
    """Emit `body(number, indices)` for a span of pixels. If they vary, it divides once a line."""
    if not symbols_of(shape[1:]):
        with loop(*span) as pixel:
            body(pixel, unravel(let(pixel), shape))
        return
    first, end, width = (opaque(index(each)) for each in (*span, shape[-1]))
    with loop(opaque(first // width), opaque((end + width - 1) // width)) as line:
        places, start = unravel(let(line), shape[:-1]), let(line * width)
        with loop(larger(first - start, 0), smaller(end - start, width)) as column:
            body(let(start + column), [*places, column])


def _window(
    pool: Pool, x: Memory, output: Output, pixel: Expr, places: list[Expr], first: Expr, width: int
) -> None:
    """Emit one pixel of y, for `width` channels from `first` on."""
    lanes, rank, strides = x.lanes, len(pool.window), strides_of(Layout.dense(pool.x))
    functions, starts = Functions(x.sum_dtype, lanes), range(0, width, lanes)
    join = functions.add if pool.averages else functions.maximum
    totals, spans, count = Memory.stack(_VECTORS * lanes, x.sum_dtype, lanes), [], 1
    least = BYTES[x.dtype][0] if x.dtype in BYTES else -math.inf
    for at in starts:
        totals.store(at, functions.constant(0 if pool.averages else least))
    for axis, (window, size) in enumerate(zip(pool.window, pool.x[1:], strict=False)):
        start = let(places[1 + axis] * pool.stride[axis] - pool.padding[axis])
        spans.append((let(larger(start, 0)), let(smaller(start + window, size))))
        padded = smaller(window, size + pool.padding[rank + axis] - start)
        count *= padded if pool.counts_padding else spans[-1][1] - spans[-1][0]

    def along(axis: int, offset: Expr) -> None:
        if axis == rank:
            for at in starts:
                totals.store(at, join(totals.load(at), let(x.load(offset + at, width - at))))
            return
        with loop(*spans[axis]) as place:
            along(axis + 1, let(offset + place * strides[1 + axis]))

    along(0, places[0] * strides[0] + first)
    for at in starts if pool.averages else ():
        totals.store(at, totals.load(at) / splat(index(count).astype("float32"), "float32", lanes))
    output.write_tile(totals, pixel, 1, first, width)
