"""Rewrite the many forms that exporters produce into the one that the later passes match."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from fusetune.arrays import numpy_dtype
from fusetune.errors import InputError
from fusetune.passes.expanding import expand
from fusetune.passes.extents import size_of, size_tensor
from fusetune.passes.importing import Imported, Origin
from fusetune.passes.indices import clip_indices
from fusetune.passes.needs import DATA_DECIDE, Refusal
from fusetune.passes.ranged.agreement import require_agreement
from fusetune.passes.ranged.ramps import lookups_as_views
from fusetune.passes.rewriting import (
    Constant,
    Expr,
    Writer,
    dtype_of,
    is_ranged,
    is_tensor,
    op_of,
    rewrite,
    scalar_of,
    shape_of,
    substitute,
    tensors_in,
)
from fusetune.passes.stored import store
from fusetune.sizes import Undecided, symbols_of

REDUCTIONS = ("sum", "mean", "max", "min", "variance")


def normalise(imported: Imported, folder: Path) -> Imported:
    """Apply this module's rewrites in order, and turn constant tensors into weights."""
    module = relax.transform.DecomposeOpsForInference()(imported.module)
    module = rewrite(module, partial(_make_static, imported.origins))
    if any(map(is_ranged, module["main"].params)):
        module = lookups_as_views(module)
    module = rewrite(rewrite(module, clip_indices), expand)
    weights = dict(imported.weights)

    def lift(writer: Writer, _: Any, value: Expr) -> Expr:
        """Turn constant tensors into parameters, since CombineParallelMatmul skips constants."""

        def lifted(leaf: Expr) -> Expr:
            if not isinstance(leaf, Constant) or scalar_of(leaf) is not None:
                return leaf
            if leaf not in params:
                params[leaf] = relax.Var(f"constant{len(params)}", leaf.ty)
                weights[params[leaf].name] = store(leaf.value.numpy(), folder)
                writer.params.append(params[leaf])
            return params[leaf]

        return substitute(value, lifted)

    params: dict[Expr, Any] = {}
    module = relax.transform.EliminateCommonSubexpr()(rewrite(module, lift))
    for rule in (
        _keep_nan_in_self_ops,
        _activations,
        _scale_after_matmul,
        _bias_last,
        _keep_reduced_axis,
    ):
        module = rewrite(module, rule)
    return replace(imported, module=module, weights=weights)


def _make_static(origins: Mapping[str, Origin], writer: Writer, variable: Any, value: Expr) -> Expr:
    """Make every size a number or a `Size`, and drop what does nothing in inference."""
    op = op_of(value)
    if op == "shape_of":
        return value.args[0].ty.shape
    if op == "shape_to_tensor" and isinstance(value.args[0], relax.ShapeExpr):
        if symbols_of(sizes := [*map(size_of, value.args[0].values)]):
            return size_tensor(writer.emit, sizes)
        return relax.const(np.array(sizes, np.int64), "int64")
    if op == "tensor_to_shape" and isinstance(value.args[0], Constant):
        return relax.ShapeExpr(value.args[0].value.numpy().tolist())
    if op == "stop_lift_params":
        return value.args[0]
    if op == "concat" and writer.is_ranged and len(parts := tensors_in(value)) == 1:
        return parts[0] if is_tensor(parts[0]) and value.attrs.axis is not None else value
    if op == "dropout":
        return relax.Tuple([value.args[0], writer.emit(R.ones_like(value.args[0]))])
    result, where = writer.emit(value, variable.name), origins.get(variable.name, op)
    try:
        if writer.is_ranged:
            require_agreement(writer.source(result, op) if op else result)
        if is_tensor(result) and not isinstance(result.ty.shape, relax.ShapeExpr):
            raise Undecided(DATA_DECIDE)
        shape = shape_of(result) if is_tensor(result) else ()
    except Undecided as error:
        if writer.is_ranged:
            raise Refusal(where, error) from None
        raise InputError(
            f"The data decide the size of a result of {where}, and "
            "kernels are built for fixed sizes. Tune the part of the model before it."
        ) from None
    same_shape = op in ("reshape", "broadcast_to") and shape == shape_of(value.args[0])
    same_type = op == "astype" and dtype_of(result) == dtype_of(value.args[0])
    if same_shape or same_type:
        return value.args[0]
    if op == "reshape" and symbols_of(shape):  # TVM spells -1 as a division, perhaps by zero
        return R.reshape(value.args[0], shape)
    return result


def _keep_nan_in_self_ops(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite a float's comparison with itself, or subtraction from itself.

    TVM takes x == x for true and x − x for zero, which is wrong for NaN or infinity.
    """
    op = op_of(value)
    if op not in ("subtract", "not_equal", "equal", "less_equal", "greater_equal"):
        return value
    x, other = value.args
    if not x.same_as(other) or "float" not in dtype_of(x):
        return value
    if op == "subtract":
        return R.multiply(writer.emit(R.abs(x)), relax.const(0, dtype_of(x)))
    is_nan = writer.emit(R.isnan(writer.emit(R.astype(x, "float32"))))
    return is_nan if op == "not_equal" else R.logical_not(is_nan)


def _near(value: Expr, number: float) -> bool:
    """Return whether a value is this constant, as its type holds it or an exporter prints it."""
    if (found := scalar_of(value)) is None or "float" not in dtype_of(value):
        return False
    return math.isclose(
        found, np.asarray(number, numpy_dtype(dtype_of(value))).item(), rel_tol=1e-6
    )


def _other_operand(call: Expr | None, number: float) -> Expr | None:
    """Return a binary call's other operand if one of the two is this constant, else None."""
    pairs = () if call is None else (call.args, call.args[::-1])
    return next((other for other, constant in pairs if _near(constant, number)), None)


def _is_gelu_gate(writer: Writer, gate: Expr, x: Expr) -> bool:
    """Return whether `gate` is 1 + erf(x/√2)."""
    erf = writer.source(_other_operand(writer.source(gate, "add"), 1), "erf")
    if erf is None:
        return False
    if (divided := writer.source(erf.args[0], "divide")) is not None:
        return x.same_as(divided.args[0]) and _near(divided.args[1], math.sqrt(2))
    return x.same_as(_other_operand(writer.source(erf.args[0], "multiply"), math.sqrt(0.5)))


def _activations(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite x·sigmoid(x) as silu, and x·(1 + erf(x/√2))/2 as gelu, however it is bracketed."""
    if op_of(value) != "multiply":
        return value
    for first, second in (value.args, value.args[::-1]):
        inner = writer.source(second, "sigmoid", "multiply")
        if op_of(inner) == "sigmoid" and first.same_as(inner.args[0]):
            return R.nn.silu(first)
        three = (first, *inner.args) if op_of(inner) == "multiply" else ()
        factors = [each for each in three if not _near(each, 0.5)]
        for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
            if _is_gelu_gate(writer, gate, x) and shape_of(x) == shape_of(variable):
                return R.nn.gelu(x)
    return value


def _scale_after_matmul(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Move scalar factors from a batched matmul's operands to its result.

    Attention scales Q and K, which takes a pass over each. The scores get a pass anyway.
    """
    if op_of(value) != "matmul" or dtype_of(value.args[0]) != "float32":
        return value
    operands, factor = list(value.args), 1.0
    for place, operand in enumerate(operands):
        call = writer.source(operand, "multiply", "divide")
        if call is None or not writer.gives(call.args[0], "permute_dims") or operand.ty.ndim < 3:
            continue
        number = scalar_of(call.args[1])
        if number and 1e-3 < number < 1e3 and shape_of(call.args[0]) == shape_of(operand):
            operands[place] = call.args[0]
            factor *= number if op_of(call) == "multiply" else 1 / number
    if factor == 1:
        return value
    matmul = writer.emit(relax.Call(value.op, operands, value.attrs))
    return R.multiply(matmul, relax.const(factor, dtype_of(matmul)))


def _bias_last(writer: Writer, _: Any, value: Expr) -> Expr:
    """Rewrite bias + matmul as matmul + bias."""
    if op_of(value) == "add" and [writer.gives(x, "matmul") for x in value.args] == [False, True]:
        return R.add(*value.args[::-1])
    return value


def over_last_axis(axes: Any, operand: Expr) -> bool:
    """Return whether `axes` names the operand's last axis and no other."""
    rank = operand.ty.ndim
    listed = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return rank > 0 and [int(axis) % rank for axis in listed] == [rank - 1]


def _keep_reduced_axis(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite a reduction over the last axis as one that keeps the axis, then a reshape."""
    op = op_of(value)
    if (
        op in REDUCTIONS
        and not value.attrs.keepdims
        and over_last_axis(value.attrs.axis, value.args[0])
    ):
        return R.reshape(writer.emit(getattr(R, op)(value.args[0], -1, True)), shape_of(variable))
    return value
