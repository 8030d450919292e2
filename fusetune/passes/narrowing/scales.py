"""Choose the scales of activations and weights, in numpy.

Weights are given with their output channel last, and their input channel before that.
"""

from __future__ import annotations

import numpy as np

from fusetune.arrays import Array, ceil_div
from fusetune.passes.narrowing.writer import Statistics

_TINY = 1e-20
# A channel that the samples found quiet is taken to matter at least this much, beside the median.
_QUIETEST = 0.25
_HEADROOM = 1.1  # of a fixed range over the samples' peak, since other inputs will go further


def balance(activations: Array, weights: Array) -> Array:
    """Return what to divide each input channel by, and so to multiply its weights by.

    It gives a channel's activations and weights the same size, as SmoothQuant does (Xiao et al.,
    2023). So a few channels of outliers no longer take up the whole of the 8-bit range.
    """
    if not (live := (activations * weights) > 0).any():
        return np.ones(len(activations))
    weights = np.maximum(weights, 1e-4 * np.median(weights[live]))
    least = _QUIETEST * np.median((activations * weights)[live])
    factors = np.sqrt(np.maximum(activations, least / weights) / weights)
    return (factors / np.median(factors[live])).clip(1e-6, 1e6)


def input_sizes(weights: Array) -> Array:
    """Return the root mean square of each input channel's weights, beside their own outputs'."""
    flat = weights.reshape(-1, weights.shape[-1])
    squares = np.square(weights / np.maximum(np.abs(flat).max(axis=0), _TINY))
    return np.sqrt(squares.reshape(-1, *weights.shape[-2:]).mean(axis=(0, 2), dtype=np.float64))


def fixed_steps(seen: Statistics, weight_sizes: Array | None, levels: int) -> Array:
    """Return each channel's step, for activations that get `levels` steps from zero to a peak."""
    if weight_sizes is None:  # several kernels read them
        factors = np.sqrt(np.maximum(seen.peak, max(np.median(seen.peak), _TINY)))
    else:
        factors = balance(seen.peak, weight_sizes)
    return factors * (_HEADROOM * (seen.peak / factors).max() or 1) / levels


def output_steps(weights: Array) -> Array:
    """Return each output channel's step, for weights from -127 to 127."""
    return np.maximum(np.abs(weights.reshape(-1, weights.shape[-1])).max(axis=0), _TINY) / 127


def group_steps(weights: Array, importance: Array, bits: int, size: int) -> Array:
    """Return the step of each group of `size` rows and each column, for k × n weights.

    The weight that is furthest from zero takes the most negative level, whichever its sign. The
    step is then fitted to those levels by least squares, with the rows' `importance` as weights.
    """
    most, spare = 2 ** (bits - 1), ceil_div(len(weights), size) * size - len(weights)
    groups = np.pad(weights, ((0, spare), (0, 0))).reshape(-1, size, weights.shape[1])
    counted = np.pad(importance, (0, spare)).reshape(-1, size, 1).astype(np.float32)
    highest, lowest = groups.max(axis=1, keepdims=True), groups.min(axis=1, keepdims=True)
    steps = np.where(highest > -lowest, highest, np.minimum(lowest, -_TINY)) / -most
    if bits < 8:  # with more, a smaller step clips more than the fit gains
        levels = np.rint(groups / steps).clip(-most, most - 1)
        fitted = (counted * levels * groups).sum(1) / (counted * levels * levels).sum(1)
        return np.where(np.abs(fitted) > 0, fitted, steps[:, 0])
    return steps[:, 0]
