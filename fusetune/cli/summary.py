"""What a run found for one job, as data and as text."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

from fusetune.cli import models, text
from fusetune.errors import install_hint
from fusetune.job import Job
from fusetune.models.job import ModelJob
from fusetune.results.history import History
from fusetune.results.record import GRAPH, Measurement, Role
from fusetune.workload import Gemm


def summarise(job: Job, history: History, interrupted: bool) -> dict[str, Any]:
    """The job's entry in `tune run --json`."""
    histories = [history, *(job.histories.values() if isinstance(job, ModelJob) else ())]
    summary: dict[str, Any] = {
        "workload": job.setup.workload.name,
        "device": job.setup.target.name,
        "timing": job.setup.cache,
        "family": None,
        "trials": sum(len(each.trials) for each in histories),
        "failures": dict(sum((each.failures() for each in histories), Counter[str]())),
        "best": None,
        "baseline": None,
    }
    best = history.best_so_far() if interrupted else history.winner()
    if not best or not best.time_ms:
        return summary
    confirmed = best.role == Role.CONFIRM
    config = history.config(best) or {}
    summary["family"] = job.family(config)
    summary["best"] = {"config": config, "confirmed": confirmed, **_speed(job, best)}
    if summary["family"] == GRAPH:
        summary["best"]["config"] = job.built_as(best)
        summary |= models.explain(history, best)
    if confirmed and (baseline := history.baseline(best.run_id)):
        summary["baseline"] = {**json.loads(baseline.config), "error": baseline.error}
        if baseline.time_ms:
            summary["baseline"] |= _speed(job, baseline)
            summary["best"]["speedup"] = baseline.time_ms / best.time_ms
    return summary


def _speed(job: Job, row: Measurement) -> dict[str, Any]:
    assert row.time_ms
    workload = job.setup.workload
    gflops = workload.flops / row.time_ms / 1e6 if isinstance(workload, Gemm) else None
    return {
        "time_ms": row.time_ms,
        "spread_ms": row.spread_ms,
        "samples": row.samples,
        "gflops": gflops,
    }


def why_no_baseline(job: Job) -> str:
    """For a job that would have one, if its run finds none."""
    workload, kind = job.setup.workload, job.setup.target.kind
    if not isinstance(workload, Gemm) or kind == "opencl":
        return ""
    if job.remote:
        return "none: it takes `tune serve`" + ", with cuBLAS on its machine" * (kind == "cuda")
    return f"cuBLAS was not found. {install_hint('cublas')}"


def render(summary: dict[str, Any], no_baseline: str) -> str:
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
                baseline.get("blas") or baseline.get("version"),
                baseline.get("epilogue") and f"epilogue {baseline['epilogue']}",
                baseline.get("through") and f"in {baseline['through']}",
            ]
            which = f" ({', '.join(filter(None, details))})" if any(details) else ""
            rows.append((baseline["library"], _time(baseline) + which))
            rows.append(("speed", f"{best['speedup']:.2f}× {baseline['library']}"))
        elif best["confirmed"] and no_baseline:
            rows.append(("baseline", no_baseline))
        is_model = summary["family"] == GRAPH
        rows += (
            models.result_rows(summary) if is_model else [("config", text.as_pins(best["config"]))]
        )
    return text.table(summary["workload"], rows)


def _time(speed: dict[str, Any]) -> str:
    spread = 50 * speed["spread_ms"] / speed["time_ms"]
    timing = f"{text.milliseconds(speed['time_ms'])} ± {spread:.1f}%"
    if speed["gflops"] is None:
        return timing
    gflops = f"{speed['gflops']:,.1f}" if speed["gflops"] >= 1 else f"{speed['gflops']:.2g}"
    return f"{timing}, {gflops} GFLOP/s"
