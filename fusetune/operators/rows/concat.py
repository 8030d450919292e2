"""A concatenation on the CPU, as a row kernel for each of its parts.

Each part takes the views and elementwise operators before it, and its share of those after it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fusetune.arrays import Argument, Array, Bounds
from fusetune.devices.target import CpuTarget
from fusetune.operators.rows.family import cpu_knobs
from fusetune.operators.rows.kernel import RowKernel
from fusetune.spaces.family import Family, Program, no_knobs
from fusetune.spaces.space import Config, Space
from fusetune.workloads.graph.bounds import addresses
from fusetune.workloads.graph.formula import Operand, Value
from fusetune.workloads.graph.kernels import Place, Step, flat_arguments
from fusetune.workloads.graph.layout import Inexpressible, Layout, Shape, stride_of
from fusetune.workloads.graph.nodes import BYTES, FLOATS, Graph, Node
from fusetune.workloads.graph.patterns import FormulaBuilder, Moves, inverse_moves, sole_anchor
from fusetune.workloads.workload import Kernel

_MOST_TERMS, _MOST_PARTS = 32, 64


@dataclass(frozen=True)
class Concat(Kernel):
    """Row kernels that each write a part of one array. It has nothing to tune."""

    op: ClassVar[str] = "concat"
    function: ClassVar[str] = "concat"
    always_tuned: ClassVar[bool] = False

    parts: tuple[RowKernel, ...]
    output: Operand

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        operands = (each for part in self.parts for each in part.formula.operands)
        return flat_arguments(*operands, self.output)

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return not on_gpu

    def bounds(self, inputs: Sequence[Array]) -> Bounds:
        left, whole = [*inputs], np.full((2, self.output.layout.span), np.nan)
        for part in self.parts:
            own = part.bounds([left.pop(0) for _ in part.formula.operands])
            places = addresses(part.output.layout)
            whole[:, places + part.output.layout.offset] = [each[places] for each in own]
        return Bounds(*whole)


class _PartBuilder(FormulaBuilder):
    """Builds the formula for the slice of a group that one input of its concatenation gives."""

    def __init__(
        self, graph: Graph, group: Sequence[Node], domain: Shape, part: str, cut: Moves
    ) -> None:
        super().__init__(graph, group, domain)
        self._part, self._cut = part, cut

    def _compute(self, node: Node, moves: Moves, layout: Layout) -> Value:
        if node.op != "concat" or node.name not in self._members:
            return super()._compute(node, moves, layout)
        if layout != Layout.dense(node.shape).after(self._cut):
            raise Inexpressible
        return self.value(self._part, (("reshape", self._domain),))


def match_concat(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    concat, result = sole_anchor(group), group[-1]
    if not concat or concat.op != "concat":
        return None
    if not {concat.dtype, result.dtype} <= {*FLOATS, *(BYTES if graph.is_narrowed else ())}:
        return None
    inputs = [graph.nodes[name] for name in concat.inputs]
    if not 1 < len(inputs) <= _MOST_PARTS or any(each.size == 0 for each in inputs):
        return None
    back, reached = inverse_moves(group, concat)
    if reached is not concat or len(inputs[0].shape) != len(concat.shape):
        raise Inexpressible
    axis = [*map(operator.eq, inputs[0].shape, concat.shape)].index(False)

    parts, reads, start = [], list[Place](), 0
    for each in inputs:
        domain = (math.prod(each.shape[:-1]), each.shape[-1])
        cut = (("slice", axis, start, each.shape[axis], 1), ("reshape", domain))
        builder = _PartBuilder(graph, group, domain, each.name, cut)
        formula, places = builder.finish(builder.value(result.name, (*back, *cut)), _MOST_TERMS)
        output = Layout.dense(result.shape).after((*back, *cut))
        if stride_of(output.axes[1]) != 1:
            raise Inexpressible
        parts.append(RowKernel(formula, Operand(result.dtype, output)))
        reads += places
        start += each.shape[axis]
    whole = Operand(result.dtype, Layout.dense(result.shape))
    return Step(Concat(tuple(parts), whole), tuple(reads), tuple(node.name for node in group))


def _lower(concat: Concat, target: CpuTarget, config: Config) -> Program:
    import tvm

    from fusetune.operators.rows.cpu import emit_rows
    from fusetune.spaces.codegen.vector import Memory, function

    with function(concat.function) as builder:
        *operands, output = Memory.parameters(concat.arguments, "float32", target.unit.lanes)
        for part in concat.parts:
            own = [operands.pop(0) for _ in part.formula.operands]
            emit_rows(part, Space(tuple(cpu_knobs(part, target))).default, [*own, output])
    return Program(tvm.IRModule({concat.function: builder.get()}), "tirx")


CONCAT = Family("concat", 1, Concat.op, ("cpu",), no_knobs, _lower, in_models=True)
