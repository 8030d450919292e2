"""Merge the scales and offsets that follow each other, so that an epilogue applies each kind once.

A quantised convolution's epilogue can cost as much as its products. Dequantising, a bias, a ReLU
and quantising again become one multiply-add and the saturation.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fusetune.passes.narrowing.writer import GraphWriter
from fusetune.workloads.graph.nodes import Graph, Kind, Node

POSITIVE = "positive"  # the `op` of a constant that is above zero, and so may pass through a ReLU


def fold_scales(graph: Graph) -> Graph:
    """Return the graph with its constants for each channel merged, where a new one takes part."""
    folding = _Folding(graph)
    for node in (node for node in graph.nodes.values() if node.computed):
        folding.take(node)
    return folding.finish()


class _Folding:
    """A node that only one other reads may be changed to give that reader's value in its place."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._writer = graph, GraphWriter(graph)
        self._nodes = self._writer.nodes

    def take(self, node: Node) -> None:
        value, constant = self._with_constant(node)
        if constant and node.op == "multiply" and constant.op == POSITIVE and self._absorbs(value):
            self._scale(value, constant)
            self._rename(value, node)
        elif constant and node.op == "add" and (inner := self._offset_of(value)):
            source, offset = inner
            self._writer.apply(node.name, "add", source, self._merged(np.add, offset, constant))
        elif node.op == "saturate" and node.dtype == "uint8" and self._is_own(value, "relu"):
            self._writer.add(replace(node, inputs=value.inputs))
        else:
            self._writer.keep(node)

    def finish(self) -> Graph:
        """Return the graph, with each new node moved up to just before its first reader."""
        ordered = {name: node for name, node in self._nodes.items() if not node.computed}
        for node in self._nodes.values():
            for name in (*node.inputs, node.name):
                ordered.setdefault(name, self._nodes[name])
        self._writer.nodes = ordered
        return self._writer.finish()

    def _rename(self, value: Node, node: Node) -> None:
        """Give a changed value the name of the node that it now stands for."""
        self._writer.add(replace(self._nodes[value.name], name=node.name))

    def _with_constant(self, node: Node) -> tuple[Node, Node | None]:
        """Return an operator's main input, and its other if that is a constant for each channel."""
        inputs = [self._nodes[name] for name in node.inputs] or [node]
        if len(inputs) == 2 and node.kind is Kind.MAP and node.dtype == "float32":
            for value, other in (inputs, inputs[::-1]):
                is_small = other.kind is Kind.CONSTANT and (1, *other.shape)[-1] == other.size
                if is_small and value.shape == node.shape:
                    return value, other
        return inputs[0], None

    def _is_own(self, node: Node, op: str) -> bool:
        """Return whether a node is this float32 operator, and has no other reader."""
        graph = self._graph
        is_alone = len(graph.users.get(node.name, ())) == 1 and node.name not in graph.outputs
        is_plain = node.kind is Kind.MAP and node.dtype == "float32"
        return node.op == op and is_plain and is_alone and len({*node.inputs}) == len(node.inputs)

    def _offset_of(self, node: Node) -> tuple[Node, Node] | None:
        """Return a value and a constant that `node` adds, if the constant is a new one."""
        value, constant = self._with_constant(node)
        is_new = constant and constant.file in self._writer.recipes
        return (value, constant) if constant and is_new and self._is_own(node, "add") else None

    def _absorbs(self, node: Node) -> bool:
        """Return whether scaling this value can end in a constant that it multiplies by already."""
        if self._is_own(node, "multiply"):
            return self._with_constant(node)[1] is not None
        if not (self._is_own(node, "relu") or self._is_own(node, "add")):
            return False
        value, constant = self._with_constant(node)
        terms = [value] if constant else [self._nodes[name] for name in node.inputs]
        return all(each.shape == node.shape for each in terms) and any(map(self._absorbs, terms))

    def _scale(self, node: Node, factor: Node) -> None:
        """Change a node that `_absorbs`, so that it gives its value times the factor."""
        value, constant = self._with_constant(node)
        if constant:
            if node.op == "add":
                self._scale(value, factor)
            self._writer.apply(
                node.name, node.op, value, self._merged(np.multiply, constant, factor)
            )
            return
        inputs = []
        for term in (self._nodes[name] for name in node.inputs):
            if self._absorbs(term):
                self._scale(term, factor)
            else:
                name = f"{node.name}#term{len(self._nodes)}"
                term = self._writer.apply(name, "multiply", term, factor)
            inputs.append(term.name)
        self._writer.add(replace(node, inputs=tuple(inputs)))

    def _merged(self, join: np.ufunc, first: Node, second: Node) -> Node:
        shape = (max(first.size, second.size),)
        return self._writer.constant(
            (join.__name__, first, second),
            shape,
            lambda constants: join(constants.read(first).ravel(), constants.read(second).ravel()),
        )
