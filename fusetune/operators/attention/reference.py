"""Attention's random inputs, and its result in numpy, in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusetune.arrays import Array, narrow, widen
from fusetune.operators.attention import quantising
from fusetune.workloads.cases import draw_factors

if TYPE_CHECKING:
    from fusetune.operators.attention.workload import Attention

# The scores' standard deviation. A few keys then carry each row, so that a missing one shows.
SCORE_SPREAD = 2.5
_FACTOR_VARIANCE = 7 / 12  # of `draw_factors`
_BLOCK_SCORES = 2**20  # computed at a time
WORKING_BYTES = 32 * _BLOCK_SCORES
_LEAST = {"float32": -(2 - 2**-23) * 2**127, "float16": -65504, "bfloat16": -(2 - 2**-7) * 2**127}


def random_inputs(attention: Attention, seed: int) -> list[Array]:
    """Draw inputs that expose a wrong kernel."""
    rng, (q, k, v, *mask) = np.random.default_rng(seed), attention.inputs
    spread = attention.factor * math.sqrt(attention.head_size) * _FACTOR_VARIANCE
    size = math.sqrt(SCORE_SPREAD / spread)
    drawn = [draw_factors(rng, q, size), draw_factors(rng, k, size), draw_factors(rng, v)]
    return drawn + [narrow(_random_mask(rng, each.shape, each.dtype), each.dtype) for each in mask]


def _random_mask(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    """Draw biases, and hide some keys by minus infinity and some by the type's least number.

    The rows that break an online softmax are added as far as half of the rows stay ordinary.
    """
    keys, least = shape[-1], _LEAST[dtype]
    mask = rng.standard_normal((math.prod(shape[:-1]), keys), np.float32)
    kinds = rng.integers(0, 16, mask.shape, np.uint8)
    mask[kinds == 0], mask[kinds == 1] = -np.inf, least
    most = keys - max(1, keys // 8)
    hidden = [(most, -np.inf), (keys, -np.inf), (keys, least), (most, least)]
    rows = rng.permutation(len(mask))[: len(mask) // 2]
    for row, (count, value) in zip(rows, hidden, strict=False):
        mask[row, :count] = value
    return mask.reshape(shape)


def compute(attention: Attention, inputs: Sequence[Array]) -> Array:
    """Compute a block of queries at a time, so that memory stays linear in the lengths."""
    (q, k, v, *masks), compute_dtype = inputs, attention.compute_dtype
    masks = [np.broadcast_to(each, attention.scores_shape) for each in masks]
    if 0 in attention.scores_shape:
        return np.zeros(q.shape)
    y, step = np.empty(q.shape), max(1, _BLOCK_SCORES // attention.kv_length)
    for batch, head in np.ndindex(q.shape[:2]):
        shared = (batch, head // attention.group)
        keys, values = (quantising.Rounded.of(each[shared], compute_dtype) for each in (k, v))
        for first in range(0, attention.length, step):
            block = (batch, head, slice(first, first + step))
            seen = attention.kv_length
            if attention.diagonal is not None:
                seen = min(seen, max(1, first + step + attention.diagonal))
            scores = quantising.products(q[block], keys.first(seen), compute_dtype)
            scores *= attention.factor
            for mask in masks:
                scores += widen(mask[block][:, :seen], "float64")
            if attention.diagonal is not None:
                start = min(seen, max(0, first + attention.diagonal))  # all see the keys before it
                corner = first + attention.diagonal - start
                scores[:, start:][~np.tri(len(scores), seen - start, corner, dtype=bool)] = -np.inf
            y[block] = _weighted(scores, values.first(seen), compute_dtype)
    return y


def _weighted(scores: Array, values: quantising.Rounded, compute_dtype: str) -> Array:
    """Return softmax(scores) @ values, with zeros for a row whose scores are all minus infinity."""
    largest = scores.max(axis=1, keepdims=True)
    is_empty = np.isneginf(largest)
    scores -= np.where(is_empty, 0, largest)
    weights = rounded = np.exp(scores)
    if compute_dtype:
        tops = quantising.block_largest(scores)
        rounded = quantising.rounded_weights(scores - tops, compute_dtype) * np.exp(tops)
    results = rounded @ values.levels * values.steps
    totals = np.where(is_empty, 1, weights.sum(axis=1, keepdims=True))
    return np.where(is_empty, 0, results / totals + values.means)
