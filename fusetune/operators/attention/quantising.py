"""The exact arithmetic of attention with a `compute_dtype`, in numpy.

In bfloat16, q, k, v and the weights are each rounded to it.

In int8, each feature of a head's k and v is its mean over the keys, plus a step times a level from
-127 to 127. q is multiplied by k's steps, and each query is then rounded to such levels too. The
means never pass through a rounded product: q times k's means is added to the products, and v's
means are added to the results. The weights have the levels from 0 to 255.

In both, a weight is rounded as a share of the largest in its block of `KEY_BLOCK` keys, and each
row is divided by the sum of its weights before rounding.

A kernel must do the same float32 operations up to each rounding of q, k and v.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusetune.arrays import Array, narrow, widen
from fusetune.operators.gemm.quantising import TINY

KEY_BLOCK = 64
LEVELS, WEIGHT_LEVELS = 127, 255
LEAST = float(np.finfo(np.float32).min)
# A weight near a tie may be rounded either way. This allows for two, beside values of at most 1.
TIE_ERROR = {"": 0, "bfloat16": 2.0**-8, "int8": 2 / WEIGHT_LEVELS}


class Rounded(NamedTuple):
    """A head's k or v as it is multiplied: levels × steps + means, with a row for each key."""

    levels: Array
    steps: Array
    means: Array

    @classmethod
    def of(cls, values: Array, compute_dtype: str) -> Rounded:
        if compute_dtype != "int8":
            zeros = np.zeros(values.shape[1], np.float32)
            return cls(_as_float(values, compute_dtype), zeros + 1, zeros)
        # Unlike a sum, this adds the keys in order.
        means = np.add.accumulate(values)[-1] * np.float32(1 / len(values))
        return cls(*_levels(values - means, axis=0), means)

    def first(self, count: int) -> Rounded:
        return self._replace(levels=self.levels[:count])


def _as_float(values: Array, compute_dtype: str) -> Array:
    if not compute_dtype:
        return widen(values, "float64")
    return np.where(np.isnan(values), values, widen(narrow(values, compute_dtype), "float64"))


def _levels(values: Array, axis: int) -> tuple[Array, Array]:
    """Return the levels of float32 values, and the steps that span them along an axis."""
    span = np.maximum(np.abs(values).max(axis, keepdims=True), TINY)
    levels = np.rint(values * (np.float32(LEVELS) / span))
    return levels.astype(np.float64), span / np.float32(LEVELS)


def queries(q: Array, k: Rounded, compute_dtype: str) -> Array:
    """Return the numbers by which k's levels are multiplied."""
    if compute_dtype != "int8":
        return _as_float(q, compute_dtype)
    return np.asarray(np.multiply(*_levels(q * k.steps, axis=1)))


def products(q: Array, k: Rounded, compute_dtype: str) -> Array:
    offsets = widen(q, "float64") @ k.means[:, None] if compute_dtype == "int8" else 0
    return np.asarray(queries(q, k, compute_dtype) @ k.levels.T + offsets)


def block_largest(scores: Array) -> Array:
    """Return, for each score, the largest in its row and its block of keys."""
    count = scores.shape[1]
    largest = np.maximum.reduceat(scores, np.arange(0, count, KEY_BLOCK), axis=1)
    return np.asarray(np.maximum(largest, LEAST).repeat(KEY_BLOCK, axis=1)[:, :count])


def rounded_weights(exponents: Array, compute_dtype: str) -> Array:
    """Round the weights of scores from which their blocks' largest have been subtracted."""
    weights = np.exp(np.minimum(exponents, 0))
    if compute_dtype == "int8":
        return np.asarray(np.rint(weights * WEIGHT_LEVELS) / WEIGHT_LEVELS)
    return _as_float(weights, compute_dtype)
