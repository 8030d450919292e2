"""Train the trees for one search, on the rest of its results folder."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fusetune.arrays import Array
from fusetune.devices.target import Target
from fusetune.results.record import Identity, Role
from fusetune.results.related import unlikeness
from fusetune.search.learned.boosting import Trees
from fusetune.search.learned.features import Subject
from fusetune.search.learned.rows import (
    COLUMNS,
    SHIPPED,
    Group,
    group_of,
    grouped_trials,
    groups_of,
)
from fusetune.spaces.space import Config

# A search learns from the nearest groups, up to these limits, so it starts within seconds.
_MOST_GROUPS, _MOST_ROWS, _MOST_ROWS_OF_A_GROUP = 120, 6000, 250
_FEWEST_ROWS = 4  # in a group. With fewer, there is little to compare.


@dataclass(frozen=True)
class Predictor:
    """Predicts the times of one subject's configs, in ms. It gives NaN for an invalid one."""

    subject: Subject
    trees: Trees | None

    def __call__(self, configs: Sequence[Config]) -> Array:
        described = [self.subject.describe(config) for config in configs]
        times_ms = np.array([each[1] if each else np.nan for each in described])
        if self.trees and (valid := [each[0] for each in described if each]):
            logs = self.trees(valid) + self.trees.offset_for(self.subject)
            with np.errstate(over="ignore"):
                times_ms[~np.isnan(times_ms)] *= np.exp(logs)
        return times_ms


def by_kind(groups: Sequence[Group]) -> dict[str, list[Group]]:
    kinds: dict[str, list[Group]] = {}
    for group in groups:
        kinds.setdefault(group.subject.kind, []).append(group)
    return kinds


@cache
def shipped_trees(kind: str) -> Trees | None:
    """Return the trees of the measurements that ship in the package, if any are of this kind."""
    rows = pd.read_parquet(SHIPPED)
    if not rows["workload"].str.startswith(f"{kind.split()[0]} ").any():
        return None
    groups = by_kind(groups_of(rows, None, _MOST_ROWS)).get(kind)
    return replace(Trees.fit(groups), is_shipped=True) if groups else None


@cache
def _shipped_families() -> set[str]:
    return {*pd.read_parquet(SHIPPED, columns=["family"])["family"]}


def predictor_for(identity: Identity, target: Target, stored: Any) -> Predictor:
    """Train on the shipped measurements, and then on `stored`, an Arrow table of results."""
    family = next(iter(identity.family_versions))
    subject = Subject(identity.workload, identity.device, identity.timing, family, target)
    # What one family's knobs do says nothing of another's, whose first guesses are better then.
    families = subject.families or [*identity.family_versions]
    trees = shipped_trees(subject.kind) if {*families} <= _shipped_families() else None
    groups = _nearest_groups(identity, target, families, stored) if stored is not None else []
    if groups := by_kind(groups).get(subject.kind, []):
        trees = Trees.fit(groups, after=trees)
    return Predictor(subject, trees)


def _nearest_groups(
    identity: Identity, target: Target, families: list[str], stored: Any
) -> list[Group]:
    is_trial = pc.field("role") == Role.SEARCH.value
    trials = stored.select(COLUMNS).filter(is_trial & pc.field("family").isin(families))
    keys = ["workload", "device", "timing"]
    counted = trials.group_by(keys, use_threads=False).aggregate([("config", "count")]).to_pylist()
    usable = [each for each in counted if each["config_count"] >= _FEWEST_ROWS]
    nearest = sorted(usable, key=lambda each: unlikeness(each, identity))[:_MOST_GROUPS]
    totals = itertools.accumulate(min(g["config_count"], _MOST_ROWS_OF_A_GROUP) for g in nearest)
    chosen = {
        tuple(each[key] for key in keys)
        for each, total in zip(nearest, totals, strict=True)
        if total <= _MOST_ROWS
    }
    if not chosen:
        return []
    frame = trials.filter(pc.field("workload").isin([key[0] for key in chosen])).to_pandas()
    groups = (
        group_of(Subject(*key, target), rows, _MOST_ROWS_OF_A_GROUP)
        for key, rows in grouped_trials(frame)
        if key[:3] in chosen
    )
    return [group for group in groups if group]
