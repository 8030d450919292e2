"""The error that a narrowed model may have, and how it is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.arrays import Array, widen

# The names of these numbers in a row's `metrics`.
ERROR, HELD_OUT_ERROR, MAX_ERROR = "error", "held_out_error", "max_error"
WORST = 1e30  # stands for an infinite error, which JSON lacks
WORST_OUTPUT = "worst_output"  # the number of the output that has the greatest error
_INFINITE = 1e30  # an output beyond this stands for infinity
_HIGHEST_MASK, _LARGEST_LOGIT = -9000, 1000  # masks are -10,000 or lower


@dataclass(frozen=True)
class Accuracy:
    """A limit on the error, and the count of samples that it is measured on.

    The first `tuning` samples choose the scales and the config. The `held_out` ones follow them.
    """

    max_error: float
    tuning: int
    held_out: int
    is_random: bool = False  # whether some inputs are random, for lack of a sample
    is_stated: bool = True  # by the spec. A quantised file's default is measured

    @classmethod
    def over(
        cls, samples: int, max_error: float, is_random: bool, is_stated: bool = True
    ) -> Accuracy:
        """Hold out a third of the samples, or one of two."""
        held_out = max(samples // 3, min(1, samples - 1))
        return cls(max_error, samples - held_out, held_out, is_random, is_stated)

    @property
    def samples(self) -> int:
        return self.tuning + self.held_out

    def metrics(self, errors: Sequence[Sequence[float]]) -> dict[str, float]:
        """Return the numbers to store, from each sample's error in each output."""
        found = {ERROR: float(np.max(errors[: self.tuning])), MAX_ERROR: self.max_error}
        if self.held_out:
            found[HELD_OUT_ERROR] = float(np.max(errors[self.tuning :]))
        if worst := int(np.max(errors, axis=0).argmax()):
            found[WORST_OUTPUT] = worst
        return found

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        names = (ERROR, HELD_OUT_ERROR) if self.held_out else (ERROR,)
        return dict.fromkeys(names, (0, self.max_error))


def relative_error(actual: Array, expected: Array) -> float:
    """Return the L2 distance of an output from the right one, over the right one's norm.

    Where the right one is NaN or stands for infinity, the output must too, and is left out. That
    distance says little of two kinds of output, which count a second measure if it is greater:
    for class numbers or indices the share that differ, and for logits with a mask the distance
    among the others.
    """
    are_labels = actual.dtype.kind == "i" and actual.itemsize >= 4
    actual, expected = widen(actual, "float64").ravel(), expected.astype("float64").ravel()
    ordinary = np.abs(expected) < _INFINITE
    if (ordinary != (np.abs(actual) < _INFINITE)).any():
        return WORST
    actual, expected = actual[ordinary], expected[ordinary]
    error, unmasked = _distance(actual, expected), expected > _HIGHEST_MASK
    if are_labels:
        return max(error, float(np.mean(actual != expected)))
    if not unmasked.all() and 0 < np.abs(expected[unmasked]).max(initial=0) < _LARGEST_LOGIT:
        return max(error, _distance(actual[unmasked], expected[unmasked]))
    return error


def _distance(actual: Array, expected: Array) -> float:
    distance, norm = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    return min(distance / norm, WORST) if norm else WORST if distance else 0.0
