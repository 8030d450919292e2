"""`tune bundle pack`: pack a spec's next candidates for another host to measure."""

from __future__ import annotations

import math
import shlex
from contextlib import closing
from pathlib import Path

from fusetune.cli import hints
from fusetune.devices.requirements import require
from fusetune.errors import InputError, say
from fusetune.runners.workers import ForkServer
from fusetune.spec.plan import DEFAULT_TRIALS, read_plan
from fusetune.tuning.bundles.pack import for_last_host, holds_libraries, pack
from fusetune.tuning.job import Job
from fusetune.tuning.ranges.job import RangedJob


def pack_spec(
    spec: Path,
    out: Path | None,
    count: int | None,
    kind: str | None,
    arch: str | None,
    results: Path | None,
) -> None:
    plan = read_plan(spec, needs_device=False, kind=kind, arch=arch, results=results)
    for job in (job for job in plan.jobs if isinstance(job, RangedJob)):
        raise InputError(
            f"A bundle holds fixed sizes, and {job.title} has a range. List some sizes instead. "
            "A run of the range reuses their results."
        )
    if holds_libraries(plan.jobs):
        require(plan.target, to_run=False)
    if plan.target.kind == "opencl" or plan.target.cross:
        raise InputError(
            "A bundle carries this machine's runtime, and so can't be for OpenCL or another "
            "processor. Run `tune serve` on that host, and give the spec an rpc runner."
        )
    # A wrongly guessed architecture would show only on the host, perhaps after a wait in a queue.
    if plan.target.kind == "cuda" and plan.why_target:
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
        spent = ", which is all that its space has left" if fresh < count else ""
        print(f"{job.title}: {fresh} new candidates{spent}, chosen {basis}", flush=True)

    say(f"device: {plan.device_line}")
    with closing(ForkServer()) as fork_server:
        jobs = [for_last_host(job, plan.results) for job in plan.jobs]
        seconds = plan.seconds if plan.seconds < math.inf else None
        pack(jobs, fork_server, plan.results, out, count, plan.search, seconds, report)
    print(f"wrote {out}, {out.stat().st_size / 2**20:.1f} MiB")
    print(f"next, on the host: {shlex.join(['python', out.name])}")
    print(
        "then, here:",
        hints.command("bundle import", Path(f"{out.stem}-results"), None, plan.results),
    )
