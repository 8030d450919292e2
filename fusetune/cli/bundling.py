"""`tune bundle pack` and `tune bundle import`."""

from __future__ import annotations

import math
import shlex
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from fusetune.bundle.contents import travels_as_source
from fusetune.cli import text
from fusetune.errors import InputError
from fusetune.job import Job
from fusetune.requirements import require
from fusetune.results.record import Role, Status
from fusetune.runners.workers import Nursery
from fusetune.spaces.space import Config, parse_config
from fusetune.spaces.union import FAMILY
from fusetune.spec.plan import DEFAULT_TRIALS, read_plan


def pack_spec(
    spec: Path,
    out: Path | None,
    count: int | None,
    kind: str | None,
    arch: str | None,
    results: Path | None,
) -> None:
    plan = read_plan(spec, needs_device=False, kind=kind, arch=arch, results=results)
    if not travels_as_source(plan.jobs[0].setup.workload, plan.target):
        require(plan.target, to_run=False)
    if plan.target.kind == "opencl" or plan.target.cross:
        raise InputError(
            "A bundle carries this machine's runtime, and so can't be for OpenCL or another "
            "processor. Run `tune serve` on that host, and give the spec an rpc runner."
        )
    if (
        plan.target.kind == "cuda" and plan.why_target
    ):  # a guess would be found out only on the host, perhaps after a queue
        raise InputError(
            "No GPU is visible here. Name the host's with --arch, such as --arch sm_90."
        )
    out = out or Path(f"{spec.stem}.pyz")
    if out.exists() and not (out.suffix == ".pyz" and out.is_file()):
        raise InputError(f"{out} is there already, and is not a .pyz file. Give another --out.")
    count = count or (int(plan.trials) if plan.trials < math.inf else DEFAULT_TRIALS)

    def report(job: Job, fresh: int, trials: int) -> None:
        basis = (
            f"after {trials} trials on {job.setup.target.name}"
            if trials
            else "with no trials to learn from"
        )
        spent = ", which is all that its space has left" * (fresh < count)
        print(
            f"{job.setup.workload.name}: {fresh} new candidates{spent}, chosen {basis}", flush=True
        )

    print(f"device: {text.device_line(plan)}", file=sys.stderr)
    with closing(Nursery()) as nursery:
        from fusetune.bundle.packing import for_last_host, pack

        jobs = [for_last_host(job, plan.results) for job in plan.jobs]
        seconds = plan.seconds if plan.seconds < math.inf else None
        pack(jobs, nursery, plan.results, out, count, plan.seed, plan.transfer, seconds, report)
    print(f"wrote {out}, {out.stat().st_size / 2**20:.1f} MiB")
    print(f"next, on the host: {shlex.join(['python', out.name])}")
    print(
        "then, here:",
        text.command("bundle import", Path(f"{out.stem}-results"), None, plan.results),
    )


def import_results(sources: list[Path], results: Path) -> None:
    from fusetune.results.merging import merge

    merged = merge(sources, results)
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in merged.added:
        groups.setdefault(f"{row['workload']} on {row['device']}", []).append(row)
    for title, rows in groups.items():
        trials = [row for row in rows if row["role"] == Role.SEARCH]
        failed = Counter(str(row["status"]) for row in trials if row["status"] != Status.OK)
        lines = [("new trials", f"{len(trials)}, failed: {text.counts(failed) or 'none'}")]
        print(text.table(title, lines + _confirmed(rows)))
    print(
        f"{len(merged.added)} measurements were added to {results}, "
        f"and {merged.already_there} were there already."
    )
    if merged.damaged:
        raise InputError("\n".join([*merged.damaged, "Copy that again, and repeat the import."]))
    print("next: pack again for more, or `tune export` on a machine with that device")


def _confirmed(rows: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """The winner of the latest confirmation among these rows."""
    timed = sorted((row for row in rows if row["time_ms"]), key=lambda row: row["created_at"])
    finalists = [row for row in timed if row["role"] == Role.CONFIRM]
    if not finalists:
        return []
    latest = [row for row in timed if row["run_id"] == finalists[-1]["run_id"]]
    winner = min((row for row in finalists if row in latest), key=lambda row: row["time_ms"])
    lines = [("winner", text.milliseconds(winner["time_ms"]))]
    for baseline in (row for row in latest if row["role"] == Role.BASELINE):
        library = parse_config(baseline["config"])["library"]
        lines.append(("speed", f"{baseline['time_ms'] / winner['time_ms']:.2f}× {library}"))
    return [*lines, ("config", text.as_pins(_family_first(parse_config(winner["config"]))))]


def _family_first(config: Config) -> Config:
    return dict(sorted(config.items(), key=lambda pair: pair[0] != FAMILY))
