"""A formula's operations on whole vectors. NaN stays NaN.

TVM's exp and erf stay scalar libm calls, 10 to 70 times slower than these.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from fusetune.spaces.cpu.vector import Expr, hold, splat

# 2^x within 1e-7, for |x| ≤ 1/2.
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(
    kind=np.polynomial.Polynomial
)
# Adding this rounds to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
# Below the first, exp gives zero: a little further down come subnormals, which are very slow.
_EXP_FLOOR, _EXP_CEILING = -80.0, math.log(np.finfo(np.float32).max)
# Abramowitz and Stegun 7.1.26: erfc(z) = t·P(t)·exp(−z²) with t = 1 / (1 + p·z), within 1.5e-7.
_ERFC_P = 0.3275911
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# A minimax fit to log2 Φ(−x) that keeps gelu within 1e-7. Beyond the limit, x·Φ(−x) is nothing.
_LOG_TAIL = (
    -1,
    -1.15114708,
    -0.458915688,
    -0.0532381834,
    0.00797745971,
    -0.000739872969,
    2.99239996e-05,
)
_TAIL_LIMIT = 6.5
# Below this, tanh and erf come from their series, which keeps their relative error small.
_SMALL = 0.04


@dataclass(frozen=True)
class Functions:
    """Each method is an operation. One that isn't `CHEAP` reads its arguments several times."""

    dtype: str
    lanes: int

    CHEAP = ("add", "subtract", "multiply", "divide", "abs", "sqrt", "log", "round_to_half")

    def constant(self, value: float) -> Expr:
        return splat(int(value) if "int" in self.dtype else float(value), self.dtype, self.lanes)

    def hold(self, value: Expr) -> Expr:
        return hold(value, self.dtype, self.lanes)

    def add(self, a: Expr, b: Expr) -> Expr:
        return a + b

    def subtract(self, a: Expr, b: Expr) -> Expr:
        return a - b

    def multiply(self, a: Expr, b: Expr) -> Expr:
        return a * b

    def divide(self, a: Expr, b: Expr) -> Expr:
        return a / b

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return tirx.Select(a < b, b, a)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return tirx.Select(b < a, b, a)

    def where(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return tirx.Select(self.constant(0) < condition, a, b)

    def abs(self, x: Expr) -> Expr:
        return tirx.abs(x)

    def sqrt(self, x: Expr) -> Expr:
        return tirx.sqrt(x)

    def log(self, x: Expr) -> Expr:
        return tirx.log(x)

    def round_to_half(self, x: Expr) -> Expr:
        return hold(x.astype(f"float16x{self.lanes}"), "float16", self.lanes).astype(x.ty.dtype)

    def exp(self, x: Expr) -> Expr:
        # Half of the power first, since the whole one overflows just before the result does.
        capped = self.minimum(x, self.constant(_EXP_CEILING + 0.5))
        power = self._exp2(self.hold(capped * self.constant(1 / math.log(2))), halved=True)
        return tirx.Select(x < self.constant(_EXP_FLOOR), self.constant(0), power)

    def tanh(self, x: Expr) -> Expr:
        one, decay = (
            self.constant(1),
            self.hold(self.exp(self.hold(self.constant(-2) * tirx.abs(x)))),
        )
        return self._odd(x, self.hold((one - decay) / (one + decay)), 1)

    def erf(self, x: Expr) -> Expr:
        one = self.constant(1)
        t = self.hold(one / (one + self.constant(_ERFC_P) * tirx.abs(x)))
        decay = self.exp(self.hold(self.constant(-1) * x * x))
        size = self.hold(one - t * self._polynomial(t, _ERFC) * decay)
        return self._odd(x, size, 2 / math.sqrt(math.pi))

    def gelu(self, x: Expr) -> Expr:
        """The erf form, as relu(x) − |x|·Φ(−|x|)."""
        size = self.hold(self.minimum(tirx.abs(x), self.constant(_TAIL_LIMIT)))
        tail = self._exp2(self.hold(self._polynomial(size, _LOG_TAIL)))
        return self.maximum(x, self.constant(0)) - size * tail

    def silu(self, x: Expr) -> Expr:
        return x / (self.constant(1) + self.exp(self.hold(self.constant(-1) * x)))

    def _exp2(self, x: Expr, halved: bool = False) -> Expr:
        """As 2^whole · 2^rest, for x from −125 to 127, or to 129 if `halved`."""
        bias = 127 - halved
        rounded = self.hold(x + self.constant(_ROUNDER + bias))
        rest = self.hold(x - self.hold(rounded - self.constant(_ROUNDER + bias)))
        bits = tirx.reinterpret(f"int32x{self.lanes}", rounded) << splat(23, "int32", self.lanes)
        power = tirx.reinterpret(f"float32x{self.lanes}", bits)
        return power * self._polynomial(rest, [1 + halved, *_EXP2.coef[1:] * (1 + halved)])

    def _odd(self, x: Expr, size: Expr, slope: float) -> Expr:
        """A function that starts as slope·(x − x³/3), and is `size` at |x|."""
        signed = tirx.Select(x < self.constant(0), self.constant(0) - size, size)
        series = x * self._polynomial(x * x, (slope, -slope / 3))
        return tirx.Select(tirx.abs(x) < self.constant(_SMALL), series, signed)

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * x + self.constant(coefficient)
        return total
