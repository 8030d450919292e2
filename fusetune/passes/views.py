"""Describe the operators that only pick or reorder elements, as moves of a layout."""

from __future__ import annotations

from fusetune.passes.extents import size_of
from fusetune.passes.needs import picked
from fusetune.passes.rewriting import Expr, op_of, scalar_of, shape_of
from fusetune.sizes import least, most
from fusetune.workloads.graph.layout import Move, Shape

_RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


def slice_moves(call: Expr) -> tuple[Move, ...]:
    """Describe a strided_slice as ("slice", axis, start, count, step) for each cut axis."""
    shape, (_, *lists) = shape_of(call.args[0]), call.args
    axes, starts, ends, *steps = ([*map(size_of, listed.fields)] for listed in lists)
    moves = []
    for axis, start, end, step in zip(
        axes, starts, ends, steps[0] if steps else [1] * len(axes), strict=True
    ):
        first, count = picked(shape[axis], start, end, step)
        if count != shape[axis] or (step < 0 and most(count) > 1):
            moves.append(("slice", axis % len(shape), first, count, step))
    return tuple(moves)


def moves_of(call: Expr, shape: Shape) -> tuple[Move, ...] | None:
    """Describe a call that gives `shape` as layout moves, or return None if it isn't a view."""
    if (op := op_of(call)) in _RESHAPES:
        return (("reshape", shape),)
    if op == "broadcast_to":
        return (("broadcast", shape),)
    if op == "permute_dims":
        axes = range(len(shape))[::-1] if call.attrs.axes is None else call.attrs.axes
        return (("permute", tuple(int(axis) % len(shape) for axis in axes)),)
    if op == "take" and not call.args[1].ty.ndim and call.attrs.axis is not None:
        axis, place = call.attrs.axis % call.args[0].ty.ndim, scalar_of(call.args[1])
        if place is not None and 0 <= place < least(shape_of(call.args[0])[axis]):
            return ("slice", axis, int(place), 1, 1), ("reshape", shape)
    if op == "strided_slice" and all(move[4] > 0 for move in slice_moves(call)):
        return slice_moves(call)
    return None
