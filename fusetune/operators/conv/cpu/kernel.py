"""Put a convolution's function together: stage x, run the algorithm on threads, and write y."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tvm

from fusetune.devices.target import CpuTarget
from fusetune.operators.conv.cpu.depthwise import MOST_PADDING, depthwise
from fusetune.operators.conv.cpu.direct import direct
from fusetune.operators.conv.cpu.output import BARE, Output
from fusetune.operators.conv.cpu.staging import Input, stage, strides_of, write_channels_first
from fusetune.operators.conv.cpu.tiling import DEPTHWISE, DIRECT, Tiling
from fusetune.operators.conv.cpu.weights import Weights
from fusetune.operators.conv.cpu.winograd import winograd
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.spaces.codegen.vector import Memory, each_thread, function, opaque
from fusetune.spaces.dots import Dot
from fusetune.spaces.family import Program
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.layout import Inexpressible


def conv_program(kernel: Conv | FusedConv, tiling: Tiling, target: CpuTarget) -> Program:
    """Build `conv2d(x, packed_w, [operands], y)`, and for a spec also `pack_b(w, packed_w)`."""
    fused, weights, conv, lanes = FusedConv.of(kernel), Weights(tiling), tiling.conv, tiling.lanes
    first, _, *others = kernel.arguments
    algorithm = {DIRECT: direct, DEPTHWISE: depthwise}.get(tiling.algorithm, winograd)
    with function(kernel.function) as builder:
        x, w, *operands, y = Memory.parameters([first, weights.argument, *others], "float32", lanes)
        source = _readable(tiling, Input(x, strides_of(fused.x), conv, -fused.zero_point))
        with (
            writing(fused, tiling, target, operands, y) as output,
            each_thread(tiling.threads) as thread,
        ):
            algorithm(tiling, source, w, output, thread)
    functions = {kernel.function: builder.get()}
    if isinstance(kernel, Conv):  # a model's weights are packed as it is built
        functions["pack_b"] = weights.pack_function()
    return Program(tvm.IRModule(functions), "tirx", weights.argument, weights.pack)


@contextlib.contextmanager
def writing(
    fused: FusedConv,
    tiling: Tiling,
    target: CpuTarget,
    operands: Sequence[Memory],
    y: Memory,
    dot: Dot | None = None,
) -> Iterator[Output]:
    """Yield where an algorithm writes its sums. Then transpose them, if y is channels first."""
    conv, lanes, by_channel = tiling.conv, tiling.lanes, _by_channel(fused)
    aligned = tiling.algorithm != DIRECT or conv.groups == 1 or conv.group_outputs % lanes == 0
    on_x86 = target.unit.machine == "x86_64"
    output = Output(y, conv.out_channels, fused.epilogue, operands, aligned, None, on_x86, dot)
    if not fused.y.is_dense:
        scratch = Memory.scratch(opaque(conv.output.size), "float32", lanes)
        output = Output(scratch, output.pitch) if by_channel else replace(output, y=scratch)
    if output.y.dtype != "float32" and tiling.algorithm == DIRECT and tiling.in_blocks > 1:
        output = replace(
            output, unfinished=Memory.scratch(opaque(conv.output.size), "float32", lanes)
        )
    yield output
    if not fused.y.is_dense:
        turned = Output(y, math.prod(conv.out_size), by_channel or BARE, operands, on_x86=on_x86)
        write_channels_first(conv, output.y, turned, tiling.threads)


def _readable(tiling: Tiling, source: Input) -> Input:
    """Return x as it is if the algorithm can read it well, or else emit a copy that it can."""
    conv, is_planar = source.conv, source.strides[-1] != 1
    if tiling.algorithm == DIRECT:  # it takes any strides, but many planes would thrash L1
        pads = any(conv.padding) and (is_planar or not tiling.pads_by_pointer)
        copies = conv.dtype != "float32" or (is_planar and conv.in_channels >= tiling.lanes)
    else:
        pads, copies = max(conv.padding[conv.rank - 1 :: conv.rank]) > MOST_PADDING, is_planar
    return stage(source, tiling.threads, pads) if pads or copies else source


def _by_channel(fused: FusedConv) -> Formula | None:
    """Return the epilogue over rows that are each one channel of one image, if that suits it.

    It does if an operand is laid out as a channels-first y is.
    """
    conv, operands = fused.conv, fused.epilogue.operands
    images = (conv.batch, math.prod(conv.out_size), conv.out_channels)

    def turned(operand: Operand) -> Operand:
        layout = operand.layout.reshape(images).permute((0, 2, 1))
        return replace(operand, layout=layout.reshape((conv.batch * conv.out_channels, images[1])))

    with contextlib.suppress(Inexpressible):
        if not fused.y.is_dense and any(each.layout == fused.y for each in operands):
            return replace(fused.epilogue, operands=tuple(map(turned, operands)))
    return None
