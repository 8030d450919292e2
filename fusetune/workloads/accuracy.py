"""The error that a narrowed model may have, and how it is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.arrays import Array, widen

# The names of these numbers in a row's `metrics`.
ERROR, HELD_OUT_ERROR, MAX_ERROR = "error", "held_out_error", "max_error"
WORST = 1e30  # stands for an infinite error, which JSON lacks
_MASKED = 1e30  # an output beyond this stands for infinity


@dataclass(frozen=True)
class Accuracy:
    """A limit on the error, and the count of samples that it is measured on.

    The first `tuning` samples choose the scales and the config. The `held_out` ones follow them.
    """

    max_error: float
    tuning: int
    held_out: int
    is_random: bool = False  # whether some inputs are random, for lack of a sample

    @classmethod
    def over(cls, samples: int, max_error: float, is_random: bool) -> Accuracy:
        """Hold out a third of the samples, or one of two."""
        held_out = max(samples // 3, min(1, samples - 1))
        return cls(max_error, samples - held_out, held_out, is_random)

    @property
    def samples(self) -> int:
        return self.tuning + self.held_out

    def metrics(self, errors: Sequence[float]) -> dict[str, float]:
        """Return the numbers to store, from the error on each sample."""
        found = {ERROR: max(errors[: self.tuning]), MAX_ERROR: self.max_error}
        return found | ({HELD_OUT_ERROR: max(errors[self.tuning :])} if self.held_out else {})

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        names = (ERROR, HELD_OUT_ERROR) if self.held_out else (ERROR,)
        return dict.fromkeys(names, (0, self.max_error))


def relative_error(actual: Array, expected: Array) -> float:
    """Return the L2 distance of an output from the right one, over the right one's norm.

    Where the right one is NaN, infinite or masked, the output must be so too, and is left out.
    """
    actual, expected = widen(actual, "float64").ravel(), expected.astype("float64").ravel()
    ordinary = np.abs(expected) < _MASKED
    if (ordinary != (np.abs(actual) < _MASKED)).any():
        return WORST
    distance = float(np.linalg.norm(actual[ordinary] - expected[ordinary]))
    norm = float(np.linalg.norm(expected[ordinary]))
    return min(distance / norm, WORST) if norm else WORST if distance else 0.0
