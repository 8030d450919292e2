"""Convert between TVM's expressions and sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import op as R
from tvm_ffi.serialization import from_json_graph_str

from fusetune.passes.needs import DATA_DECIDE
from fusetune.sizes import (
    Undecided,
    evaluate,
    is_varying,
    symbol_named,
    symbols_of,
    variable_of,
)

_OPERATORS: Mapping[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: min,
    tirx.Max: max,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
}


def size_of(expression: Any) -> int:
    """Return the int or the `Size` that an expression of TVM's stands for."""
    if isinstance(expression, tirx.IntImm):
        return int(expression.value)
    if isinstance(expression, tirx.Var) and (size := _named(expression.name)) is not None:
        return size
    if compute := _OPERATORS.get(type(expression)):
        return _computed(compute, size_of(expression.a), size_of(expression.b))
    if isinstance(expression, tirx.Cast):
        return size_of(expression.value)
    if isinstance(expression, tirx.Select):
        taken = size_of(expression.condition)
        return size_of(expression.true_value if taken else expression.false_value)
    if isinstance(expression, tvm.ir.Call) and expression.op.name.endswith("if_then_else"):
        return size_of(expression.args[1 if size_of(expression.args[0]) else 2])
    raise Undecided(DATA_DECIDE)


@cache
def _named(variable_name: str) -> int | None:
    try:
        return symbol_named(variable_name).size
    except ValueError:
        return None


@lru_cache(2**12)
def _computed(compute: Callable[[Any, Any], Any], a: int, b: int) -> int:
    return compute(a, b)


@lru_cache(2**12)
def as_expression(size: int) -> Any:
    """Return a size for the few functions of TVM's that don't take a `Size` as it is."""
    return evaluate(size, variable_of)


def load_module(text: str) -> Any:
    """Load a stored module. Its sizes come back as new variables, so bind those to the usual."""
    module = from_json_graph_str(text)  # load_json would first spend seconds on old formats
    if variables := relax.analysis.defined_symbolic_vars(module["main"]):
        usual = {each: variable_of(symbol_named(each.name)) for each in variables}
        module["main"] = module["main"].bind_symbolic_vars(usual)
    return module


def sliced(x: Any, axes: Sequence[int], *bounds: Sequence[int]) -> Any:
    """Return a strided_slice by starts, ends and perhaps steps, which must lie within the axes."""
    is_ranged = bool(symbols_of([*bounds, [*map(size_of, x.ty.shape.values)]]))
    lists = ([*map(as_expression, each)] for each in bounds)
    return R.strided_slice(x, axes, *lists, assume_inbound=is_ranged)


def size_tensor(emit: Callable[[Any], Any], sizes: Sequence[int]) -> Any:
    """Return a vector of int64 that holds these sizes when the model runs."""
    parts = [
        emit(R.arange(as_expression(each), as_expression(each + 1), 1, "int64"))
        if is_varying(each)
        else relax.const([each], "int64")
        for each in sizes
    ]
    return emit(R.concat(parts)) if parts[1:] else parts[0]
