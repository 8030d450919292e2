"""Rewrite a quantised model's plain graph in the narrow nodes that our kernels take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from fusetune.arrays import Array
from fusetune.passes.narrowing.writer import Constants
from fusetune.passes.quantised import products
from fusetune.passes.quantised.linear import Levels, Linear, LinearWriter
from fusetune.passes.quantised.weights import Quantised
from fusetune.passes.stored import Stored, store
from fusetune.sizes import bounds, exact_quotient
from fusetune.workloads.graph.nodes import BYTES, Graph, Kind, Node
from fusetune.workloads.graph.precisions import SUMS, is_product

# A large tensor's range is found in parts, which threads share.
_PARTS, _LEAST_DIVIDED = (16, 8, 4, 2, 1), 2**15
_MOST_TERMS = 4


def lower(graph: Graph, constants: Iterable[Stored], on_gpu: bool) -> Graph:
    """Return the narrowed graph, with the file of each of its constants written."""
    weights = {str(each.file): each for each in constants if isinstance(each, Quantised)}
    lowering = _Lowering(graph, weights, on_gpu)
    for node in (node for node in graph.nodes.values() if node.computed):
        lowering.take(node)
    graph = lowering.writer.finish()
    for file in {node.file for node in graph.nodes.values()} & weights.keys():
        store(weights[file].read(), weights[file].file.parent, weights[file].file.name)
    return replace(graph, nodes=_with_plain_names(graph))


def _with_plain_names(graph: Graph) -> dict[str, Node]:
    """Give each product its old name, and so its decisions, unless another value has kept it."""
    old = {name: name.removesuffix(SUMS) for name in graph.nodes}
    new = {name: name if plain in graph.nodes else plain for name, plain in old.items()}
    return {
        new[name]: replace(node, name=new[name], inputs=tuple(new[each] for each in node.inputs))
        for name, node in graph.nodes.items()
    }


class _Lowering:
    """Writes every value of the old graph. Those that merging leaves unread are dropped later."""

    def __init__(self, graph: Graph, weights: dict[str, Quantised], on_gpu: bool) -> None:
        self._graph, self._weights, self._on_gpu = graph, weights, on_gpu
        self.writer = LinearWriter(graph)
        self._levels: dict[str, Levels] = {}  # of each dequantised value
        self._sums: dict[str, Linear] = {}  # of the values that their readers may merge with

    def take(self, node: Node) -> None:
        writer, inputs = self.writer, [self.writer.nodes[name] for name in node.inputs]
        writer.current, dtypes = node.name, [each.dtype for each in inputs]
        is_whole = [(n.size, n.dtype in (*BYTES, "float32")) for n in inputs[1:]] == [(1, True)] * 2
        is_whole &= node.size != 0 and dtypes[1:2] == ["float32"]  # one scale for the whole tensor
        if node.op == "quantize" and is_whole and dtypes[0] == "float32" and node.dtype in BYTES:
            self._quantise(node, Levels(*inputs))
        elif (
            node.op == "dequantize" and is_whole and dtypes[0] in BYTES and node.dtype == "float32"
        ):
            self._dequantise(node, Levels(*inputs))
        elif node.op in ("max", "min") and (node.kind, node.size, dtypes) == (
            Kind.OTHER,
            1,
            ["float32"],
        ):
            self._extreme(node, inputs[0])
        elif node.op == "round" and dtypes == ["float32"] and node.size != 0:
            writer.apply(node.name, "round_even", *inputs)
        elif not (is_product(node) and node.dtype == "float32" and self._product(node, inputs[1])):
            self._other(node, inputs)

    def _product(self, node: Node, right: Node) -> bool:
        """Write a matmul or a convolution on an integer kernel, and return whether one takes it."""
        writer, weights = self.writer, self._weights.get(right.file)
        x, other = (self._levels.get(name) for name in node.inputs)
        if x and weights:
            linear = products.with_weights(writer, node, x, weights, self._on_gpu)
        else:
            linear = (
                products.of_activations(writer, node, x, other, self._on_gpu)
                if x and other
                else None
            )
        if not (x and linear):
            return bool(weights and not self._on_gpu and products.in_groups(writer, node, weights))
        if x.fixed:
            self._write_sum(node, linear)
        else:
            writer.name(writer.op("multiply", writer.summed(linear), writer.widened(x.scale)), node)
        return True

    def _write_sum(self, node: Node, linear: Linear) -> None:
        self.writer.name(self.writer.summed(linear), node)
        self._offer(node, linear)

    def _offer(self, node: Node, linear: Linear) -> None:
        """Let a value's reader merge with it, if nothing else needs it."""
        if len(self._graph.users[node.name]) == 1 and node.name not in self._graph.outputs:
            self._sums[node.name] = linear

    def _other(self, node: Node, inputs: list[Node]) -> None:
        """Keep a node, and follow the sums that pass through it."""
        is_plain = node.kind is Kind.MAP and node.dtype == "float32"
        linear = self._merged(node, inputs) if is_plain else None
        if linear and not any(term.dtype in BYTES for term, _ in linear.terms):
            self._write_sum(node, linear)  # a product's bias joins its zero point's term
            return
        self.writer.keep(node)
        if linear:
            self._offer(node, linear)

    def _merged(self, node: Node, inputs: list[Node]) -> Linear | None:
        """Return a node's value as a sum, if it scales, shifts, adds or clips sums."""
        if node.op != "relu" and inputs[0].kind is Kind.CONSTANT:
            inputs = inputs[::-1]
        first, second = (self._sums.get(each.name) for each in (inputs[0], inputs[-1]))
        if not first or inputs[0].shape != node.shape:
            return None
        if node.op == "relu":
            return replace(first, least=max(first.least, 0), most=max(first.most, 0))
        numbers = inputs[-1].numbers if inputs[-1].kind is Kind.CONSTANT else ()
        if node.op in ("maximum", "minimum") and numbers and math.isfinite(numbers[0]):
            bound = max if node.op == "maximum" else min
            least, most = bound(first.least, numbers[0]), bound(first.most, numbers[0])
            return replace(first, least=least, most=most)
        if first.is_clipped or node.op not in ("add", "multiply"):
            return None
        if (constant := self._channel_constant(inputs[-1])) is not None:
            return first.plus(constant) if node.op == "add" else first.times(constant)
        if node.op == "add" and second and not second.is_clipped:
            terms = (*first.terms, *second.terms)
            return (
                Linear(terms, first.offset + second.offset) if len(terms) <= _MOST_TERMS else None
            )
        return None

    def _channel_constant(self, node: Node) -> Array | None:
        """Return a constant's values, if they are finite and vary only along the last axis."""
        if node.kind is not Kind.CONSTANT or (1, *node.shape)[-1] != node.size:
            return None
        weights = self._weights.get(node.file)
        values = weights.read() if weights else Constants(self._graph).read(node)
        return (
            values.astype("float64").reshape(node.shape[-1:]) if abs(values).max() < 1e30 else None
        )

    def _dequantise(self, node: Node, levels: Levels) -> None:
        """Convert the levels as they lie, and leave any views of them to the reader."""
        writer, (source, views) = self.writer, self._behind_views(levels.values)
        readers = [self._graph.nodes[name].kind for name in self._graph.users[node.name]]
        is_last = {*readers} <= {Kind.MATMUL, Kind.OTHER}
        value = writer.widened(source, is_stored=not is_last)
        if levels.zero.computed or levels.zero.numbers != (0,):
            value = writer.op("subtract", value, writer.widened(levels.zero))
        value = writer.op("multiply", value, writer.widened(levels.scale))
        for view in views:
            value = writer.view(value, view.shape, *view.moves)
        writer.name(value, node)
        self._levels[node.name] = levels
        if fixed := levels.fixed:
            self._sums[node.name] = Linear(((levels.values, 1.0),), -fixed[1]).times(fixed[0])

    def _quantise(self, node: Node, wanted: Levels) -> None:
        """Write round(x / scale) + zero point. Only an even zero point may be added first."""
        writer, (x, scale, zero), (least, most) = self.writer, wanted, BYTES[node.dtype]
        adds_zero = zero.kind is not Kind.CONSTANT or zero.numbers != (0,)
        if x.name in self._sums and (fixed := wanted.fixed) and fixed[0] > 0:
            linear = self._sums[x.name].times(1 / fixed[0])
            if linear.least <= least - fixed[1]:  # saturating clips it anyway
                linear = replace(linear, least=-math.inf)
            if linear.most >= most - fixed[1]:
                linear = replace(linear, most=math.inf)
            adds_zero = fixed[1] % 2 == 1
            value = writer.summed(linear if adds_zero else linear.plus(fixed[1]))
        else:
            value = writer.op("divide", x, writer.widened(scale))
        if adds_zero:
            value = writer.op("add", writer.op("round_even", value), writer.widened(zero))
        writer.cast(node.name, value, node.dtype)

    def _extreme(self, node: Node, value: Node) -> None:
        """Write a whole tensor's maximum or minimum as reductions of rows, in any order."""
        writer, (value, _) = self.writer, self._behind_views(value)
        dividing = [n for n in _PARTS if exact_quotient(value.size, n) is not None]
        parts = dividing[0] if bounds(value.size)[1] >= _LEAST_DIVIDED else 1
        found = writer.reduced(node.op, writer.view(value, (parts, value.size // parts)))
        if parts > 1:
            found = writer.reduced(node.op, writer.view(found, (1, parts)))
        writer.name(found, node)

    def _behind_views(self, node: Node) -> tuple[Node, list[Node]]:
        """Return the value that a node only reorders, and the views from there to the node."""
        views: list[Node] = []
        while node.kind is Kind.VIEW and self.writer.nodes[node.inputs[0]].size == node.size:
            node, views = self.writer.nodes[node.inputs[0]], [node, *views]
        return node, views
