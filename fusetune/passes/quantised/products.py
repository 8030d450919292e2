"""Give a matmul or a convolution its operands' levels, where an integer kernel takes them.

With levels x and w, and zero points zx and zw, a sum over k products is

    Σ (x - zx)(w - zw) = Σ x w - zw Σ x - zx Σ (w - zw)

The kernel gives the first term, and the others go into its epilogue.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fusetune.arrays import Array
from fusetune.operators.gemm.quantising import GROUP_STEP, LONGEST_SUM
from fusetune.passes.quantised.linear import Levels, Linear, LinearWriter
from fusetune.passes.quantised.weights import Quantised
from fusetune.sizes import bounds, is_varying, symbols_of
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.nodes import BYTES, Kind, Node
from fusetune.workloads.graph.precisions import SUMS

_WHOLE_GROUP = 128  # the group of weights that have one scale for a whole column


def with_weights(
    writer: LinearWriter, node: Node, x: Levels, weights: Quantised, on_gpu: bool
) -> Linear | None:
    """Write a product of levels and weights that have at most a scale for each output channel.

    Return its value, or None if no kernel takes it. If x's scale isn't fixed, it is left out.
    """
    is_conv, (_, scales, _) = node.kind is not Kind.MATMUL, weights.parts
    summed = tuple(range(1, len(weights.shape))) if is_conv else (0,)
    if not (is_conv or len(weights.shape) == 2) or any(scales.shape[n] > 1 for n in summed):
        return None
    # A GPU's convolution needs a fixed image. So does the term of a zero point that is computed.
    if is_conv and (on_gpu or not x.fixed) and symbols_of(x.values.shape[1:]):
        return None
    blocks = weights.blocks().spread([0 if is_conv else 1])
    if blocks.levels.size // node.shape[-1] > LONGEST_SUM or (blocks.zeros % 1).any():
        return None
    levels, centred = blocks.levels, blocks.levels - blocks.zeros.astype("int16")
    zeros, (least, most) = blocks.zeros.ravel().astype("float64"), BYTES["int8"]
    if least <= centred.min() and centred.max() <= most:
        levels, zeros = centred, np.zeros(1)
    if on_gpu and (zeros.any() or not _is_symmetric(x)):
        return None

    scale, zero = x.fixed or (1.0, 0.0)
    node = replace(node, zero_point=int(zero)) if is_conv else node
    terms: list[tuple[Node, Any]] = []
    if zeros.any():
        terms.append((_input_sums(writer, node, x.values, levels), -zeros))
    terms.append((_sums(writer, node, x.values, writer.array(levels, "int8")), 1.0))
    offset = 0.0
    if not x.fixed:
        seen = _seen_weights(node, x.values, centred) if is_conv else centred.sum(0)
        terms.append((x.zero, -seen))
    elif not is_conv:  # a convolution subtracts its own
        offset = -zero * centred.sum(0)
    return Linear(tuple(terms[::-1]), offset).times(blocks.scales.ravel().astype("float64") * scale)


def of_activations(
    writer: LinearWriter, node: Node, a: Levels, b: Levels, on_gpu: bool
) -> Linear | None:
    """Write a matmul of two computed values whose scales are fixed, or return None."""
    depth, right = a.values.shape[-1], b.values
    if not (a.fixed and b.fixed and node.kind is Kind.MATMUL) or bounds(depth)[1] > LONGEST_SUM:
        return None
    if on_gpu and not (_is_symmetric(a) and _is_symmetric(b)):
        return None
    if not on_gpu and symbols_of(right.shape[-2:]):  # only float32 GEMMs take any n and k there
        return None
    (a_scale, a_zero), (b_scale, b_zero) = a.fixed, b.fixed
    if right.dtype == "uint8":
        shifted = writer.op("add", writer.widened(right), writer.array(-128))
        right, b_zero = writer.cast(writer.fresh(), shifted, "int8"), b_zero - 128
    terms: list[tuple[Node, Any]] = []
    if b_zero:
        terms.append((writer.row_sums(a.values), -b_zero))
    if a_zero:
        ones = _ones(writer, (*right.shape[:-2], 1, depth), a.values.dtype)
        columns = replace(node, name=writer.fresh(), shape=(*ones.shape[:-1], node.shape[-1]))
        terms.append((_sums(writer, columns, ones, right), -a_zero))
    terms.append((_sums(writer, node, a.values, right), 1.0))
    return Linear(tuple(terms), depth * a_zero * b_zero).times(a_scale * b_scale)


def in_groups(writer: LinearWriter, node: Node, weights: Quantised) -> Node | None:
    """Write a matmul of float32 values and weights that are quantised in groups of rows."""
    if node.kind is not Kind.MATMUL or len(weights.shape) != 2:
        return None
    depth, block = weights.shape[0], weights.sizes[0]
    size = block if block < depth else _WHOLE_GROUP
    if size % GROUP_STEP:
        return None
    blocks, rows = weights.blocks().spread([1]), np.arange(0, depth, size) // block
    sides = [blocks.scales, *([blocks.zeros] if blocks.zeros.any() else [])]
    inputs = [writer.array(blocks.levels, "int8"), *(writer.array(each[rows]) for each in sides)]
    names = (node.inputs[0], *(each.name for each in inputs))
    return writer.add(
        replace(node, inputs=names, numbers=(weights.bits, size), compute=weights.compute)
    )


def _ones(writer: LinearWriter, shape: Shape, dtype: str) -> Node:
    """Add a constant of ones. If its shape varies, it is the start of the largest."""
    if not is_varying(size := math.prod(shape)):
        return writer.array(np.ones(shape), dtype)
    largest = writer.array(np.ones(bounds(size)[1]), dtype)
    return writer.view(largest, shape, ("slice", 0, 0, size, 1), ("reshape", shape))


def _is_symmetric(x: Levels) -> bool:
    return x.values.dtype == "int8" and x.fixed is not None and x.fixed[1] == 0


def _sums(writer: LinearWriter, node: Node, x: Node, w: Node) -> Node:
    return writer.add(replace(node, name=node.name + SUMS, inputs=(x.name, w.name)))


def _input_sums(writer: LinearWriter, node: Node, x: Node, weights: Array) -> Node:
    """Add the sum of the levels that each of a product's results reads."""
    if node.kind is Kind.MATMUL:
        return writer.row_sums(x)
    outputs = 1 if node.numbers[0] == 1 else len(weights)  # with one group, all read the same
    ones = writer.array(np.ones((outputs, *weights.shape[1:])), "int8")
    windows = replace(node, name=writer.fresh(), shape=(*node.shape[:-1], outputs))
    return _sums(writer, windows, x, ones)


def _seen_weights(conv: Node, x: Node, weights: Array) -> Array:
    """Return the sum of the weights that meet x and not its padding, for each pixel and channel.

    An axis on which no window meets the padding has length 1.
    """
    rank, numbers = len(x.shape) - 2, [*map(int, conv.numbers)]
    seen = np.moveaxis(weights.sum(-1, dtype="float64"), 0, -1)
    for axis in range(rank):
        stride, dilation, before = numbers[1 + axis :: rank][:3]
        starts = np.arange(conv.shape[1 + axis])[:, None] * stride - before
        places = starts + np.arange(seen.shape[axis]) * dilation
        inside = (places >= 0) & (places < x.shape[1 + axis])
        seen = np.moveaxis(
            np.tensordot(inside[:1] if inside.all() else inside, seen, (1, axis)), 0, axis
        )
    return seen
