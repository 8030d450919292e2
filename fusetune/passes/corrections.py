"""Rewrite the operators whose definitions in TVM are wrong for some values.

The corrections apply as a default kernel is built, and so leave a model's identity as it is.
"""

from __future__ import annotations

from typing import Any

from tvm import relax
from tvm.relax import op as R

from fusetune.passes.precision import widen_sums
from fusetune.passes.rewriting import Expr, Writer, dtype_of, is_ranged, op_of, shape_of

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def correct(writer: Writer, variable: Any, value: Expr) -> Expr:
    op, emit = op_of(value), writer.emit
    if op == "sign" and "float" in dtype_of(x := value.args[0]):  # TVM's is zero for NaN
        return R.where(emit(R.isnan(emit(R.astype(x, "float32")))), x, emit(value))
    if op in ("argmax", "argmin"):  # TVM's is -1 if a row holds only the type's extreme
        return R.maximum(emit(value), relax.const(0, dtype_of(variable)))
    if op in _COMPARISONS and dtype_of(value.args[0]) == "bool":  # TVM compares them as floats
        return relax.Call(value.op, [emit(R.astype(each, "int32")) for each in value.args])
    if op == "mean" and "int" in dtype_of(variable):  # TVM's is int64, whatever it declares
        wide = relax.Call(value.op, [emit(R.astype(value.args[0], "int64"))], value.attrs)
        return R.astype(emit(wide), dtype_of(variable))
    if op == "group_norm" and is_ranged(variable):
        return _group_norm(writer, value)
    if op in ("group_norm", "layer_norm") and dtype_of(variable) == "float32":
        value = relax.Call(value.op, [_centred(writer, value), *value.args[1:]], value.attrs)
    return widen_sums(writer, variable, value)


def _centred(writer: Writer, norm: Expr) -> Expr:
    """Subtract its mean from a norm's input.

    TVM's variance is E[x²] − E[x]², which a large mean ruins.
    """
    emit, (x, axes) = writer.emit, _in_groups(writer, norm, norm.args[0])
    centred = emit(R.subtract(x, emit(R.mean(x, axes, True))))
    return emit(R.reshape(centred, shape_of(norm.args[0])))


def _in_groups(writer: Writer, norm: Expr, x: Expr) -> tuple[Expr, list[int]]:
    """Return x with an axis for a group norm's groups, and the axes that a norm sums over."""
    shape = shape_of(x)
    axes = [int(axis) % len(shape) for axis in norm.attrs.axes]
    if op_of(norm) == "group_norm":
        at, groups = norm.attrs.channel_axis % len(shape), norm.attrs.num_groups
        x = writer.emit(R.reshape(x, (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])))
        axes = sorted([at + 1, *(axis + 1 if axis > at else axis for axis in axes)])
    return x, axes


def _group_norm(writer: Writer, norm: Expr) -> Expr:
    """Write it out in float32. TVM's own has reshapes that are slow if its sizes vary."""
    emit, attrs, shape = writer.emit, norm.attrs, shape_of(norm.args[0])
    dtype = "float64" if dtype_of(norm.args[0]) == "float64" else "float32"
    x, scale, shift = (emit(R.astype(each, dtype)) for each in norm.args)
    x, axes = _in_groups(writer, norm, x)
    x = emit(R.subtract(x, emit(R.mean(x, axes, True))))
    variance = emit(R.mean(emit(R.multiply(x, x)), axes, True))
    deviation = emit(R.sqrt(emit(R.add(variance, relax.const(attrs.epsilon, dtype)))))
    y = emit(R.reshape(emit(R.divide(x, deviation)), shape))
    at = attrs.channel_axis % len(shape)
    for is_used, join, operand in ((attrs.scale, R.multiply, scale), (attrs.center, R.add, shift)):
        column = emit(R.reshape(operand, (shape[at], *[1] * (len(shape) - at - 1))))
        y = emit(join(y, column)) if is_used else y
    return R.astype(y, dtype_of(norm.args[0]))
