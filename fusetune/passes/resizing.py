"""ONNX's Resize as a weighted sum of a few neighbours along each axis.

TVM's operator takes its scale from the rounded sizes, and has no antialiasing, `axes` or policy for
the aspect ratio. It stays in use where none of that matters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from fusetune.arrays import Array
from fusetune.passes.extents import sliced
from fusetune.passes.rewriting import Expr, dtype_of, shape_of
from fusetune.sizes import is_varying, most

_ROUNDINGS: dict[bytes, Callable[[Array], Array]] = {
    b"round_prefer_floor": lambda x: np.ceil(x - 0.5),
    b"round_prefer_ceil": lambda x: np.floor(x + 0.5),
    b"floor": np.floor,
    b"ceil": np.ceil,
}
_POLICIES = {b"not_larger": min, b"not_smaller": max}


def resize(
    emit: Callable[[Expr], Expr],
    x: Expr,
    attributes: Mapping[str, Any],
    scales: Array | None,
    sizes: Array | None,
) -> Expr | None:
    """Write out a Resize, or return None where TVM's own operator should be used."""
    shape = shape_of(x)
    axes = [axis % len(shape) for axis in attributes.get("axes", range(len(shape)))]
    old = np.array([shape[axis] for axis in axes])
    if scales is not None and scales.size:
        new, factors = (old.astype("float32") * scales).astype(int), scales.astype("float64")
    elif policy := _POLICIES.get(attributes.get("keep_aspect_ratio_policy", b"")):
        factors = np.full(len(axes), policy(sizes / old))
        new = np.floor(old * factors + 0.5).astype(int)
    else:
        new, factors = np.asarray(sizes), sizes / old
    mode = attributes.get("coordinate_transformation_mode", b"half_pixel")
    only_spatial = 3 <= len(shape) <= 5 and "axes" not in attributes and (factors[:2] == 1).all()
    if mode == b"tf_crop_and_resize" or (
        only_spatial
        and not smooths(attributes)
        and np.allclose(old * factors, new, rtol=1e-9, atol=0)
    ):
        return None
    return written_out(emit, x, attributes, zip(axes, new.tolist(), factors.tolist(), strict=True))


def smooths(attributes: Mapping[str, Any]) -> bool:
    """Return whether it takes a setting that TVM's operator lacks."""
    mode = attributes.get("coordinate_transformation_mode")
    return bool(attributes.get("antialias")) or mode == b"half_pixel_symmetric"


def written_out(
    emit: Callable[[Expr], Expr],
    x: Expr,
    attributes: Mapping[str, Any],
    changes: Iterable[tuple[int, int, float]],
) -> Expr:
    """Resize by each (axis, new length, scale).

    Where a length varies, the indices and weights are the first of those for its largest value.
    The caller makes sure that they don't depend on the length.
    """
    shape, dtype = shape_of(x), dtype_of(x)
    mode = attributes.get("coordinate_transformation_mode", b"half_pixel")
    nearest = attributes.get("mode", b"nearest") == b"nearest"
    x = x if nearest or dtype == "float64" else emit(R.astype(x, "float32"))
    for axis, count, factor in changes:
        if factor == 1:
            continue
        centres = _centres(mode, most(shape[axis]), most(count), factor)
        if nearest:
            places = _ROUNDINGS[attributes.get("nearest_mode", b"round_prefer_floor")](centres)
            x = _take(emit, x, places, axis, count)
            continue
        column = (-1, *[1] * (len(shape) - axis - 1))
        terms = (
            emit(
                R.multiply(
                    _take(emit, x, places, axis, count),
                    _table(emit, weights.reshape(column), dtype_of(x), count),
                )
            )
            for places, weights in zip(
                *_taps(attributes, centres, most(shape[axis]), factor), strict=True
            )
        )
        x = reduce(lambda total, term: emit(R.add(total, term)), terms)
    return R.astype(x, dtype)


def _table(emit: Callable[[Expr], Expr], values: Array, dtype: str, count: int) -> Expr:
    whole = relax.const(values, dtype)
    return emit(sliced(whole, [0], [0], [count])) if is_varying(count) else whole


def _take(emit: Callable[[Expr], Expr], x: Expr, places: Array, axis: int, count: int) -> Expr:
    """Pick lines of x. If their axis varies, `clip_indices` keeps them within it on each call."""
    inside = places.clip(0, most(shape_of(x)[axis]) - 1).astype("int64")
    return emit(R.take(x, _table(emit, inside, "int64", count), axis))


def _centres(mode: bytes, old: int, new: int, scale: float) -> Array:
    """Return each new element's coordinate among the old ones."""
    places = np.arange(new, dtype="float64")
    if mode == b"asymmetric":
        return places / scale
    if mode == b"align_corners":
        return places * (old - 1) / max(new - 1, 1)
    if mode == b"pytorch_half_pixel" and new == 1:
        return places
    offset = (old - new / scale) / 2 if mode == b"half_pixel_symmetric" else 0
    return (places + 0.5) / scale - 0.5 + offset


def _taps(
    attributes: Mapping[str, Any], centres: Array, old: int, scale: float
) -> tuple[Array, Array]:
    """Return the indices and weights to interpolate with, each with a row for every neighbour."""
    cubic, a = attributes["mode"] == b"cubic", attributes.get("cubic_coeff_a", -0.75)
    width = max(1, 1 / scale) if attributes.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) * width)
    places = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(places - centres) / width
    if cubic:  # Keys' kernel
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    else:
        weights = np.maximum(1 - d, 0)
    if attributes.get("exclude_outside"):
        weights *= (places >= 0) & (places < old)
    return places, weights / weights.sum(axis=0)
