"""The report's finding about a model that has `max_error`: its time against its error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusetune import formatting
from fusetune.analysis.limits import errors_of
from fusetune.analysis.report import charts
from fusetune.analysis.report.charts import Bar, Point
from fusetune.analysis.report.findings import Finding
from fusetune.analysis.summary import WorkloadSummary
from fusetune.errors import Status
from fusetune.results.goal import TIME
from fusetune.results.record import Role
from fusetune.spaces.space import Config, readable_config
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR, MAX_ERROR, WORST
from fusetune.workloads.graph.precisions import FLOAT32, PRECISION, is_narrowed, precisions_of
from fusetune.workloads.model import QUANTISED

_MOST_BARS = 300


@dataclass(frozen=True)
class _Timed:
    """A row that has a time and an error, which is the greater of its two."""

    measurement_id: str
    run_id: str
    role: str
    config: Config
    time_ms: float
    error: float


def time_against_error(summary: WorkloadSummary, rows: Any) -> Finding | None:
    """Say what the winner's error is, and plot the others. Return None if there is no limit."""
    limits = [errors[MAX_ERROR] for errors in map(errors_of, rows.metrics) if errors]
    if not (limits and (timed := _timed(rows))):
        return None
    limit, winner = limits[-1], summary.winner
    won = next((t for t in timed if winner and t.measurement_id == winner.measurement_id), None)
    exact = won if won and not is_narrowed(won.config) else _float32_model(timed, won)
    reference = "the float32 model's outputs"
    if QUANTISED in summary.workload.split()[3:4]:
        exact, reference = None, "onnxruntime's outputs on this quantised file"

    def point(each: _Timed) -> Point:
        what = _precisions(each.config)
        kind, label = "beyond" if each.error > limit else "within", ""
        if each.role == Role.PROBE:
            what = f"only {each.config.get('knob')}: {each.config.get('value')}"
            kind += " probe"
        elif each is won:
            kind, label = "winner", "winner, in float32" if each is exact else "winner"
        elif each is exact:
            kind, label = "exact", FLOAT32
        title = f"{formatting.milliseconds(each.time_ms)}, error {_shown(each.error)}: {what}"
        return Point(each.error, each.time_ms, title, kind, label)

    answer = f"No config is within the limit of {limit:g}. Run it again."
    if won:
        answer = _verdict(summary, won, exact, limit)
    detail = (
        f"The error is the relative L2 distance from {reference}, on the worst "
        "sample. Every row is judged by the latest run's limit. A trial's time is less certain "
        "than the winner's, and may be from another run."
    )
    if bars := _groups(timed, won) if won else []:
        detail += " Each bar is the error of one of the winner's groups, with the rest in float32."
    return Finding(answer, detail, bars, charts.trade_off([*map(point, timed)], limit))


def _timed(rows: Any) -> list[_Timed]:
    """Return the rows to plot, oldest first. A program that has failed a check is left out."""
    faults = rows[~rows.status.isin([Status.OK, Status.OUT_OF_BOUNDS])]
    found = []
    for row in rows[~rows.program.isin(faults.program.dropna())].itertuples():
        errors = errors_of(row.metrics)
        if errors and (time_ms := readable_config(row.metrics).get(TIME, 0)) > 0:
            error = max(errors[ERROR], errors.get(HELD_OUT_ERROR, 0))
            config = readable_config(row.config)
            found.append(_Timed(row.measurement_id, row.run_id, row.role, config, time_ms, error))
    return found


def _timed_beside(each: _Timed, won: _Timed | None) -> bool:
    """Return whether a row was timed in the confirmation that named the winner."""
    confirmed = won is not None and won.role == Role.CONFIRM and each.run_id == won.run_id
    return confirmed and each.role in (Role.CONFIRM, Role.RIVAL)


def _float32_model(timed: Sequence[_Timed], won: _Timed | None) -> _Timed | None:
    """Return the fastest row with nothing narrowed, from the winner's confirmation if possible."""
    exact = (each for each in timed if each.role != Role.PROBE and not is_narrowed(each.config))
    return min(exact, key=lambda each: (not _timed_beside(each, won), each.time_ms), default=None)


def _verdict(summary: WorkloadSummary, won: _Timed, exact: _Timed | None, limit: float) -> str:
    if won is exact:
        return f"The winner is the float32 model: nothing narrower was faster within {limit:g}."
    errors = summary.errors
    text = f"The winner has {_precisions(won.config)}. "
    if not is_narrowed(won.config):
        text = "The winner computes as its file says. "
    text += f"Its error is {_shown(errors[ERROR])}, within the limit of {limit:g}. "
    if HELD_OUT_ERROR in errors:
        text += f"Held-out inputs confirm it, with {_shown(errors[HELD_OUT_ERROR])}."
    else:
        text += "No held-out input confirms it, since there was only one sample."
    if exact and _timed_beside(exact, won):
        text += f" It is {exact.time_ms / won.time_ms:.2f}× as fast as the float32 model."
    return text


def _groups(timed: Sequence[_Timed], won: _Timed) -> list[Bar]:
    """Return a bar for each narrow group of the winner that was probed alone, the worst first."""
    chosen, bars = precisions_of(won.config), {}
    for each in timed:
        knob, value = str(each.config.get("knob")), each.config.get("value")
        if each.role == Role.PROBE and value != FLOAT32 and chosen.get(knob, FLOAT32) == value:
            bars[knob] = Bar(f"{knob.removeprefix(PRECISION)}: {value}", each.error, "")
    worst = sorted(bars.values(), key=lambda bar: -bar.length)[:_MOST_BARS]
    return [replace(bar, length=min(bar.length, 1), figure=_shown(bar.length)) for bar in worst]


def _precisions(config: Config) -> str:
    """Describe a config's precisions, as in "3 groups in int8 and 1 in float32"."""
    counts = Counter(map(str, precisions_of(config).values())).most_common()
    *others, last = [
        f"{count if place else formatting.counted(count, 'group')} in {precision}"
        for place, (precision, count) in enumerate(counts)
    ] or ["as its file has it"]
    return f"{', '.join(others)} and {last}" if others else last


def _shown(error: float) -> str:
    return "infinite" if error >= WORST else f"{error:.3g}"
