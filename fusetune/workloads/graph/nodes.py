"""A model's graph of operators, as the passes before fusion leave it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from fusetune.arrays import Argument, Array
from fusetune.workloads.graph.layout import Move, Shape

FLOATS = ("float32", "float16", "bfloat16")  # our kernels take these, and compute in float32
BYTES = {"int8": (-128, 127), "uint8": (0, 255)}  # a kernel writes these by the operator "saturate"


class Kind(Enum):
    """The classes of node that fusion tells apart."""

    INPUT = auto()
    CONSTANT = auto()
    VIEW = auto()
    MAP = auto()  # element by element, with broadcasting
    ROW = auto()  # needs the whole of its input's last axis
    MATMUL = auto()
    OTHER = auto()  # computed by a pattern that knows its `op`, or else by TVM's own definition


@dataclass(frozen=True)
class Node:
    """An input, a constant or an operator of a graph, with the value that it gives.

    `numbers` are an operator's attributes, or a scalar constant's value. `passes/narrowing/` lists
    the nodes that compute in narrow types.
    """

    name: str
    op: str
    kind: Kind
    shape: Shape
    dtype: str
    inputs: tuple[str, ...] = ()
    numbers: tuple[float, ...] = ()
    moves: tuple[Move, ...] = ()  # a view's operations on its input
    definition: str = ""  # equal for operators that do the same to their inputs
    tvm_group: str = ""  # equal for operators that TVM's FuseOps puts together
    file: str = ""  # the file that holds a constant's data
    compute: str = ""  # the type that a matmul rounds its float32 operands to, as it reads them
    zero_point: int = 0  # of a convolution's 8-bit input
    fits_bfloat16: bool = False  # whether a large float32 constant loses nothing in that type

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def argument(self) -> Argument:
        return Argument(self.name, self.shape, self.dtype)

    @property
    def computed(self) -> bool:
        return self.kind not in (Kind.INPUT, Kind.CONSTANT)


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's nodes by name, in the order of execution.

    Each output is a computed node of its own. `module_file` holds the graph in Relax, as it was
    before any narrowing. `recipes` has a function for each constant's file that is yet to be made.
    """

    nodes: Mapping[str, Node]
    outputs: tuple[str, ...]
    module_file: str
    is_narrowed: bool = False
    recipes: Mapping[str, Callable[[Any], Array]] = field(default_factory=dict)

    @cached_property
    def users(self) -> Mapping[str, list[str]]:
        """The names of the nodes that read each node."""
        users: dict[str, list[str]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for name in dict.fromkeys(node.inputs):
                users[name].append(node.name)
        return users

    @cached_property
    def places(self) -> Mapping[str, int]:
        """Each node's position in the order of execution."""
        return {name: place for place, name in enumerate(self.nodes)}

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name, node in self.nodes.items() if node.kind is Kind.INPUT)

    def fused_by_tvm(self, name: str) -> bool:
        """Return whether TVM's FuseOps keeps this value inside a kernel."""
        groups = {self.nodes[user].tvm_group for user in self.users[name]}
        return name not in self.outputs and groups == {self.nodes[name].tvm_group}
