"""Formulas: what a kernel computes for one element, in the few operations of every back end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusetune.sizes import is_varying
from fusetune.workloads.graph.layout import Inexpressible, Layout, is_flat
from fusetune.workloads.graph.nodes import FLOATS

# The reductions over a row. max gives NaN if the row holds one, and the faster max_number skips it.
REDUCTIONS = ("sum", "max", "max_number")
REREAD = "reread"  # widens an 8-bit value that another kernel must have stored
_GELU_SLOPE = math.sqrt(8 / math.pi)


class Term(NamedTuple):
    """An operation on earlier terms.

    `number` is the operand of a load, or a constant's value. That may be a size that varies.
    """

    op: str
    arguments: tuple[int, ...] = ()
    number: float = 0


@dataclass(frozen=True)
class Operand:
    """An array that a kernel addresses, with a layout relative to the first element it touches."""

    dtype: str
    layout: Layout


@dataclass(frozen=True)
class Formula:
    """A list of terms, of which the last is the result.

    Operands have two axes: rows and columns.
    """

    terms: tuple[Term, ...]
    operands: tuple[Operand, ...]

    def varying(self) -> set[int]:
        """Return the indices of the terms whose value changes along a row."""
        found: set[int] = set()
        for place, (op, arguments, number) in enumerate(self.terms):
            loads = op == "load" and not is_flat(self.operands[int(number)].layout.axes[1])
            if loads or op == "product" or (op not in REDUCTIONS and found & set(arguments)):
                found.add(place)
        return found

    def reductions(self) -> list[int]:
        return [place for place, term in enumerate(self.terms) if term.op in REDUCTIONS]

    def reused(self) -> set[int]:
        """Return the terms that one pass along a row computes and a later pass needs again."""
        costly = {place for place in self.varying() if self.terms[place].arguments}
        results = [self.terms[place].arguments[0] for place in self.reductions()]
        found, reused = set[int](), set[int]()
        for result in (*results, len(self.terms) - 1):
            needed = self.needs(result, found | set(self.reductions()))
            reused |= found & {result, *(n for each in needed for n in self.terms[each].arguments)}
            found |= costly & set(needed)
        return reused

    def needs(self, place: int, known: set[int]) -> list[int]:
        """Return, in order, the terms to compute for term `place`, given those that are `known`."""
        needed = {place} - known
        for each in range(place, -1, -1):
            if each in needed:
                needed |= set(self.terms[each].arguments) - known
        return sorted(needed)


class Value:
    """A handle on a term of a formula that is being built. Equal terms are stored once."""

    def __init__(self, terms: dict[Term, int], term: Term) -> None:
        self.terms, self.term, self.place = terms, term, terms.setdefault(term, len(terms))

    def apply(self, op: str, *others: Value | float) -> Value:
        values = (self, *(x if isinstance(x, Value) else self.constant(x) for x in others))
        return Value(self.terms, Term(op, tuple(value.place for value in values)))

    def constant(self, number: float) -> Value:
        return constant(self.terms, number)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("divide", other)

    def inverse(self) -> Value:
        return self.constant(1) / self

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("subtract", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("multiply", other)


def constant(terms: dict[Term, int], number: float) -> Value:
    if is_varying(number):
        return Value(terms, Term("constant", (), number))
    with np.errstate(over="ignore"):
        return Value(terms, Term("constant", (), float(np.float32(number))))


def _divide(a: Value, b: Value) -> Value:
    """Divide, or multiply by the inverse if `b` is a constant power of two.

    No other constant has an exact inverse: 82 times the inverse of 41 may fall short of 2.
    """
    fraction, exponent = math.frexp(0 if is_varying(b.term.number) else b.term.number)
    if b.term.op == "constant" and abs(fraction) == 0.5 and abs(exponent) < 126:
        return a * (1 / b.term.number)
    return a / b


def _reread(x: Value) -> Value:
    if x.term.op != "load":
        raise Inexpressible
    return x


def _softmax(length: int, x: Value) -> Value:
    weight = (x - x.apply("max_number")).apply("exp_nonpositive")
    return weight * weight.apply("sum").inverse()


def _log_softmax(length: int, x: Value) -> Value:
    shifted = x - x.apply("max_number")
    return shifted - shifted.apply("exp_nonpositive").apply("sum").apply("log")


def _mean(length: int, x: Value) -> Value:
    return x.apply("sum") / length


def _variance(length: int, x: Value) -> Value:
    centred = x - _mean(length, x)
    return _mean(length, centred * centred)


def _rms_norm(length: int, x: Value, scale: Value, epsilon: float) -> Value:
    return x * (_mean(length, x * x) + epsilon).apply("sqrt").inverse() * scale


def _layer_norm(length: int, x: Value, scale: Value, shift: Value, epsilon: float) -> Value:
    return _rms_norm(length, x - _mean(length, x), scale, epsilon) + shift


def _primitive(op: str) -> Callable[..., Value]:
    """Return the builder for an operator that is a single term of the same name."""
    return lambda first, *others: first.apply(op, *others)


POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("half_power"),
    -0.5: lambda x: x.apply("half_power").inverse(),
    -1: Value.inverse,
}
# The operators that give a bool, which is 0 or 1 in a formula.
TESTS: dict[str, Callable[..., Value]] = {
    "isnan": _primitive("isnan"),
    "less": _primitive("less"),
    "less_equal": _primitive("less_equal"),
    "greater": lambda a, b: b.apply("less", a),
    "greater_equal": lambda a, b: b.apply("less_equal", a),
    "equal": lambda a, b: a.apply("less_equal", b) * b.apply("less_equal", a),
    "logical_not": lambda x: x.apply("abs").apply("less_equal", 0),
}
_PLAIN = "add subtract multiply maximum minimum where abs sqrt log exp erf tanh sigmoid gelu silu"
# The elementwise operators, by Relax's names. Each takes a node's inputs, then its `numbers`.
MAPS: dict[str, Callable[..., Value]] = {
    **{op: _primitive(op) for op in _PLAIN.split()},
    **TESTS,
    "divide": _divide,
    "power": lambda x, _, exponent: POWERS[exponent](x),
    "square": POWERS[2],
    "rsqrt": lambda x: x.apply("sqrt").inverse(),
    "negative": lambda x: x * -1,
    "relu": lambda x: x.apply("maximum", 0),
    "leakyrelu": lambda x, slope: x.apply("maximum", 0) + x.apply("minimum", 0) * slope,
    "clip": lambda x, low, high: x.apply("maximum", low).apply("minimum", high),
    "gelu_tanh": lambda x: x * (x * (x * x * 0.044715 + 1) * _GELU_SLOPE).apply("sigmoid"),
    "astype": lambda x, place: x.apply(f"round_to_{FLOATS[place]}") if place else x,
    REREAD: _reread,
    # Relax has neither of these two. Both round to the nearest whole number, with ties to even.
    "round_even": _primitive("round_even"),
    "saturate": _primitive("saturate"),  # also takes the least and the most. NaN gives the least
}
# The operators over a whole row. Each takes the row's length first.
ROWS: dict[str, Callable[..., Value]] = {
    "sum": lambda _, x: x.apply("sum"),
    "max": lambda _, x: x.apply("max"),
    "min": lambda _, x: (x * -1).apply("max") * -1,
    "mean": _mean,
    "variance": _variance,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
