"""The bounds within which a right attention kernel's results lie, whatever its inputs are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fusetune.arrays import EPSILON, Array, Bounds, widen
from fusetune.operators.attention import quantising
from fusetune.workloads.cases import sum_error
from fusetune.workloads.graph.bounds import evaluate, viewed
from fusetune.workloads.graph.layout import Layout, Runs, address

if TYPE_CHECKING:
    from fusetune.operators.attention.fused import FusedAttention

_MOST_HEADS, _MOST_SCORES = 16, 2**19  # that are bounded
_SLACK = 2e-5  # the error of a formula's functions and of exp, in a score
_ABSORBING = 1e30  # a mask this large leaves nothing of a product, however that is rounded
_SMALLEST = {"float32": 2.0**-120, "bfloat16": 2.0**-120, "float16": 2.0**-24}  # that is kept


def attention_bounds(kernel: FusedAttention, inputs: Sequence[Array]) -> Bounds:
    """Bound a sample of the rows of a sample of the heads. The rest of the bounds are NaN."""
    attention, rng = kernel.attention, np.random.default_rng(0)
    if 0 in attention.scores_shape:  # a sum over no keys is zero
        return Bounds(*np.zeros((2, max(0, kernel.y.span))))
    heads = _sample(rng, attention.batch * attention.heads, _MOST_HEADS)
    q, k, v = map(viewed, inputs, (kernel.q, kernel.k, kernel.v))
    y = kernel.y.reshape((q.size // attention.head_size, attention.head_size))
    flat = np.full((2, kernel.y.span), np.nan)
    for number in heads:
        batch, head = divmod(number, attention.heads)
        queries = _sample(rng, attention.length, _MOST_SCORES // len(heads) // attention.kv_length)
        rows, shared = number * attention.length + queries, (batch, head // attention.group)
        own = (widen(each, "float32") for each in (q[batch, head, queries], k[shared], v[shared]))
        with np.errstate(all="ignore"):
            middle, room = _head(kernel, inputs[3:], rows, *own)
            room += EPSILON[attention.dtype] * np.abs(middle) + _SMALLEST[attention.dtype]
            flat[:, _places(y, rows)] = middle - room, middle + room
    return Bounds(*flat)


def _sample(rng: np.random.Generator, count: int, most: int) -> Array:
    """Choose some numbers below `count`. The first and the last are always among them."""
    return np.union1d(rng.choice(count, min(count, most), replace=False), [0, count - 1])


def _places(layout: Layout, rows: Array) -> Array:
    """Return the places of the elements in some rows of a matrix."""

    def along(runs: Runs, numbers: Array) -> Array:
        return np.broadcast_to(address(runs, numbers), numbers.shape)

    columns = along(layout.axes[1], np.arange(layout.shape[1]))
    return np.asarray(along(layout.axes[0], rows)[:, None] + columns)


def _head(
    kernel: FusedAttention, operands: Sequence[Array], rows: Array, q: Array, k: Array, v: Array
) -> tuple[Array, Array]:
    """Return the results in some rows of one head, and how far from them a kernel may be."""
    attention, compute_dtype = kernel.attention, kernel.attention.compute_dtype
    keys, values = (quantising.Rounded.of(each, compute_dtype) for each in (k, v))
    is_16_bit = attention.dtype != "float32"  # so tensor cores may multiply it
    error = _product_sizes(q, keys, compute_dtype) * sum_error(attention.head_size, is_16_bit)
    low, high = _scores(kernel, operands, rows, quantising.products(q, keys, compute_dtype), error)
    largest = high.max(axis=1, keepdims=True)
    least, most = np.exp(low - largest), np.exp(high - largest)
    if is_16_bit:
        rounding = EPSILON[attention.dtype] / 2 * most + _SMALLEST[attention.dtype]
        least, most = least - rounding, most + rounding
    summing = sum_error(attention.kv_length, is_16_bit)
    total, total_doubt = _middle_and_doubt(least.sum(1)[:, None], most.sum(1)[:, None], summing)
    if compute_dtype:
        low_top, high_top = map(quantising.block_largest, (low, high))
        least = quantising.rounded_weights(low - high_top, compute_dtype) * np.exp(
            low_top - largest
        )
        most = quantising.rounded_weights(high - low_top, compute_dtype) * np.exp(
            high_top - largest
        )
    weights, doubt = _middle_and_doubt(least, most, summing)
    centred = values.levels * values.steps
    middle = weights @ centred / total
    room = doubt @ np.abs(centred) + np.abs(middle) * total_doubt
    room = room / np.maximum(total - total_doubt, 0) + summing * np.abs(values.means)
    middle += values.means
    if kernel.guard in ("masked", "nan"):
        is_zero = np.isneginf(largest) & np.isfinite(centred).all(axis=0)
        middle[is_zero] = room[is_zero] = 0
    return middle, room


def _middle_and_doubt(least: Array, most: Array, relative_error: float) -> tuple[Array, Array]:
    return (most + least) / 2, (most - least) / 2 + most * relative_error + _SMALLEST["float32"]


def _product_sizes(q: Array, keys: quantising.Rounded, compute_dtype: str) -> Array:
    """Return the sum of the sizes of each product's terms. A kernel may offset k's int8 levels."""
    offset = quantising.LEVELS if compute_dtype == "int8" else 0
    sizes = np.abs(quantising.queries(q, keys, compute_dtype)) @ (np.abs(keys.levels.T) + offset)
    return np.asarray(sizes + np.abs(q) @ np.abs(keys.means[:, None]))


def _scores(
    kernel: FusedAttention, operands: Sequence[Array], rows: Array, product: Array, error: Array
) -> tuple[Array, Array]:
    """Return the least and the most that a kernel's scores may be in some rows."""
    attention, formula, dense = kernel.attention, kernel.scores, Layout.dense(product.shape)
    pairs = zip(operands, formula.operands, strict=True)
    loads = [array[_places(each.layout, rows)].reshape(-1) for array, each in pairs]
    formula = replace(formula, operands=tuple(replace(e, layout=dense) for e in formula.operands))
    # In float32, so that a large mask absorbs a small score just as it does in the kernel.
    ends = [
        evaluate(formula, loads, product.shape, "float32", product + sign * error, sign * _SLACK)
        for sign in (-1, 1)
    ]
    low, high = (widen(pick(*ends), "float64") for pick in (np.minimum, np.maximum))
    size = np.maximum(np.abs(low), np.abs(high))
    slack = np.where(size < _ABSORBING, _SLACK + 2 * EPSILON["float32"] * size, 0)
    low, high = low - slack, high + slack
    if attention.diagonal is not None and not kernel.scores_are_causal:
        last_keys = rows[:, None] % attention.length + attention.diagonal
        is_hidden = np.arange(attention.kv_length) > last_keys
        low[is_hidden] = high[is_hidden] = -np.inf
    return low, high
