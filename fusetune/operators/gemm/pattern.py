"""Match a group of a model's operators to one GEMM with an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.gpu.source import is_scaled
from fusetune.operators.gemm.quantising import SCALE_STEPS
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import least, symbols_of
from fusetune.workloads.graph.kernels import Place, Step
from fusetune.workloads.graph.layout import Inexpressible, Layout, stride_of
from fusetune.workloads.graph.nodes import FLOATS, Graph, Kind, Node
from fusetune.workloads.graph.patterns import (
    FormulaBuilder,
    behind_views,
    inverse_moves,
    is_storable,
    sole_anchor,
)

_MOST_EPILOGUE_TERMS = 32
_FEW_ROWS = 16  # with more, widening a weight from bfloat16 may cost more than its reads save


def match_gemm(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    """Match one matmul, with views before it and views and elementwise operators after it."""
    if not (matmul := sole_anchor(group)) or matmul.kind is not Kind.MATMUL:
        return None
    result, (lhs, rhs, *sides) = group[-1], (graph.nodes[name] for name in matmul.inputs)
    k, n = rhs.shape[-2:]
    batch, m = rhs.size // (k * n), matmul.size * k // rhs.size

    (a_source, a), (b_source, b) = (behind_views(graph, group, name) for name in matmul.inputs[:2])
    a, b = a.reshape((batch, m, k)), b.reshape((batch, k, n))
    a_transposed = stride_of(a.axes[2]) != 1 and m != 1
    a = a.permute((0, 2, 1)) if a_transposed else a
    transposed = stride_of(b.axes[2]) != 1 or n == 1  # a lone column must be contiguous
    b = b.permute((0, 2, 1)) if transposed else b
    back, reached = inverse_moves(group, matmul)
    if reached is not matmul:
        raise Inexpressible
    c = Layout.dense(result.shape).after((*back, ("reshape", (batch, m, n))))
    if any(stride_of(x.axes[1]) is None or stride_of(x.axes[2]) != 1 for x in (a, b, c)):
        raise Inexpressible

    builder = FormulaBuilder(graph, group, (batch * m, n))
    value = builder.value(result.name, (*back, ("reshape", (batch * m, n))))
    epilogue, reads = builder.finish(value, _MOST_EPILOGUE_TERMS)
    packs = b_source.kind is Kind.CONSTANT and b.is_dense and not (on_gpu or symbols_of(b))
    if n == 1:
        transposed, b = False, b.permute((0, 2, 1))
    gemm = Gemm(
        m, n, k, batch, lhs.dtype, result.dtype, transposed, packs, a_transposed=a_transposed
    )
    gemm = _narrowed(gemm, matmul, rhs)
    if packs and b_source.fits_bfloat16 and gemm.is_plain and batch == 1 and least(m) <= _FEW_ROWS:
        gemm = replace(gemm, b_dtype="bfloat16")
    if on_gpu and is_scaled(gemm) and len(epilogue.terms) > 1:
        # Tuned with no scale, its sums would overflow a narrow result, and need fewer registers.
        gemm = replace(gemm, epilogue=SCALE_STEPS)
    smooths = bool(sides) and not gemm.group_size
    fused = FusedGemm(gemm, Layout(a.axes), Layout(b.axes), c, epilogue, smooths)
    factors = Place(a_source.name, a.offset), Place(b_source.name, b.offset)
    reads = (*factors, *(Place(each.name) for each in sides), *reads)
    if matmul.dtype in FLOATS:
        suits = is_storable(result)
    else:  # a formula can't compute in int32
        suits = len(epilogue.terms) == 1 and result.dtype == matmul.dtype
    if gemm.problems() or not suits or (on_gpu and not _gpu_can_lower(fused, reads)):
        raise Inexpressible
    return Step(fused, reads, tuple(node.name for node in group))


def _narrowed(gemm: Gemm, matmul: Node, rhs: Node) -> Gemm:
    """Return the GEMM with the narrow types that its node asks for."""
    if matmul.numbers:
        bits, size = map(int, matmul.numbers)
        gemm = replace(gemm, b_dtype=f"int{bits}", group_size=size, compute_dtype=matmul.compute)
        return replace(gemm, b_zero_points=len(matmul.inputs) > 3)
    if matmul.compute != "int8":
        return replace(gemm, compute_dtype=matmul.compute)
    # Two activations are multiplied in int8 only within attention's kernel.
    return replace(gemm, b_dtype="int8", compute_dtype="int8") if rhs.dtype == "int8" else gemm


def _gpu_can_lower(fused: FusedGemm, reads: Sequence[Place]) -> bool:
    """Return whether the GPU families can take this GEMM. They need dense, aligned matrices."""
    sizes = (ITEM_BYTES[each.dtype] for each in fused.arguments)
    starts = (place.offset * size for place, size in zip(reads, sizes, strict=False))
    dense = all(layout.is_dense for layout in (fused.a, fused.b, fused.c))
    aligned = not any(start % GPU_ALIGNMENT_BYTES for start in starts)
    return dense and aligned
