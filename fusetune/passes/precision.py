"""Run a float32 model's matmuls in a narrower type, which is what tensor cores take."""

from __future__ import annotations

from typing import Any

from tvm import relax
from tvm.relax import op as R

from fusetune.passes.rewriting import Expr, Writer, dtype_of, op_of, rewrite, substitute

# These go on in the narrow type. Norms, softmax and residual sums stay in float32.
_FOLLOWERS = ("gelu", "silu", "relu", "reshape", "permute_dims", "strided_slice")


def narrow_products(module: Any, dtype: str) -> Any:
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
