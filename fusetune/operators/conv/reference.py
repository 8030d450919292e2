"""A convolution's random inputs, and its result in numpy, in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusetune.arrays import Array, widen
from fusetune.workloads import epilogues
from fusetune.workloads.cases import draw_factors

if TYPE_CHECKING:
    from fusetune.operators.conv.workload import Conv


def random_inputs(conv: Conv, seed: int) -> list[Array]:
    """Draw inputs that expose a wrong kernel. w is scaled so that sums are near 1."""
    rng, scale = np.random.default_rng(seed), 1 / math.sqrt(conv.depth)
    return [draw_factors(rng, each, scale if each.name == "w" else 1) for each in conv.inputs]


def compute(conv: Conv, inputs: Sequence[Array]) -> Array:
    """Sum a matmul for each tap of the window, and apply the epilogue."""
    channels = 1 if conv.layout == "nchw" else -1
    arrays = {
        argument.name: np.moveaxis(widen(array, "float64"), channels % array.ndim, -1)
        for argument, array in zip(conv.inputs, inputs, strict=True)
    }
    borders = [conv.padding[axis :: conv.rank] for axis in range(conv.rank)]
    x = np.pad(arrays["x"], [(0, 0), *borders, (0, 0)])
    y = np.zeros((conv.pixels, conv.groups, conv.group_outputs))
    for tap in np.ndindex(conv.kernel):
        axes = zip(tap, conv.dilation, conv.out_size, conv.stride, strict=True)
        window = (slice(at * d, at * d + (count - 1) * s + 1, s) for at, d, count, s in axes)
        a = x[:, *window].reshape(conv.pixels, conv.groups, conv.group_inputs)
        b = arrays["w"][:, *tap].reshape(conv.groups, conv.group_outputs, conv.group_inputs)
        if conv.group_inputs == 1:
            y += a * b[..., 0]
        else:
            y += np.matmul(a.swapaxes(0, 1), np.ascontiguousarray(b.swapaxes(1, 2))).swapaxes(0, 1)
    y = epilogues.apply(conv.epilogue, y.reshape(conv.batch, *conv.out_size, -1), arrays)
    return np.ascontiguousarray(np.moveaxis(y, -1, channels))
