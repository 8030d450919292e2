"""Keep the values between convolutions channels last, by moving transposes down until they cancel.

A value is *turned* if it is a transpose from channels last to channels first. An operator that
reads one is computed on the array behind it, and gives a turned value in its turn. The
channels-last value takes the old name, so that fusion decisions mean the same in either layout.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tvm import relax
from tvm.relax import op as R

from fusetune.passes.extents import as_expression, size_of
from fusetune.passes.normalising import REDUCTIONS
from fusetune.passes.rewriting import (
    Expr,
    Writer,
    is_tensor,
    op_of,
    rewrite,
    scalar_of,
    shape_of,
    substitute,
    tensors_in,
    with_attributes,
)
from fusetune.workloads.graph.formula import MAPS

_ELEMENTWISE = {
    *MAPS,
    *("floor", "ceil", "round", "sign", "sin", "cos", "softplus", "selu", "not_equal"),
    *("logical_and", "logical_or"),
}
_WINDOWS = re.compile(r"(adaptive_)?(max|avg)_pool\dd|resize\dd")


def spatial_axes(rank: int) -> str:
    return "DHW"[5 - rank :]


def to_first(rank: int) -> list[int]:
    """Return the axes of the transpose from channels last. Each is also where that axis now is."""
    return [0, rank - 1, *range(1, rank - 1)]


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def keep_channels_last(module: Any) -> Any:
    def rule(writer: Writer, variable: Any, value: Expr) -> Expr:
        op, operands = op_of(value), tensors_in(value)
        turned = [each for each in operands if _behind(writer, each) is not None]
        if not (op and turned and is_tensor(variable)):
            return value
        rank = turned[0].ty.ndim
        if op == "permute_dims":
            axes = [to_first(rank)[axis] for axis in _axes_of(value)]
            x = _behind(writer, turned[0])
            return x if axes == [*range(rank)] else R.permute_dims(x, axes)
        if op in REDUCTIONS and not value.attrs.keepdims:
            return _dropping_axes(writer, value)
        if variable.ty.ndim != rank or (call := _channels_last(writer, value, rank)) is None:
            return value
        result = writer.emit(call, variable.name)
        return writer.emit(R.permute_dims(result, to_first(rank)), f"{variable.name}#y")

    return rewrite(module, rule)


def _axes_of(transpose: Expr) -> list[int]:
    rank, axes = transpose.args[0].ty.ndim, transpose.attrs.axes
    return [*range(rank)][::-1] if axes is None else [int(axis) % rank for axis in axes]


def _behind(writer: Writer, value: Expr) -> Expr | None:
    """Return the channels-last array that a turned value transposes, or None for another value."""
    if (call := writer.source(value, "permute_dims")) is None or not 3 <= value.ty.ndim <= 5:
        return None
    return call.args[0] if _axes_of(call) == to_first(value.ty.ndim) else None


def _last(writer: Writer, value: Expr, rank: int) -> Expr:
    """Return an operand channels last, with the axes that broadcasting would give it."""
    if value.ty.ndim == rank and (behind := _behind(writer, value)) is not None:
        return behind
    if scalar_of(value) is not None:
        return value
    if value.ty.ndim < rank:
        value = writer.emit(R.reshape(value, (1,) * (rank - value.ty.ndim) + shape_of(value)))
    return writer.emit(R.permute_dims(value, to_last(rank)))


def _moved(axes: Sequence[Any] | None, rank: int) -> list[int]:
    return [to_first(rank)[int(axis)] for axis in (range(rank) if axes is None else axes)]


def _channels_last(writer: Writer, call: Expr, rank: int) -> Expr | None:
    """Return the same call on channels-last operands, or None if there is no such form."""
    op, attrs = op_of(call), call.attrs
    if op in (*_ELEMENTWISE, "concat"):
        if op == "concat" and (attrs.axis is None or not isinstance(call.args[0], relax.Tuple)):
            return None
        call = substitute(call, lambda each: _last(writer, each, rank))
        return with_attributes(call, axis=to_first(rank)[attrs.axis]) if op == "concat" else call
    if (x := _behind(writer, call.args[0])) is None:
        return None
    call, last = relax.Call(call.op, [x, *call.args[1:]], attrs), f"N{spatial_axes(rank)}C"
    if op in ("quantize", "dequantize") and not any(each.ty.ndim for each in call.args[1:]):
        return call
    if _WINDOWS.fullmatch(op) and attrs.layout == f"NC{spatial_axes(rank)}":
        if op.startswith("resize"):
            return with_attributes(call, layout=last)
        same = attrs.out_layout == attrs.layout
        return with_attributes(call, layout=last, out_layout=last) if same else None
    if op in REDUCTIONS:
        return getattr(R, op)(x, sorted(_moved(attrs.axis, rank)), True)
    picks_lines = op == "take" and attrs.axis is not None and call.args[1].ty.ndim == 1
    if picks_lines or op in ("softmax", "log_softmax", "prelu"):
        return with_attributes(call, axis=to_first(rank)[attrs.axis])
    if op == "strided_slice":
        axes = _moved(call.args[1].fields, rank)
        lists = ([*map(as_expression, map(size_of, each.fields))] for each in call.args[2:])
        return R.strided_slice(x, axes, *lists, assume_inbound=attrs.assume_inbound)
    if op == "pad":
        widths = [int(attrs.pad_width[2 * axis + end]) for axis in to_last(rank) for end in (0, 1)]
        return R.nn.pad(x, widths, attrs.pad_mode, attrs.pad_value)
    return None


def _dropping_axes(writer: Writer, call: Expr) -> Expr:
    """Reduce the channels-last array, if the axes that are left come in the same order."""
    rank = call.args[0].ty.ndim
    axes = _moved(call.attrs.axis, rank)
    left = [axis for axis in to_first(rank) if axis not in axes]
    x = _behind(writer, call.args[0])
    return getattr(R, op_of(call))(x, sorted(axes), False) if left == sorted(left) else call
