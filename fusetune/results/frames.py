"""Results as a pandas DataFrame."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fusetune.results.parts import existing, read_parts
from fusetune.results.record import Role
from fusetune.spaces.space import readable_config

_DTYPES = (({bool}, "boolean"), ({int}, "Int64"), ({int, float}, "Float64"), ({str}, "string"))
_LARGEST = 2**63 - 1


def load_results(folder: str | os.PathLike[str] = "results", *, knobs: bool = False) -> Any:
    """A pandas DataFrame with one row for each measurement in `folder`, oldest first.

    With `knobs`, each knob also gets a column of its own type.
    """
    frame = read_parts(existing(folder)).to_pandas()
    return with_knobs(frame) if knobs else frame


def with_knobs(frame: Any) -> Any:
    """A knob that has a column's name is `knob_NAME`. It is missing where a row has no such."""
    of_candidates = frame["role"].isin([Role.SEARCH.value, Role.CONFIRM.value])
    places, texts = pd.factorize(frame["config"].where(of_candidates))
    cells: dict[str, list[Any]] = {}
    for place, text in enumerate(texts.tolist()):
        for name, value in readable_config(text).items():
            if not isinstance(value, dict):  # as a model's kernels are
                if name not in cells:
                    cells[name] = [None] * (len(texts) + 1)  # the last is for the other roles
                cells[name][place] = value
    columns: dict[str, Any] = {}
    for name, values in sorted(cells.items()):
        column = pd.Series(_typed(values)[places], frame.index)
        if name == "family" and (column.astype(object) == frame[name])[of_candidates].all():
            continue
        label = name
        while label in frame or label in columns or (label != name and label in cells):
            label = f"knob_{label}"
        columns[label] = column
    return pd.concat([frame, pd.DataFrame(columns, frame.index)], axis=1)


def _typed(values: Sequence[Any]) -> Any:
    types = set(map(type, values)) - {type(None)}
    if not (int in types and any(type(v) is int and abs(v) > _LARGEST for v in values)):
        for allowed, dtype in _DTYPES:
            if types <= allowed:
                return pd.array(values, dtype)
    return np.fromiter(values, object, len(values))
