"""Check that operands fit one another at every size. TVM accepts any that it can't disprove."""

from __future__ import annotations

import math
import re

from fusetune.passes.needs import DATA_DECIDE, broadcast, require_at_most, require_equal
from fusetune.passes.rewriting import Expr, is_tensor, op_of, shape_of, tensors_in
from fusetune.sizes import Undecided, is_varying

_WINDOWS = re.compile(r"conv\dd\w*|(max|avg)_pool\dd")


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
