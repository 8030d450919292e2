"""Load results as a pandas DataFrame."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import pandas as pd

from fusetune.errors import encodable
from fusetune.operators.registry import workload_named
from fusetune.results.parts import existing, read_parts
from fusetune.results.record import Role
from fusetune.spaces.space import readable_config
from fusetune.workloads.workload import Workload

_DTYPES = (({bool}, "boolean"), ({int}, "Int64"), ({int, float}, "Float64"), ({str}, "string"))
_SIZES = dict.fromkeys(("m", "n", "k", "batch"), "Int64") | {
    "dtype": "string",
    "out_dtype": "string",
}
_RENAMED_FOR_KNOBS = (
    *_SIZES,
    "gflops",
    "tolerance",
    "contention",
    "traceback",
    "retracts",
    "metrics",
)
_LARGEST = 2**63 - 1


def load_results(folder: str | os.PathLike[str] = "results", *, knobs: bool = False) -> Any:
    """Return a pandas DataFrame with one row for each stored measurement, oldest first.

    A built-in operator's rows have its sizes, types and GFLOP/s.

    Args:
        folder: The results folder.
        knobs: Whether to add a column for each knob, in the knob's own type.
    """
    frame = with_sizes(read_parts(existing(folder)).to_pandas())
    return with_knobs(frame) if knobs else frame


def with_sizes(frame: Any) -> Any:
    """Add columns for the sizes, types and GFLOP/s of each built-in workload."""
    places, names = pd.factorize(frame["workload"])
    workloads = [workload_named(name) for name in names.tolist()]
    cells = [_cells_of(each) if each else {} for each in workloads]
    dtypes = _SIZES | {
        name: "Int64" for each in cells for name in each if name not in (*_SIZES, *frame)
    }
    columns = {
        name: pd.array([each.get(name) for each in cells], dtype)[places]
        for name, dtype in dtypes.items()
    }
    flops = np.array([each.flops if each and each.flops else np.nan for each in workloads], float)
    return frame.assign(**columns, gflops=flops[places] / frame["time_ms"] / 1e6)


def _cells_of(workload: Workload) -> dict[str, Any]:
    """Return a workload's types and sizes, by spec key. A tuple's parts are NAME_0 and so on."""
    cells: dict[str, Any] = {}
    for name, value in (workload.to_spec() or asdict(cast(Any, workload))).items():
        if isinstance(value, tuple):
            cells |= {f"{name}_{n}": part for n, part in enumerate(value) if type(part) is int}
        elif type(value) is int or name in _SIZES:
            cells[name] = value
    return cells


def with_knobs(frame: Any) -> Any:
    """Add a column for each knob, with a missing value where a row has no such knob.

    A knob that has the name of an essential column becomes `knob_NAME`. Any other column gives up
    its name to a knob, and becomes `row_NAME`.
    """
    of_candidates = frame["role"].isin([Role.SEARCH.value, Role.CONFIRM.value])
    places, texts = pd.factorize(frame["config"].where(of_candidates))
    cells: dict[str, list[Any]] = {}
    for place, text in enumerate(texts.tolist()):
        for name, value in readable_config(text).items():
            if not isinstance(value, dict):  # a dict holds a model's kernels, and is no knob
                if (name := encodable(name)) not in cells:
                    cells[name] = [None] * (len(texts) + 1)  # the last is for the other roles
                cells[name][place] = encodable(value) if isinstance(value, str) else value
    frame = frame.rename(
        columns={name: f"row_{name}" for name in _RENAMED_FOR_KNOBS if name in cells}
    )
    columns: dict[str, Any] = {}
    for name, values in sorted(cells.items()):
        column = pd.Series(typed(values)[places], frame.index)
        if name == "family" and (column.astype(object) == frame[name])[of_candidates].all():
            continue
        label = name
        while label in frame or label in columns or (label != name and label in cells):
            label = f"knob_{label}"
        columns[label] = column
    return pd.concat([frame, pd.DataFrame(columns, frame.index)], axis=1)


def typed(values: Sequence[Any]) -> Any:
    """Return the values as a nullable array of their common type, or else an array of objects."""
    types = set(map(type, values)) - {type(None)}
    if not (int in types and any(type(v) is int and abs(v) > _LARGEST for v in values)):
        for allowed, dtype in _DTYPES:
            if types <= allowed:
                return pd.array(values, dtype)
    return np.fromiter(values, object, len(values))
