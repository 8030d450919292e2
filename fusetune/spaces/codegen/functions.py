"""Vector implementations of a formula's operations, which keep NaN as NaN.

TVM's exp and erf stay scalar libm calls, 10 to 70 times slower than these.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
from tvm import tirx

from fusetune.sizes import is_varying
from fusetune.spaces.codegen.vector import Expr, hold, index, rounded_to_bfloat16, splat

# 2^x within 1e-7, for |x| ≤ 1/2.
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(
    kind=np.polynomial.Polynomial
)
# The same for x from 0 to 1.
_EXP2_OF_FRACTION = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (0, 1)).convert(
    kind=np.polynomial.Polynomial
)
_ROUND_DOWN = 9  # as vreduceps encodes it, with no exception for an inexact result
# ln 2 in two parts. The first is so short that its product with a whole number is exact.
_LN2 = (355 / 512, math.log(2) - 355 / 512)
_EXP_OVERFLOW = 89.0
# exp builds 2^(whole + shift), which must be a normal number. One shift reaches the largest
# results, and the other the subnormal ones.
_SHIFT_FOR_LARGE, _SHIFT_FOR_SMALL = -1, 32
# Abramowitz and Stegun 7.1.26: erfc(z) = t·P(t)·exp(−z²) with t = 1 / (1 + p·z), within 1.5e-7.
_ERFC_P = 0.3275911
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# A minimax fit to log2 Φ(−x) that keeps gelu within 1e-7. Past the limit, x·Φ(−x) is negligible.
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
# Φ(−x) is also tabled, as a polynomial around each multiple of this step. The last is zero.
_TAIL_STEP, _TAIL_PIECES = 0.375, 16
# Below this, tanh and erf come from their series, which keeps their relative error small.
_SMALL = 0.04


def _rounder(shift: int) -> float:
    """Return the constant whose addition rounds a float32 to a whole number.

    The sum's low bits are then the biased exponent of 2^(whole + shift).
    """
    return 1.5 * 2**23 + 127 + shift


@cache
def _tail_tables() -> list[list[float]]:
    """Return each power's coefficient in each piece of Φ(−x), with x taken from its middle."""

    def piece(middle: float) -> Sequence[float]:
        tail = np.vectorize(lambda x: math.erfc((middle + x) / math.sqrt(2)) / 2)
        fit = np.polynomial.Chebyshev.interpolate(tail, 4, (-_TAIL_STEP / 2, _TAIL_STEP / 2))
        return [*fit.convert(kind=np.polynomial.Polynomial).coef]

    pieces = (piece(number * _TAIL_STEP) for number in range(_TAIL_PIECES - 1))
    return [[*column, 0] for column in zip(*pieces, strict=True)]


@dataclass(frozen=True)
class Functions:
    """A formula's operations on vectors of one type, as a method for each.

    An operation that isn't in `CHEAP` may read its arguments several times.
    """

    dtype: str
    lanes: int

    CHEAP = ("add", "subtract", "multiply", "divide", "abs", "sqrt", "log", "round_to_float16")

    def constant(self, value: float) -> Expr:
        if is_varying(value):
            return splat(index(value).astype(self.dtype), self.dtype, self.lanes)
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
        return self._or_nan(self.at_least(a, b), b)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return self._or_nan(self.at_most(a, b), b)

    def at_least(self, x: Expr, limit: Expr) -> Expr:
        """Return the maximum in one instruction. A `limit` of NaN is ignored."""
        return tirx.Select(x < limit, limit, x)

    def at_most(self, x: Expr, limit: Expr) -> Expr:
        return tirx.Select(limit < x, limit, x)

    def _or_nan(self, result: Expr, operand: Expr) -> Expr:
        """Return NaN where `operand` is NaN, and otherwise `result`.

        For a constant operand, LLVM removes the test.
        """
        return result if "int" in self.dtype else tirx.Select(tirx.isnan(operand), operand, result)

    def first_lanes(self, count: Expr, value: Expr, other: Expr) -> Expr:
        """Return the first `count` lanes of `value`, and the rest of `other`."""
        lanes = self.lanes
        if isinstance(count, int):
            return tirx.Shuffle([value, other], [*range(count), *range(lanes + count, 2 * lanes)])
        limit = splat(index(count).astype("int32"), "int32", lanes)
        return tirx.Select(tirx.Ramp(0, 1, lanes) < limit, value, other)

    def where(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return tirx.Select(self.constant(0) < condition, a, b)

    def isnan(self, x: Expr) -> Expr:
        return self._as_number(tirx.isnan(x))

    def less(self, a: Expr, b: Expr) -> Expr:
        return self._as_number(a < b)

    def less_equal(self, a: Expr, b: Expr) -> Expr:
        # TVM may turn a ≤ b into the negation of b < a, which is true for NaN.
        ordered = self.constant(1) - self.isnan(self.hold(tirx.abs(a) + tirx.abs(b)))
        return tirx.Select(b < a, self.constant(0), ordered)

    def _as_number(self, test: Expr) -> Expr:
        return self.hold(tirx.Select(test, self.constant(1), self.constant(0)))

    def abs(self, x: Expr) -> Expr:
        return tirx.abs(x)

    def sqrt(self, x: Expr) -> Expr:
        return tirx.sqrt(x)

    def half_power(self, x: Expr) -> Expr:
        """Compute pow(x, 0.5), which unlike a square root is defined at minus infinity."""
        lowest = self.constant(float(np.finfo(np.float32).min))
        return tirx.abs(tirx.sqrt(tirx.Select(x < lowest, tirx.abs(x), x)))

    def log(self, x: Expr) -> Expr:
        return tirx.log(x)

    def round_to_float16(self, x: Expr) -> Expr:
        return hold(x.astype(f"float16x{self.lanes}"), "float16", self.lanes).astype(x.ty.dtype)

    def round_to_bfloat16(self, x: Expr) -> Expr:
        return tirx.reinterpret(x.ty.dtype, rounded_to_bfloat16(x, self.lanes))

    def round_even(self, x: Expr) -> Expr:
        return tirx.nearbyint(x)

    def saturate(self, x: Expr, least: Expr, most: Expr) -> Expr:
        return self.round_even(self.at_most(self.hold(self.at_least(least, x)), most))

    def exp(self, x: Expr) -> Expr:
        """Compute exp(x) as the square of exp(x/2).

        No single shift in `_exp` reaches both overflow and the subnormals.
        """
        capped = self.hold(self.at_most(x, self.constant(_EXP_OVERFLOW)))
        root = self.hold(self._exp(capped, 0, rate=0.5))
        return root * root

    def exp_nonpositive(self, x: Expr) -> Expr:
        return self._exp(x, _SHIFT_FOR_SMALL)

    def exp2_nonpositive(self, x: Expr) -> Expr:
        """Compute 2^x, with zero in place of the subnormals."""
        return self._exp2(self.hold(self.at_least(x, self.constant(-127))))

    def exp2_nonpositive_avx512(self, x: Expr) -> Expr:
        """Do as `exp2_nonpositive` does, in fewer instructions, which only AVX-512 has."""

        def instruction(name: str, *operands: Expr) -> Expr:
            every_lane, usual_rounding = tirx.const(-1, "int16"), tirx.const(4, "int32")
            name, rest = f"llvm.x86.avx512.mask.{name}.ps.512", (x, every_lane, usual_rounding)
            return self.hold(tirx.call_llvm_pure_intrin(x.ty.dtype, name, *operands, *rest))

        fraction = instruction("reduce", x, tirx.const(_ROUND_DOWN, "int32"))
        power = instruction(
            "scalef", self._polynomial(fraction, [1, *_EXP2_OF_FRACTION.coef[1:]]), x
        )
        return tirx.Select(x < self.constant(-126), self.constant(0), power)

    def across_lanes(self, join: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
        """Join all of a vector's lanes, and return the result in every lane."""
        for span in (1 << bit for bit in range(self.lanes.bit_length() - 1)):
            swapped = self.hold(tirx.Shuffle([x], [lane ^ span for lane in range(self.lanes)]))
            x = self.hold(join(x, swapped))
        return x

    def tanh(self, x: Expr) -> Expr:
        one, decay = (
            self.constant(1),
            self.hold(self._exp(self.hold(self.constant(-2) * tirx.abs(x)), _SHIFT_FOR_LARGE)),
        )
        return self._odd(x, self.hold((one - decay) / (one + decay)), 1)

    def erf(self, x: Expr) -> Expr:
        one = self.constant(1)
        t = self.hold(one / (one + self.constant(_ERFC_P) * tirx.abs(x)))
        decay = self._exp(self.hold(self.constant(-1) * x * x), _SHIFT_FOR_LARGE)
        size = self.hold(one - t * self._polynomial(t, _ERFC) * decay)
        return self._odd(x, size, 2 / math.sqrt(math.pi))

    def gelu(self, x: Expr) -> Expr:
        """Compute GELU's erf form, as relu(x) − |x|·Φ(−|x|)."""
        within = tirx.abs(x) < self.constant(_TAIL_LIMIT)
        size = self.hold(tirx.Select(within, tirx.abs(x), self.constant(0)))
        tail = self._exp2(self.hold(self._polynomial(size, _LOG_TAIL)))
        return self.at_least(x, self.constant(0)) - size * tail

    def gelu_avx512(self, x: Expr) -> Expr:
        """Do as `gelu` does in fewer steps, from tables that each fill one AVX-512 register."""
        limit = self.constant(_TAIL_STEP * (_TAIL_PIECES - 1))
        size = self.hold(tirx.Select(tirx.abs(x) < limit, tirx.abs(x), limit))
        rounder = self.constant(2.0**23)  # which leaves the piece's number in a sum's low bits
        rounded = self.hold(size * self.constant(1 / _TAIL_STEP) + rounder)
        piece = tirx.reinterpret("int32x16", rounded)
        rest = self.hold(self.hold(rounded - rounder) * self.constant(-_TAIL_STEP) + size)

        def coefficient(table: Sequence[float]) -> Expr:
            entries = [tirx.const(float(each), self.dtype) for each in table]
            vector, permute = tirx.Shuffle(entries, [*range(16)]), "llvm.x86.avx512.permvar.sf.512"
            return tirx.call_llvm_pure_intrin(x.ty.dtype, permute, vector, piece)

        tail = reduce(lambda total, c: total * rest + c, map(coefficient, _tail_tables()[::-1]))
        return self.at_least(x, self.constant(0)) - size * tail

    def sigmoid(self, x: Expr) -> Expr:
        return self.constant(1) / self._logistic_divisor(x)

    def silu(self, x: Expr) -> Expr:
        return x / self._logistic_divisor(x)

    def _logistic_divisor(self, x: Expr) -> Expr:
        """Compute 1 + exp(−x)."""
        exponent = self.hold(
            self.at_most(self.hold(self.constant(-1) * x), self.constant(_EXP_OVERFLOW))
        )
        return self.constant(1) + self._exp(exponent, _SHIFT_FOR_LARGE)

    def _exp(self, x: Expr, shift: int, rate: float = 1) -> Expr:
        """Compute exp(rate·x), as a power of two times a polynomial in what is left of x.

        It is accurate where 2^shift times the power is a normal number. Below that, it gives zero.
        """
        per_unit, rounder = rate / math.log(2), self.constant(_rounder(shift))
        # At this limit the power has no bit set.
        rest = self.hold(self.at_least(x, self.constant(-(127 + shift) / per_unit)))
        rounded = self.hold(rest * self.constant(per_unit) + rounder)
        whole = self.hold(rounded - rounder)
        for part in _LN2:
            rest = self.hold(whole * self.constant(-part / rate) + rest)
        coefficients = [2.0**-shift * c * per_unit**n for n, c in enumerate([1, *_EXP2.coef[1:]])]
        return self._power_of_two(rounded) * self._polynomial(rest, coefficients)

    def _exp2(self, x: Expr) -> Expr:
        """Compute 2^x, for x from −126 to 127."""
        rounded = self.hold(x + self.constant(_rounder(0)))
        rest = self.hold(x - self.hold(rounded - self.constant(_rounder(0))))
        return self._power_of_two(rounded) * self._polynomial(rest, [1, *_EXP2.coef[1:]])

    def _power_of_two(self, rounded: Expr) -> Expr:
        """Build the power of two whose biased exponent is in the low bits of `rounded`."""
        bits = tirx.reinterpret(f"int32x{self.lanes}", rounded) << splat(23, "int32", self.lanes)
        return tirx.reinterpret(f"float32x{self.lanes}", bits)

    def _odd(self, x: Expr, size: Expr, slope: float) -> Expr:
        """Compute an odd function from `size`, its value at |x|.

        Near zero, the series slope·(x − x³/3) is used instead.
        """
        signed = tirx.Select(x < self.constant(0), self.constant(0) - size, size)
        series = x * self._polynomial(x * x, (slope, -slope / 3))
        return tirx.Select(tirx.abs(x) < self.constant(_SMALL), series, signed)

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        total = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * x + self.constant(coefficient)
        return total
