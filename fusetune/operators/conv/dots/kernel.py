"""Generate a direct convolution whose tiles are summed by a dot-product instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.conv.cpu.direct import direct
from fusetune.operators.conv.cpu.kernel import writing
from fusetune.operators.conv.cpu.staging import Input, stage, strides_of
from fusetune.operators.conv.cpu.tile import Cursor, Sums
from fusetune.operators.conv.dots.tiling import DotTiling
from fusetune.operators.conv.dots.weights import DotWeights, as_stored
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.spaces.codegen.dots import add_dot, broadcast_a, declare, load_b
from fusetune.spaces.codegen.vector import Expr, Memory, each_thread, function, let, splat
from fusetune.spaces.family import Program

# What takes an 8-bit x to the range of the instruction's type. It wraps around to that.
_SHIFTS = {("int8", "uint8"): 128, ("uint8", "int8"): -128}


def dot_program(kernel: Conv | FusedConv, tiling: DotTiling, target: CpuTarget) -> Program:
    """Build `conv2d(x, packed_w, [operands], y)`, and for a spec also `pack_b(w, packed_w)`."""
    fused, weights, dot = FusedConv.of(kernel), DotWeights(tiling), tiling.dot
    first, _, *others = kernel.arguments
    with function(kernel.function) as builder:
        arguments = [first, weights.argument, *others]
        x, w, *operands, y = Memory.parameters(arguments, "float32", tiling.lanes)
        declare(dot)
        source, zero = _readable(tiling, fused, x)
        with (
            writing(fused, tiling, target, operands, y, dot) as output,
            each_thread(tiling.threads) as thread,
        ):
            direct(tiling, source, w, output, thread, partial(_DotSums, zero))
    functions = {kernel.function: builder.get()}
    if isinstance(kernel, Conv):  # a model's weights are packed as it is built
        functions["pack_b"] = weights.pack_function()
    return Program(tvm.IRModule(functions), "tirx", weights.argument, weights.pack, dot.extensions)


def _readable(tiling: DotTiling, fused: FusedConv, x: Memory) -> tuple[Input, int]:
    """Return x, or emit a copy that the instruction can read. Also return what stands for zero."""
    conv, held, strides = tiling.conv, tiling.dot.a_dtype, strides_of(fused.x)
    shift = -fused.zero_point if held == "int16" else _SHIFTS.get((conv.dtype, held), 0)
    x = as_stored(x) if held == conv.dtype else replace(x, sum_dtype=held)
    source, zero = Input(x, strides, conv, shift), fused.zero_point + shift
    joins_taps = tiling.run > conv.group_inputs
    has_gaps = strides[-1] != 1 or (joins_taps and strides[-2] != conv.in_channels)
    if any(conv.padding) or held != conv.dtype or has_gaps or tiling.overrun:
        source = stage(source, tiling.threads, any(conv.padding), zero, tiling.overrun)
    return source, zero


class _DotSums(Sums):
    """A tile's sums, for an x in which `zero` stands for zero."""

    _tiling: DotTiling

    def __init__(
        self, zero: int, tiling: Any, w: Memory, panel: Expr, height: int, width: int, turn: Expr
    ) -> None:
        self._zero = zero
        super().__init__(tiling, w, panel, height, width, turn)

    def _initial(self, height: int) -> Memory:
        """Start each sum at minus the zero point times its weights' total."""
        lanes, dtype = self._tiling.lanes, self._tiling.dot.sum_dtype
        vectors = ceil_div(self._width, lanes)
        sums = Memory.stack(height * vectors * lanes, dtype, lanes)
        for vector in range(vectors):
            start = splat(-self._zero, dtype, lanes)
            if self._zero:
                head = replace(as_stored(self._w), lanes=4 * lanes)
                totals = head.load(self._start + 4 * lanes * vector)
                start = let(start * tirx.reinterpret(f"int32x{lanes}", totals))
            for row in range(height):
                sums.store((row * vectors + vector) * lanes, start)
        return replace(sums, sum_dtype="float32")

    def _run(
        self, rows: Sequence[Cursor], length: int, stride: int, done: Expr, offset: Expr
    ) -> None:
        tiling = self._tiling
        if tiling.conv.is_integer or not tiling.overrun:
            super()._run(rows, length, stride, done, offset)
            return
        # The value past the run is masked, since zero times an infinity would be NaN.
        if last := length - 1:
            super()._run(rows, last, stride, done, offset)
        cursors = [(a, at + offset + last * stride) for a, at in rows]
        self._multiply(cursors, self._start + (done + last) * tiling.step_size, 0xFFFF)

    def _multiply(self, rows: Sequence[Cursor], w_at: Expr, mask: int = 0) -> None:
        dot, lanes, sums = self._tiling.dot, self._tiling.lanes, as_stored(self.registers)
        w_at, starts = w_at + self._tiling.head_size, range(0, self._width, lanes)
        vectors = [let(load_b(dot, self._w, w_at + column * dot.steps)) for column in starts]
        for row, (x, x_at) in enumerate(rows):
            a = broadcast_a(dot, x, x_at)
            a = let(a & splat(mask, "int32", lanes) if mask else a)
            for place, b in enumerate(vectors):
                at = (row * len(vectors) + place) * lanes
                sums.store(at, add_dot(dot, sums.load(at), a, b, lanes))
