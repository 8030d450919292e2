"""Write a plain graph node by node, with constants that are computed only when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusetune.arrays import Array, numpy_dtype
from fusetune.passes.needs import broadcast
from fusetune.passes.stored import Stored, store
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.nodes import BYTES, FLOATS, Graph, Kind, Node


class Statistics(NamedTuple):
    """What each channel of an anchor's input held, over the samples that choose the scales."""

    peak: Array  # the greatest magnitude
    mean: Array
    rms: Array


class Constants:
    """Reads a graph's constants, and first makes those that have only a recipe."""

    def __init__(
        self, graph: Graph, calibrate: Callable[[], Mapping[str, Statistics]] = dict
    ) -> None:
        self._recipes, self._calibrate = graph.recipes, cache(calibrate)

    def statistics(self, anchor: str) -> Statistics:
        return self._calibrate()[anchor]

    def make(self, node: Node) -> None:
        if not (file := Path(node.file)).exists():
            with np.errstate(all="ignore"):
                values = np.asarray(self._recipes[node.file](self)).astype(numpy_dtype(node.dtype))
            store(values.reshape(node.shape), file.parent, file.name)

    def read(self, node: Node) -> Array:
        self.make(node)
        return Stored(Path(node.file), node.shape, node.dtype).read()


Recipe = Callable[[Constants], Array]


class GraphWriter:
    """Collects the nodes of a graph that takes another's place, in the order of execution.

    A node that is new or changed gets a `tvm_group` of its own. Relax has no definition of it, so
    it must never join a kernel that TVM defines.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self.recipes = graph, {**graph.recipes}
        self.nodes = {name: node for name, node in graph.nodes.items() if not node.computed}

    def keep(self, node: Node) -> Node:
        self.nodes[node.name] = node
        return node

    def add(self, node: Node) -> Node:
        return self.keep(replace(node, tvm_group=node.name))

    def apply(
        self, name: str, op: str, *inputs: Node, dtype: str = "float32", numbers: Shape = ()
    ) -> Node:
        """Add an elementwise operator."""
        shape = broadcast(each.shape for each in inputs)
        names = tuple(each.name for each in inputs)
        return self.add(Node(name, op, Kind.MAP, shape, dtype, names, numbers))

    def cast(self, name: str, value: Node, dtype: str) -> Node:
        """Add a conversion to a float, or one that rounds and saturates to 8 bits."""
        if dtype in BYTES:
            return self.apply(name, "saturate", value, dtype=dtype, numbers=BYTES[dtype])
        place = FLOATS.index(dtype)
        return self.apply(name, "astype", value, dtype=dtype, numbers=(place,))

    def constant(self, key: object, shape: Shape, recipe: Recipe, dtype: str = "float32") -> Node:
        """Add a constant. Its `key` is plain data that tells it from every other of the model."""
        digest = digest_of((_named(key), shape, dtype))
        file = str(Path(self._graph.module_file).with_name(digest))
        self.recipes[file] = recipe
        return self.add(
            Node(f"constant#{digest}", "constant", Kind.CONSTANT, shape, dtype, file=file)
        )

    def number(self, value: float) -> Node:
        """Add a constant that kernels compile in."""
        node = self.constant(value, (), lambda _: np.array(value))
        return self.add(replace(node, numbers=(value,)))

    def finish(self) -> Graph:
        """Return the graph, less the nodes that no output needs."""
        needed = {*self._graph.outputs, *self._graph.inputs}
        for node in reversed([node for node in self.nodes.values() if node.computed]):
            if node.name in needed:
                needed.update(node.inputs)
        nodes = {name: node for name, node in self.nodes.items() if name in needed}
        return replace(self._graph, nodes=nodes, is_narrowed=True, recipes=self.recipes)


def _named(key: object) -> object:
    """Replace each constant in a key with its file's name, which is a hash of its content."""
    if isinstance(key, Node):
        return Path(key.file).name, key.shape
    return [*map(_named, key)] if isinstance(key, tuple) else key
