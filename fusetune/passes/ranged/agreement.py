"""Check that operands fit one another at every size. TVM accepts any that it can't disprove."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from fusetune.errors import InputError
from fusetune.passes.extents import DATA_DECIDE, Unmet, require_at_most, require_equal
from fusetune.passes.rewriting import Expr, is_tensor, op_of, shape_of, tensors_in
from fusetune.sizes import Undecided, is_varying
from fusetune.workloads.graph.layout import Shape

_WINDOWS = re.compile(r"conv\dd\w*|(max|avg)_pool\dd")


class Refusal(InputError):
    """Raised if an operator doesn't do the same throughout the ranges."""

    def __init__(self, where: object, cause: Undecided, remedy: str = "") -> None:
        self.where, self.cause = where, cause
        if not remedy and isinstance(cause, Unmet) and (ranges := cause.narrower_ranges()):
            listed = (f"{each} is from {each.least} to {each.most}" for each in ranges)
            remedy = f"That holds if {', or if '.join(listed)}."
        remedy = remedy or "Fix that size, or tune the part of the model before it."
        super().__init__(f"The ranges in workload.sizes don't suit {where}: {cause}. {remedy}")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, (str(self),)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """Return the shape that these broadcast to. A size that varies is never taken for 1."""
    result = []
    for sizes in itertools.zip_longest(*(each[::-1] for each in shapes), fillvalue=1):
        first, *others = [each for each in sizes if each != 1] or [1]
        for each in others:
            require_equal(first, each)
        result.append(first)
    return tuple(result[::-1])


def require_agreement(call: Expr) -> None:
    """Raise `Undecided` unless a normalised call is valid throughout the ranges."""
    if not (op := op_of(call)) or not is_tensor(call):
        return
    operands = [each for each in tensors_in(call) if is_tensor(each)]
    if any(each.ty.shape is None for each in operands):
        raise Undecided(DATA_DECIDE)
    shapes = [*map(shape_of, operands)]
    if op == "matmul":
        require_equal(shapes[0][-1], shapes[1][-2:][0])
        broadcast(each[:-2] for each in shapes)
    elif op == "concat" and call.attrs.axis is not None:
        for axis, (first, *others) in enumerate(zip(*shapes, strict=True)):
            for each in others if axis != call.attrs.axis % len(shapes[0]) else ():
                require_equal(first, each)
    elif op == "reshape" and call.ty.shape is not None:
        require_equal(math.prod(shapes[0]), math.prod(shape_of(call)))
    elif op == "broadcast_to" and call.ty.shape is not None:
        for old, new in zip(shapes[0][::-1], shape_of(call)[::-1], strict=False):
            require_equal(new if old == 1 else old, new)
    if call.ty.shape is None:
        if call.attrs is None:  # which elementwise operators lack
            broadcast(shapes)
        raise Undecided(DATA_DECIDE)
    for axis, size in enumerate(shape_of(call)):
        if is_varying(size):
            require_at_most(1 if axis and _WINDOWS.fullmatch(op) else 0, size)
