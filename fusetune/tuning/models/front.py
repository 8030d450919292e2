"""The choices of precision that no other beats in both time and error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MOST_POINTS = 200


class Option(NamedTuple):
    """One group in one precision. Rounding errors are independent, so their squares add up."""

    precision: str
    time_ms: float
    squared_error: float


class Point(NamedTuple):
    squared_error: float
    time_ms: float
    precisions: tuple[str, ...]  # of each group, in order


def pareto_front(options: Mapping[str, Sequence[Option]]) -> list[Point]:
    """Return the front over one option for each group, from the most exact to the fastest."""
    front = [Point(0, 0, ())]
    for own in options.values():
        grown = sorted(
            Point(
                p.squared_error + o.squared_error,
                p.time_ms + o.time_ms,
                (*p.precisions, o.precision),
            )
            for p in front
            for o in own
        )
        fastest = min(grown, key=lambda point: point.time_ms)
        step_ms = (grown[0].time_ms - fastest.time_ms) / _MOST_POINTS
        front = grown[:1]
        for point in grown[1:]:
            if point.time_ms < front[-1].time_ms - step_ms or point is fastest:
                front.append(point)
    return front
