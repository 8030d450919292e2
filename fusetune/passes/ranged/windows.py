"""Converters for the ONNX operators that slide a window over, or resize, an image that varies."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from fusetune.passes import resizing
from fusetune.passes.needs import DATA_DECIDE, require_at_most
from fusetune.passes.onnx_operators import Node
from fusetune.passes.ranged.operators import RANGED, Converter
from fusetune.passes.rewriting import Constant, Expr, dtype_of, shape_of
from fusetune.sizes import Undecided, is_varying, most, symbols_of

_EXACT_FLOATS = 2**24  # float32 holds every whole number below this


def _padded_as_same(fill: float | None, node: Node) -> Expr:
    """Work out the padding that `auto_pad` asks for. If it varies, x is padded with `fill`."""
    x, attributes = node.inputs[0], node.attributes
    assert isinstance(attributes, dict)
    mode, size = attributes.get("auto_pad", b""), shape_of(x)[2:]
    strides, dilations = (attributes.get(key, [1] * len(size)) for key in ("strides", "dilations"))
    if not mode.startswith(b"SAME") or (fill != 0 and max(dilations) > 1):
        return node.as_tvm_does()
    kernel = attributes.get("kernel_shape") or shape_of(node.inputs[1])[2:]
    axes = zip(size, kernel, strides, dilations, strict=True)
    totals = [(k - 1) * d - (n - 1) % s for n, k, s, d in axes]
    totals = [each if most(each) > 0 else 0 for each in totals]
    halves = [[each // 2 for each in totals], [each - each // 2 for each in totals]]
    before, after = halves if mode == b"SAME_UPPER" else halves[::-1]
    del attributes["auto_pad"]
    if not symbols_of(totals):
        attributes["pads"] = [*before, *after]
        return node.as_tvm_does()
    if fill is None or "float" not in dtype_of(x):
        raise Undecided(f"its padding depends on {next(filter(is_varying, totals))}")
    for each in totals:
        require_at_most(0, each)
    _pad_input(node, before, after, fill)
    return node.as_tvm_does()


def _pad_input(node: Node, before: Sequence[int], after: Sequence[int], fill: float) -> None:
    x = node.inputs[0]
    inputs = onnx_input([x, [0, 0, *before, 0, 0, *after], relax.const(fill, dtype_of(x))])
    node.inputs[0] = node.emit(RANGED["Pad"].convert(replace(node, inputs=inputs, attributes={})))


def _pool(fill: float | None, node: Node) -> Expr:
    """Replace `ceil_mode` with more padding, since Relax can't rewrite the size that TVM gives it.

    The last window must start within x, so that padding is shorter than a window.
    """
    attributes, size = node.attributes, shape_of(node.inputs[0])[2:]
    assert isinstance(attributes, dict)
    if not (symbols_of(size) and attributes.pop("ceil_mode", 0)):
        return _padded_as_same(fill, node)
    if attributes.get("auto_pad", b"").startswith(b"SAME"):  # whose windows end with the padding
        return _padded_as_same(fill, node)
    rank, pads = len(size), [*attributes.get("pads", [0] * 2 * len(size))]
    strides, dilations = (attributes.get(key, [1] * rank) for key in ("strides", "dilations"))
    axes = zip(pads[rank:], attributes["kernel_shape"], strides, dilations, strict=True)
    more = [max(0, min(s - 1, (k - 1) * d - after)) for after, k, s, d in axes]
    if any(more) and attributes.pop("count_include_pad", 0) and any(pads):
        _pad_input(node, pads[:rank], pads[rank:], 0)  # which counts, and what lies beyond doesn't
        pads = [0] * 2 * rank
    attributes["pads"] = [*pads[:rank], *map(operator.add, pads[rank:], more)]
    return node.as_tvm_does()


def _scaled(length: int, scale: float) -> int:
    """Return a length times a scale in float32, rounded down."""
    if not is_varying(length):
        return int(np.float32(length) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.numerator * most(length) >= _EXACT_FLOATS:
        raise Undecided(f"it depends on how float32 rounds {scale:g} times {length}")
    return length * ratio.numerator // ratio.denominator


def _resize(node: Node) -> Expr:
    x, attributes, scales, sizes = node.inputs[0], node.attributes, node.inputs[2], node.inputs[3]
    shape, mode = shape_of(x), attributes.get("coordinate_transformation_mode", b"half_pixel")
    axes = [axis % len(shape) for axis in attributes.get("axes", range(len(shape)))]
    if (
        mode == b"tf_crop_and_resize"
        or attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch"
    ):
        raise Undecided("it crops, or keeps its aspect ratio, which needs fixed sizes")
    old = [shape[axis] for axis in axes]
    if sizes:
        new, factors = sizes, [*map(_ratio, sizes, old)]
    elif isinstance(scales, Constant):
        factors = scales.value.numpy().tolist()
        new = [*map(_scaled, old, factors)]
    else:
        raise Undecided(DATA_DECIDE)
    for each in new:
        require_at_most(1, each)
    changes = [each for each in zip(axes, new, factors, strict=True) if each[2] != 1]
    is_even = mode in (b"asymmetric", b"half_pixel", b"pytorch_half_pixel")
    # TVM's operator takes each scale from the two lengths, and in float32. So it may pick the wrong
    # neighbour on a long axis, unless the scale is a power of two.
    is_exact = sizes or all(_ratio(n, shape[axis]) == scale for axis, n, scale in changes)
    if attributes.get("mode", b"nearest") == b"nearest" and is_even and None not in factors:
        is_exact = is_exact and all(math.log2(each).is_integer() for each in factors)
    suits_tvm = 3 <= len(shape) <= 5 and all(axis > 1 for axis, _, _ in changes)
    if suits_tvm and (is_exact or mode == b"align_corners") and not resizing.smooths(attributes):
        lengths = dict(enumerate(shape)) | dict(zip(axes, new, strict=True))
        return _by_tvm(node.emit, x, attributes, [*lengths.values()][2:])
    for axis, count, factor in changes:
        if not symbols_of((count, shape[axis])):
            continue
        if factor is None or not is_even or attributes.get("exclude_outside"):
            raise Undecided(f"its weights depend on {count if is_varying(count) else shape[axis]}")
        require_at_most(2 if mode == b"pytorch_half_pixel" else 1, count)
    return resizing.written_out(node.emit, x, attributes, changes)


def _ratio(new: int, old: int) -> Any:
    """Return new / old if it is the same at every size, or else None."""
    ratio = Fraction(most(new), most(old))
    return float(ratio) if new * ratio.denominator == old * ratio.numerator else None


def _by_tvm(
    emit: Callable[[Expr], Expr], x: Expr, attributes: Mapping[str, Any], size: Sequence[int]
) -> Expr:
    if len(size) == 1:  # Relax has no resize of one dimension
        image = _by_tvm(emit, emit(R.expand_dims(x, 2)), attributes, [1, *size])
        return R.squeeze(emit(image), [2])
    mode, rounding, coordinates = (
        attributes.get(key, default).decode()
        for key, default in (
            ("mode", b"nearest"),
            ("nearest_mode", b"round_prefer_floor"),
            ("coordinate_transformation_mode", b"half_pixel"),
        )
    )
    return getattr(R.image, f"resize{len(size)}d")(
        x,
        relax.ShapeExpr([*size]),
        method="nearest_neighbor" if mode == "nearest" else mode,
        coordinate_transformation_mode=coordinates,
        rounding_method=rounding,
        cubic_alpha=attributes.get("cubic_coeff_a", -0.75),
        cubic_exclude=attributes.get("exclude_outside", 0),
    )


WINDOWS: Mapping[str, Converter] = {
    "AveragePool": Converter(partial(_pool, None)),
    "Conv": Converter(partial(_padded_as_same, 0)),
    "MaxPool": Converter(partial(_pool, -math.inf)),
    "Resize": Converter(_resize, [3]),
}
