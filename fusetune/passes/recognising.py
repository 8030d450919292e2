"""Rewrite the patterns that exporters spell out, so that our own kernels take them.

These rewrites follow the hash that names a model, and so leave its identity as it is.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from fusetune.passes.rewriting import Expr, Writer, dtype_of, op_of, rewrite, scalar_of, shape_of
from fusetune.sizes import is_varying
from fusetune.workloads.graph.nodes import FLOATS

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_VIEWS = ("reshape", "permute_dims", "expand_dims", "broadcast_to")
_MOST_DEPTH = 6

Polynomial = dict[int, float]  # the coefficient of each power


def recognise(module: Any) -> Any:
    """Apply this module's rewrites. A value that is replaced passes its name on."""

    def rule(writer: Writer, variable: Any, value: Expr) -> Expr:
        own = _RULES.get(op_of(value))
        return own(writer, variable, value) if own else value

    return rewrite(module, rule)


def _factors(writer: Writer, call: Expr) -> list[Expr]:
    """Return the operands of a product, however it is bracketed, down to three levels."""
    found = [*call.args]
    for _ in range(2):
        inner = (writer.source(each, "multiply") for each in found)
        found = [
            x for f, e in zip(found, inner, strict=True) for x in ([f] if e is None else e.args)
        ]
    return found


def _polynomial(writer: Writer, value: Expr, x: Expr, depth: int = 0) -> Polynomial | None:
    """Return a value as a polynomial in x, if sums, products and small powers make it one."""
    if value.same_as(x) or scalar_of(value) is not None:
        return {1: 1.0} if value.same_as(x) else {0: scalar_of(value) or 0.0}
    if (call := writer.source(value, "add", "multiply", "power")) is None or depth > _MOST_DEPTH:
        return None
    a, b = (_polynomial(writer, each, x, depth + 1) for each in call.args)
    if a is None or b is None:
        return None
    if op_of(call) == "add":
        return {power: a.get(power, 0) + b.get(power, 0) for power in a | b}
    if op_of(call) == "power":
        return {int(b[0]): 1.0} if a == {1: 1} and b in ({0: 2}, {0: 3}) else None
    product: Polynomial = {}
    for m, n in ((m, n) for m in a for n in b):
        product[m + n] = product.get(m + n, 0) + a[m] * b[n]
    return product


def _tanh_gelu(writer: Writer, variable: Any, call: Expr) -> Expr:
    """Rewrite x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2 as gelu_tanh."""
    others = [each for each in _factors(writer, call) if scalar_of(each) != 0.5]
    if len(others) != 2 or len(_factors(writer, call)) != 3:
        return call
    wanted = {1: _GELU_SLOPE, 3: _GELU_SLOPE * _GELU_CUBIC}
    for x, gate in (others, others[::-1]):
        add = writer.source(gate, "add")
        for one, rest in () if add is None else (add.args, add.args[::-1]):
            tanh = writer.source(rest, "tanh")
            found = None if tanh is None else _polynomial(writer, tanh.args[0], x)
            if not found or found.keys() != wanted.keys() or scalar_of(one) != 1:
                continue
            alike = all(math.isclose(found[n], wanted[n], rel_tol=1e-6) for n in wanted)
            if alike and shape_of(x) == shape_of(variable):
                return R.nn.gelu_tanh(x)
    return call


def _joined_halves(writer: Writer, variable: Any, call: Expr) -> Expr:
    """Rewrite the concatenation in a rotary embedding as a choice between two broadcasts.

    That is elementwise, so the whole embedding becomes one kernel. It joins two equal parts on the
    last axis, of which one is negated.
    """
    parts, shape = [*getattr(call.args[0], "fields", [])], shape_of(variable)
    if len(parts) != 2 or call.attrs.axis not in (-1, len(shape) - 1):
        return call
    rotates = any(writer.gives(each, "negative") for each in parts)
    if not rotates or is_varying(shape[-1]):
        return call
    if shape_of(parts[0]) != shape_of(parts[1]) or dtype_of(variable) not in FLOATS:
        return call
    half = shape[-1] // 2

    def spread(part: Expr) -> Expr:
        if (negated := writer.source(part, "negative")) is not None:
            return writer.emit(R.negative(spread(negated.args[0])))
        twice = R.broadcast_to(writer.emit(R.expand_dims(part, -2)), (*shape[:-1], 2, half))
        return writer.emit(R.reshape(writer.emit(twice), shape))

    return R.where(relax.const(np.arange(2 * half) < half, "bool"), *map(spread, parts))


def _tile_as_views(writer: Writer, variable: Any, call: Expr) -> Expr:
    """Rewrite a tile as a broadcast, which costs no copy. LLVM miscompiles TVM's for AVX-512."""
    shape = shape_of(variable)
    sizes = (1,) * (len(shape) - call.args[0].ty.ndim) + shape_of(call.args[0])
    if 0 in shape:
        return call
    spaced = writer.emit(R.reshape(call.args[0], [n for size in sizes for n in (1, size)]))
    pairs = [n for whole, size in zip(shape, sizes, strict=True) for n in (whole // size, size)]
    return R.reshape(writer.emit(R.broadcast_to(spaced, pairs)), shape)


def _scale_scores(writer: Writer, variable: Any, call: Expr) -> Expr:
    """Move a scalar factor on any view of Q or K to the scores, where it costs no kernel."""
    operands, factor = [*call.args], 1.0
    for place, operand in enumerate(operands):
        scaled = writer.source(operand, "multiply")
        if scaled is None or operand.ty.ndim < 4 or dtype_of(operand) != "float32":
            continue
        number, view = scalar_of(scaled.args[1]), writer.source(scaled.args[0], *_VIEWS)
        if view is not None and number and 1e-3 < number < 1e3 and view.ty.ndim == operand.ty.ndim:
            operands[place], factor = scaled.args[0], factor * number
    if factor == 1:
        return call
    product = writer.emit(relax.Call(call.op, operands, call.attrs), variable.name)
    return writer.emit(R.multiply(product, relax.const(factor, dtype_of(product))))


def _filled(writer: Writer, variable: Any, call: Expr) -> Expr:
    """Rewrite zeros_like and its kin as broadcasts, since they don't read their first operand."""
    dtype, numbers = dtype_of(variable), {"zeros_like": 0, "ones_like": 1}
    fill = relax.const(numbers[op_of(call)], dtype) if op_of(call) in numbers else call.args[1]
    return R.broadcast_to(writer.emit(R.astype(fill, dtype)), shape_of(variable))


_RULES = {
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), _filled),
    "multiply": _tanh_gelu,
    "concat": _joined_halves,
    "tile": _tile_as_views,
    "matmul": _scale_scores,
}
