"""A model's kernel that computes a formula over each row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from fusetune.arrays import Argument, Array, Bounds
from fusetune.devices.interface import Tolerance
from fusetune.devices.target import Target
from fusetune.operators.rows.reference import draw_case
from fusetune.sizes import is_varying
from fusetune.workloads.cases import scaled_tolerance, typical, usual_tolerance
from fusetune.workloads.graph.bounds import formula_bounds
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.kernels import digest_of, flat_arguments
from fusetune.workloads.workload import Case, Workload

# A mask of -10,000 leaves a score three decimals, and a fused multiply-add rounds those otherwise.
_SLACK = 1e-3
_STEP = 0.05  # of a value that is quantised and then restored, as a share of the typical size


@dataclass(frozen=True)
class RowKernel(Workload):
    """A kernel that computes a formula over each row: first its reductions, then its output."""

    op: ClassVar[str] = "rows"
    function: ClassVar[str] = "rows"
    always_tuned: ClassVar[bool] = False

    formula: Formula
    output: Operand

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.layout.shape

    @cached_property
    def slug(self) -> str:
        return "x".join(map(str, self.shape))

    @cached_property
    def name(self) -> str:
        return f"{self.op} {self.slug} {digest_of(self)[:8]}"

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return flat_arguments(*self.formula.operands, self.output)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return self.arguments[:-1]

    @property
    def outputs(self) -> tuple[Argument, ...]:
        return self.arguments[-1:]

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return True

    @property
    def deciding_size(self) -> int:
        rows, columns = self.shape
        return columns if is_varying(columns) and self.formula.reductions() else rows * columns

    def case(self, seed: int) -> Case:
        return draw_case(self.formula, self.output, seed)

    def bounds(self, inputs: Sequence[Array]) -> Bounds:
        return formula_bounds(self.formula, inputs, self.output, slack=_SLACK)

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        if {"saturate", "round_even"} & {term.op for term in self.formula.terms}:
            return max(1, _STEP * typical(expected)), 0  # one step, if a tie falls the other way
        # A value that is rounded within the kernel may fall on either side of a tie.
        casts = (t.op.removeprefix("round_to_") for t in self.formula.terms if "round_to_" in t.op)
        rounded = [Argument("", (), dtype) for dtype in casts]
        return scaled_tolerance(usual_tolerance([*self.arguments, *rounded]), output, expected)
