"""A GEMM within a model, with the strides and the epilogue that fusion gives it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from fusetune.arrays import Argument
from fusetune.devices.target import Target
from fusetune.operators.gemm.workload import Gemm
from fusetune.workloads import epilogues
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.kernels import flat_arguments
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class FusedGemm(Kernel):
    """A model's kernel c = epilogue(a @ b). `gemm` is the bare matmul, which is what gets tuned.

    Layouts are (batch, row, column), as each array is stored. The last axis is contiguous.
    """

    op: ClassVar[str] = "gemm"
    function: ClassVar[str] = "gemm"

    gemm: Gemm
    a: Layout
    b: Layout
    c: Layout
    epilogue: Formula

    @classmethod
    def plain(cls, gemm: Gemm) -> FusedGemm:
        """Express a standalone GEMM with dense layouts, and its epilogue as a formula."""
        shape = (gemm.batch * gemm.m, gemm.n)
        operands = {
            each.name: Operand(
                each.dtype,
                Layout.dense(shape[1:] if each.name == "bias" else shape).broadcast(shape),
            )
            for each in gemm.inputs[2:]
        }
        epilogue = epilogues.formula(gemm.epilogue, operands, gemm.scale)
        a, b, c = (
            Layout.dense((gemm.batch, *each.shape[-2:])) for each in (*gemm.inputs[:2], gemm.output)
        )
        return cls(replace(gemm, epilogue=(), scale=1.0), a, b, c, epilogue)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (Operand(self.gemm.dtype, layout) for layout in (self.a, self.b))
        return flat_arguments(a, b, *self.epilogue.operands, Operand(self.gemm.out_dtype, self.c))

    @property
    def tuned_as(self) -> Gemm:
        return self.gemm

    @property
    def sizes(self) -> tuple[int, ...]:
        gemm = self.gemm
        return (gemm.m, gemm.n, gemm.k) if gemm.batch == 1 else (gemm.batch, gemm.m, gemm.n, gemm.k)

    def lowered_as(self, target: Target) -> Kernel:
        """Return this kernel, or on a GPU its bare `Gemm` if that is the same computation.

        Only a bare `Gemm` can be built by `mma_schedule`, as it was when it was tuned.
        """
        return self if target.kind == "cpu" or len(self.epilogue.terms) > 1 else self.gemm
