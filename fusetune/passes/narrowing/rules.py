"""Rewrite each matmul and convolution of a plain graph in the precision that its knob gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fusetune.arrays import Array
from fusetune.passes.narrowing import scales
from fusetune.passes.narrowing.affine import POSITIVE, fold_scales
from fusetune.passes.narrowing.gpu import GpuMatmuls
from fusetune.passes.narrowing.weights import GROUP_SIZE, Quantised, Weights
from fusetune.passes.narrowing.writer import Constants, GraphWriter
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.precisions import FLOAT32, GROUPED, HALVES, INT8, SUMS, Groups


def has_weights(graph: Graph, node: Node) -> bool:
    """Return whether a convolution's or a matmul's second operand is one constant matrix."""
    weights = graph.nodes[node.inputs[1]]
    is_single = node.kind is not Kind.MATMUL or weights.size == weights.shape[-2] * node.shape[-1]
    return weights.kind is Kind.CONSTANT and is_single


def narrowed(graph: Graph, groups: Groups, config: Mapping[str, str], on_gpu: bool) -> Graph:
    """Return the graph in a config's precisions. No constant is read or computed yet."""
    anchors = {name: a for name, node in graph.nodes.items() if (a := groups.anchor_of(node))}
    chosen = {name: config.get(groups.knobs[anchor], FLOAT32) for name, anchor in anchors.items()}
    if not (chosen := {name: each for name, each in chosen.items() if each != FLOAT32}):
        return graph
    return fold_scales(_Narrowing(graph, anchors, chosen, on_gpu).rewritten())


class _Stored(NamedTuple):
    """A value as a narrow kernel reads it: `node` holds value × multiplier + zero_point."""

    node: Node
    multiplier: Node | None = None
    zero_point: int = 0


class _Narrowing:
    def __init__(
        self, graph: Graph, anchors: Mapping[str, str], chosen: Mapping[str, str], on_gpu: bool
    ) -> None:
        self._graph, self._anchors, self._chosen, self._on_gpu = graph, anchors, chosen, on_gpu
        self._writer = GraphWriter(graph)
        self._gpu = GpuMatmuls(self._graph, self._writer, self._rounded)
        self._stored: dict[tuple[str, str], _Stored] = {}

    def rewritten(self) -> Graph:
        for node in (node for node in self._graph.nodes.values() if node.computed):
            if node.name not in self._chosen:
                inputs = tuple(self._for_reader(name, node) for name in node.inputs)
                write = self._writer.keep if inputs == node.inputs else self._writer.add
                write(replace(node, inputs=inputs))
            elif node.kind is not Kind.MATMUL:
                self._convolution(node, self._chosen[node.name])
            elif self._on_gpu:
                weights = self._weights(node) if has_weights(self._graph, node) else None
                self._gpu.matmul(node, self._chosen[node.name], weights)
            else:
                self._cpu_matmul(node, self._chosen[node.name])
        return self._writer.finish()

    def _weights(self, node: Node) -> Weights:
        weights = self._graph.nodes[node.inputs[1]]
        return Weights(self._writer, node, weights, self._anchors[node.name])

    def _sums(self, node: Node, *inputs: Node | str) -> Node:
        names = tuple(each if isinstance(each, str) else each.name for each in inputs)
        return self._writer.add(replace(node, name=node.name + SUMS, inputs=names))

    def _dequantise(self, name: str, sums: Node, weights: Quantised) -> None:
        scaled = self._writer.apply(f"{name}#scaled", "multiply", sums, weights.steps)
        self._writer.apply(name, "add", scaled, weights.offset)

    def _cpu_matmul(self, node: Node, precision: str) -> None:
        """The CPU's kernels round A as they read it, so no conversion is stored."""
        a = node.inputs[0]
        if precision in HALVES or not has_weights(self._graph, node):
            self._writer.add(replace(node, compute="" if precision in GROUPED else precision))
        elif precision == INT8:
            smoothing = self._weights(node).smoothing()
            weights = self._weights(node).by_channel(smoothing)
            sums = self._sums(replace(node, compute=INT8), a, weights.values, smoothing)
            self._dequantise(node.name, sums, weights)
        else:
            bits, compute = GROUPED[precision]
            weights = self._weights(node).in_groups(bits)
            grouped = replace(node, compute=compute, numbers=(bits, GROUP_SIZE))
            sums = self._sums(grouped, a, weights.values, weights.steps)
            self._writer.apply(node.name, "add", sums, weights.offset)

    def _convolution(self, node: Node, precision: str) -> None:
        x = self._convolved(node.inputs[0], precision)
        if x.multiplier:
            weights = self._weights(node).by_channel(x.multiplier)
            sums = self._sums(replace(node, zero_point=x.zero_point), x.node, weights.values)
            self._dequantise(node.name, sums, weights)
        else:
            w = self._rounded(node.inputs[1], precision)
            self._writer.add(replace(node, inputs=(x.node.name, w.name)))

    def _rounded(self, name: str, dtype: str) -> Node:
        """Return a value as a 16-bit float."""
        value = self._graph.nodes[name]
        if value.kind is Kind.CONSTANT:
            return self._writer.constant(value, value.shape, lambda c: c.read(value), dtype)
        return self._writer.nodes.get(f"{name}#{dtype}") or self._writer.cast(
            f"{name}#{dtype}", value, dtype
        )

    def _convolved(self, name: str, precision: str) -> _Stored:
        """Return a value as the convolutions of this precision read it. It is converted once.

        Rounding keeps the order of values, so it may come before a transpose or a max pool.
        """
        if (name, precision) not in self._stored:
            value = self._graph.nodes[name]
            source = self._graph.nodes[value.inputs[0]] if self._converts_early(value) else value
            if precision == INT8:
                stored = self._quantised(value, source)
            else:
                stored = _Stored(self._rounded(source.name, precision))
            if source is not value:
                moved = replace(value, name=f"{name}#{precision}", dtype=stored.node.dtype)
                moved = replace(moved, inputs=(stored.node.name,))
                stored = stored._replace(node=self._writer.add(moved))
            self._stored[name, precision] = stored
        return self._stored[name, precision]

    def _converts_early(self, value: Node) -> bool:
        """Return whether a value's own input is what the CPU converts faster.

        The kernel before a max pool can write it narrow. A channels-first array that is stored
        anyway is converted in its own order, and the convolution transposes the fewer bytes.
        """
        if self._on_gpu or not value.inputs:
            return False
        graph, source = self._graph, self._graph.nodes[value.inputs[0]]
        is_shared = len(graph.users[source.name]) > 1 or source.name in graph.outputs
        if value.op.startswith("max_pool") and value.numbers:
            return not is_shared and self._sole_precision(value.name) is not None
        to_last = ("permute", (0, *range(2, len(value.shape)), 1))
        is_stored = is_shared or source.kind not in (Kind.MAP, Kind.VIEW, Kind.ROW)
        return value.moves == (to_last,) and is_stored and source.name not in self._chosen

    def _quantised(self, value: Node, source: Node) -> _Stored:
        """Add the 8-bit levels of `source`, with the steps that calibration fixes for `value`.

        There is one for each channel. A scale that is known ahead lets the kernel that computes the
        value write these levels.
        """
        writer, name, users = self._writer, value.name, self._graph.users[value.name]
        reader = self._weights(
            next(n for n in self._convolutions(name) if self._chosen[n.name] == INT8)
        )
        zero_point = 0 if self._on_gpu or _is_never_negative(self._graph, value) else 128
        levels = 127 if self._on_gpu or zero_point else 255

        def recipe(constants: Constants) -> Array:
            sizes = None if users[1:] else reader.input_sizes(constants)
            return 1 / scales.fixed_steps(constants.statistics(reader.anchor), sizes, levels)

        key = ("multiplier", reader.key, levels, len(users) > 1)
        factor = multiplier = writer.constant(key, value.shape[-1:], recipe)
        if source is not value and value.kind is Kind.VIEW:
            shape = (value.shape[-1], *[1] * (len(value.shape) - 2))
            factor = writer.constant(multiplier, shape, lambda c: c.read(multiplier))
        factor = writer.add(replace(factor, op=POSITIVE))
        scaled = writer.apply(f"{name}#levels", "multiply", source, factor)
        if zero_point:
            scaled = writer.apply(f"{name}#shifted", "add", scaled, writer.number(zero_point))
        stored = writer.cast(f"{name}#rounded", scaled, INT8 if self._on_gpu else "uint8")
        return _Stored(stored, multiplier, zero_point)

    def _convolutions(self, name: str) -> list[Node]:
        """Return the narrowed convolutions that read a value."""
        readers = (self._graph.nodes[user] for user in self._graph.users[name])
        return [n for n in readers if n.name in self._chosen and n.kind is not Kind.MATMUL]

    def _sole_precision(self, name: str) -> str | None:
        """Return the convolutions' one precision, if only they and additions read a value."""
        graph, convolutions = self._graph, self._convolutions(name)
        precisions = {self._chosen[each.name] for each in convolutions}
        others = (graph.nodes[user] for user in graph.users[name])
        only_added = all(n in convolutions or (n.op, n.kind) == ("add", Kind.MAP) for n in others)
        is_own = graph.nodes[name].computed and name not in graph.outputs
        return precisions.pop() if len(precisions) == 1 and only_added and is_own else None

    def _for_reader(self, name: str, reader: Node) -> str:
        """Return the value that a float32 operator reads in the place of `name`.

        A value with a sole precision, as in a residual network, is stored narrow alone, and each
        addition restores it.
        """
        is_addition = (reader.op, reader.kind) == ("add", Kind.MAP)
        if not (is_addition and (precision := self._sole_precision(name))):
            return name
        writer, own = self._writer, f"{name}#for#{reader.name}"
        stored, multiplier, zero_point = self._convolved(name, precision)
        value = writer.cast(own, stored, FLOAT32)
        if zero_point:
            value = writer.apply(f"{own}#centred", "add", value, writer.number(-zero_point))
        if multiplier:
            steps = writer.constant(
                ("inverse", multiplier), multiplier.shape, lambda c: 1 / c.read(multiplier)
            )
            value = writer.apply(f"{own}#restored", "multiply", value, steps)
        return value.name


def _is_never_negative(graph: Graph, node: Node, depth: int = 8) -> bool:
    """Return whether a value's last few operators show that it needs no levels below zero."""
    if node.kind is Kind.CONSTANT:
        return bool(node.numbers) and node.numbers[0] >= 0
    if node.op in ("relu", "sigmoid", "abs", "exp", "softmax"):
        return True
    if node.op == "clip" and node.kind is Kind.MAP:
        return min(node.numbers) >= 0
    inputs = (depth and _is_never_negative(graph, graph.nodes[n], depth - 1) for n in node.inputs)
    if node.op == "maximum":
        return any(inputs)
    keeps_sign = node.op in ("concat", "mean", "minimum", "add", "multiply") or "_pool" in node.op
    return (keeps_sign or node.kind is Kind.VIEW) and all(inputs)
