"""Find stored trials of other shapes, devices and code versions, as priors for a search."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

from fusetune.results.history import History
from fusetune.results.record import CUSTOM, IDENTITY_COLUMNS, Identity, Measurement, Role
from fusetune.results.store import belonging_to, measurements
from fusetune.spaces.space import Space, parse_config
from fusetune.spaces.table import Table

# Rows are ranked together only if they agree in these.
GROUP_COLUMNS = (*IDENTITY_COLUMNS, "custom_version")
MOST_PRIORS = 3
_FEWEST_ROWS = 4
_CLOSE = 2  # the most doublings of size between workloads that count as near
_MOST_GROUPS_EXAMINED = 12
_SIZES = re.compile(r"(?<=[=\[,])\d+(?:x\d+)*")  # as in m=128, [8,64] and size=56x56


def trials_of(stored: Any) -> Any:
    """Return the trials, with a `custom_version` column that tells versions of user code apart.

    It is 0 for built-in families, since they share one space.
    """
    trials = stored.filter(pc.field("role") == Role.SEARCH.value)
    version = pc.if_else(pc.equal(trials["family"], CUSTOM), trials["family_version"], 0)
    return trials.append_column("custom_version", version.fill_null(0))


def rows_of(trials: Any, group: dict[str, Any]) -> Any:
    for column in GROUP_COLUMNS:
        trials = trials.filter(pc.field(column) == group[column])
    return trials


def table_of(trials: Sequence[Measurement]) -> Table:
    """Make a table of one group's trials, with times corrected for the machine's drift."""
    history = History(Space(()), trials)
    configs = [parse_config(row.config) for row in trials]
    return Table.from_configs(configs, [*map(history.steady_ms, trials)])


def related_tables(stored: Any, identity: Identity, space: Space) -> list[Table]:
    """Return tables of the few other groups that are nearest this identity and share its knobs."""
    same_code = pc.field("family").isin(list(identity.family_versions))
    trials = trials_of(stored.filter(same_code))
    others = trials.filter(~belonging_to(identity))
    groups = others.group_by(GROUP_COLUMNS, use_threads=False).aggregate([("time_ms", "count")])
    usable = [group for group in groups.to_pylist() if group["time_ms_count"] >= _FEWEST_ROWS]
    usable.sort(key=lambda group: (unlikeness(group, identity), -group["time_ms_count"]))
    tables: list[Table] = []
    for group in usable[:_MOST_GROUPS_EXAMINED]:
        rows = rows_of(others, group)
        if len(tables) < MOST_PRIORS and shares_knobs(table := table_of(measurements(rows)), space):
            tables.append(table)
    return tables


def has_near_workload(stored: Any, identity: Identity, apart_from: Sequence[str]) -> bool:
    """Return whether this device has tuned a workload that differs only by a doubling or two."""
    rows = trials_of(stored.filter(~pc.field("workload").isin(apart_from)))
    groups = rows.group_by(GROUP_COLUMNS, use_threads=False).aggregate([("time_ms", "count")])
    usable = (group for group in groups.to_pylist() if group["time_ms_count"] >= _FEWEST_ROWS)
    return any(g["device"] == identity.device and unlikeness(g, identity) <= _CLOSE for g in usable)


def shares_knobs(table: Table, space: Space) -> bool:
    """Return whether the table and the space share at least half of the smaller set of knobs."""
    ours, theirs = ({knob.name for knob in each.knobs} for each in (space, table))
    return 2 * len(ours & theirs) >= min(len(ours), len(theirs)) > 0


def unlikeness(group: dict[str, Any], identity: Identity) -> float:
    """Return the distance between the workloads, plus a penalty for another device or timing."""
    elsewhere = 2 * (group["device"] != identity.device) + (group["timing"] != identity.timing)
    return distance(group["workload"], identity.workload) + elsewhere


def distance(*names: str) -> float:
    """Count the doublings between two workload names' sizes, plus 3 for each word that differs.

    A size is compared with the one under the same key, since a name may leave some keys out.
    """
    first, second = map(_sizes_by_key, names)
    pairs = (pair for key in first for pair in zip(first[key], second.get(key, ()), strict=False))
    ours, theirs = (set(without_sizes(name).split()) for name in names)
    return sum(abs(a - b) for a, b in pairs) + 3 * len(ours ^ theirs)


def _sizes_by_key(name: str) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for word in name.split():
        key = word.partition("=")[0] if "=" in word else ""
        found.setdefault(key, []).extend(sizes_in(word))
    return found


def sizes_in(name: str) -> list[float]:
    """Return the binary logarithm of each size in a workload's name."""
    sizes = (size for each in _SIZES.findall(name) for size in each.split("x"))
    return [math.log2(max(1, int(size[:100]))) for size in sizes]


def without_sizes(name: str) -> str:
    return _SIZES.sub(lambda sizes: "x" * sizes[0].count("x"), name)
