"""Rewrite a lookup as a view, if its indices only count up, as position ids do.

At fixed sizes such indices are constants, and are folded. Here they would take several kernels. A
*ramp* is an integer tensor whose value at each place is the address that some `Layout` gives it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from tvm.relax import op as R

from fusetune.passes.extents import size_of, sliced
from fusetune.passes.rewriting import (
    Constant,
    Expr,
    Writer,
    dtype_of,
    op_of,
    rewrite,
    shape_of,
    tensors_in,
)
from fusetune.passes.views import moves_of
from fusetune.sizes import Undecided, is_varying, least, most
from fusetune.workloads.graph.layout import Inexpressible, Layout, Shape, merged, stride_of

_LARGEST = {"int32": 2**31, "int64": 2**63}


def lookups_as_views(module: Any) -> Any:
    ramps = cache(_Ramps)
    return rewrite(module, lambda writer, variable, value: ramps(writer).rule(variable, value))


def _ramp(shape: Shape, strides: Sequence[int], offset: int) -> Layout:
    return Layout(tuple(merged([run]) for run in zip(shape, strides, strict=True)), offset)


def _strides(ramp: Layout) -> list[int]:
    """Return each axis's step, which is 0 for an axis of one element."""
    found = [stride_of(runs) if runs else 0 for runs in ramp.axes]
    if None in found:
        raise Inexpressible
    return [each for each in found if each is not None]


def _of_constant(values: Any) -> Layout | None:
    if not values.size:
        return None
    first, values = int(values.flat[0]), values.astype("int64")
    seconds = (values.take(min(1, n - 1), axis).flat[0] for axis, n in enumerate(values.shape))
    strides = [int(each) - first for each in seconds]
    places = np.indices(values.shape, sparse=True)
    expected = first + sum(map(np.multiply, places, strides))
    return _ramp(values.shape, strides, first) if (values == expected).all() else None


class _Ramps:
    """Holds only ramps that are nowhere negative."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._ramps = writer, dict[Expr, Layout | None]()

    def rule(self, variable: Any, value: Expr) -> Expr:
        if (op := op_of(value)) == "where" and self._is_false(value.args[0]):
            return value.args[2] if shape_of(value.args[2]) == shape_of(variable) else value
        if op in ("take", "gather_nd", "gather_elements"):
            with contextlib.suppress(Inexpressible, Undecided):
                return self._as_view(value, shape_of(variable))
        return value

    def _of(self, tensor: Expr) -> Layout:
        """Return a tensor as a ramp, or else raise Inexpressible."""
        if tensor not in self._ramps and dtype_of(tensor) in _LARGEST:
            self._ramps[tensor] = None
            if isinstance(tensor, Constant):
                found = _of_constant(tensor.value.numpy())
            else:
                found = self._computed(self._writer.call_of(tensor), shape_of(tensor))
            rises = found and min(map(least, (found.offset, *_strides(found)))) >= 0
            if found and rises and most(found.offset + found.span) < _LARGEST[dtype_of(tensor)]:
                self._ramps[tensor] = found
        if (ramp := self._ramps.get(tensor)) is None:
            raise Inexpressible
        return ramp

    def _computed(self, call: Expr, shape: Shape) -> Layout | None:
        if (op := op_of(call)) == "arange":
            return _ramp(shape, [size_of(call.args[2])], size_of(call.args[0]))
        if op == "astype":
            return self._of(call.args[0])
        if (moves := moves_of(call, shape)) is not None:
            return self._of(call.args[0]).after(moves)
        if op not in ("add", "multiply"):
            return None
        ramps = [self._of(each).broadcast(shape) for each in call.args]
        (a, b), pairs = ramps, [*zip(*map(_strides, ramps), strict=True)]
        if op == "add":
            return _ramp(shape, [*map(sum, pairs)], a.offset + b.offset)
        if all({*_strides(each)} - {0} for each in ramps):
            return None
        return _ramp(shape, [s * b.offset + t * a.offset for s, t in pairs], a.offset * b.offset)

    def _columns(self, indices: Expr) -> list[Layout]:
        """Return the ramps that are joined on the last axis, each without that axis."""
        join, shape = self._writer.source(indices, "concat"), shape_of(indices)
        parts = [indices] if join is None else tensors_in(join)
        if any(shape_of(each) != (*shape[:-1], 1) for each in parts) or len(parts) != shape[-1]:
            raise Inexpressible
        return [self._of(each).reshape(shape[:-1]) for each in parts]

    def _is_false(self, test: Expr) -> bool:
        """Return whether this asks which indices are negative, and none is."""
        if (call := self._writer.source(test, "less")) is None:
            return False
        join = self._writer.source(call.args[0], "concat")
        with contextlib.suppress(Inexpressible, Undecided):
            for each in call.args[:1] if join is None else tensors_in(join):
                self._of(each)
            return (self._of(call.args[1]).offset, self._of(call.args[1]).span) == (0, 1)
        return False

    def _as_view(self, call: Expr, shape: Shape) -> Expr:
        (x, indices), op, writer = call.args, op_of(call), self._writer
        if op == "take" and call.attrs.axis is not None:
            first, columns = call.attrs.axis % x.ty.ndim, [self._of(indices)]
        elif op == "gather_nd" and not call.attrs.batch_dims:
            first, columns = 0, self._columns(indices)
        elif op == "gather_elements":
            first, columns = (
                0,
                [_ramp(shape, row, 0) for row in np.eye(len(shape), dtype=int).tolist()],
            )
            columns[int(call.attrs.axis)] = self._of(indices)
        else:
            raise Inexpressible
        moving: list[int] = []  # the axes of the indices along which they change
        for axis, column in enumerate(columns, first):
            own = [n for n, stride in enumerate(_strides(column)) if stride != 0]
            runs = merged(run for n in own for run in column.axes[n]) or ((1, 1),)
            end, step = column.offset + column.span, runs[0][1]
            if runs[1:] or is_varying(step) or least(shape_of(x)[axis] - end) < 0:
                raise Inexpressible
            if least(runs[0][0]) < 1 and step != 1:
                raise Inexpressible
            if (column.offset, runs[0][0]) != (0, shape_of(x)[axis]):
                x = writer.emit(sliced(x, [axis], [column.offset], [end], [step]))
            moving += own
        if moving != sorted({*moving}):
            raise Inexpressible
        still = {first + n for n in range(len(columns[0].axes)) if n not in moving}
        kept = tuple(1 if axis in still else size for axis, size in enumerate(shape))
        assert math.prod(kept) == math.prod(shape_of(x))
        x = x if kept == shape_of(x) else writer.emit(R.reshape(x, kept))
        return x if kept == shape else R.broadcast_to(x, shape)
