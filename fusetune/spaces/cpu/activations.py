"""Activations on whole vectors. TVM's exp and erf stay scalar libm calls, 10 to 70 times slower."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import tirx

from fusetune.spaces.cpu.vector import Expr, let, splat

# Abramowitz and Stegun 7.1.26: erfc(z) = t·P(t)·exp(−z²) with t = 1 / (1 + p·z), within 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_POLYNOMIAL = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# Below this, exp gives zero: a little further down come subnormals, which are very slow.
_EXP_FLOOR = -80.0


def activate(name: str, x: Expr, dtype: str, lanes: int) -> Expr:
    """relu, gelu (the erf form) or silu of the vector `x`. NaN stays NaN."""

    def constant(value: float) -> Expr:
        return splat(value, dtype, lanes)

    x = let(x)
    negative = x < constant(0)
    if name == "relu":
        return tirx.Select(negative, constant(0), x)
    one, size = constant(1), let(tirx.abs(x))
    if name == "silu":
        decay = _exp_of_negative(size, lanes)
        return x * tirx.Select(negative, decay, one) / (one + decay)
    t = let(one / (one + constant(_ERFC_P / math.sqrt(2)) * size))
    decay = _exp_of_negative(constant(0.5) * x * x, lanes)
    tail = let(constant(0.5) * t * _polynomial(t, _ERFC_POLYNOMIAL, lanes) * decay)
    return x * tirx.Select(negative, tail, one - tail)


def _exp_of_negative(size: Expr, lanes: int) -> Expr:
    """exp(−size) for size ≥ 0, as 2^whole · exp(rest) with |rest| ≤ ln(2) / 2."""

    def constant(value: float) -> Expr:
        return splat(value, "float32", lanes)

    in_range = size < constant(-_EXP_FLOOR)
    x = let(tirx.Select(in_range, constant(0) - size, constant(0)))
    whole = let(tirx.floor(x * constant(1 / math.log(2)) + constant(0.5)))
    rest = let(x + whole * constant(-math.log(2)))
    exponent = whole.astype(f"int32x{lanes}") + splat(127, "int32", lanes)
    power = tirx.reinterpret(f"float32x{lanes}", exponent << splat(23, "int32", lanes))
    series = _polynomial(rest, [1 / math.factorial(i) for i in range(7)], lanes)
    return let(tirx.Select(in_range, power * series, constant(0)))


def _polynomial(x: Expr, coefficients: Sequence[float], lanes: int) -> Expr:
    total = splat(coefficients[-1], "float32", lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + splat(coefficient, "float32", lanes)
    return total
