"""The arithmetic of an online softmax, on vectors.

A row keeps the largest score so far, and the sum of its weights relative to that. The largest
starts at float32's least number and ignores NaN. So minus infinity always gets a weight of zero,
the least number itself is an ordinary score, and NaN or plus infinity makes the sum NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from fusetune.devices.target import VECTOR_UNITS
from fusetune.operators.attention.cpu.arrays import FLOAT
from fusetune.operators.attention.fused import FusedAttention
from fusetune.sizes import least
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import Expr, below

_LOG2_E = math.log2(math.e)


class Softmax:
    """Generates the steps of a kernel's softmax.

    If the scores are only scaled, q is multiplied by `q_factor`. Its products with k are then the
    scores in base 2, and the formula is not needed.
    """

    def __init__(self, kernel: FusedAttention, lanes: int) -> None:
        self.functions, self._guard = Functions(FLOAT, lanes), kernel.guard
        self._exp2 = self.functions.exp2_nonpositive
        if lanes == VECTOR_UNITS["avx512"].lanes:
            self._exp2 = self.functions.exp2_nonpositive_avx512
        self._keys = kernel.attention.kv_length
        scale = kernel.plain_scale
        self.has_formula = scale is None
        self.q_factor = 1 if scale is None else scale * _LOG2_E

    def weight(self, score: Expr, largest: Expr) -> Expr:
        """Return exp(score - largest). It also rescales sums when a row's largest score grows."""
        functions, exponent = self.functions, score - largest
        if self.has_formula:  # only now, since a masked score would overflow
            exponent = functions.hold(exponent) * functions.constant(_LOG2_E)
        return functions.hold(self._exp2(functions.hold(exponent)))

    def for_values(self, weight: Expr) -> Expr:
        """Return a weight as v is multiplied by it. The row's sum takes it unchanged."""
        zero = self.functions.constant(0)
        return tirx.Select(zero < weight, weight, zero) if self._guard == "nan" else weight

    def normaliser(self, total: Expr, flags: Callable[[], Expr]) -> Expr:
        """Return the factor for a row's results, given the sum of its weights."""
        zero, one = self.functions.constant(0), self.functions.constant(1)
        if least(self._keys) == 0:  # a sum over no keys is zero, whatever the guard
            total = tirx.Select(below(0, self._keys), total, one)
        if self._guard == "none":
            return one / total
        if self._guard == "flagged":
            return self.functions.where(flags(), zero, one / total)
        # With the guard "masked", a weight of NaN has already reached the results.
        return tirx.Select(zero < total, one / total, zero)
