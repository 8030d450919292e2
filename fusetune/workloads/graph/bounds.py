"""Compute a formula in numpy, and the bounds within which a right kernel's result must lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fusetune.arrays import EPSILON, Array, Bounds, narrow, widen
from fusetune.workloads.cases import sum_error, typical
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.layout import Layout, address

# The error of a formula's own arithmetic, as a share of a value's size plus the typical size.
_SLACK = 1e-4
_SMALLEST = {"float32": 2.0**-126, "bfloat16": 2.0**-126, "float16": 2.0**-24}  # above zero
_SAME_IN_NUMPY = "add subtract multiply divide maximum minimum abs sqrt log exp tanh isnan less"
_ROUNDINGS: dict[str, Callable[..., Array]] = {
    "round_to_float16": partial(narrow, dtype="float16"),
    "round_to_bfloat16": partial(narrow, dtype="bfloat16"),
    "round_even": np.rint,
    "saturate": lambda x, least, most: np.rint(np.minimum(np.fmax(x, least), most)),
}


def _function(op: str) -> Callable[..., Array]:
    from scipy import special  # imported late, since it takes a while

    functions: dict[str, Callable[..., Array]] = {
        **{name: getattr(np, name) for name in (*_SAME_IN_NUMPY.split(), "less_equal", "where")},
        **_ROUNDINGS,
        "exp_nonpositive": np.exp,
        "half_power": np.sqrt,
        "erf": special.erf,
        "sigmoid": special.expit,
        "silu": lambda x: x * special.expit(x),
        "gelu": lambda x: x * special.ndtr(x),
    }
    return functions[op]


def addresses(layout: Layout) -> Array:
    """Return the place of each element of a view, in an array of the view's shape."""
    if 0 in layout.shape:
        return np.zeros(layout.shape, np.int64)
    places = np.ix_(*map(np.arange, layout.shape))
    found = sum(address(runs, place) for runs, place in zip(layout.axes, places, strict=True))
    return np.broadcast_to(found, layout.shape)


def viewed(flat: Array, layout: Layout) -> Array:
    """Return a view of a flat array, in the layout's shape. It is copied only if it must be."""
    runs = [run for axis in layout.axes for run in axis]
    extents, strides = [n for n, _ in runs], [stride * flat.itemsize for _, stride in runs]
    return np.lib.stride_tricks.as_strided(flat, extents, strides).reshape(layout.shape)


def evaluate(
    formula: Formula,
    inputs: Sequence[Array],
    shape: tuple[int, ...],
    dtype: str = "float64",
    product: Array | None = None,
    nudge: float = 0,
) -> Array:
    """Compute a formula over (rows, columns) from its flat operands, in `dtype`.

    Before a value is rounded, it is moved by `nudge` times its size plus the typical size.
    """
    values: list[Array] = []
    for op, arguments, number in formula.terms:
        given = [values[each] for each in arguments]
        with np.errstate(all="ignore"):
            if nudge and op in _ROUNDINGS:
                given[0] = given[0] + nudge * (np.abs(given[0]) + typical(given[0]))
            if op in ("constant", "product"):
                value = np.array(number) if op == "constant" else np.asarray(product)
            elif op == "load":
                value = viewed(inputs[int(number)], formula.operands[int(number)].layout)
            elif op in ("sum", "max", "max_number"):
                reduce = np.sum if op == "sum" else partial(np.max, initial=-np.inf)
                value = reduce(np.broadcast_to(given[0], shape), axis=1, keepdims=True)
            else:
                value = _function(op)(*given)
            values.append(widen(np.asarray(value), dtype))
    return values[-1]


def product_error(norms: Array, length: int) -> Array:
    """Return the error allowed in float32 sums of products, given their two factors' norms."""
    return norms * sum_error(length, tensor_cores=False)


def formula_bounds(
    formula: Formula,
    inputs: Sequence[Array],
    output: Operand,
    product: Array | None = None,
    error: Array | float = 0,
    slack: float = _SLACK,
) -> Bounds:
    """Return the bounds of a kernel that computes this formula, as flat arrays like its output.

    The product is over (rows, columns), and may be off by `error`. A value that lies near
    a tie may be rounded either way. The output's layout may have any axes that make that domain.
    """
    shape = output.layout.shape if product is None else product.shape
    if 0 in shape:  # so there is nothing to check
        return Bounds(*np.full((2, max(0, output.layout.span)), np.nan))
    products = [product]
    if product is not None and np.any(error):
        products = [product - error, product + error]
    rounds = any(term.op in _ROUNDINGS for term in formula.terms)
    # In float32, so that a large mask absorbs a small score just as it does in the kernel.
    results = [
        np.broadcast_to(evaluate(formula, inputs, shape, "float32", each, nudge), shape)
        for each in products
        for nudge in ((-slack, slack) if rounds else (0,))
    ]
    return spread(np.min(results, axis=0), np.max(results, axis=0), output, slack)


def spread(least: Array, most: Array, output: Operand, slack: float = _SLACK) -> Bounds:
    """Widen bounds by the slack and by the output's own rounding, and lay them out as it is."""
    if output.dtype in EPSILON:
        with np.errstate(all="ignore"):
            room = (slack + EPSILON[output.dtype]) * np.abs(most) + slack * typical(most)
            room += _SMALLEST[output.dtype]
            least, most = least - room, most + room
    flat = np.full((2, output.layout.span), np.nan, np.float64)
    places = addresses(output.layout)
    flat[0, places], flat[1, places] = (np.reshape(e, places.shape) for e in (least, most))
    return Bounds(*flat)
