"""Sums of scaled values, which let the scales and offsets between two roundings merge."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusetune.arrays import Array
from fusetune.passes.narrowing.writer import GraphWriter
from fusetune.passes.stored import store
from fusetune.workloads.graph.formula import REREAD
from fusetune.workloads.graph.layout import Move, Shape
from fusetune.workloads.graph.nodes import BYTES, Graph, Kind, Node


class Levels(NamedTuple):
    """A quantised value: 8-bit levels, and a scale and a zero point of one element each."""

    values: Node
    scale: Node
    zero: Node

    @property
    def fixed(self) -> tuple[float, float] | None:
        """The scale and the zero point, if both are constants."""
        if self.scale.kind is self.zero.kind is Kind.CONSTANT:
            return self.scale.numbers[0], self.zero.numbers[0]
        return None


@dataclass(frozen=True)
class Linear:
    """The sum of an offset and of each term's node times its factor, clipped to two bounds.

    Factors and offsets are float64 numbers, or arrays that broadcast against the value.
    """

    terms: tuple[tuple[Node, Any], ...]
    offset: Any = 0.0
    least: float = -math.inf
    most: float = math.inf

    @property
    def is_clipped(self) -> bool:
        return (self.least, self.most) != (-math.inf, math.inf)

    def times(self, factor: Any) -> Linear:
        """Scale it. If it is clipped, the factor must be one positive number."""
        terms = tuple((node, own * factor) for node, own in self.terms)
        bounds = (self.least * factor, self.most * factor) if self.is_clipped else ()
        return Linear(terms, self.offset * factor, *bounds)

    def plus(self, offset: Any) -> Linear:
        """Shift it. If it is clipped, the offset must be one number."""
        bounds = (self.least + offset, self.most + offset) if self.is_clipped else ()
        return Linear(self.terms, self.offset + offset, *bounds)


class LinearWriter(GraphWriter):
    """Writes unnamed nodes, which are called after the one that they help to replace."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.folder, self.current = Path(graph.module_file).parent, ""
        self._numbers, self._row_sums = itertools.count(), dict[str, Node]()

    def fresh(self) -> str:
        return f"{self.current}#{next(self._numbers)}"

    def op(self, op: str, *inputs: Node) -> Node:
        return self.apply(self.fresh(), op, *inputs)

    def view(self, source: Node, shape: Shape, *moves: Move) -> Node:
        """Add a view of a float32 value. With no moves, it is a reshape."""
        view = Node(self.fresh(), "reshape", Kind.VIEW, shape, source.dtype, (source.name,))
        return self.add(replace(view, moves=moves or (("reshape", shape),)))

    def reduced(self, op: str, rows: Node) -> Node:
        shape = (*rows.shape[:-1], 1)
        return self.add(Node(self.fresh(), op, Kind.ROW, shape, rows.dtype, (rows.name,)))

    def row_sums(self, levels: Node) -> Node:
        """Return the sum of each row of levels, which the matmuls that read them share."""
        if levels.name not in self._row_sums:
            self._row_sums[levels.name] = self.reduced("sum", self.widened(levels))
        return self._row_sums[levels.name]

    def array(self, values: Array | float, dtype: str = "float32") -> Node:
        """Add a constant. Even one number is loaded, so that like layers share their kernels."""
        stored = store(np.asarray(values).astype(dtype), self.folder)
        name, file = f"constant#{next(self._numbers)}#quantised", str(stored.file)
        return self.add(Node(name, "constant", Kind.CONSTANT, stored.shape, dtype, file=file))

    def widened(self, value: Node, is_stored: bool = True) -> Node:
        """Return a value as float32. Each reader gets a conversion of its own, which it fuses.

        Unless it `is_stored`, an 8-bit value may be computed in the kernel that reads it. That
        kernel's bounds then hold only if its result rises with that value.
        """
        if value.kind is Kind.CONSTANT and value.numbers:
            return self.array(value.numbers[0])
        if value.dtype not in BYTES:
            return value
        return self.op(REREAD, value) if is_stored else self.cast(self.fresh(), value, "float32")

    def summed(self, linear: Linear) -> Node:
        """Add the nodes that compute a sum. Its last 8-bit term may stay in its kernel."""
        places = {name: place for place, name in enumerate(self.nodes)}
        last = max(places[node.name] for node, _ in linear.terms)
        total = self.array(linear.offset) if np.any(linear.offset) else None
        for node, factor in linear.terms:
            rises = node.size != 1 and bool(np.all(factor > 0))
            term = self.widened(node, is_stored=not (rises and places[node.name] == last))
            term = self.op("multiply", term, self.array(factor))
            total = self.op("add", term, total) if total else term
        assert total
        for op, bound in (("maximum", linear.least), ("minimum", linear.most)):
            total = self.op(op, total, self.array(bound)) if math.isfinite(bound) else total
        return total

    def name(self, value: Node, node: Node) -> None:
        """Make a value that was just written stand for a node of the old graph."""
        value = value if value.shape == node.shape else self.view(value, node.shape)
        self.add(replace(value, name=node.name))
