"""Evaluate the ONNX nodes that compute with sizes, on small arrays of `Size`s."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from fusetune.arrays import Array
from fusetune.passes.needs import require_at_most
from fusetune.passes.onnx_folding import evaluate
from fusetune.sizes import Undecided, bounds, is_varying

_MOST_ELEMENTS = 1024  # any more are data, and are computed as the model runs
_EXACT_FLOATS = 2**22  # float32 divides whole numbers below this without rounding past another
# The operators that only move elements, with how many of their first inputs hold those.
_MOVES: Mapping[str, int | None] = {
    **dict.fromkeys(("Identity", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze"), 1),
    **dict.fromkeys(("Reshape", "Flatten", "Transpose", "Expand", "Tile", "GatherElements"), 1),
    "Concat": None,
}


class Known(NamedTuple):
    """An array of fixed shape whose elements are ints or `Size`s, each over `divisor`."""

    sizes: Array  # of objects
    dtype: str
    divisor: int = 1  # other than 1 only for floats

    @classmethod
    def of(cls, sizes: Any, dtype: str = "int64", divisor: int = 1) -> Known:
        return cls(np.array(sizes, object), dtype, divisor)

    def as_constant(self) -> Array | None:
        if any(map(is_varying, self.sizes.flat)):
            return None
        numbers = self.sizes if self.divisor == 1 else self.sizes / self.divisor
        return np.array(numbers, self.dtype)


def _exactly(value: Array | Known) -> Known | None:
    """Return a constant as whole numbers over a divisor, if it is small and those are too."""
    if isinstance(value, Known):
        return value
    if value.size > _MOST_ELEMENTS or value.dtype.kind not in "biuf":
        return None
    if value.dtype.kind != "f":
        return Known(value.astype(object), value.dtype.name)
    if not (np.abs(value) < _EXACT_FLOATS).all():
        return None
    divisor = max((Fraction(float(each)).denominator for each in value.flat), default=1)
    whole = (value.astype("float64") * min(divisor, _EXACT_FLOATS)).astype("int64")
    return Known.of(whole.tolist(), value.dtype.name, divisor) if divisor < 2**10 else None


def _equal(a: int, b: int) -> bool:
    low, high = bounds(a - b)
    if low <= 0 <= high and low != high:
        raise Undecided(f"it depends on whether {a} is {b}")
    return low == high == 0


def _truncated(a: int, b: int) -> int:
    if (a < 0) != (b < 0):
        return -(-a // b)
    return a // b


def _power(base: int, exponent: int) -> int:
    require_at_most(0, exponent)
    return math.prod([base] * min(exponent, 64))


_TESTS: Mapping[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_WHOLE: Mapping[str, Callable[..., Any]] = {
    **_TESTS,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Mod": operator.mod,
    "Pow": _power,
    "Neg": operator.neg,
    "Abs": lambda x: x if x >= 0 else -x,
    "Min": lambda *each: reduce(lambda a, b: a if bounds(b - a)[0] >= 0 else min(a, b), each),
    "Max": lambda *each: reduce(lambda a, b: b if bounds(b - a)[0] >= 0 else max(b, a), each),
    "Where": lambda test, a, b: a if test else b,
}
_ROUNDINGS: Mapping[str, Callable[[int, int], int]] = {
    "Floor": operator.floordiv,
    "Ceil": lambda a, b: (a + b - 1) // b,
    "Cast": _truncated,
}


def compute(node: Any, given: Sequence[Array | Known | None], opsets: Any) -> list[Known] | None:
    """Return a node's outputs, or None if they are left to be computed as the model runs.

    An omitted input is None. Raise `Undecided` if the outputs are no polynomials of the sizes.
    """
    if node.op_type in _MOVES:
        return _moved(node, given, opsets)
    inputs = [known for each in given if each is not None and (known := _exactly(each))]
    if len(inputs) < sum(each is not None for each in given):
        return None
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    result = _computed(node.op_type, inputs, settings)
    if result is None or result.sizes.size > _MOST_ELEMENTS:
        return None
    largest = max((abs(end) for each in result.sizes.flat for end in bounds(each)), default=0)
    limits = {"float32": _EXACT_FLOATS, "float64": 2**50, "int32": 2**31, "int64": 2**63, "bool": 2}
    return [result] if largest < limits.get(result.dtype, 0) else None


def _each(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _computed(op: str, inputs: Sequence[Known], settings: Mapping[str, Any]) -> Known | None:
    first, last = inputs[0], inputs[-1]
    if op in ("Cast", "CastLike"):
        dtype = helper.tensor_dtype_to_np_dtype(settings["to"]).name if op == "Cast" else last.dtype
        if "float" in dtype:
            return first._replace(dtype=dtype)
        if dtype == "bool":
            return Known(_each(bool, first.sizes), dtype)
        return Known(_each(_truncated, first.sizes, first.divisor), dtype)
    if op in _ROUNDINGS:
        return Known(_each(_ROUNDINGS[op], first.sizes, first.divisor), first.dtype)
    if op == "Mul" and min(first.divisor, last.divisor) == 1:
        divisor = first.divisor * last.divisor
        is_exact = divisor.bit_count() == 1  # or else a rounded quotient is multiplied
        product = _each(operator.mul, first.sizes, last.sizes)
        return Known(product, first.dtype, divisor) if is_exact else None
    if any(each.divisor != 1 for each in inputs):
        return None
    if op == "Div" and "float" in first.dtype:
        divisor = last.sizes.item() if last.sizes.size == 1 else 0
        if is_varying(divisor) or divisor <= 0:
            return None
        return Known(_each(lambda x, _: x, first.sizes, last.sizes), first.dtype, divisor)
    if op in ("ReduceProd", "ReduceSum") and first.sizes.ndim == 1:
        total = (math.prod if op == "ReduceProd" else sum)(first.sizes.tolist())
        result = Known.of([total] if settings.get("keepdims", 1) else total, first.dtype)
        return None if settings.get("noop_with_empty_axes") else result
    if op not in _WHOLE or settings.get("fmod"):
        return None
    dtype = "bool" if op in _TESTS else last.dtype if op == "Where" else first.dtype
    return Known(_each(_WHOLE[op], *(each.sizes for each in inputs)), dtype)


def _moved(node: Any, given: Sequence[Array | Known | None], opsets: Any) -> list[Known] | None:
    """Run the node on the elements' numbers, and then look the elements up."""
    count = _MOVES[node.op_type] or len(given)
    data = [known for each in given[:count] if each is not None and (known := _exactly(each))]
    if len(data) < count or len({each.divisor for each in data}) > 1:
        return None
    if any(isinstance(each, Known) for each in given[count:]):
        return None
    pool, feeds = list[int](), dict[str, Any](zip(node.input, given, strict=True))
    for name, each in zip(node.input, data, strict=False):
        feeds[name] = len(pool) + np.arange(each.sizes.size).reshape(each.sizes.shape)
        pool += each.sizes.flat
    places = evaluate(node, feeds, (), opsets)
    if places is None or any(each.size > _MOST_ELEMENTS for each in places):
        return None
    return [data[0]._replace(sizes=_each(pool.__getitem__, each)) for each in places]
