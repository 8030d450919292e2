"""TIR for a reshape whose sizes vary.

TVM's own numbers each element through the whole array, and can't simplify a division by a size that
varies. That costs several divisions for each element, and stops its schedule primitives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tvm import te, tirx

from fusetune.passes.extents import as_expression
from fusetune.passes.rewriting import Expr, shape_of
from fusetune.workloads.graph.layout import Shape


def reshape(builder: Any, call: Expr) -> Expr:
    old, new = shape_of(call.args[0]), shape_of(call)

    def define(x: Any, shape: Any) -> Any:
        def element(*places: Expr) -> Expr:
            found: list[Expr] = [tirx.const(0, "int64")] * len(old)
            for olds, news in _matching_axes(old, new):
                number = places[news[0]]
                for axis in news[1:]:
                    number = number * shape[axis] + places[axis]
                for axis in reversed(olds[1:]):
                    found[axis], number = number % x.shape[axis], number // x.shape[axis]
                found[olds[0]] = number
            return x(*found)

        return te.compute(shape, element, "T_reshape")

    return builder.call_te(
        define, call.args[0], [*map(as_expression, new)], primfunc_name_hint="reshape"
    )


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of old and new axes that hold the same elements.

    Axes of one element are left out.
    """
    olds, news = ([axis for axis, size in enumerate(each) if size != 1] for each in (old, new))
    while olds and news:
        counts = ((i, j) for i in range(1, len(olds) + 1) for j in range(1, len(news) + 1))
        equal = (
            (i, j)
            for i, j in counts
            if math.prod(old[axis] for axis in olds[:i])
            == math.prod(new[axis] for axis in news[:j])
        )
        i, j = next(equal, (len(olds), len(news)))
        yield olds[:i], news[:j]
        olds, news = olds[i:], news[j:]
