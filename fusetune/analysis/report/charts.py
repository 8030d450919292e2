"""Lay out charts as positions in percent, which the page draws in SVG at any width."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusetune.arrays import Array

_MOST_DOTS = 400
_MARGIN = 0.04  # the share of an axis that is left empty at each end
_TICKS = 5
_ZERO_AT, _MORE_AT, _GAP = 3.0, 96.0, 15.0  # in percent of an axis of errors
_LOWEST_DECADE = -8  # a smaller error is below float32's own rounding


@dataclass(frozen=True)
class Axis:
    """An axis from `low` to `high`. A value beyond its margin is drawn at its end."""

    low: float
    high: float
    logarithmic: bool

    @classmethod
    def of_times(cls, times_ms: Array) -> Axis:
        """Make a log axis up to the 95th percentile, so that outliers don't squash the rest."""
        low, high = float(times_ms.min()), float(np.quantile(times_ms, 0.95, method="higher"))
        return cls(low, max(high, 1.05 * low), logarithmic=True)

    def percent(self, values: Array) -> Array:
        scale = np.log if self.logarithmic else np.asarray
        shares = (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return (100 * (_MARGIN + (1 - 2 * _MARGIN) * shares).clip(0, 1)).round(2)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the position and label of a few round values."""
        if self.logarithmic and self.high > 4 * self.low:
            decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            values = [step * 10.0**decade for decade in decades for step in (1, 2, 5)]
        else:
            rough = (self.high - self.low) / _TICKS
            unit = 10.0 ** math.floor(math.log10(rough))
            step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
            step = step if self.logarithmic else max(step, 1)
            values = [*step * np.arange(self.low // step, self.high // step + 1)]
        values = [value for value in values if self.low <= value <= self.high]
        values = values[:: math.ceil(len(values) / _TICKS) or 1]
        labels = (f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" for value in values)
        return [*zip(self.percent(np.array(values)).tolist(), labels, strict=True)]


@dataclass(frozen=True)
class ErrorAxis:
    """A log axis over whole decades, with a place for zero before it and one for more after it."""

    lowest: int  # powers of ten
    highest: int
    has_more: bool

    @classmethod
    def of_errors(cls, errors: Array, limit: float) -> ErrorAxis:
        """Span the limit and the errors up to 1, beyond which an output is useless anyway."""
        spanned = [each for each in (*errors, limit) if 0 < each <= 1] or [1e-3]
        highest = max(math.ceil(math.log10(max(spanned))), _LOWEST_DECADE + 1)
        lowest = min(max(math.floor(math.log10(min(spanned))), _LOWEST_DECADE), highest - 1)
        return cls(lowest, highest, bool(errors.max() > 10.0**highest))

    def percent(self, errors: Array) -> Array:
        decades = np.log10(errors.clip(10.0**self.lowest)) - self.lowest
        shares = decades / (self.highest - self.lowest)
        last = _MORE_AT - _GAP * self.has_more
        places = _ZERO_AT + _GAP + (last - _ZERO_AT - _GAP) * shares
        return np.select([errors <= 0, shares > 1 + 1e-9], [_ZERO_AT, _MORE_AT], places).round(2)

    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self.highest - self.lowest + 1) / (_TICKS - 1))
        decades = range(self.highest, self.lowest - 1, -step)
        labels = (f"{10.0**each:g}" if each > -4 else f"1e{each}" for each in decades)
        places = self.percent(10.0 ** np.array(decades)).tolist()
        more = [(_MORE_AT, "more")] if self.has_more else []
        return [(_ZERO_AT, "0"), *zip(places, labels, strict=True), *more]


@dataclass(frozen=True)
class Point:
    """A time and an error. `kind` names its style, and a `label` is written beside it."""

    error: float
    time_ms: float
    title: str
    kind: str
    label: str = ""


@dataclass(frozen=True)
class Plot:
    """A scatter plot with a line, in percent of its axes. Each dot carries a tooltip."""

    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[tuple[float, float, str]]
    line: list[tuple[float, float]]
    failures: Sequence[float] = ()
    marks: Sequence[tuple[float, float, Point]] = ()  # dots of several kinds
    limit: tuple[float, str] | None = None  # an upright line, and its label


def _thinned(positions: Array) -> Array:
    """Return evenly spaced positions, at most `_MOST_DOTS` of them."""
    return positions[:: math.ceil(len(positions) / _MOST_DOTS) or 1]


def progress(times_ms: Array, has_failed: Array) -> Plot:
    """Plot each trial's time and the best so far. A trial that can't win has a time of NaN."""
    timed, failed = np.flatnonzero(~np.isnan(times_ms)), np.flatnonzero(has_failed)
    x, y = Axis(1, max(2, len(times_ms)), False), Axis.of_times(times_ms[timed])
    xs, ys = x.percent(np.arange(len(times_ms)) + 1), y.percent(times_ms)
    best_ms = np.minimum.accumulate(times_ms[timed])
    records = timed[np.append(True, best_ms[1:] < best_ms[:-1])]
    records = np.union1d(_thinned(records), records[-1:])
    ends = [*xs[records[1:]], xs[-1]]
    line = [(at, ys[n]) for n, end in zip(records, ends, strict=True) for at in (xs[n], end)]
    dots = [
        (xs[n], ys[n], f"trial {n + 1}: {times_ms[n]:.4g} ms")
        for n in map(int, np.union1d(_thinned(timed), records))
    ]
    return Plot("trial", "ms", x.ticks(), y.ticks(), dots, line, xs[_thinned(failed)].tolist())


def agreement(predicted_ms: Array, measured_ms: Array) -> Plot:
    """Plot measured against predicted times, with the line on which they would be equal."""
    axis = Axis.of_times(np.concatenate([predicted_ms, measured_ms]))
    xs, ys = axis.percent(predicted_ms), axis.percent(measured_ms)
    dots = [
        (xs[n], ys[n], f"{predicted_ms[n]:.4g} ms predicted, {measured_ms[n]:.4g} measured")
        for n in _thinned(np.arange(len(xs)))
    ]
    ticks = axis.ticks()
    return Plot("predicted ms", "measured ms", ticks, ticks, dots, [(0, 0), (100, 100)])


def curve(
    x_label: str,
    sizes: Sequence[int],
    y_label: str,
    values: Sequence[float],
    titles: Sequence[str],
    shown: float | None,
) -> Plot:
    """Plot values over sizes, on log axes. The upright axis also spans the value `shown`."""
    lengths, spanned = np.maximum(sizes, 1), [*values, shown or values[0]]
    x = Axis(lengths.min(), max(lengths.max(), 2 * lengths.min()), logarithmic=True)
    y = Axis(min(spanned), max(*spanned, 1.05 * min(spanned)), logarithmic=True)
    line = [*zip(x.percent(lengths).tolist(), y.percent(np.array(values)).tolist(), strict=True)]
    dots = [(*place, title) for place, title in zip(line, titles, strict=True)]
    labels = [*zip((place for place, _ in line), map(str, sizes), strict=True)]
    return Plot(x_label, y_label, labels[:: math.ceil(len(labels) / _TICKS)], y.ticks(), dots, line)


def trade_off(points: Sequence[Point], limit: float) -> Plot:
    """Plot time against error, with the limit. Points that have labels are drawn last."""
    named, others = [p for p in points if p.label], [p for p in points if not p.label]
    shown = [*(others[n] for n in _thinned(np.arange(len(others)))), *named]
    errors, times_ms = np.array([(each.error, each.time_ms) for each in shown]).T
    x, y = ErrorAxis.of_errors(errors, limit), Axis.of_times(times_ms)
    y = replace(y, high=max([y.high, *(each.time_ms for each in named)]))
    marks = [*zip(x.percent(errors).tolist(), y.percent(times_ms).tolist(), shown, strict=True)]
    line = float(x.percent(np.array([limit]))[0]), f"limit {limit:g}"
    return Plot("error", "ms", x.ticks(), y.ticks(), [], [], marks=marks, limit=line)


@dataclass(frozen=True)
class Bar:
    """One bar of a chart. `length` and `doubt` are in any unit that the chart's bars share."""

    label: str
    length: float
    figure: str
    note: str = ""
    doubt: float = 0  # half the width of the error bar
    kind: str = ""


@dataclass(frozen=True)
class Box:
    """One kernel in the drawing of a block. `arcs` say how many rows above it each input lies."""

    bar: Bar
    arcs: Sequence[int]
