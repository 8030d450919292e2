"""Lengths of time as people type them."""

from __future__ import annotations

import math
import re

_SECONDS = {
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 24 * 3600),
}
_LONGEST_S = 7 * 24 * 3600
_LONGEST_TEXT = 64
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?"


def parse_seconds(value: object) -> float:
    """Such as 90, 90s, 1.5 min or 1h30m."""
    text, seconds = str(value).strip().lower(), math.nan
    text += "s" * bool(re.fullmatch(_NUMBER, text))
    part = re.compile(rf"({_NUMBER}) *([a-z]+) *")
    if len(text) <= _LONGEST_TEXT and not part.sub("", text):
        seconds = sum(float(n) * _SECONDS.get(unit, math.nan) for n, unit in part.findall(text))
    if not 0 < seconds <= _LONGEST_S:
        raise ValueError(f"can't be {value!r}. Give a time up to a week, such as 90s, 10m or 1h.")
    return seconds
