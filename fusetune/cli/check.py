"""`tune check`: validate a spec, describe its space and build its starting config."""

from __future__ import annotations

import json
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from fusetune import formatting
from fusetune.devices.linker import KEPT
from fusetune.devices.requirements import require
from fusetune.errors import CandidateError, FusetuneError, InputError, Status, unwritable
from fusetune.export.manifest import FILE_NAME, titled
from fusetune.formatting import show
from fusetune.results.record import GRAPH
from fusetune.runners.workers import ForkServer
from fusetune.spec.plan import read_plan
from fusetune.tuning.folders import folder_names
from fusetune.tuning.job import Job
from fusetune.tuning.models import summary

_LONGEST_LIST = 80


def check_spec(
    spec: Path, emit: Path | None, kind: str | None, arch: str | None, as_json: bool
) -> None:
    if emit and (emit / FILE_NAME).exists():
        raise InputError(f"{emit} holds an export, which this would spoil. Give another --emit.")
    with closing(ForkServer()) as fork_server:
        plan = read_plan(spec, needs_device=False, kind=kind, arch=arch, fork_server=fork_server)
        require(plan.target, to_run=False)
        names = folder_names(plan.jobs)
        reports = [
            _check(job, fork_server, emit / name if emit and len(names) > 1 else emit)
            for job, name in zip(plan.jobs, names, strict=True)
        ]
    if as_json:
        print(json.dumps({"workloads": reports}))
    else:
        print(f"device: {plan.device_line}", *map(_render, reports), sep="\n")


def _check(job: Job, fork_server: ForkServer, emit: Path | None) -> dict[str, Any]:
    """Build a job's starting config, copy its files to `emit` if given, and return its report."""
    with job.runner(fork_server) as runner:
        # As in a run, try the next starting config if this one turns out to need local memory.
        for start in [job.example] if job.example else filter(job.space.valid, job.space.starts):
            candidate = runner.build(start, sources=emit is not None).result()
            if getattr(candidate.outcome, "status", None) != Status.LOCAL_MEMORY:
                break
    if isinstance(candidate.outcome, CandidateError):
        what = job.label(start)
        raise FusetuneError(f"{what} doesn't build: {candidate.outcome.message}")
    assert candidate.outcome
    built = [file for file in candidate.outcome.path.parent.iterdir() if file.name != KEPT]
    if emit:
        try:
            emit.mkdir(parents=True, exist_ok=True)
            for file in built:
                copy = (
                    partial(shutil.copytree, dirs_exist_ok=True) if file.is_dir() else shutil.copy
                )
                copy(file, emit / file.name)
        except OSError as error:
            raise unwritable(emit, error, "Give another --emit.") from None
    return {
        "workload": job.exported_name,
        "names": job.names,
        "device": job.setup.target.name,
        "family": job.family(start),
        "knobs": job.knobs_by_family(),
        "size": job.space.size,
        "start": start,
        "build_ms": candidate.build_ms,
        "files": sorted(str(emit / file.name) for file in built) if emit else [],
        **job.describe(candidate.config),
    }


def _render(report: dict[str, Any]) -> str:
    rows = summary.check_rows(report) if report["family"] == GRAPH else _space_rows(report)
    rows += [("range", report["ranges"])] if "ranges" in report else []
    rows.append(("built", f"in {report['build_ms'] / 1e3:.1f} s, and not run"))
    rows += [("wrote", file) for file in report["files"]]
    return formatting.table(titled(report["names"], report["workload"]), rows)


def _space_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("space", f"{report['size']:,} configs before validity rules")]
    for family, knobs in report["knobs"].items():
        rows.append(("family", family))
        for name, choices in knobs.items():
            shown = ", ".join(map(show, choices))
            if len(shown) > _LONGEST_LIST:
                shown = f"{len(choices)} choices, from {show(choices[0])} to {show(choices[-1])}"
            rows.append((f"  {name}", shown))
    return [*rows, ("start", formatting.as_pins(report["start"]))]
