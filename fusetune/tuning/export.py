"""Build each job's winner again, check it if the device is there, and write the folder."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fusetune.analysis.limits import errors_of
from fusetune.devices import host
from fusetune.devices.library import Library, ModelParts
from fusetune.devices.requirements import require
from fusetune.devices.target import NO_DEVICE, CpuTarget, CudaTarget
from fusetune.errors import DeviceFault, DeviceLost, FusetuneError, InputError, unwritable
from fusetune.export.manifest import (
    FILE_NAME,
    Entry,
    Manifest,
    ModelEntry,
    file_sha256,
    read_manifest,
)
from fusetune.results.goal import Goal
from fusetune.results.record import Measurement, Role
from fusetune.runners.builder import Builder
from fusetune.runners.measurer import build_failure_row
from fusetune.runners.protocol import Candidate
from fusetune.runners.workers import ForkServer
from fusetune.tuning.folders import folder_names
from fusetune.tuning.job import Job
from fusetune.workloads.accuracy import MAX_ERROR


def export(
    winners: Sequence[tuple[Job, Measurement]], fork_server: ForkServer, out: Path
) -> Manifest:
    """Rebuild and check each winner, write the export to `out`, and return its manifest.

    Nothing in `out` changes until every kernel has passed, and the manifest changes last.
    """
    names = folder_names([job for job, _ in winners]) if len(winners) > 1 else [""]
    try:
        stale = _earlier_kernels(out, names)
        out.mkdir(parents=True, exist_ok=True)
        with _staging_in(out) as staging:
            entries = [
                _write_kernel(job, row, fork_server, staging, name)
                for (job, row), name in zip(winners, names, strict=True)
            ]
            manifest = _manifest(winners[0][0], entries)
            manifest.write(staging)
            files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
            try:
                _move_in(staging, out, files)
            except KeyboardInterrupt:  # finish first, since a mix of two exports is unusable
                _move_in(staging, out, files)
                raise
        for file in stale - set(files):
            (out / file).unlink(missing_ok=True)
            if file.parent.name and not os.listdir(out / file.parent):  # noqa: PTH208
                (out / file.parent).rmdir()
    except OSError as error:
        raise unwritable(out, error, "Give another --out.") from None
    return manifest


def _move_in(staging: Path, out: Path, files: Sequence[Path]) -> None:
    """Move the staged files into `out`.

    Those that `ft.load` reads go last, so that even SIGKILL has only a moment to do harm in.
    """
    for file in sorted(files, key=lambda file: (file.name == FILE_NAME, file.name in _LOADED)):
        if (staging / file).exists():
            (out / file).parent.mkdir(exist_ok=True)
            # A rename, since writing over a library crashes the processes that have it loaded.
            (staging / file).replace(out / file)


@contextmanager
def _staging_in(out: Path) -> Iterator[Path]:
    """Lock `out`, and yield a temporary staging folder inside it.

    Exports to one folder take turns, so any staging folder already there was left by a kill.
    """
    descriptor = os.open(out, os.O_RDONLY)
    try:
        with suppress(OSError):  # clusters' file systems often have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for abandoned in out.glob(f"{_STAGING}{'?' * 8}"):
                shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=out) as hidden:
            yield Path(hidden)
    finally:
        os.close(descriptor)


_LOADED = ("kernel.so", "kernel.json", ModelParts.FILE_NAME)
_STAGING = ".export-"
_KERNEL_FILES = (
    *("config.json", "model.c", "model.relax.py", ModelParts.FILE_NAME),
    *(f"kernel.{end}" for end in ("so", "tir", "ll", "s", "cu", "cubin", "cl", "json")),
)
_KERNEL_SOURCE = re.compile(r"\w+_[0-9a-f]{16}\.(tir|cu|cubin)")  # of a model


def _earlier_kernels(out: Path, new_folders: Sequence[str]) -> set[Path]:
    """Return the kernel files of the export already in `out`. Any others are the user's."""
    if not (out / FILE_NAME).exists():
        ours = (Path(folder, name) for folder in ("", *new_folders) for name in _KERNEL_FILES)
        if taken := [file for file in ours if (out / file).exists()]:
            raise InputError(f"{out} is not an export, and has a {taken[0]}. Give another --out.")
        return set()
    try:
        folders = {Path(entry.library).parent.name for entry in read_manifest(out).kernels}
    except InputError:
        message = f"{out} has a {FILE_NAME} that this fusetune can't read. Give another --out."
        raise InputError(message) from None
    files = {Path(folder, name) for folder in folders - {".."} for name in _KERNEL_FILES}
    sources = (path.relative_to(out) for path in out.glob("kernels/*"))
    files |= {file for file in sources if _KERNEL_SOURCE.fullmatch(file.name)}
    return {file for file in files if (out / file).exists()}


def _why_unchecked(job: Job) -> str:
    """Return why the winner can't be run now, or "". Only a CUDA kernel may go unchecked."""
    if not isinstance(target := job.setup.target, CudaTarget):
        return ""
    if not target.present:
        return (
            f"The {target.model} is not here."
            if target.model != NO_DEVICE
            else "There is no GPU here."
        )
    try:
        require(target, to_run=not job.remote)
    except InputError as error:
        return str(error)
    return ""


def _rebuilt(job: Job, winner: Measurement, fork_server: ForkServer) -> Candidate:
    """Build the winner again and check it. If it can't be run now, warn instead."""
    config, name = job.built_as(winner), job.setup.workload.name
    with closing(Builder(fork_server, job.recipe(), job.limits.build_s, width=1)) as builder:
        candidate = builder.submit(config, sources=True).result()
    trial, unchecked = None, _why_unchecked(job)
    if not isinstance(candidate.outcome, Library):
        trial = build_failure_row(candidate)
    elif not unchecked:
        try:
            with job.runner(fork_server) as runner:
                trial = (job.goal or Goal()).judged(runner.measure(candidate))
        except (DeviceFault, DeviceLost) as fault:
            if job.setup.target.kind != "cuda":
                raise
            unchecked = str(fault)
    if trial and not trial.ok:
        which = "best-ranked config" if winner.time_ms is None else "winner"
        raise FusetuneError(
            f"The {which} for {name} now fails ({trial.status}: {trial.error}). "
            "Nothing was exported. `tune run` will confirm another."
        )
    if unchecked:
        again = "" if winner.time_ms is None else " again"
        assurance = "It is the same program that passed its check as it was tuned."
        if winner.time_ms is None:
            assurance = "The cost model chose it, so it has never been checked: test it."
        elif candidate.program != winner.program:
            assurance = "Its config passed as it was tuned, but builds differently here: test it."
        else:
            assurance = f"{assurance} {job.setup.workload.unchecked_caveat()}".strip()
        warnings.warn(f"{name} was not run{again}. {unchecked} {assurance}", stacklevel=1)
    return candidate


def _write_kernel(
    job: Job, winner: Measurement, fork_server: ForkServer, out: Path, name: str
) -> Entry:
    """Write one winner's files to the folder `name` in `out`, and return its manifest entry."""
    workload = job.setup.workload
    config, candidate = job.built_as(winner), _rebuilt(job, winner, fork_server)
    assert isinstance(candidate.outcome, Library)
    folder = out / name
    shutil.copytree(candidate.outcome.path.parent, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    library = folder / candidate.outcome.path.name
    model = None
    if parts := candidate.outcome.model:
        os.truncate(folder / parts.FILE_NAME, parts.weights.nbytes)  # the rest is for the checks
        sha256 = file_sha256(folder / parts.FILE_NAME)
        model = ModelEntry(
            parts.FILE_NAME, sha256, parts.weights, parts.workspace, workload.exported_limits()
        )
    return Entry(
        workload=workload.name,
        library=library.relative_to(out).as_posix(),
        sha256=file_sha256(library),
        function=workload.function,
        inputs=workload.inputs,
        outputs=workload.outputs,
        alignment_bytes=workload.alignment_bytes(job.setup.target),
        packed_b=candidate.outcome.packed_b,
        family=job.family(config),
        config=dict(config),
        time_ms=winner.time_ms,
        confirmed=winner.role == Role.CONFIRM,
        model=model,
        predicted=winner.time_ms is None,
        names=job.names,
        errors=_errors(job, winner),
        extensions=candidate.outcome.extensions,
        limits=() if model else workload.exported_limits(),
    )


def _errors(job: Job, winner: Measurement) -> dict[str, float]:
    """Return a model's stored errors with today's limit, or nothing if it has none."""
    accuracy, errors = job.setup.workload.accuracy, errors_of(winner.metrics)
    return errors | {MAX_ERROR: accuracy.max_error} if accuracy and errors else {}


def _manifest(job: Job, entries: Sequence[Entry]) -> Manifest:
    target = job.setup.target
    arch, threads = target.arch if isinstance(target, CudaTarget) else "", 1
    if isinstance(target, CpuTarget):
        arch, threads = target.isa, target.threads
    machine = target.cross.machine if target.cross else host.machine()
    version = job.identity.tvm_version
    return Manifest(target.kind, machine, arch, threads, target.name, version, tuple(entries))
