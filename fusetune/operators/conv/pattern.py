"""Match a group of a model's operators to one convolution with an epilogue."""

from __future__ import annotations

from dataclasses import replace
from collections.abc import Sequence

from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.workloads.graph.kernels import Place, Step
from fusetune.workloads.graph.layout import Inexpressible, Layout, stride_of
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.patterns import FormulaBuilder, behind_views, inverse_moves

_MOST_EPILOGUE_TERMS = 32


def match_conv(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    """Match one convolution, with views before it, and elementwise operators and a transpose after."""
    anchors = [node for node in group if node.kind not in (Kind.VIEW, Kind.MAP)]
    if [node.kind for node in anchors] != [Kind.CONVOLUTION]:
        return None
    (node,), result = anchors, group[-1]
    conv = _convolution(graph, node)
    (x_source, x), (w_source, w) = (behind_views(graph, group, name) for name in node.inputs)
    back, reached = inverse_moves(group, node)
    if reached is not node or result.dtype != conv.dtype or not w.is_dense:
        raise Inexpressible
    moves = (*back, ("reshape", (conv.pixels, conv.out_channels)))
    y = Layout.dense(result.shape).after(moves)
    if on_gpu:
        suits = x.is_dense and y.is_dense and not (x.offset or w.offset)
    else:  # the CPU's kernels take only weights that were packed ahead of time
        suits = w_source.kind is Kind.CONSTANT and None not in map(stride_of, x.axes)
        suits &= y.is_dense or y == FusedConv.of(replace(conv, layout="nchw")).y
    if not suits:
        raise Inexpressible

    builder = FormulaBuilder(graph, group, y.shape)
    epilogue, reads = builder.finish(builder.value(result.name, moves), _MOST_EPILOGUE_TERMS)
    if on_gpu and any(place.offset for place in reads):  # its kernels need aligned arrays
        raise Inexpressible
    reads = (Place(x_source.name, x.offset), Place(w_source.name, w.offset), *reads)
    fused = FusedConv(conv, Layout(x.axes), y, epilogue)
    return Step(fused, reads, tuple(each.name for each in group))


def _convolution(graph: Graph, node: Node) -> Conv:
    (batch, *size, inputs), (outputs, *kernel, _) = (graph.nodes[n].shape for n in node.inputs)
    numbers, rank = tuple(map(int, node.numbers)), len(size)
    groups, stride, dilation = numbers[0], numbers[1 : 1 + rank], numbers[1 + rank : 1 + 2 * rank]
    window = tuple(kernel), stride, numbers[1 + 2 * rank :], dilation
    return Conv(batch, tuple(size), inputs, outputs, *window, groups, node.dtype)
