"""Rewrite matmuls for a GPU's tensor cores, which read operands that are stored narrow.

A conversion is put where the kernel that computes the value can take it in. An int8 operand gets a
scale for each row, which isn't known until the row is, so it takes two kernels of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusetune.operators.attention.pattern import find_attention
from fusetune.passes.narrowing.weights import Weights
from fusetune.passes.narrowing.writer import GraphWriter
from fusetune.sizes import most
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.precisions import FLOAT32, HALVES, INT8, SUMS

_LEAST_RANGE = 1e-30  # of a row, so that its inverse is finite


class GpuMatmuls:
    """Adds narrow matmuls to a writer. `rounded` adds a value's conversion to 16 bits, once."""

    def __init__(
        self, graph: Graph, writer: GraphWriter, rounded: Callable[[str, str], Node]
    ) -> None:
        self._graph, self._writer, self._rounded = graph, writer, rounded
        clusters = (each.members for each in find_attention(graph))
        self._ends_attention = {max(each, key=graph.places.__getitem__) for each in clusters}
        self._halves: dict[str, Node] = {}  # the 16-bit node that a float32 value only widens

    def matmul(self, node: Node, precision: str, weights: Weights | None) -> None:
        """Add a matmul in this precision. It has `weights` if its second operand is constant."""
        if precision not in HALVES:
            if weights:
                self._int8(node, weights)
            else:
                self._writer.keep(node)
        elif node.name in self._ends_attention:
            # Attention's kernel rounds its own weights, and gives the type that it reads.
            a, b = self._rounded(node.inputs[0], precision), self._half(node.inputs[1], precision)
            self._widen(node.name, self._sums(replace(node, dtype=precision), a, b))
        else:
            inputs = tuple(self._half(name, precision, not weights).name for name in node.inputs)
            self._writer.add(replace(node, inputs=inputs))

    def _sums(self, node: Node, *inputs: Node) -> Node:
        names = tuple(each.name for each in inputs)
        return self._writer.add(replace(node, name=node.name + SUMS, inputs=names))

    def _widen(self, name: str, half: Node) -> None:
        self._halves[name] = half
        self._writer.cast(name, half, FLOAT32)

    def _half(self, name: str, dtype: str, past_factors: bool = False) -> Node:
        """Return a value in 16 bits, converted ahead of the views that lead to it.

        With `past_factors` it is converted ahead of a scalar factor too, which attention's kernel
        then applies to its scores.
        """
        node, writer = self._graph.nodes[name], self._writer
        if (half := self._halves.get(name)) and half.dtype == dtype:
            return half
        if made := writer.nodes.get(f"{name}#{dtype}"):
            return made
        if self._passes_on(node, past_factors):
            source = self._graph.nodes[node.inputs[0]]
            if most(source.size - node.size) <= 0 or self._is_only_multiplied(source):
                inputs = self._half(source.name, dtype, past_factors).name, *node.inputs[1:]
                return writer.add(replace(node, name=f"{name}#{dtype}", dtype=dtype, inputs=inputs))
        return self._alone(node, dtype) if self._is_residual(node) else self._rounded(name, dtype)

    def _passes_on(self, node: Node, past_factors: bool = True) -> bool:
        """Return whether a node is a view of its first input, or scales it down by a constant."""
        if not (past_factors and node.op == "multiply" and node.kind is Kind.MAP):
            return node.kind is Kind.VIEW
        value, factor = (self._graph.nodes[name] for name in node.inputs)
        is_scalar = factor.kind is Kind.CONSTANT and bool(factor.numbers)
        return is_scalar and value.shape == node.shape and 1 / 32 <= factor.numbers[0] <= 1

    def _readers(self, node: Node) -> list[Node]:
        return [self._graph.nodes[name] for name in self._graph.users[node.name]]

    def _is_only_multiplied(self, node: Node) -> bool:
        """Return whether nothing but matmuls reads a value, as attention reads q, k and v."""
        return node.name not in self._graph.outputs and all(
            each.kind is Kind.MATMUL or (self._passes_on(each) and self._is_only_multiplied(each))
            for each in self._readers(node)
        )

    def _is_residual(self, node: Node) -> bool:
        """Return whether a value goes to matmuls, and otherwise only to additions."""
        others = [each for each in self._readers(node) if each.kind is not Kind.MATMUL]
        is_own = node.kind in (Kind.ROW, Kind.MAP) and node.name not in self._graph.outputs
        only_added = {(each.op, each.kind) for each in others} == {("add", Kind.MAP)}
        return is_own and only_added and node.name not in self._halves

    def _alone(self, node: Node, dtype: str) -> Node:
        """Store a value only in 16 bits, from which its other readers widen it.

        A kernel has one output, so to store it in float32 as well would take another.
        """
        writer, names = self._writer, [*self._writer.nodes]
        exact, *later = (writer.nodes.pop(name) for name in names[names.index(node.name) :])
        exact = writer.add(replace(exact, name=node.name + SUMS))
        self._widen(node.name, writer.cast(f"{node.name}#{dtype}", exact, dtype))
        for each in later:
            writer.keep(each)
        return self._halves[node.name]

    def _int8(self, node: Node, weights: Weights) -> None:
        name, apply, smoothing = node.name, self._writer.apply, weights.smoothing()
        b = weights.by_channel(smoothing)
        levels, steps = self._by_row(name, self._as_stored(node.inputs[0]), smoothing)
        sums = self._sums(node, levels, self._along_k(b.values))
        scaled = apply(f"{name}#rows", "multiply", sums, steps)
        apply(name, "add", apply(f"{name}#scaled", "multiply", scaled, b.steps), b.offset)

    def _as_stored(self, name: str) -> Node:
        """Return a value in the type that its kernel gives, so that nothing only widens it."""
        source = node = self._graph.nodes[name]
        while source.kind is Kind.VIEW:
            source = self._graph.nodes[source.inputs[0]]
        half = self._halves.get(source.name)
        return self._half(name, half.dtype) if half else node

    def _by_row(self, name: str, a: Node, smoothing: Node) -> tuple[Node, Node]:
        """Add A's int8 levels and each row's step. Each of the two kernels smooths A itself."""
        writer, apply, number = self._writer, self._writer.apply, self._writer.number
        sizes = apply(f"{name}#sizes", "abs", apply(f"{name}#measured", "multiply", a, smoothing))
        shape = (*a.shape[:-1], 1)
        peak = writer.add(Node(f"{name}#peak", "max", Kind.ROW, shape, FLOAT32, (sizes.name,)))
        peak = apply(f"{name}#range", "maximum", peak, number(_LEAST_RANGE))
        steps = apply(f"{name}#steps", "multiply", peak, number(1 / 127))
        smooth = apply(f"{name}#smooth", "multiply", a, smoothing)
        inverse = apply(f"{name}#inverse", "divide", number(1), steps)
        levels = apply(f"{name}#levels", "multiply", smooth, inverse)
        return writer.cast(f"{name}#int8", levels, INT8), steps

    def _along_k(self, b: Node) -> Node:
        """Return B as a view of its transpose, since tensor cores can't transpose 8-bit values."""
        k, n = b.shape[-2:]
        stored = self._writer.constant(
            ("transposed", b), (n, k), lambda constants: constants.read(b).reshape(k, n).T, INT8
        )
        moves = ("permute", (1, 0)), ("reshape", b.shape)
        view = Node(f"{stored.name}#view", "permute_dims", Kind.VIEW, b.shape, INT8, (stored.name,))
        return self._writer.add(replace(view, moves=moves))
