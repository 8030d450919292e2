"""Move each dequantisation below the operators that only move or pick elements.

Those then work on 8-bit values, and a product finds its operand's levels directly above it.
"""

from __future__ import annotations

from typing import Any

from tvm import relax
from tvm.relax import op as R

from fusetune.passes.rewriting import (
    Expr,
    Writer,
    dtype_of,
    is_tensor,
    op_of,
    rewrite,
    scalar_of,
    shape_of,
)
from fusetune.passes.views import moves_of
from fusetune.workloads.graph.nodes import BYTES


def sink_dequantisations(module: Any) -> Any:
    """Also drop a quantisation that only undoes the dequantisation before it."""
    return rewrite(module, _sunk)


def _sunk(writer: Writer, variable: Any, value: Expr) -> Expr:
    op = op_of(value)
    if not (op and is_tensor(variable) and variable.ty.ndim and value.args):
        return value
    if (source := writer.source(value.args[0], "dequantize")) is None:
        return value
    levels, scale, zero = source.args
    if scale.ty.ndim or zero.ty.ndim or dtype_of(levels) not in BYTES:
        return value
    is_rising = 0 < (scalar_of(scale) or 0) < 1e30 and dtype_of(value.args[0]) == "float32"
    if op == "quantize" and is_rising and dtype_of(variable) == dtype_of(levels):
        numbers = [scalar_of(each) for each in (scale, zero)]
        is_same = None not in numbers and numbers == [*map(scalar_of, value.args[1:])]
        return levels if is_same else value
    if (op.startswith("max_pool") and is_rising) or moves_of(value, shape_of(variable)) is not None:
        moved = relax.Call(value.op, [levels, *value.args[1:]], value.attrs)
        moved = writer.emit(moved, f"{variable.name}#levels")
        return R.dequantize(moved, scale, zero, 0, dtype_of(variable))
    return value
