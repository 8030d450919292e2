"""Match a group of a model's operators to one convolution with an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.sizes import symbols_of
from fusetune.workloads.graph.kernels import Place, Step
from fusetune.workloads.graph.layout import Inexpressible, Layout, stride_of
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.patterns import behind_views, channel_epilogue, sole_anchor


def match_conv(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    """Match one convolution, with views before it, and an epilogue and a transpose after it."""
    if not (node := sole_anchor(group)) or not (node.op.startswith("conv") and node.numbers):
        return None
    conv = _convolution(graph, node, group[-1].dtype)
    if symbols_of(conv) and not conv.takes_its_ranges(on_gpu):
        return None
    (x_source, x), (w_source, w) = (behind_views(graph, group, name) for name in node.inputs)
    y, epilogue, reads = channel_epilogue(graph, group, node)
    if on_gpu:  # its kernels need dense, aligned arrays
        suits = (
            x.is_dense and y.is_dense and not any([x.offset, w.offset, *(p.offset for p in reads)])
        )
        suits &= conv.dtype != "uint8" and not node.zero_point
    else:  # the CPU's take only weights that were packed ahead of time
        suits = w_source.kind is Kind.CONSTANT and None not in map(stride_of, x.axes)
        suits &= y.is_dense or y == FusedConv.of(replace(conv, layout="nchw")).y
    fused = FusedConv(conv, Layout(x.axes), y, epilogue, node.zero_point)
    if fused.tuned_as.problems() or not (suits and w.is_dense):
        raise Inexpressible
    if w_source.dtype != conv.inputs[1].dtype:
        raise Inexpressible
    reads = (Place(x_source.name, x.offset), Place(w_source.name, w.offset), *reads)
    return Step(fused, reads, tuple(each.name for each in group))


def _convolution(graph: Graph, node: Node, y_dtype: str) -> Conv:
    (batch, *size, inputs), (outputs, *kernel, _) = (graph.nodes[n].shape for n in node.inputs)
    numbers, rank = tuple(map(int, node.numbers)), len(size)
    groups, stride, dilation = numbers[0], numbers[1 : 1 + rank], numbers[1 + rank : 1 + 2 * rank]
    window = tuple(kernel), stride, numbers[1 + 2 * rank :], dilation
    dtype = graph.nodes[node.inputs[0]].dtype
    conv = Conv(batch, tuple(size), inputs, outputs, *window, groups, dtype)
    return conv if y_dtype == dtype else replace(conv, out_dtype=y_dtype)
