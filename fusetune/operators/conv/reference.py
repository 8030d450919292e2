"""A convolution's random inputs, and its result in numpy, in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusetune.arrays import Argument, Array, widen
from fusetune.operators.conv.keys import COLUMN_SCALE
from fusetune.workloads import epilogues
from fusetune.workloads.cases import draw_factors
from fusetune.workloads.graph.nodes import BYTES

if TYPE_CHECKING:
    from fusetune.operators.conv.workload import Conv

_TYPICAL = {"int8": 74, "uint8": 147}  # the size of a random value
_BYTE_SPREAD = 40  # the typical size of an 8-bit output in a check
_WINOGRAD_REACH = 3  # how far a patch of x extends past one of the windows within it


def random_inputs(conv: Conv, seed: int) -> list[Array]:
    """Draw inputs that expose a wrong kernel.

    w, or else column_scale, brings the sums to about 1, or to the range of an 8-bit output.
    """
    rng, wanted = np.random.default_rng(seed), _BYTE_SPREAD if conv.output.dtype in BYTES else 1
    sum_size = math.sqrt(conv.depth) * math.prod(_TYPICAL.get(e.dtype, 1) for e in conv.inputs[:2])

    def draw(argument: Argument) -> Array:
        if argument.dtype in BYTES:
            least, most = BYTES[argument.dtype]
            return rng.integers(least, most + 1, argument.shape, np.dtype(argument.dtype))
        scales = {"x": 1, "w": 1 / sum_size, COLUMN_SCALE: wanted / sum_size}
        return draw_factors(rng, argument, scales.get(argument.name, wanted))

    return list(map(draw, conv.inputs))


def compute(conv: Conv, inputs: Sequence[Array]) -> Array:
    """Convolve and apply the epilogue. An 8-bit result is clipped, but not rounded."""
    channels = 1 if conv.layout == "nchw" else -1
    arrays = {
        argument.name: np.moveaxis(widen(array, "float64"), channels % array.ndim, -1)
        for argument, array in zip(conv.inputs, inputs, strict=True)
    }
    y = sums(conv, arrays["x"], arrays["w"]).reshape(conv.batch, *conv.out_size, -1)
    y = epilogues.apply(conv.epilogue, y, arrays)
    if conv.output.dtype in BYTES:
        y = np.clip(y, *BYTES[conv.output.dtype])
    return np.ascontiguousarray(np.moveaxis(y, -1, channels))


def sums(conv: Conv, x: Array, w: Array) -> Array:
    """Sum a matmul for each tap of the window, as (pixel, channel). x and w are channels last."""
    y = np.zeros((conv.pixels, conv.groups, conv.group_outputs))
    for tap, window in zip(np.ndindex(conv.kernel), _windows(conv, x), strict=True):
        a = window.reshape(conv.pixels, conv.groups, conv.group_inputs)
        b = w[:, *tap].reshape(conv.groups, conv.group_outputs, conv.group_inputs)
        if conv.group_inputs == 1:
            y += a * b[..., 0]
        else:
            y += np.matmul(a.swapaxes(0, 1), np.ascontiguousarray(b.swapaxes(1, 2))).swapaxes(0, 1)
    return y.reshape(conv.pixels, -1)


def norms(conv: Conv, x: Array, w: Array) -> Array:
    """Return, for each sum, the norm of its weights times that of the values that it may mix in.

    Those are its window's. Winograd's transforms also add and cancel the pixels around it.
    """
    from scipy import ndimage  # imported late, since it takes a while

    squares = np.square(x).reshape(*x.shape[:-1], conv.groups, -1).sum(-1)
    if conv.suits_winograd:
        side = 2 * _WINOGRAD_REACH + 1
        squares = ndimage.maximum_filter(np.nan_to_num(squares, nan=np.inf), (1, side, side, 1))
    of_x = np.sqrt(sum(_windows(conv, squares))).reshape(conv.pixels, conv.groups, 1)
    of_w = np.linalg.norm(w.reshape(conv.groups, conv.group_outputs, -1), axis=2)
    return (of_x * of_w).reshape(conv.pixels, -1)


def _windows(conv: Conv, x: Array) -> Iterator[Array]:
    """Yield, for each tap, the value of x that it reads at each position of y."""
    borders = [conv.padding[axis :: conv.rank] for axis in range(conv.rank)]
    x = np.pad(x, [(0, 0), *borders, (0, 0)])
    for tap in np.ndindex(conv.kernel):
        axes = zip(tap, conv.dilation, conv.out_size, conv.stride, strict=True)
        yield x[:, *(slice(at * d, at * d + (n - 1) * s + 1, s) for at, d, n, s in axes)]
