"""What a run found for one job, as data and as text."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from fusetune.cli import text
from fusetune.cuda.libraries import install_hint
from fusetune.job import Job
from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.spaces.union import FAMILY


def summarise(job: Job, history: History, interrupted: bool) -> dict[str, Any]:
    """The job's entry in `tune run --json`."""
    summary: dict[str, Any] = {
        "workload": job.setup.gemm.name,
        "device": job.setup.target.name,
        "timing": job.setup.cache,
        "family": None,
        "trials": len(history.trials),
        "failures": dict(history.failures()),
        "best": None,
        "baseline": None,
    }
    best = history.winner()
    if interrupted and best and history.trials[-1].created_at > best.created_at:
        best = next(iter(history.ranked()), best)  # the search has gone past the confirmation
    if not best or not best.time_ms:
        return summary
    confirmed = best.role == Role.CONFIRM
    config = history.config(best) or {}
    summary["family"] = config[FAMILY]
    summary["best"] = {"config": config, "confirmed": confirmed, **_speed(job, best)}
    if confirmed and (baseline := history.baseline(best.run_id)):
        summary["baseline"] = {**json.loads(baseline.config), "error": baseline.error}
        if baseline.time_ms:
            summary["baseline"] |= _speed(job, baseline)
            summary["best"]["speedup"] = baseline.time_ms / best.time_ms
    return summary


def _speed(job: Job, row: Measurement) -> dict[str, Any]:
    assert row.time_ms
    gflops = job.setup.gemm.flops / row.time_ms / 1e6
    return {
        "time_ms": row.time_ms,
        "spread_ms": row.spread_ms,
        "samples": row.samples,
        "gflops": gflops,
    }


def render(summary: dict[str, Any]) -> str:
    best, baseline = summary["best"], summary["baseline"]
    failed = text.counts(Counter(summary["failures"]))
    rows = [("trials", f"{summary['trials']}, failed: {failed or 'none'}")]
    if best:
        label = "winner" if best["confirmed"] else "best so far"
        how = f"{best['samples']} fresh samples" if best["confirmed"] else "not confirmed"
        rows.append((label, f"{_time(best)} ({how}, {summary['timing']} cache)"))
        if baseline and baseline["error"]:
            rows.append(("baseline", f"failed: {baseline['error']}"))
        elif baseline:
            details = [
                baseline.get("blas"),
                baseline.get("epilogue") and f"epilogue {baseline['epilogue']}",
                baseline.get("through") and f"in {baseline['through']}",
            ]
            which = f" ({', '.join(filter(None, details))})" if any(details) else ""
            rows.append((baseline["library"], _time(baseline) + which))
            rows.append(("speed", f"{best['speedup']:.2f}× {baseline['library']}"))
        elif best["confirmed"]:
            rows.append(("baseline", f"cuBLAS was not found. {install_hint('cublas')}"))
        rows.append(("config", text.as_pins(best["config"])))
    return text.table(summary["workload"], rows)


def _time(speed: dict[str, Any]) -> str:
    spread = 50 * speed["spread_ms"] / speed["time_ms"]
    gflops = f"{speed['gflops']:,.1f}" if speed["gflops"] >= 1 else f"{speed['gflops']:.2g}"
    return f"{text.milliseconds(speed['time_ms'])} ± {spread:.1f}%, {gflops} GFLOP/s"


def why_no_winner(job: Job, history: History) -> str:
    failed = [row for row in history.rows if not row.ok and row.role != Role.BASELINE]
    status, count = Counter(row.status for row in failed).most_common(1)[0]
    example = next(row.error for row in reversed(failed) if row.status == status)
    return (
        f"No correct candidate for {job.setup.gemm.name}. "
        f"The commonest cause, {count} of {len(failed)}, is {status}: {example}"
    )
