"""Choose the next candidates for each job, and pack them."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fusetune.devices import host
from fusetune.devices.cuda.compiler import needs_headers
from fusetune.devices.target import CpuTarget, extensions_of
from fusetune.errors import CandidateError, unwritable
from fusetune.operators.registry import WORKLOADS
from fusetune.results.history import History
from fusetune.results.parts import read_parts, write_part
from fusetune.results.store import as_row
from fusetune.runners.builder import Builder
from fusetune.runners.bundle.contents import (
    CASES_FOLDER,
    KNOWN_FOLDER,
    Batch,
    Contents,
    Packed,
)
from fusetune.runners.protocol import Candidate, Recipe
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Proposer, finalists_of
from fusetune.search.resuming import SearchOptions, resume
from fusetune.spaces.space import config_json
from fusetune.tuning.bundles.archive import write_archive
from fusetune.tuning.folders import folder_names
from fusetune.tuning.job import Job

_ASKED_AT_ONCE = 32
_CASES_LIMIT_S = 3600


def for_last_host(job: Job, results: Path) -> Job:
    """Return the job with the device model that was last measured in `results`, if any.

    Only a device whose name differs from the target's in nothing but the model counts. A CPU's may
    also state the target's extensions, as a host that has more of them does.
    """
    targets = [target := job.setup.target]
    if isinstance(target, CpuTarget):
        targets.append(target.with_extensions(target.extensions))
    patterns = {each: replace(each, model="\0").name.split("\0") for each in targets}
    for device in reversed(read_parts(results)["device"].to_pylist()):
        for each, (before, after) in patterns.items():
            if device.startswith(before) and device.endswith(after):
                measured = replace(each, model=device[len(before) : -len(after)])
                return replace(job, setup=replace(job.setup, target=measured))
    return job


def holds_libraries(jobs: Sequence[Job]) -> bool:
    """Return whether any job is built as it is packed, so that its host needs TVM's runtime."""
    return not all(job.setup.workload.is_packed_as_source(job.setup.target) for job in jobs)


def pack(
    jobs: Sequence[Job],
    fork_server: ForkServer,
    results: Path,
    out: Path,
    count: int,
    options: SearchOptions,
    seconds: float | None,
    report: Callable[[Job, int, int], None],
) -> None:
    """Write a bundle to `out`, with up to `count` new candidates for each job.

    `report` is called with each job, its number of new candidates and its number of stored trials.
    """
    target, tvm_version = jobs[0].setup.target, jobs[0].identity.tvm_version
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=fork_server.scratch) as scratch:
            staging, batches = Path(scratch), []
            names = folder_names(jobs)
            for job, name in zip(jobs, names, strict=True):
                history, start_sampler = resume(
                    job.space, job.identity, results, options, job.setup.target
                )
                batch, fresh = _batch(
                    job, fork_server, history, start_sampler(), staging, name, count
                )
                batches.append(batch)
                report(job, fresh, len(history.trials))
            versions = {each.name: each.version for job in jobs for each in job.families}
            Contents(target.kind, tvm_version, versions, seconds, tuple(batches)).write(staging)
            write_archive(staging, target.kind if holds_libraries(jobs) else None, out)
    except OSError as error:
        raise unwritable(out, error, "Give another --out.") from None


def _batch(
    job: Job,
    fork_server: ForkServer,
    history: History,
    sampler: Proposer,
    staging: Path,
    name: str,
    count: int,
) -> tuple[Batch, int]:
    """Stage one job's candidates. Return their batch, and how many of them are new.

    The finalists so far are included, with their rows, to be confirmed beside the new ones.
    """
    finalists = finalists_of(history)
    programs = {each for row in finalists for each in (row.program, row.yardstick) if each}
    if known := [as_row(job.identity, row) for row in history.rows if row.program in programs]:
        (staging / KNOWN_FOLDER).mkdir(exist_ok=True)
        write_part(staging / KNOWN_FOLDER, known)

    workload, target = job.setup.workload, job.setup.target
    if not workload.draws_own_cases:
        (cases := staging / CASES_FOLDER).mkdir()
        fork_server.call_method(workload.store_cases, cases, limit_s=_CASES_LIMIT_S)
    recipe = Recipe("fusetune.runners.bundle.candidates:prepare", (job.families, workload, target))
    folder = staging / "candidates" / name
    folder.mkdir(parents=True)
    candidates: dict[str, Packed] = {}

    def add(candidate: Candidate) -> None:
        built = candidate.outcome
        assert built
        if isinstance(built, CandidateError):
            packed = Packed(status=built.status, error=built.message)
        else:
            copy = folder / f"{len(candidates):06d}{built.path.suffix}"
            shutil.copyfile(built.path, copy)
            file = copy.relative_to(staging).as_posix()
            packed = Packed(file, built.digest, built.packed_b, extensions=built.extensions)
            if workload.is_packed_as_source(target):
                packed = replace(packed, needs_headers=needs_headers(copy.read_text()))
        candidates[config_json(candidate.config)] = packed

    with closing(
        Builder(fork_server, recipe, job.limits.build_s, host.usable_threads())
    ) as builder:
        for build in [builder.submit(config) for config in history.configs(finalists)]:
            add(build.result())
        seen, fresh = {row.program for row in history.trials}, 0
        while configs := sampler.ask(min(_ASKED_AT_ONCE, count - fresh)):
            for candidate in [build.result() for build in [*map(builder.submit, configs)]]:
                if candidate.program is None or candidate.program not in seen:
                    seen.add(candidate.program)
                    add(candidate)
                    fresh += 1
    return Batch(job.setup, job.limits, candidates, _forgone(job, fork_server)), fresh


def _forgone(job: Job, fork_server: ForkServer) -> list[str]:
    """Return the extensions that the job's kernels would use, but which this machine lacks."""
    workload, target = job.setup.workload, job.setup.target
    if (
        not isinstance(target, CpuTarget)
        or target.states_extensions
        or workload.op not in WORKLOADS
    ):
        return []
    if (richest := replace(target, extensions=extensions_of(target.isa))) == target:
        return []
    function = "fusetune.runners.bundle.candidates:extensions_used"
    used = fork_server.call(function, job.families, workload, richest, limit_s=_CASES_LIMIT_S)
    return sorted(used - {*target.extensions})
