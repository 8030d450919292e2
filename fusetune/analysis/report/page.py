"""Gather each workload's findings, and render the report's page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import markupsafe
import numpy as np
import pandas as pd
import pyarrow as pa

from fusetune import formatting
from fusetune.analysis.report import findings
from fusetune.analysis.report.findings import Finding
from fusetune.analysis.report.held_out import held_out
from fusetune.analysis.report.importance import importance
from fusetune.analysis.report.models import model_findings
from fusetune.analysis.report.precision import time_against_error
from fusetune.analysis.report.reproducing import Reproduction, reproduction
from fusetune.analysis.report.sizes import speed_over_size
from fusetune.analysis.rows import Rows
from fusetune.analysis.selection import Selection
from fusetune.analysis.sizes import sizes_summary
from fusetune.analysis.summary import WorkloadSummary, busy_warning, explain
from fusetune.analysis.winners import by_group, in_order
from fusetune.arrays import Array
from fusetune.errors import Status, printable
from fusetune.formatting import show
from fusetune.results.parts import conformed
from fusetune.results.record import CALLER, GRAPH, RUN_START, Measurement, Role
from fusetune.results.store import measurements

# These keep the page under 10 MB, whatever the folder holds.
_MOST_DETAILED, _MOST_LISTED, _MOST_MODEL_ROWS = 20, 500, 300
_MOST_TRIALS_FOR_A_WARNING = 2000
_SOURCE_CHARACTERS, _NAME_CHARACTERS = 1_000_000, 240


@dataclass(frozen=True)
class Detail:
    """One workload's full section of the report."""

    summary: WorkloadSummary
    questions: dict[str, Finding]
    reproduction: Reproduction | None


def render(rows: Rows, selection: Selection) -> tuple[str, int, int]:
    """Return the page, the number of workloads that it details, and the number in all."""
    positions, groups = rows.grouped(selection)
    every = [*by_group(rows, positions, groups, selection.run is not None)]
    # Models come first, or their many matmuls could crowd them out. Then the most recent.
    ranked = sorted(range(len(every)), key=lambda n: (every[n].family != GRAPH, -every[n].recency))
    chosen = ranked[:_MOST_DETAILED]
    frame = _frame(rows, positions, groups, chosen)
    room = _SOURCE_CHARACTERS // max(1, len(chosen))
    details = {n: _detail(every[n], own, rows.folder, room) for n, own in frame.groupby("group")}
    for n, finding in held_out(rows, frame).items():
        details[n].questions["Could it have been predicted?"] = finding

    def order(n: int) -> tuple[Any, ...]:
        return every[n].family != GRAPH, *in_order(every[n])

    page = (
        _environment()
        .get_template("page.html")
        .render(
            title=rows.folder.resolve().name,
            folder=str(rows.folder),
            selection=str(selection),
            rows=len(positions),
            runs=np.count_nonzero(np.bincount(rows.coded("run_id")[0][positions])),
            latest=rows.take(positions[-1:], "created_at")[0][0].as_py(),
            total=len(every),
            listed={n: every[n] for n in sorted(ranked[:_MOST_LISTED], key=order)},
            details={n: details[n] for n in sorted(chosen, key=order)},
        )
    )
    return page, len(chosen), len(every)


def _frame(rows: Rows, positions: Array, groups: Array, chosen: Sequence[int]) -> Any:
    """Return the rows of the chosen groups as a DataFrame, with the columns that findings need."""
    wanted = np.isin(groups, chosen)
    own = positions[wanted]
    frame = rows.take(own).to_pandas()
    waited_ms = _waited_ms(rows)[own]
    return frame.assign(group=groups[wanted], steady_ms=rows.steady_ms[own], waited_ms=waited_ms)


def _waited_ms(rows: Rows) -> Array:
    """Return each row's wall time: since the previous row of its run, or since the run began."""
    runs, names = rows.coded("run_id")
    stamps = pd.Series(names, dtype=str).str.partition("-")[0]
    starts = pd.to_datetime(stamps, format=RUN_START, errors="coerce").to_numpy("datetime64[us]")
    moments = pd.Series(rows.numbers("created_at"))
    before = moments.groupby(runs).shift().fillna(pd.Series(starts[runs]))
    return ((moments - before) / pd.Timedelta(milliseconds=1)).fillna(0).clip(lower=0).to_numpy()


def _detail(summary: WorkloadSummary, rows: Any, results: Path, room: int) -> Detail:
    """Answer the report's questions for one workload. `room` limits its listings' characters."""
    questions: dict[str, Finding] = {}
    if summary.workload.startswith(f"{GRAPH} ") and (found := time_against_error(summary, rows)):
        questions["What does the speed cost in error?"] = found
        # Going beyond the limit is a normal result of such a search, and no failure.
        rows = rows.assign(status=rows.status.replace(Status.OUT_OF_BOUNDS, Status.OK))
    trials, winner = rows[rows.role == Role.SEARCH], summary.winner
    if winner:
        own = rows[(rows.run_id == winner.run_id) & (rows.role != Role.SEARCH)]
        own = own[own.steady_ms.notna() | (own.role == Role.DECISION)].tail(10 * _MOST_MODEL_ROWS)
        run_rows = measurements(conformed(pa.Table.from_pandas(own)))
        finalists = [row for row in run_rows if row.role == Role.CONFIRM]
        confidence = findings.confidence(summary, finalists)
        if warning := _busy_warning(winner, rows):
            confidence = replace(confidence, answer=f"{warning} {confidence.answer}")
        questions["How sure is that?"] = confidence
        over_sizes = rows[rows.role.isin([Role.RANGE, Role.SIZE])].tail(_MOST_MODEL_ROWS)
        if sizes := sizes_summary(
            measurements(conformed(pa.Table.from_pandas(over_sizes))), winner
        ):
            questions |= speed_over_size(sizes)
    questions["Would more trials help?"] = findings.convergence(trials, winner)
    if winner and summary.family == GRAPH:
        questions |= model_findings(explain(run_rows, winner))
    if winner:
        questions["Which knobs matter?"] = importance(trials, summary.config)
        questions["How well did the cost model predict?"] = findings.prediction_quality(trials)
    questions["What failed?"] = findings.failures(rows)
    questions["Where did the tuning time go?"] = findings.costs(rows)
    return Detail(summary, questions, reproduction(summary, results, room) if winner else None)


def _busy_warning(winner: Measurement, rows: Any) -> str | None:
    own = rows[rows.run_id == winner.run_id].tail(_MOST_TRIALS_FOR_A_WARNING)
    measured = measurements(conformed(pa.Table.from_pandas(own)))
    whole = next((row for row in measured if row.measurement_id == winner.measurement_id), winner)
    return busy_warning(whole, (row for row in measured if row.role == Role.SEARCH))


def _environment() -> jinja2.Environment:
    def shown(value: Any) -> Any:
        is_text = isinstance(value, str) and not isinstance(value, markupsafe.Markup)
        return printable(value, keep="\n\t") if is_text else value

    def brief(value: Any, most: int = _NAME_CHARACTERS) -> str:
        whole = printable(str(value), keep="\n")
        return whole if len(whole) <= most else f"{whole[:most]}…"

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["brief"] = brief
    environment.tests["lacks"] = lambda word, part: part not in word
    environment.globals |= {
        "text": formatting,
        "show": show,
        "repr": repr,
        "GRAPH": GRAPH,
        "CALLER": CALLER,
    }
    return environment
