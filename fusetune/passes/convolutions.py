"""Rewrite a model's convolutions into the one form that our kernels take.

That form is channels last, between transposes that `channels_last` then cancels. Zero padding
before a convolution joins its own, and a batch norm after it joins its weights and bias.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from fusetune.arrays import ceil_div
from fusetune.passes.channels_last import spatial_axes, to_first
from fusetune.passes.extents import sliced
from fusetune.passes.rewriting import (
    Constant,
    Expr,
    Writer,
    dtype_of,
    op_of,
    outputs_of,
    rewrite,
    shape_of,
    tensors_in,
    users_of,
)
from fusetune.sizes import most
from fusetune.workloads.graph.nodes import FLOATS


def is_convolution(op: str) -> bool:
    return bool(re.fullmatch(r"conv\dd(_transpose)?", op))


def window_numbers(call: Expr, shape: Sequence[int]) -> tuple[int, ...] | None:
    """Return the settings of a convolution or a pooling that is in our form, or else None.

    A convolution's are its groups, strides, dilations and padding. A pooling's are whether it
    counts the padding, and its window, strides and padding. Each of its windows must touch x.
    """
    if re.fullmatch(r"(max|avg)_pool\dd", op_of(call)):
        attrs, sizes = call.attrs, shape_of(call.args[0])[1:-1]
        window, strides, padding = (
            [*map(int, each)] for each in (attrs.pool_size, attrs.strides, attrs.padding)
        )
        each_axis = zip(sizes, shape[1:], window, strides, padding, strict=False)
        touches = all(
            0 <= p < k and most((count - 1) * s - p - n) < 0 for n, count, k, s, p in each_axis
        )
        is_last = attrs.layout == attrs.out_layout == f"N{spatial_axes(len(shape))}C"
        is_plain = is_last and touches and {*map(int, attrs.dilation)} == {1}
        return (attrs.count_include_pad, *window, *strides, *padding) if is_plain else None
    if not re.fullmatch(r"conv\dd", op_of(call)):
        return None
    attrs, axes = call.attrs, spatial_axes(call.args[0].ty.ndim)
    layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)
    if layouts != (f"N{axes}C", f"O{axes}I", f"N{axes}C"):
        return None
    return tuple(map(int, (attrs.groups, *attrs.strides, *attrs.dilation, *attrs.padding)))


@dataclass(frozen=True)
class _Convolution:
    """conv(x, w) + bias, with every array channels last."""

    name: str
    x: Expr
    w: Expr
    strides: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    bias: Expr | None = None

    def emit(self, writer: Writer) -> Expr:
        axes = spatial_axes(self.x.ty.ndim)
        window = [*self.strides], [*self.padding], [*self.dilation], self.groups
        call = getattr(R.nn, f"conv{len(axes)}d")(self.x, self.w, *window, f"N{axes}C", f"O{axes}I")
        return writer.emit(call, self.name)


def regular_convolutions(module: Any, weights: Collection[str]) -> Any:
    """Rewrite every convolution whose operands and result have one type of float."""
    function = module["main"]
    users, outputs = users_of(function), set(outputs_of(function))
    constants = {each for each in function.params if each.name in weights}
    open_ends: dict[Expr, _Convolution] = {}  # results that their one user may still join

    def is_constant(tensor: Expr) -> bool:
        return tensor in constants or isinstance(tensor, Constant)

    def rule(writer: Writer, variable: Any, value: Expr) -> Expr:
        op, operands = op_of(value), tensors_in(value)
        if operands and all(map(is_constant, operands)):
            constants.add(result := writer.emit(value, variable.name))
            return result
        if is_convolution(op) and (found := _read(writer, variable, value)):
            if op.endswith("transpose"):
                return _transposed(
                    writer, found, value.attrs.output_padding, value.attrs.out_layout
                )
            result = _in_layout(writer, found.emit(writer), value.attrs.out_layout, variable.name)
            is_open = value.attrs.out_layout[:2] == "NC" and is_constant(value.args[1])
        elif found := _joined(writer, value, open_ends, is_constant):
            if op == "add" and open_ends[value.args[0]].bias is None:
                result = writer.emit(value, variable.name)
            else:
                result = _with_bias(writer, found, variable.name)
            is_open = True
        else:
            return value
        is_open &= dtype_of(variable) == "float32"  # narrower weights would be rounded twice
        if is_open and len(users[variable]) == 1 and variable not in outputs:
            open_ends[result] = found
        return result

    return rewrite(module, rule)


def _read(writer: Writer, variable: Any, call: Expr) -> _Convolution | None:
    """Return a call with its operands transposed to channels last, if our kernels can take it."""
    (x, w), attrs = call.args, call.attrs
    axes, padding = spatial_axes(x.ty.ndim), [*map(int, attrs.padding)]
    layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)
    if any(len(each) != x.ty.ndim for each in layouts) or dtype_of(x) not in FLOATS:
        return None
    if len({*map(dtype_of, (x, w, variable))}) > 1 or 0 in (*shape_of(x), *shape_of(variable)):
        return None
    if not op_of(call).endswith("transpose"):
        if min(padding) < 0:
            return None
        x, padding = _without_zeros(writer, x, attrs.data_layout, padding)
    x = _transpose(writer, x, attrs.data_layout, f"N{axes}C", f"{variable.name}#x")
    w = _transpose(writer, w, attrs.kernel_layout, f"O{axes}I", f"{variable.name}#w")
    window = [*map(int, attrs.strides)], padding, [*map(int, attrs.dilation)]
    return _Convolution(variable.name, x, w, *window, int(attrs.groups))


def _without_zeros(
    writer: Writer, x: Expr, layout: str, padding: list[int]
) -> tuple[Expr, list[int]]:
    """Move a pad of zeros on x's spatial axes into the convolution's own padding."""
    pad = writer.source(x, "pad")
    if pad is None or pad.attrs.pad_mode != "constant" or pad.attrs.pad_value != 0:
        return x, padding
    widths = dict(zip(layout, np.reshape([*map(int, pad.attrs.pad_width)], (-1, 2)), strict=True))
    more = np.transpose([widths[axis] for axis in spatial_axes(len(layout))]).ravel()
    if widths["N"].any() or widths["C"].any() or more.min() < 0:
        return x, padding
    return pad.args[0], (more + padding).tolist()


def _transpose(writer: Writer, x: Expr, old: str, new: str, name: str) -> Expr:
    return x if old == new else writer.emit(R.permute_dims(x, [*map(old.index, new)]), name)


def _in_layout(writer: Writer, y: Expr, layout: str, name: str) -> Expr:
    return _transpose(writer, y, f"N{spatial_axes(y.ty.ndim)}C", layout, f"{name}#y")


def _joined(
    writer: Writer, call: Expr, open_ends: dict[Expr, _Convolution], is_constant: Any
) -> _Convolution | None:
    """Return the convolution that also does this arithmetic with a constant for each channel."""
    op, emit = op_of(call), writer.emit
    if op not in ("add", "subtract", "multiply", "divide"):
        return None
    y, operand = call.args
    if y not in open_ends or not is_constant(operand) or operand.ty.ndim > y.ty.ndim:
        return None
    conv, channels = open_ends[y], shape_of(y)[1]
    sizes = (1,) * (y.ty.ndim - operand.ty.ndim) + shape_of(operand)
    if {sizes[0], *sizes[2:]} != {1} or sizes[1] not in (1, channels):
        return None
    operand = emit(R.broadcast_to(emit(R.reshape(operand, (sizes[1],))), (channels,)))
    if op in ("add", "subtract"):
        start = relax.const(np.zeros(channels, "float32")) if conv.bias is None else conv.bias
        return replace(conv, bias=emit(getattr(R, op)(start, operand)))
    by_output = emit(R.reshape(operand, (channels, *[1] * (y.ty.ndim - 1))))
    bias = None if conv.bias is None else emit(getattr(R, op)(conv.bias, operand))
    return replace(conv, w=emit(getattr(R, op)(conv.w, by_output)), bias=bias)


def _with_bias(writer: Writer, conv: _Convolution, name: str) -> Expr:
    y = conv.emit(writer)
    y = y if conv.bias is None else writer.emit(R.add(y, conv.bias), name)
    return writer.emit(R.permute_dims(y, to_first(y.ty.ndim)), f"{name}#y")


def _transposed(writer: Writer, conv: _Convolution, extra: Sequence[int], layout: str) -> Expr:
    """Write a transposed convolution as a plain one, whose channels are then spread out in space.

    With a stride of s, each position of x gives s positions of y, its *phases*. A phase sees every
    s-th tap, in reverse. So no work is spent on the zeros that the usual form puts within x.
    """
    emit, w, groups = writer.emit, conv.w, conv.groups
    (batch, *size, inputs), (outputs, *kernel, _) = shape_of(conv.x), shape_of(w)
    rank, dilation, padding, kept = len(size), [], [0] * 2 * len(size), []
    w = emit(R.nn.pad(w, [0, 0, *[0, 1] * rank, 0, 0]))  # a zero, for the taps that a phase lacks
    for axis, (n, k, s, d) in enumerate(
        zip(size, kernel, conv.strides, conv.dilation, strict=True)
    ):
        start, reach = conv.padding[axis], (k - 1) * d + 1
        end = (n - 1) * s + reach + int(extra[axis]) - conv.padding[rank + axis]
        dilation.append(step := d if s == 1 else 1)
        back = ceil_div(reach, s) - 1  # the furthest position of x that a phase looks back to
        places = np.arange(back, -1, -step) * s + np.arange(s)[:, None]
        taps = np.where((places % d == 0) & (places < reach), places // d, k)
        w = emit(R.take(w, relax.const(taps, "int64"), 1 + 2 * axis, mode="clip"))
        padding[axis], padding[rank + axis] = (
            max(0, back - start // s),
            max(0, ceil_div(end - n * s, s)),
        )
        skipped = (back - padding[axis]) * s
        kept.append((start - skipped, end - skipped))

    phases, taps_at = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
    w = emit(R.reshape(w, (*shape_of(w)[:-1], groups, inputs // groups)))
    w = emit(R.permute_dims(w, [2 * rank + 1, *phases, 0, *taps_at, 2 * rank + 2]))
    w = emit(R.reshape(w, (-1, *shape_of(w)[rank + 2 :])))
    y = replace(conv, w=w, strides=[1] * rank, padding=padding, dilation=dilation).emit(writer)
    counts = shape_of(y)[1:-1]
    y = emit(R.reshape(y, (batch, *counts, groups, *conv.strides, outputs)))
    interleaved = [at for axis in range(rank) for at in (1 + axis, rank + 2 + axis)]
    y = emit(R.permute_dims(y, [0, *interleaved, rank + 1, 2 * rank + 2]))
    whole = (batch, *map(operator.mul, counts, conv.strides), groups * outputs)
    y = emit(R.reshape(y, whole), f"{conv.name}#spread")
    bounds = map(list, zip(*kept, strict=True))
    y = emit(sliced(y, [*range(1, rank + 1)], *bounds), f"{conv.name}#cropped")
    return _in_layout(writer, y, layout, conv.name)
