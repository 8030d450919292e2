"""Lengths of time as people type them."""

from __future__ import annotations

import math
import re

_SECONDS = {"ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_S = 7 * 24 * 3600


def parse_seconds(value: object) -> float:
    parts = re.fullmatch(r"([0-9]*\.?[0-9]+) *([a-z]*)", str(value).strip().lower())
    seconds = float(parts[1]) * _SECONDS.get(parts[2], math.nan) if parts else math.nan
    if not 0 < seconds <= _LONGEST_S:
        raise ValueError(f"can't be {value!r}. Give a time up to a week, such as 90s, 10m or 1h.")
    return seconds
