"""Convert between TVM's expressions and sizes, and say what a range must satisfy."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import op as R

from fusetune.sizes import (
    Symbol,
    Undecided,
    at,
    evaluate,
    is_varying,
    least,
    most,
    symbol_named,
    symbols_of,
    variable_of,
)

DATA_DECIDE = "the data decide the size of its result"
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


class Unmet(Undecided):
    """Raised if `small` must be at most `large`, or must equal it, and at some sizes isn't."""

    def __init__(self, small: int, large: int, must_equal: bool = False) -> None:
        super().__init__(f"it needs {small} to {'equal' if must_equal else 'be at most'} {large}")
        self.small, self.large, self.must_equal = small, large, must_equal

    def narrower_ranges(self) -> list[Symbol]:
        """Return each range that would meet the need if it alone were narrowed so."""
        slack, found = self.large - self.small, []
        for symbol in () if self.must_equal else symbols_of(slack):
            values = range(symbol.least, symbol.most + 1)

            def holds(value: int, name: str = symbol.name) -> bool:
                return least(at(slack, {name: value})) >= 0

            if holds(symbol.least):
                count = bisect.bisect(values, False, key=lambda value: not holds(value))
                found.append(Symbol(symbol.name, symbol.least, values[count - 1]))
            elif holds(symbol.most):
                first = values[bisect.bisect(values, False, key=holds)]
                found.append(Symbol(symbol.name, first, symbol.most))
        return found


def require_at_most(small: int, large: int) -> None:
    if least(large - small) < 0:
        raise Unmet(small, large)


def require_equal(first: int, second: int) -> None:
    if first != second:
        raise Unmet(first, second, must_equal=True)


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
    module = tvm.ir.load_json(text)
    if variables := relax.analysis.defined_symbolic_vars(module["main"]):
        usual = {each: variable_of(symbol_named(each.name)) for each in variables}
        module["main"] = module["main"].bind_symbolic_vars(usual)
    return module


def picked(length: int, start: int, end: int, step: int) -> tuple[int, int]:
    """Return the first index that a Python slice picks from an axis, and how many it picks."""
    if not any(map(is_varying, (length, start, end))):
        indices = range(length)[start:end:step]
        return indices.start, len(indices)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(index: int) -> int:
        if most(index) < 0:
            index += length
        else:
            require_at_most(0, index)
        if most(index - low) <= 0 or least(index - high) >= 0:
            return low if most(index - low) <= 0 else high
        require_at_most(low, index)
        require_at_most(index, high)
        return index

    start, end = clamped(start), clamped(end)
    span = end - start if step > 0 else start - end
    if most(span) <= 0:
        return 0, 0
    require_at_most(0, count := (span + abs(step) - 1) // abs(step))
    return start, count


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
