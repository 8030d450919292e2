"""The ranges of a workload's named sizes, and the points that are tuned, timed and checked."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.sizes import Point, Symbol, at, symbols_of

_MOST_RUNGS, _MOST_TYPICAL = 9, 8  # along one size, and of the typical sizes' combinations
_MOST_ANCHORS, _ANCHORS_APART = 4, math.log(3)


@dataclass(frozen=True)
class Ranges:
    """Named sizes, each with the values of it that the spec calls typical."""

    typical: Mapping[Symbol, tuple[int, ...]]

    def __str__(self) -> str:
        return ", ".join(f"{each} from {each.least} to {each.most}" for each in self.typical)

    @property
    def first(self) -> Point:
        """Where it is tuned first, which settles a model's decisions and the weights' layout.

        That is the largest typical size, since a layout matters most where the arithmetic does.
        """
        return {
            each.name: max(1, *(typical or [each.least, math.ceil(each.most / 4)]))
            for each, typical in self.typical.items()
        }

    @property
    def _smallest(self) -> Point:
        return {each.name: max(1, each.least) for each in self.typical}

    @property
    def corners(self) -> list[Point]:
        ends = ((each.most, each.least) for each in self.typical)
        return [dict(zip(self.first, each, strict=True)) for each in itertools.product(*ends)]

    @property
    def _typical_points(self) -> list[Point]:
        values = (typical or [self.first[each.name]] for each, typical in self.typical.items())
        combinations = itertools.islice(itertools.product(*values), _MOST_TYPICAL)
        return [dict(zip(self.first, each, strict=True)) for each in combinations]

    def along(self, symbol: Symbol) -> list[Point]:
        """Return points from one end of a size's range to the other, with the rest as at first."""
        start = max(1, symbol.least)
        count = min(_MOST_RUNGS, 1 + math.ceil(math.log2(symbol.most / start)))
        rungs = np.geomspace(start, symbol.most, count).round().astype(int).tolist()
        kept = [*self.typical[symbol], self.first[symbol.name], symbol.least, start, symbol.most]
        kept += [rung for rung in rungs if all(abs(_log(rung) - _log(k)) > 0.3 for k in kept)]
        return [{**self.first, symbol.name: value} for value in sorted(set(kept))]

    @property
    def timed(self) -> list[Point]:
        """The points at which configs are compared, and the winner is timed."""
        along = (point for each in self.typical for point in self.along(each))
        return distinct([*along, *self._typical_points, self._smallest])

    def anchors(self, sizes: Sequence[int]) -> list[Point]:
        """Return the points other than the first at which kernels of these sizes are tuned.

        The typical ones come first, and then whichever is the farthest from all before it.
        """

        def gap(point: Point) -> float:
            return min(distance(sizes, point, each) for each in chosen)

        chosen = [self.first]
        for point in self._typical_points:
            if gap(point) > _ANCHORS_APART / 2 and len(chosen) <= _MOST_ANCHORS:
                chosen.append(point)
        while (
            len(chosen) <= _MOST_ANCHORS and gap(far := max(self.timed, key=gap)) > _ANCHORS_APART
        ):
            chosen.append(far)
        return chosen[1:]

    def checked(self, thresholds: Iterable[tuple[int, int]]) -> list[Point]:
        """Return the points to check: the ends, primes, and both sides of each threshold.

        A threshold is a size, and the value of it from which another config runs.
        """
        least = {each.name: each.least for each in self.typical}
        points: list[Point] = [least, self._smallest]
        for each in self.typical:
            values = each.least, each.most, *_primes(each)
            points += [{**self._smallest, each.name: value} for value in values]
        points.append({each.name: _primes(each)[0] for each in self.typical})
        points.append({each.name: each.most for each in self.typical})
        return distinct([*points, *(p for each in thresholds for p in self._around(*each))])

    def _around(self, size: int, threshold: int) -> list[Point]:
        """Return two neighbouring points, at which a size is below and has reached a threshold."""
        point = dict(self._smallest)
        for symbol in sorted(symbols_of(size), key=lambda each: -each.most):
            values = range(point[symbol.name], symbol.most + 1)
            rest = at(size, {k: v for k, v in point.items() if k != symbol.name})
            place = bisect.bisect_left(values, threshold, key=lambda v: at(rest, {symbol.name: v}))
            if place < len(values):
                return [{**point, symbol.name: v} for v in values[max(0, place - 1) : place + 1]]
            point[symbol.name] = symbol.most
        return []


def distinct(points: Iterable[Point]) -> list[Point]:
    return [*{tuple(sorted(each.items())): each for each in points}.values()]


def distance(sizes: Sequence[int], a: Point, b: Point) -> float:
    """Return the log of the greatest factor by which one of these sizes differs between points."""
    return max((abs(_log(at(each, a)) - _log(at(each, b))) for each in sizes), default=0)


def spelt(point: Point) -> str:
    return " ".join(f"{name}={value}" for name, value in point.items())


def _log(size: int) -> float:
    return math.log(max(size, 0.5))


def _primes(symbol: Symbol) -> list[int]:
    """Return a small prime of the range and its largest, or else its least value."""

    def is_prime(number: int) -> bool:
        return number > 1 and all(number % each for each in range(2, math.isqrt(number) + 1))

    ends = max(symbol.least + 20, math.isqrt(symbol.most)), symbol.most
    below = (range(min(end, symbol.most), symbol.least - 1, -1) for end in ends)
    return [next(filter(is_prime, each), symbol.least) for each in below]
