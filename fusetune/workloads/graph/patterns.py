"""Turn a group of operators into one kernel, or find that none can compute it.

A kernel has a domain of rows and columns. Views aren't computed: each is pushed down to the loads
beneath it, as a change of their strides.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusetune.sizes import Undecided, is_varying, most
from fusetune.workloads.graph.formula import MAPS, ROWS, Formula, Operand, Term, Value, constant
from fusetune.workloads.graph.kernels import Fallback, Place, Step, named_sizes
from fusetune.workloads.graph.layout import Inexpressible, Layout, Move, Shape
from fusetune.workloads.graph.nodes import FLOATS, Graph, Kind, Node

Moves = tuple[Move, ...]
Pattern = Callable[[Graph, Sequence[Node], bool], Step | None]
"""A function of a graph, a group of its nodes in order, and whether the target is a GPU. It returns
the kernel call that computes the group. If there is none, it returns None or raises Inexpressible.
"""

_MOST_MEMBERS, _MOST_EPILOGUE_TERMS = 64, 32


@dataclass(frozen=True)
class Cluster:
    """Nodes that a pattern takes all at once or not at all, since no part of them is a kernel.

    Only the last of the `members` is read by other nodes. The decision to fuse them is named after
    the `anchor`, which is one of them, and the `kind`.
    """

    kind: str
    anchor: str
    members: frozenset[str]


Finder = Callable[[Graph], Iterable[Cluster]]
"""A function that proposes a graph's clusters. Those that no pattern matches are dropped."""


class Patterns(NamedTuple):
    """All that makes a target's kernels from a graph."""

    matchers: tuple[Pattern, ...]
    finders: tuple[Finder, ...]


def step_of(
    patterns: Sequence[Pattern], graph: Graph, members: frozenset[str], on_gpu: bool
) -> Step | None:
    """Return one kernel call that computes `members` and writes the last of them, or None.

    The first pattern that matches makes it. Failing that, a group that FuseOps would fuse is
    computed by TVM's own definitions, unless it holds a matmul, a convolution or the like, which is
    far faster in a kernel of its own.
    """
    if len(members) > _MOST_MEMBERS:
        return None
    group = [graph.nodes[name] for name in sorted(members, key=graph.places.__getitem__)]

    def is_ranged(nodes: Sequence[Node]) -> bool:
        touched = (*nodes, *(graph.nodes[name] for node in nodes for name in node.inputs))
        sizes = (size for node in touched for size in node.shape)
        details = (each for node in nodes for move in node.moves for each in move)
        return any(map(is_varying, (*sizes, *details)))  # a slice's start may vary alone

    def matched(nodes: Sequence[Node]) -> Step | None:
        for match in patterns:
            with contextlib.suppress(Inexpressible, Undecided):
                step = match(graph, nodes, on_gpu)
                if step and (not is_ranged(nodes) or step.kernel.takes_its_ranges(on_gpu)):
                    return step
        return None

    if step := matched(group):
        return step
    if len(group) == 1:
        return _fallback(graph, group)
    if len({node.tvm_group for node in group}) > 1 or any(
        node.kind is Kind.MATMUL or (node.kind is Kind.OTHER and matched([node])) for node in group
    ):
        return None
    # Within a kernel TVM holds bfloat16 as float32, and so would skip the rounding.
    if any(n.op == "astype" and n.dtype == "bfloat16" for n in group):
        return None
    return _fallback(graph, group)


class FormulaBuilder:
    """Builds the formula for a group's values over a domain of (rows, columns)."""

    def __init__(self, graph: Graph, group: Sequence[Node], domain: Shape) -> None:
        self._nodes, self._members, self._domain = graph.nodes, {n.name for n in group}, domain
        self._terms: dict[Term, int] = {}
        self._loads: dict[tuple[Place, Operand], int] = {}
        self._values: dict[tuple[str, Layout], Value] = {}

    def value(self, name: str, moves: Moves) -> Value:
        """Return the term for a node's value. `moves` take the value's shape to the domain."""
        node = self._nodes[name]
        if node.kind is Kind.CONSTANT and node.numbers:
            return constant(self._terms, node.numbers[0])
        layout = Layout.dense(node.shape).after(moves)
        if (name, layout) not in self._values:
            self._values[name, layout] = self._compute(node, moves, layout)
        return self._values[name, layout]

    def _compute(self, node: Node, moves: Moves, layout: Layout) -> Value:
        if node.name not in self._members:
            load = Place(node.name, layout.offset), Operand(node.dtype, Layout(layout.axes))
            number = self._loads.setdefault(load, len(self._loads))
            return Value(self._terms, Term("load", (), number))
        if node.kind is Kind.VIEW:
            return self.value(node.inputs[0], node.moves + moves)
        if node.kind is Kind.MAP:
            inputs = (self.value(n, (("broadcast", node.shape), *moves)) for n in node.inputs)
            return MAPS[node.op](*inputs, *node.numbers)
        # No other operator can be computed through a view, so it must line up with the domain: one
        # result for each element, or one for each row.
        whole = self._nodes[node.inputs[0]].shape if node.kind is Kind.ROW else node.shape
        in_place: Moves = (("broadcast", whole), ("reshape", self._domain))
        fits = math.prod(whole) == math.prod(self._domain)
        if not fits or layout != Layout.dense(node.shape).after(in_place):
            raise Inexpressible
        if node.kind is not Kind.ROW:
            return Value(self._terms, Term("product"))
        if whole[-1] != self._domain[1]:
            raise Inexpressible
        inputs = (self.value(name, in_place) for name in node.inputs)
        return ROWS[node.op](whole[-1], *inputs, *node.numbers)

    def finish(self, result: Value, most_terms: int) -> tuple[Formula, tuple[Place, ...]]:
        """Return the formula for `result` with no unused terms, and the places that it reads."""
        every = Formula(tuple(self._terms), ())
        places = {old: new for new, old in enumerate(every.needs(result.place, set()))}
        if len(places) > most_terms:
            raise Inexpressible
        terms = (every.terms[old] for old in places)
        renumbered = (t._replace(arguments=tuple(places[n] for n in t.arguments)) for t in terms)
        formula = Formula(tuple(renumbered), tuple(operand for _, operand in self._loads))
        return formula, tuple(place for place, _ in self._loads)


def is_storable(node: Node) -> bool:
    """Return whether a kernel that computes in float32 can write this value."""
    return node.dtype in FLOATS or node.op == "saturate"


def sole_anchor(group: Sequence[Node]) -> Node | None:
    """Return the group's one node that is neither a view nor elementwise, if there is just one."""
    anchors = [node for node in group if node.kind not in (Kind.VIEW, Kind.MAP)]
    return anchors[0] if len(anchors) == 1 else None


def behind_views(graph: Graph, group: Sequence[Node], name: str) -> tuple[Node, Layout]:
    """Return the node outside the group that a value views, and the value's layout in it."""
    node, members, moves = graph.nodes[name], {each.name for each in group}, list[Move]()
    while node.name in members:
        if node.kind is not Kind.VIEW:
            raise Inexpressible
        node, moves = graph.nodes[node.inputs[0]], [*node.moves, *moves]
    return node, Layout.dense(node.shape).after(moves)


def inverse_moves(group: Sequence[Node], anchor: Node) -> tuple[Moves, Node]:
    """Return the moves that undo the views from `anchor` to the group's result.

    It walks back from the result for as long as the size stays the same, and also returns the node
    that it reached.
    """
    after = {anchor.name: anchor}
    for node in group:
        if after.keys() & set(node.inputs):
            after[node.name] = node
    node, moves = group[-1], list[Move]()
    while node is not anchor:
        source = max((after[n] for n in node.inputs if n in after), key=lambda x: most(x.size))
        if source.size != node.size:
            break
        for name, *details in reversed(node.moves):
            if name == "permute":
                moves.append((name, tuple(map(details[0].index, range(len(details[0]))))))
        moves.append(("reshape", source.shape))
        node = source
    return tuple(moves), node


def channel_epilogue(
    graph: Graph, group: Sequence[Node], anchor: Node
) -> tuple[Layout, Formula, tuple[Place, ...]]:
    """Describe what follows a channels-last operator in its group, over (pixel, channel).

    It returns the layout of the group's result, the formula, and the places that the formula reads.
    """
    result, domain = group[-1], (math.prod(anchor.shape[:-1]), anchor.shape[-1])
    back, reached = inverse_moves(group, anchor)
    if reached is not anchor or not _may_write(graph, result, anchor):
        raise Inexpressible
    moves, builder = (*back, ("reshape", domain)), FormulaBuilder(graph, group, domain)
    formula, reads = builder.finish(builder.value(result.name, moves), _MOST_EPILOGUE_TERMS)
    return Layout.dense(result.shape).after(moves), formula, reads


def _may_write(graph: Graph, result: Node, anchor: Node) -> bool:
    """Return whether an anchor's kernel can write this value. Only narrowing changes the type."""
    if result.dtype == anchor.dtype:
        return True
    while result.kind is Kind.VIEW and result is not anchor:
        result = graph.nodes[result.inputs[0]]
    return result.op == "saturate" or (graph.is_narrowed and is_storable(result))


def _fallback(graph: Graph, group: Sequence[Node]) -> Step:
    """Return the call that computes a group by TVM's own definitions."""
    members = tuple(node.name for node in group)
    sources = tuple(dict.fromkeys(n for node in group for n in node.inputs if n not in members))
    number = {name: place for place, name in enumerate((*sources, *members))}
    wiring = ";".join(f"{node.definition}{[number[n] for n in node.inputs]}" for node in group)
    arrays = (graph.nodes[name].argument for name in (*sources, members[-1]))
    arguments = tuple(replace(each, name=f"array{n}") for n, each in enumerate(arrays))
    slug = "+".join(dict.fromkeys(node.op for node in group))
    named = named_sizes(wiring, arguments)
    kernel = Fallback(wiring, arguments, graph.module_file, members, sources, slug, named)
    return Step(kernel, tuple(map(Place, sources)), members)
