"""Match a group of a model's operators to one kernel over rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusetune.operators.rows.kernel import RowKernel
from fusetune.sizes import is_varying, most
from fusetune.workloads.graph.formula import Operand
from fusetune.workloads.graph.kernels import Step
from fusetune.workloads.graph.layout import Inexpressible, Layout, Shape, is_flat, stride_of
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.patterns import FormulaBuilder, Moves, inverse_moves, is_storable

_LONG_ROW = 1024  # axes are merged into rows up to this length
_SHORT_ROW = 64  # a row this short is worth merging with an axis that varies, however far
_MOST_TERMS = 96


def match_rows(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    """Match views, elementwise operators and reductions over the last axis."""
    result = group[-1]
    kinds = {node.kind for node in group}
    if not kinds <= {Kind.VIEW, Kind.MAP, Kind.ROW} or not is_storable(result):
        return None
    if not (anchors := [node for node in group if node.kind is Kind.ROW]):
        return _elementwise(graph, group)
    back, reached = inverse_moves(group, anchors[-1])
    whole = graph.nodes[anchors[-1].inputs[0]].shape
    if reached is anchors[-1]:
        back += (("broadcast", whole),)
    elif reached.size != math.prod(whole):
        raise Inexpressible
    return _step_over(graph, group, back, (math.prod(whole[:-1]), whole[-1]), result)


def _elementwise(graph: Graph, group: Sequence[Node]) -> Step:
    """Match a group with no reduction, merging its last axes into rows as long as possible.

    Axes are merged only if every operand is then contiguous or constant along a row.
    """
    result = group[-1]
    lengths = (math.prod(result.shape[axis:]) for axis in reversed(range(len(result.shape))))
    step, *longer = [each for each in dict.fromkeys(lengths) if each != 1] or [1]
    best = _step_over(graph, group, (), (result.size // step, step), result)
    for length in longer:
        if most(length) > _LONG_ROW and not (is_varying(length) and most(step) < _SHORT_ROW):
            break
        merged = _step_over(graph, group, (), (result.size // length, length), result)
        assert isinstance(merged.kernel, RowKernel)
        if all(stride_of(o.layout.axes[1]) in (0, 1) for o in merged.kernel.formula.operands):
            best, step = merged, length
    return best


def _step_over(
    graph: Graph, group: Sequence[Node], back: Moves, domain: Shape, result: Node
) -> Step:
    """Build the group's call over a domain of (rows, columns).

    `back` undoes the views that lead to the result.
    """
    moves, builder = (*back, ("reshape", domain)), FormulaBuilder(graph, group, domain)
    formula, reads = builder.finish(builder.value(result.name, moves), _MOST_TERMS)
    output = Operand(result.dtype, Layout.dense(result.shape).after(moves))
    if stride_of(output.layout.axes[1]) != 1 and not is_flat(output.layout.axes[1]):
        raise Inexpressible
    return Step(RowKernel(formula, output), reads, tuple(node.name for node in group))
