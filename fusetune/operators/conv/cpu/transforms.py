"""The matrices of Winograd's F(m, 3), by the Toom-Cook construction.

A line of m outputs is Aᵀ·((G·w) ⊙ (Bᵀ·x)), where x has m + 2 values and w has three.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from fusetune.arrays import Array

# Each is taken with both signs, beside zero and infinity. The usual 1 and 2 give F(4, 3) several
# times the rounding error that these do.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


class Transforms(NamedTuple):
    """The points are in the order 0, p, −p, q, −q, ∞."""

    of_input: Array  # Bᵀ
    of_weights: Array  # G
    of_output: Array  # Aᵀ


@cache
def transforms(side: int) -> Transforms:
    points = np.array([0, *(sign * each for each in _POINTS[side] for sign in (1, -1))])
    others = [np.delete(points, place) for place in range(len(points))]
    of_input = [*(np.append(polyfromroots(each), 0) for each in others), polyfromroots(points)]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Transforms(np.array(of_input), powers(3) / np.append(scales, 1)[:, None], powers(side).T)
