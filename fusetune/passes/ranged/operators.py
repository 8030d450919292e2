"""Converters for the ONNX operators whose settings or operands hold sizes that vary."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax import op as R

from fusetune.passes.extents import as_expression, size_tensor, sliced
from fusetune.passes.needs import broadcast, picked, require_at_most, require_equal
from fusetune.passes.onnx_operators import Node
from fusetune.passes.rewriting import Constant, Expr, dtype_of, shape_of
from fusetune.sizes import Undecided, exact_quotient, is_varying, least, most

_PAD_MODES = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}


class Converter(NamedTuple):
    convert: Callable[[Node], Expr]
    settings: Sequence[int] = ()  # the inputs that it takes as flat lists of ints and `Size`s


def _setting(node: Node, place: int, name: str) -> list[int] | None:
    """Return a setting that later opsets take as an input, and earlier ones as an attribute."""
    given = node.attributes.get(name, node.inputs[place])
    return None if given is None else [*given]


def _reshape(node: Node) -> Expr:
    old, new = shape_of(x := node.inputs[0]), _setting(node, 1, "shape") or []
    if not node.attributes.get("allowzero"):
        for axis, size in enumerate(new):
            if is_varying(size) and axis < len(old) and size != old[axis]:
                require_at_most(1, size)  # since 0 would stand for the old size
        new = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
    if -1 in new:
        total, others = math.prod(old), -math.prod(new)
        if (rest := exact_quotient(total, others)) is None:
            raise Undecided(f"it needs {others} to divide {total}")
        new[new.index(-1)] = rest
    require_equal(math.prod(old), math.prod(new))
    return R.reshape(x, new)


def _flatten(node: Node) -> Expr:
    shape, axis = shape_of(x := node.inputs[0]), node.attributes.get("axis", 1)
    return R.reshape(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


def _expand(node: Node) -> Expr:
    x, shape = node.inputs
    return R.broadcast_to(x, broadcast([shape_of(x), tuple(shape)]))


def _constant_of_shape(node: Node) -> Expr:
    value = node.attributes.get("value")
    fill = np.zeros((), "float32") if value is None else numpy_helper.to_array(value).reshape(())
    return R.broadcast_to(relax.const(fill, fill.dtype.name), node.inputs[0])


def _eye_like(node: Node) -> Expr:
    x, emit, code = node.inputs[0], node.emit, node.attributes.get("dtype")
    rows, columns = (emit(R.arange(0, as_expression(n), 1, "int64")) for n in shape_of(x))
    ahead = emit(R.subtract(columns, emit(R.expand_dims(rows, 1))))
    ones = emit(R.equal(ahead, relax.const(node.attributes.get("k", 0), "int64")))
    return R.astype(ones, helper.tensor_dtype_to_np_dtype(code).name if code else dtype_of(x))


def _range(node: Node) -> Expr:
    (start,), (end,), (step,) = node.inputs
    step = int(step)
    count = ((end - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
    require_at_most(0, count)
    numbers = R.arange(as_expression(start), as_expression(start + count * step), step, "int64")
    if step != 1:  # TVM can't work out the length of that
        places = node.emit(R.arange(0, as_expression(count), 1, "int64"))
        steps = node.emit(R.multiply(places, relax.const(step, "int64")))
        numbers = R.add(steps, size_tensor(node.emit, [start]))
    return R.astype(node.emit(numbers), node.attributes["dtype"])


def _slice(node: Node) -> Expr:
    x, starts, ends = node.inputs[0], _setting(node, 1, "starts"), _setting(node, 2, "ends")
    assert starts is not None and ends is not None
    axes, steps = _setting(node, 3, "axes") or range(len(starts)), node.inputs[4] or [1] * len(ends)
    for axis, start, end, step in zip(axes, starts, ends, map(int, steps), strict=True):
        length = shape_of(x)[axis := int(axis) % x.ty.ndim]
        first, count = picked(length, start, end, step)
        if step < 0:
            x, first, step = node.emit(R.flip(x, axis)), length - 1 - first, -step
        if count != length:
            x = node.emit(_run(x, axis, first, count, step))
    return x


def _run(x: Expr, axis: int, first: int, count: int, step: int = 1) -> Expr:
    """Return `count` elements along an axis, from the one at `first`."""
    end = first + count * step - (step - 1 if least(count) > 0 else 0)
    return sliced(x, [axis], [first], [end], [step])


def _split(node: Node) -> Expr:
    x, axis = node.inputs[0], node.attributes.get("axis", 0) % node.inputs[0].ty.ndim
    length, counts = shape_of(x)[axis], _setting(node, 1, "split")
    if not counts:
        each = (length + node.outputs - 1) // node.outputs
        counts = [*[each] * (node.outputs - 1), length - each * (node.outputs - 1)]
    require_equal(sum(counts), length)
    require_at_most(0, min(counts, key=least))
    pieces = [node.emit(_run(x, axis, sum(counts[:n]), size)) for n, size in enumerate(counts)]
    return relax.Tuple(pieces) if pieces[1:] else pieces[0]


def _squeeze(node: Node) -> Expr:
    shape, axes = shape_of(x := node.inputs[0]), _setting(node, 1, "axes")
    if axes is None:
        for size in filter(is_varying, shape):
            require_at_most(2, size)
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    for axis in axes:
        require_equal(shape[axis], 1)
    return R.squeeze(x, [*map(int, axes)])


def _tile(node: Node) -> Expr:
    x, repeats = node.inputs
    pairs = [*zip(repeats, shape_of(x), strict=True)]
    spaced = node.emit(R.reshape(x, [n for _, size in pairs for n in (1, size)]))
    repeated = node.emit(R.broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return R.reshape(repeated, [*map(math.prod, pairs)])


def _pad(node: Node) -> Expr:
    x, emit, pads = node.inputs[0], node.emit, _setting(node, 1, "pads") or []
    axes = [int(axis) % x.ty.ndim for axis in node.inputs[3] or range(x.ty.ndim)]
    mode, fill = node.attributes.get("mode", b"constant"), node.inputs[2]
    fill = relax.const(node.attributes.get("value", 0), dtype_of(x)) if fill is None else fill
    widths = [0] * 2 * x.ty.ndim
    for axis, *ends in zip(axes, pads, pads[len(axes) :], strict=False):
        before, after = (-each if most(each) <= 0 else 0 for each in ends)
        if (before, after) != (0, 0):
            require_at_most(before + after, length := shape_of(x)[axis])
            x = emit(_run(x, axis, before, length - before - after))
        widths[2 * axis : 2 * axis + 2] = ends[0] + before, ends[1] + after
    for place, width in enumerate(widths):
        require_at_most(0, width)
        if mode == b"reflect" and width != 0:
            require_at_most(width + 1, shape_of(x)[place // 2])
    if mode != b"constant":
        return R.nn.pad(x, [*map(int, widths)], _PAD_MODES[mode])
    if isinstance(fill, Constant) and "float" in dtype_of(x) and not any(map(is_varying, widths)):
        return R.nn.pad(x, widths, "constant", float(fill.value.numpy().item()))
    fill = emit(R.reshape(fill, ()))
    for axis in range(x.ty.ndim):
        shape = shape_of(x)
        head, tail = (
            [emit(R.broadcast_to(fill, (*shape[:axis], n, *shape[axis + 1 :])))] if n != 0 else []
            for n in widths[2 * axis : 2 * axis + 2]
        )
        x = emit(R.concat([*head, x, *tail], axis)) if head or tail else x
    return x


def element(x: Expr, axis: int, index: int, emit: Callable[[Expr], Expr]) -> Expr:
    """Return a view of one place along an axis, which Gather with a scalar index gives."""
    shape = shape_of(x)
    index = index + shape[axis] if index < 0 else index
    require_at_most(0, index)
    require_at_most(index + 1, shape[axis])
    return R.reshape(emit(_run(x, axis, index, 1)), shape[:axis] + shape[axis + 1 :])


def _gather(node: Node) -> Expr:
    (x, indices), emit = node.inputs, node.emit
    length = shape_of(x)[axis := node.attributes.get("axis", 0) % x.ty.ndim]
    if isinstance(indices, Constant) and (places := indices.value.numpy()).size:
        if not places.ndim:
            return element(x, axis, int(places), emit)
        require_at_most(max(int(places.max()) + 1, -int(places.min())), length)
        if places.min() >= 0:
            return R.take(x, indices, axis)
    if not is_varying(length) and not any(map(is_varying, shape_of(x))):
        return node.as_tvm_does()
    count = emit(R.astype(emit(R.reshape(size_tensor(emit, [length]), ())), dtype_of(indices)))
    is_negative = emit(R.less(indices, relax.const(0, dtype_of(indices))))
    return R.take(x, emit(R.where(is_negative, emit(R.add(indices, count)), indices)), axis)


def _pairwise(operator: Callable[[Expr, Expr], Expr]) -> Converter:
    def convert(node: Node) -> Expr:
        broadcast(map(shape_of, node.inputs))
        return reduce(lambda a, b: node.emit(operator(a, b)), node.inputs)

    return Converter(convert)


def _mean(node: Node) -> Expr:
    total: Any = _pairwise(R.add).convert(node)
    return R.divide(total, relax.const(len(node.inputs), dtype_of(total)))


RANGED: Mapping[str, Converter] = {
    "ConstantOfShape": Converter(_constant_of_shape, [0]),
    "Expand": Converter(_expand, [1]),
    "EyeLike": Converter(_eye_like),
    "Flatten": Converter(_flatten),
    "Gather": Converter(_gather),
    "Max": _pairwise(R.maximum),
    "Mean": Converter(_mean),
    "Min": _pairwise(R.minimum),
    "Pad": Converter(_pad, [1, 3]),
    "Range": Converter(_range, [0, 1, 2]),
    "Reshape": Converter(_reshape, [1]),
    "Slice": Converter(_slice, [1, 2, 3, 4]),
    "Split": Converter(_split, [1]),
    "Squeeze": Converter(_squeeze, [1]),
    "Sum": _pairwise(R.add),
    "Tile": Converter(_tile, [1]),
}
