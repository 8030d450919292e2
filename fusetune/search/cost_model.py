"""Rank configs by how much each is expected to improve on the best so far."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import special

from fusetune.search.columns import Aspect, Group, mask
from fusetune.search.process import Process
from fusetune.search.trees import fit_trees
from fusetune.workload import Array

TREE_SHARE = 0.3  # of a prediction
_TREES_FROM = 12  # trials
_OPTIMISM = 1.1
# The process costs the cube of its trials, so it learns from this many: the best, and the latest.
_BEST, _LATEST = 130, 120
_SETTLED_FROM = 60  # trials, from when one step of learning a trial is enough
_MOST_STEPS = 12


def speeds_of(costs: Array) -> Array:
    """Each as a share of the best. A failure, which is NaN, counts as the slowest so far."""
    costs = np.where(np.isnan(costs), np.nanmax(costs), costs)
    if (least := costs.min()) <= 0:  # not times, so the median is taken as twice as slow
        costs = costs - least + (np.median(costs) - least or np.ptp(costs) or 1)
    return costs.min() / costs


def _standard(values: Array) -> Array:
    return (values - values.mean()) / (values.std() + 1e-12)


def _targets(costs: Array) -> Array:
    """Speed tells the fast configs apart. Rank does so for the slow, and outliers can't move it."""
    ordered = np.sort(worst_last := np.nan_to_num(costs, nan=np.inf))
    ranks = np.searchsorted(ordered, worst_last) + np.searchsorted(ordered, worst_last, "right")
    return _standard(_standard(speeds_of(costs)) - _standard(special.ndtri(ranks / 2 / len(costs))))


class Forecast:
    """What the model expects of some candidates."""

    def __init__(
        self, process: Process, rows: Array, trees: Array, share: float, best: float, unit: float
    ) -> None:
        self._process, self._rows, self._best, self._unit = process, rows, best, unit
        means, self._variances, self._explained = process.predict(rows)
        self._means = (1 - share) * means + share * trees

    def log_gains(self) -> Array:
        """Logarithms of the expected improvement, as a share of the best speed."""
        spread = _OPTIMISM * np.sqrt(np.maximum(self._variances, 1e-6))
        lead = np.clip((self._means - self._best) / spread, -1e4, 20)
        tail = np.log1p(lead * np.sqrt(np.pi / 2) * special.erfcx(-lead / np.sqrt(2)))
        return np.log(self._unit * spread / np.sqrt(2 * np.pi)) - lead**2 / 2 + tail

    def assume(self, place: int) -> None:
        """Take one candidate's time as known, so that the rest of a batch looks elsewhere."""
        shared = self._process.covariance(self._rows, self._rows[place : place + 1])[:, 0]
        shared = shared - self._explained @ self._explained[place]
        shared /= np.sqrt(max(self._variances[place], 0) + self._process.noise + 1e-3)
        self._variances = self._variances - shared**2
        self._explained = np.column_stack([self._explained, shared])
        self._best = max(self._best, self._means[place])


class CostModel:
    def __init__(self, groups: Sequence[Group], tree_share: float) -> None:
        self._process, self._tree_share = Process(groups), tree_share
        self._for_trees = ~mask(groups, Aspect.IDENTITY)
        self._learnt = 0

    def forecast(self, known: Array, costs: Array, candidates: Array) -> Forecast:
        """At least one cost is not NaN."""
        count, targets = len(costs), _targets(costs)
        kept = np.union1d(np.argsort(-targets)[:_BEST], np.arange(count)[-_LATEST:])
        steps = (count - self._learnt) * (3 if count < _SETTLED_FROM else 1)
        self._process.learn(known[kept], targets[kept], min(steps, _MOST_STEPS))
        self._learnt = count

        share, trees = self._tree_share * (count >= _TREES_FROM), np.zeros(len(candidates))
        if share and self._for_trees.any():
            predict = fit_trees(known[:, self._for_trees], targets, seed=count)
            trees = predict(candidates[:, self._for_trees])
        # What a step of the target is worth in speed, among the better half.
        better = targets >= np.median(targets)
        unit = (speeds_of(costs)[better].std() + 1e-6) / (targets[better].std() + 0.1)
        return Forecast(self._process, candidates, trees, share, targets.max(), unit)
