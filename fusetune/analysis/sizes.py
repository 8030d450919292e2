"""Read what a run stored about a winner over its range of sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fusetune.analysis.limits import errors_of
from fusetune.results.record import Measurement, Role
from fusetune.spaces.space import readable_config

# Keys of a row's config: the ranges in words, and the program of the first point's winner.
RANGES, WINNER = "ranges", "winner"


def range_row(
    rows: Iterable[Measurement], winner: Measurement, ranges: str = ""
) -> Measurement | None:
    """Return the newest sound row that extends a winner to these ranges, or to any."""
    own = [row for row in rows if row.role in (Role.RANGE, Role.SIZE)]
    failed = {row.program for row in own if not row.ok}
    for row in (each for each in own[::-1] if each.role == Role.RANGE):
        about = readable_config(row.config)
        is_wanted = about.get(WINNER) == winner.program and ranges in ("", about.get(RANGES))
        if is_wanted and row.program not in failed:
            return row
    return None


def sizes_summary(
    rows: Sequence[Measurement], winner: Measurement, ranges: str = ""
) -> dict[str, Any] | None:
    """Return a winner's ranges, thresholds, checked sizes and times, or None if it has none."""
    if not (found := range_row(rows, winner, ranges)):
        return None
    about = readable_config(found.config)
    own = (r for r in rows if r.role == Role.SIZE and r.run_id == found.run_id and r.time_ms)
    timed = [(row, readable_config(row.config)) for row in own if row.program == found.program]
    times = [
        {
            "sizes": each["point"],
            "along": each["along"],
            "time_ms": row.time_ms,
            "library": each.get("library"),
            "speedup": each["baseline_ms"] / row.time_ms if "baseline_ms" in each else None,
            **errors_of(row.metrics),
        }
        for row, each in timed
    ]
    return {
        RANGES: about[RANGES],
        "thresholds": about["thresholds"],
        "checked": about["checked"],
        "times": sorted(times, key=lambda each: [*each["sizes"].values()]),
    }
