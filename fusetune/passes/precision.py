"""Change the type that operators compute in: narrower for tensor cores, and wider for sums."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import tvm_ffi
from tvm import relax
from tvm.relax import op as R

from fusetune.passes.rewriting import (
    Constant,
    Expr,
    Writer,
    dtype_of,
    is_tensor,
    op_of,
    rewrite,
    substitute,
    tensors_in,
    with_attributes,
)

# After a narrowed matmul, these stay narrow. Norms, softmax and residual sums stay in float32.
_FOLLOWERS = ("gelu", "silu", "relu", "reshape", "permute_dims", "strided_slice")
_SUMS = re.compile(
    r"sum|mean|variance|std|prod|cumsum|cumprod|matmul|einsum|(log_)?softmax|\w+_norm"
    r"|conv\dd\w*|\w*avg_pool\dd|resize\dd"
)
_BETWEEN_CONVOLUTIONS = re.compile(
    "|".join([*_FOLLOWERS, r"add|multiply|maximum|minimum|clip|leakyrelu|concat|pad|\w+_pool\dd"])
)
_HALVES = ("float16", "bfloat16")


def widen_sums(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Compute in float32 an operator that adds up 16-bit floats. TVM would round at every step."""
    if not (
        _SUMS.fullmatch(op_of(value)) and is_tensor(variable) and dtype_of(variable) in _HALVES
    ):
        return value

    def widened(operand: Expr) -> Expr:
        is_half = is_tensor(operand) and dtype_of(operand) in _HALVES
        return writer.emit(R.astype(operand, "float32")) if is_half else operand

    wide = summing_in("float32", substitute(value, widened))
    return R.astype(writer.emit(wide), dtype_of(variable))


def summing_in(dtype: str, call: Expr) -> Expr:
    """Return the call with its float `out_dtype`, if it has one, changed to `dtype`.

    That is the type in which a matmul or a convolution sums.
    """
    if not _SUMS.fullmatch(op_of(call)) or "float" not in str(getattr(call.attrs, "out_dtype", "")):
        return call
    return with_attributes(call, out_dtype=tvm_ffi.dtype(dtype))


def narrow_matmuls(module: Any, dtype: str) -> Any:
    """Compute float32 matmuls in `dtype`, with the biases, activations and views that follow."""
    narrow: dict[Expr, Expr] = {}  # for a float32 value, the narrow one that it was widened from
    casts: dict[Expr, Expr] = {}

    def rule(writer: Writer, variable: Any, value: Expr) -> Expr:
        def narrowed(wide: Expr) -> Expr:
            if wide not in narrow and wide not in casts:
                casts[wide] = writer.emit(R.astype(wide, dtype))
            return narrow[wide] if wide in narrow else casts[wide]

        op = op_of(value)
        if op not in ("matmul", "add", *_FOLLOWERS) or dtype_of(value.args[0]) != "float32":
            return value
        first = narrow.get(value.args[0])
        adds_bias = op == "add" and writer.gives(first, "matmul") and value.args[1].ty.ndim == 1
        if op == "matmul":
            result = writer.emit(R.matmul(*map(narrowed, value.args)))
        elif adds_bias or (op in _FOLLOWERS and first is not None):
            result = writer.emit(substitute(value, narrowed))
        else:
            return value
        narrow[wide := writer.emit(R.astype(result, dtype_of(variable)))] = result
        return wide

    return relax.transform.EliminateCommonSubexpr()(rewrite(module, rule))


def narrow_convolutions(module: Any, dtype: str, weights: Collection[str]) -> Any:
    """Compute float32 convolutions in `dtype`, with all that lies between them and is cheap.

    Each narrow value takes the old name, since this pass follows the naming.
    """
    narrow: dict[Expr, Expr] = {}  # for a float32 value, the narrow one that it was widened from
    constants = {each for each in module["main"].params if each.name in weights}

    def rule(writer: Writer, variable: Any, value: Expr) -> Expr:
        def narrowed(wide: Expr) -> Expr:
            return narrow[wide] if wide in narrow else writer.emit(R.astype(wide, dtype))

        op, operands = op_of(value), tensors_in(value)
        varying = [e for e in operands if e not in constants and not isinstance(e, Constant)]
        if operands and not varying:
            constants.add(result := writer.emit(value, variable.name))
            return result
        follows = _BETWEEN_CONVOLUTIONS.fullmatch(op) and all(each in narrow for each in varying)
        if not (follows or re.fullmatch(r"conv\dd", op)) or {*map(dtype_of, operands)} != {
            "float32"
        }:
            return value
        result = writer.emit(summing_in(dtype, substitute(value, narrowed)), variable.name)
        narrow[wide := writer.emit(R.astype(result, "float32"), f"{variable.name}#wide")] = result
        return wide

    return rewrite(module, rule)
