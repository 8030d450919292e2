"""What a run found for one job, as data and as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from typing import Any

from fusetune import formatting
from fusetune.analysis.summary import (
    WorkloadSummary,
    busy_warning,
    narrowed_warning,
    shortfall_warnings,
)
from fusetune.errors import Status
from fusetune.export.manifest import titled
from fusetune.results.failures import commonest
from fusetune.results.history import History
from fusetune.results.record import GRAPH, IN_GRAPH, Role
from fusetune.tuning.job import Job
from fusetune.tuning.models.summary import blame_rows, result_rows
from fusetune.tuning.ranges.summary import size_rows, size_warnings

_LONGEST_CAUSE = 200


def summarise(job: Job, history: History, interrupted: bool) -> dict[str, Any]:
    """Return the job's workload summary, which is its entry in `tune run --json`."""
    histories = [history, *job.inner_histories()]
    best = history.best_so_far() if interrupted else history.winner()
    config = job.built_as(best) if best else {}
    identity = job.identity
    summary = WorkloadSummary(
        identity.workload,
        identity.device,
        identity.timing,
        identity.tvm_version,
        trials=sum(len(each.trials) for each in histories),
        failures=sum((each.failures() for each in histories), Counter[str]()),
        family=job.family(config) if best else None,
        winner=best,
        baseline=history.baseline(best.run_id) if best and best.role == Role.CONFIRM else None,
    ).summary()
    summary["names"] = [*job.names]
    failed = [row for each in histories for row in each.trials if not row.ok]
    failed = [row for row in failed if row.status != Status.OUT_OF_BOUNDS]
    count, example = commonest(failed) if failed else (0, None)
    summary["commonest_failure"] = example and {
        "count": count,
        "status": example.status,
        "error": example.error,
        "traceback": example.traceback,
    }
    found = best and busy_warning(best, history.trials), narrowed_warning(history, "--more N")
    summary["warnings"] = [warning for warning in found if warning]
    summary["warnings"] += [] if interrupted else shortfall_warnings(history, best)
    if best:
        summary["best"]["config"] = config  # in today's knobs, and in their order
        summary |= job.explain(history, best)
        summary["warnings"] += size_warnings(summary.get("sizes", {}))
    return summary


def render(summary: dict[str, Any], no_baseline: str) -> str:
    """Return a summary as a table. `no_baseline` says why there is no baseline, if there isn't."""
    best, baseline = summary["best"], summary["baseline"]
    failed = formatting.counts(Counter(summary["failures"]))
    is_model, rows = summary["family"] == GRAPH, []
    if best and best.get("speedup", 1) < 1:
        gap = formatting.milliseconds(best["time_ms"] - baseline["time_ms"])
        rows.append(
            ("slower", f"{baseline['library']} wins, by {gap} ({1 / best['speedup']:.2f}×)")
        )
        rows += blame_rows(summary) if is_model else []
    rows.append(("trials", f"{summary['trials']}, failed: {failed or 'none'}"))
    if failure := summary["commonest_failure"]:
        message = textwrap.shorten(failure["error"] or "", _LONGEST_CAUSE, placeholder=" …")
        rows.append(("commonest", f"{failure['count']} {failure['status']}: {message}"))
    if best:
        label = "winner" if best["confirmed"] else "best so far"
        how = f"{best['samples']} fresh samples" if best["confirmed"] else "not confirmed"
        rows.append((label, f"{_time(best)} ({how}, {_mode(summary['timing'])})"))
        if baseline and baseline["error"]:
            rows.append(("baseline", f"failed: {baseline['error']}"))
        elif baseline:
            details = [
                baseline.get("blas") or baseline.get("version"),
                baseline.get("algorithm") and f"{baseline['algorithm']} algorithms",
                baseline.get("layout"),
                baseline.get("epilogue") and f"epilogue {baseline['epilogue']}",
                baseline.get("through") and f"in {baseline['through']}",
            ]
            which = f" ({', '.join(filter(None, details))})" if any(details) else ""
            rows.append((baseline["library"], _time(baseline) + which))
            rows.append(("speed", f"{best['speedup']:.2f}× {baseline['library']}"))
        elif best["confirmed"] and no_baseline:
            rows.append(("baseline", no_baseline))
        if len(families := summary.get("families", ())) > 1:
            reached = (
                f"{each['family']} {formatting.milliseconds(each['time_ms'])}" for each in families
            )
            rows.append(("best trials", ", ".join(reached)))
        rows += (
            result_rows(summary) if is_model else [("config", formatting.as_pins(best["config"]))]
        )
        rows += size_rows(summary["sizes"]) if "sizes" in summary else []
    return formatting.table(titled(summary["names"], summary["workload"]), rows)


def _mode(timing: str) -> str:
    """Return a timing mode in words."""
    cache = f"{timing.removesuffix(IN_GRAPH)} cache"
    return f"{cache}, in a CUDA graph" if timing.endswith(IN_GRAPH) else cache


def _time(speed: dict[str, Any]) -> str:
    timing = formatting.with_spread(speed["time_ms"], speed["spread_ms"])
    return f"{timing}, {formatting.gflops(speed['gflops'])} GFLOP/s" if speed["gflops"] else timing
