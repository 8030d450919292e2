"""Judge the stored rows of a model that has `max_error` by the limit of its latest run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetune.arrays import Array
from fusetune.results.goal import Goal
from fusetune.results.record import GRAPH, IDENTITY_COLUMNS, Measurement
from fusetune.spaces.space import readable_config
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR, MAX_ERROR

Limits = Mapping[tuple[str, ...], float]  # each max_error, by the values of IDENTITY_COLUMNS
_JUDGED = ("status", "time_ms", "error", "metrics")


def errors_of(metrics: object) -> dict[str, float]:
    """Return the errors and the limit in a row's `metrics`, or nothing if it lacks them."""
    numbers = readable_config(metrics) if isinstance(metrics, str) else {}
    if not all(type(value) in (int, float) for value in numbers.values()):
        return {}
    found = {name: numbers[name] for name in (ERROR, HELD_OUT_ERROR, MAX_ERROR) if name in numbers}
    return found if {ERROR, MAX_ERROR} <= found.keys() else {}


def judged_again(table: Any, order: Array, instead: Limits) -> tuple[Any, Limits]:
    """Return the table as `History` would judge it under the latest limits, and those limits.

    `order` lists the table's rows, oldest first. A limit in `instead` overrides the table's own.
    Each row that is judged gets the limit in its `metrics`.
    """
    of_models = pc.equal(table["family"], GRAPH).fill_null(False).to_numpy()
    places = order[(of_models & table["metrics"].is_valid().to_numpy())[order]]
    if not len(places):
        return table, {}
    stored = table.select([*IDENTITY_COLUMNS, "metrics"]).take(places).to_pylist()
    limited = [
        (place, tuple(row[column] for column in IDENTITY_COLUMNS), row["metrics"], errors)
        for place, row in zip(places.tolist(), stored, strict=True)
        if (errors := errors_of(row["metrics"]))
    ]
    limits = {key: instead.get(key, errors[MAX_ERROR]) for _, key, _, errors in limited}
    changed, rows = np.zeros(len(table), bool), []
    for place, key, metrics, errors in sorted(limited, key=lambda each: each[0]):
        goal = Goal(bounds={name: (0, limits[key]) for name in errors if name != MAX_ERROR})
        metrics = json.dumps(json.loads(metrics) | {MAX_ERROR: limits[key]})
        if goal.can_judge(row := Measurement("", metrics=metrics)):
            changed[place] = True
            rows.append(goal.judged(row))
    for name in _JUDGED:
        cells = pa.array([getattr(row, name) for row in rows], table[name].type)
        column = pc.replace_with_mask(table[name].combine_chunks(), pa.array(changed), cells)
        table = table.set_column(table.column_names.index(name), name, column)
    return table, limits
