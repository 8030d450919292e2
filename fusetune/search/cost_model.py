"""Predict which configs are fast, from the few that have been measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import xgboost

from fusetune.workload import Array

Features = Mapping[str, float]

_MODELS = 3
_TREES = 40
_PARAMETERS = {
    "max_depth": 4,
    "eta": 0.2,
    "subsample": 0.8,
    "colsample_bynode": 0.6,
    "lambda": 0.5,
    "nthread": 1,  # OpenMP's threads would go on spinning while a kernel is timed
}


def promise(
    measured: Sequence[Features],
    times_ms: Sequence[float | None],
    candidates: Sequence[Features],
    seed: int,
) -> Array:
    """For each candidate, an optimistic guess at its speed as a share of the best so far.

    A time of None is a failure, which counts as no speed. Learning speed, not time, spends the
    trees on telling the fast configs apart. Where the models disagree, the guess is higher.
    """
    names = sorted({name for features in (*measured, *candidates) for name in features})

    def matrix(rows: Sequence[Features]) -> Array:
        return np.array([[row.get(name, 0.0) for name in names] for row in rows], np.float32)

    speeds = np.array([1 / time_ms if time_ms else 0.0 for time_ms in times_ms])
    speeds /= speeds.max() or 1.0
    known = xgboost.DMatrix(matrix(measured), speeds**2, nthread=1)
    unknown = xgboost.DMatrix(matrix(candidates), nthread=1)
    guesses = [
        xgboost.train({**_PARAMETERS, "seed": seed + model}, known, _TREES).predict(unknown)
        for model in range(_MODELS)
    ]
    return np.mean(guesses, axis=0) + np.std(guesses, axis=0)
