"""Rewrite matmuls for a GPU's tensor cores, which read operands that are stored narrow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusetune.passes.narrowing.weights import Weights
from fusetune.passes.narrowing.writer import GraphWriter
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.precisions import FLOAT32, HALVES, INT8, SUMS

_LEAST_RANGE = 1e-30  # of a row, so that its inverse is finite


class GpuMatmuls:
    def __init__(
        self, graph: Graph, writer: GraphWriter, rounded: Callable[[str, str], Node]
    ) -> None:
        self._graph, self._writer, self._rounded = graph, writer, rounded

    def matmul(self, node: Node, precision: str, weights: Weights | None) -> None:
        writer, name = self._writer, node.name
        if precision in HALVES:
            operands = (self._rounded(each, precision) for each in node.inputs)
            product = self._sums(replace(node, dtype=precision), *operands)
            writer.cast(name, product, FLOAT32)
        elif weights:
            smoothing = weights.smoothing()
            b = weights.by_channel(smoothing)
            levels, steps = self._by_row(name, self._graph.nodes[node.inputs[0]], smoothing)
            sums = self._sums(node, levels, b.values)
            rows = writer.apply(f"{name}#rows", "multiply", sums, steps)
            writer.apply(
                name, "add", writer.apply(f"{name}#scaled", "multiply", rows, b.steps), b.offset
            )
        else:
            writer.keep(node)

    def _sums(self, node: Node, *inputs: Node) -> Node:
        names = tuple(each.name for each in inputs)
        return self._writer.add(replace(node, name=node.name + SUMS, inputs=names))

    def _by_row(self, name: str, a: Node, smoothing: Node) -> tuple[Node, Node]:
        """Add A's int8 levels and each row's step. Each of the two kernels smooths A itself."""
        writer, apply = self._writer, self._writer.apply
        sizes = apply(f"{name}#sizes", "abs", apply(f"{name}#measured", "multiply", a, smoothing))
        shape = (*a.shape[:-1], 1)
        peak = writer.add(Node(f"{name}#peak", "max", Kind.ROW, shape, FLOAT32, (sizes.name,)))
        peak = apply(f"{name}#range", "maximum", peak, writer.number(_LEAST_RANGE))
        steps = apply(f"{name}#steps", "multiply", peak, writer.number(1 / 127))
        levels = apply(
            f"{name}#levels", "divide", apply(f"{name}#smooth", "multiply", a, smoothing), steps
        )
        return writer.cast(f"{name}#int8", levels, INT8), steps
