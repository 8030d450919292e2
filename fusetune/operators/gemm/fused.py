"""A GEMM within a model, with the strides and the epilogue that fusion gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from fusetune.arrays import Argument, Array, Bounds
from fusetune.devices.target import Target
from fusetune.operators.gemm import quantising, reference
from fusetune.operators.gemm.workload import Gemm
from fusetune.workloads import epilogues
from fusetune.workloads.graph.bounds import formula_bounds, product_error, spread, viewed
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.kernels import flat_arguments
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class FusedGemm(Kernel):
    """A model's kernel c = epilogue(a @ b). `gemm` is the bare matmul, which is what gets tuned.

    Layouts are (batch, row, column), as each array is stored. The last axis is contiguous.

    The arguments are a, b, any `side_inputs`, the epilogue's operands and c. If it `smooths`, each
    row of a is multiplied by a vector before it is rounded, which evens out the columns' sizes.
    """

    op: ClassVar[str] = "gemm"
    function: ClassVar[str] = "gemm"

    gemm: Gemm
    a: Layout
    b: Layout
    c: Layout
    epilogue: Formula
    smooths: bool = field(default=False, metadata={"added_later": True})

    @classmethod
    def plain(cls, gemm: Gemm) -> FusedGemm:
        """Express a standalone GEMM with dense layouts, and its epilogue as a formula."""
        shape = (gemm.batch * gemm.m, gemm.n)
        shapes = {"bias": shape[1:], "column_scale": shape[1:], "row_scale": (shape[0], 1)}
        operands = {
            each.name: Operand(
                each.dtype, Layout.dense(shapes.get(each.name, shape)).broadcast(shape)
            )
            for each in gemm.inputs[2:]
        }
        epilogue = epilogues.formula(gemm.epilogue, operands, gemm.scale, gemm.out_dtype)
        a, b, c = (
            Layout.dense((gemm.batch, *each.shape[-2:])) for each in (*gemm.inputs[:2], gemm.output)
        )
        return cls(replace(gemm, epilogue=(), scale=1.0), a, b, c, epilogue)

    @property
    def side_inputs(self) -> tuple[Argument, ...]:
        """The dense float32 arrays that the product needs beside a and b."""
        gemm = self.gemm
        return (Argument("smoothing", (gemm.k,), "float32"),) if self.smooths else gemm.group_inputs

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        b_dtype = "float32" if self.gemm.widens_b else self.gemm.inputs[1].dtype  # until packed
        a, b = Operand(self.gemm.dtype, self.a), Operand(b_dtype, self.b)
        sides = (Operand(each.dtype, Layout.dense(each.shape)) for each in self.side_inputs)
        c = Operand(self.gemm.out_dtype, self.c)
        return flat_arguments(a, b, *sides, *self.epilogue.operands, c)

    def bounds(self, inputs: Sequence[Array]) -> Bounds | None:
        gemm, end = self.gemm, 2 + len(self.side_inputs)
        if gemm.out_dtype == "int32" and len(self.epilogue.terms) > 1:
            return None
        a, b = reference.factors(gemm, viewed(inputs[0], self.a), viewed(inputs[1], self.b))
        sides = [
            x.reshape(each.shape) for x, each in zip(inputs[2:], self.side_inputs, strict=False)
        ]
        a = a * sides.pop() if self.smooths else a
        a, b = quantising.factors(gemm, a, b, sides, "float64")
        c = Operand(gemm.out_dtype, self.c)
        with np.errstate(all="ignore"):
            product = (a @ b).reshape(-1, gemm.n)
            if gemm.out_dtype == "int32":
                return spread(product, product, c)
            norms = np.linalg.norm(a, axis=2, keepdims=True) * np.linalg.norm(
                b, axis=1, keepdims=True
            )
            error = product_error(norms.reshape(product.shape), gemm.k)
            return formula_bounds(self.epilogue, inputs[end:], c, product, error)

    @property
    def tuned_as(self) -> Gemm:
        return self.gemm

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return self.gemm.takes_its_ranges(on_gpu)

    @property
    def deciding_size(self) -> int:
        return self.gemm.deciding_size

    @property
    def sizes(self) -> tuple[int, ...]:
        gemm = self.gemm
        return (gemm.m, gemm.n, gemm.k) if gemm.batch == 1 else (gemm.batch, gemm.m, gemm.n, gemm.k)

    def lowered_as(self, target: Target) -> Kernel:
        """Return this kernel, or on a GPU its bare `Gemm` if that is the same computation.

        Only a bare `Gemm` can be built by `mma_schedule`, as it was when it was tuned.
        """
        return self if target.kind == "cpu" or len(self.epilogue.terms) > 1 else self.gemm
