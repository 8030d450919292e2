"""Answer the report's questions about one workload, mostly from a DataFrame of its rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetune import formatting
from fusetune.analysis.report import charts
from fusetune.analysis.report.charts import Bar, Box, Plot
from fusetune.analysis.summary import WorkloadSummary
from fusetune.errors import Status
from fusetune.formatting import show
from fusetune.results.record import Measurement, Role
from fusetune.spaces.space import Config, readable_config

# Two standard errors of a median, in interquartile ranges, for one normally distributed sample.
_INTERVAL_PER_IQR = 2 * 1.253 / 1.349
_MOST_FINALISTS, _MOST_CAUSES = 4, 8
_FEW_TRIALS, _FEW_PREDICTIONS = 16, 8
_CLEAR_GAIN, _SOME_GAIN, _DRIFT = 0.03, 0.01, 0.1
_CLOSE_RANKING, _LOOSE_RANKING = 0.6, 0.3  # correlations


@dataclass(frozen=True)
class Finding:
    """The answer to one of the report's questions, with its detail and charts."""

    answer: str
    detail: str = ""
    bars: Sequence[Bar] = ()
    plot: Plot | None = None
    block: Sequence[Box] = ()


def _uncertainty(row: Measurement) -> float:
    """Return half the width of a 95% interval for the row's time, as a fraction of that time."""
    return (
        _INTERVAL_PER_IQR * (row.spread_ms or 0) / (row.time_ms or 1) / math.sqrt(row.samples or 1)
    )


def confidence(summary: WorkloadSummary, finalists: Sequence[Measurement]) -> Finding:
    """Say how certain the winner's time is, and its lead over the baseline and other finalists."""
    winner, baseline = summary.winner, summary.baseline
    assert winner and winner.time_ms
    if not summary.confirmed:
        return Finding(
            "The winner is not confirmed.",
            "This is the fastest trial's own time, and the best of many noisy times flatters. "
            "A run confirms as it ends, but not a model's kernels, nor ft.tune with no repeats.",
        )
    time = formatting.milliseconds(winner.time_ms)
    answer = f"The winner takes {time}, give or take {_uncertainty(winner):.1%}."
    if baseline and (speedup := summary.speedup):
        doubt = math.exp(math.hypot(_uncertainty(winner), _uncertainty(baseline)))
        low, high = speedup / doubt, speedup * doubt
        verdict = (
            "Faster than" if low > 1 else "Slower than" if high < 1 else "Too close to call with"
        )
        answer = f"{verdict} {summary.library}: {low:.2f}× to {high:.2f}× its speed."
    others = [row for row in finalists if row.measurement_id != winner.measurement_id]
    others = sorted(others, key=lambda row: row.time_ms or 0)
    ties = sum(
        math.log((row.time_ms or 1) / winner.time_ms)
        <= math.hypot(_uncertainty(row), _uncertainty(winner))
        for row in others
    )
    detail = f"These are 95% intervals, from {winner.samples} fresh samples of each, taken in turn."
    if others:
        rivals = formatting.counted(len(others), "other finalist")
        detail += f" Within noise of the winner: {ties} of {rivals}."
    if baseline and baseline.error:
        detail += f" The baseline failed: {baseline.error}"
    labelled = [("winner", winner, "good"), (summary.library, baseline, "rival")]
    labelled += [(_changes(summary.config, readable_config(r.config)), r, "") for r in others]
    bars = [
        Bar(
            label,
            row.time_ms,
            formatting.milliseconds(row.time_ms),
            "",
            _uncertainty(row) * row.time_ms,
            kind,
        )
        for label, row, kind in labelled[: 2 + _MOST_FINALISTS]
        if row and row.time_ms
    ]
    return Finding(answer, detail, bars)


def _changes(winner: Config, other: Config) -> str:
    """Describe in a few words how another config differs from the winner's."""
    changed = {name: value for name, value in other.items() if winner.get(name) != value}
    changed = {"family": changed["family"]} if "family" in changed else changed
    words = [f"{k}: {'others' if isinstance(v, dict) else show(v)}" for k, v in changed.items()]
    more = f", and {len(words) - 3} more" if len(words) > 3 else ""
    return ", ".join(words[:3]) + more or "the same"


def convergence(trials: Any, winner: Measurement | None) -> Finding:
    """Say whether more trials would help, from how the best time fell during the search."""
    times_ms = trials.steady_ms.to_numpy()
    if np.isnan(times_ms).all():
        return Finding("Not until a candidate passes.", "The causes are under What failed.")
    best_ms, count = np.fmin.accumulate(times_ms), len(times_ms)
    gains = np.nan_to_num(1 - best_ms[-1] / best_ms, nan=1)  # the gain left after each trial
    half, third = (gains[max(0, math.ceil(count * share) - 1)] for share in (1 / 2, 2 / 3))
    if count < _FEW_TRIALS:
        answer = f"Too early to say from {formatting.counted(count, 'trial')}."
    elif third >= _CLEAR_GAIN:
        answer = "Probably: the search was still gaining as it ended."
    elif half >= _SOME_GAIN:
        answer = "Perhaps a little: the gains have slowed."
    else:
        answer = "Probably not: the search had levelled off."
    reached = int(np.argmax(gains < _SOME_GAIN)) + 1
    detail = f"It came within 1% of its best at trial {reached:,} of {count:,}."
    if count >= _FEW_TRIALS and half < 1:
        detail += f" The second half of the trials took {half:.1%} off the time."
    if winner and winner.time_ms and abs(math.log(best_ms[-1] / winner.time_ms)) > _DRIFT:
        detail += " The chart is at the machine's pace in the first trial, unlike the time above."
    failed = (trials.status != Status.OK).to_numpy()
    return Finding(answer, detail, plot=charts.progress(times_ms, failed))


def prediction_quality(trials: Any) -> Finding:
    """Say how well the cost model predicted and ranked the trials' times."""
    judged = trials[(trials.predicted_ms > 0) & trials.steady_ms.notna()]
    if len(judged) < _FEW_PREDICTIONS:
        return Finding(
            f"Too few predictions to judge: {len(judged)}.",
            "The first guesses have none, and nor do a bundle's candidates. With search.transfer "
            "off, only the trials after the first few have one.",
        )
    predicted_ms, measured_ms = judged.predicted_ms.to_numpy(), judged.steady_ms.to_numpy()
    error = np.expm1(np.median(np.abs(np.log(predicted_ms / measured_ms))))
    answer = f"Half of its predictions were within {error:.1%}."
    detail = f"Each of the {len(judged):,} was made as the config was chosen, before it was built."
    if np.ptp(predicted_ms) and np.ptp(measured_ms):
        rank = judged.predicted_ms.rank().corr(judged.steady_ms.rank())
        how = (
            "well" if rank >= _CLOSE_RANKING else "roughly" if rank >= _LOOSE_RANKING else "poorly"
        )
        detail += f" It ranked them {how}, with a correlation of {rank:.2f}. Only promising or"
        detail += " doubtful configs are chosen, and those are the hardest to tell apart."
    return Finding(answer, detail, plot=charts.agreement(predicted_ms, measured_ms))


def failures(rows: Any) -> Finding:
    """Count the failed measurements, and show an example of each of the commonest causes."""
    failed = rows[rows.status != Status.OK]
    trials = rows.role == Role.SEARCH
    if failed.empty:
        return Finding("Nothing failed.")
    among_trials = int((failed.role == Role.SEARCH).sum())
    answer = f"{among_trials:,} of {formatting.counted(int(trials.sum()), 'trial')} failed."
    if later := len(failed) - among_trials:
        answer += f" So did {formatting.counted(later, 'other measurement')}."
    # Messages that differ only in their figures have one cause.
    causes = failed.error.fillna("").str.slice(0, 300).str.replace(r"\d[\d.e+-]*", "", regex=True)
    groups = failed.groupby([failed.status, causes]).indices.values()
    bars = []
    for places in sorted(groups, key=len, reverse=True)[:_MOST_CAUSES]:
        last = failed.iloc[places[-1]]
        error = last.error if isinstance(last.error, str) else ""
        frames = f"{last.traceback[-800:]}\n" if isinstance(last.traceback, str) else ""
        config = formatting.as_pins(readable_config(last.config))
        note = f"{frames}{error[:800]}\nSuch as {config[:400]}"
        bars.append(Bar(last.status, len(places), f"{len(places):,}", note.strip(), kind="bad"))
    unshown = len(failed) - int(sum(bar.length for bar in bars))
    return Finding(answer, f"{unshown:,} more had other causes." if unshown else "", bars)


def costs(rows: Any) -> Finding:
    """Break the tuning time down by activity.

    A row's `waited_ms` is the wall time since the previous row of its run.
    """
    trials = rows[rows.role == Role.SEARCH]
    passed = trials.status == Status.OK

    def waited(*roles: Role) -> float:
        return rows.waited_ms[rows.role.isin(roles)].sum()

    parts_ms = {
        "choosing configs": trials.propose_ms.sum(),
        "building": trials.build_ms[passed].sum(),
        "checking and timing": trials.measure_ms[passed].sum(),
        "trials that failed": trials.build_ms[~passed].sum() + trials.measure_ms[~passed].sum(),
        "probing decisions": waited(Role.PROBE),
        "confirming": waited(Role.CONFIRM, Role.BASELINE, Role.RIVAL),
        "explaining": waited(Role.DECISION, Role.KERNEL),
    }
    total_ms = rows.waited_ms.sum()
    parts_ms["starting up, and the rest"] = max(0, total_ms - sum(parts_ms.values()))
    bars = [Bar(label, ms, _seconds(ms)) for label, ms in parts_ms.items() if ms > 0]
    answer = (
        f"{_seconds(total_ms)} by the clock, in {formatting.counted(rows.run_id.nunique(), 'run')}."
    )
    if bars:
        answer += f" Most of all: {max(bars, key=lambda bar: bar.length).label}."
    overlapped = sum(parts_ms.values()) > 1.001 * total_ms
    detail = (
        "Builds and devices work side by side, so the parts add up to more." if overlapped else ""
    )
    return Finding(answer, detail, bars)


def _seconds(time_ms: float) -> str:
    return f"{time_ms / 1e3:.2f}s" if time_ms < 10_000 else formatting.duration(time_ms / 1e3)
