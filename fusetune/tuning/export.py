"""Build each job's winner again, check it if the device is there, and write the folder."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from fusetune.analysis.limits import errors_of
from fusetune.devices import host
from fusetune.devices.library import Library, ModelParts
from fusetune.devices.requirements import require
from fusetune.devices.target import NO_DEVICE, CpuTarget, CudaTarget
from fusetune.errors import DeviceFault, DeviceLost, FusetuneError, InputError, unwritable
from fusetune.export.instruction_sets import InstructionSet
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
from fusetune.sizes import symbols_of
from fusetune.tuning.folders import folder_names
from fusetune.tuning.job import Job
from fusetune.tuning.standalone.names import files_in, library_name
from fusetune.tuning.standalone.writer import write_library
from fusetune.workloads.accuracy import MAX_ERROR

Winners = Sequence[tuple[Job, Measurement]]


def export(
    winners: Winners,
    fork_server: ForkServer,
    out: Path,
    others: Mapping[str, Winners] | None = None,
    library: str | None = None,
) -> Manifest:
    """Rebuild and check each winner, write the export to `out`, and return its manifest.

    `others` has the winners for lesser instruction sets, by those sets' names and best first.
    `library` names the C library, which by default takes the folder's name.
    Nothing in `out` changes until every kernel has passed, and the manifest changes last.
    """
    library = library_name(library, out)
    names = folder_names([job for job, _ in winners]) if len(winners) > 1 else [""]
    builds = {"": winners, **(others or {})}
    folders = {isa: [".".join(filter(None, (name, isa))) for name in names] for isa in builds}
    try:
        stale = _earlier_kernels(out, [name for each in folders.values() for name in each])
        out.mkdir(parents=True, exist_ok=True)
        with _staging_in(out) as staging:
            manifest, *lesser = (
                _write_build(each, fork_server, staging, folders[isa])
                for isa, each in builds.items()
            )
            manifest = replace(manifest, others=tuple(lesser))
            manifest.write(staging)
            write_library(staging, out, library, manifest, [job.setup for job, _ in winners])
            files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
            try:
                _move_in(staging, out, files)
            except KeyboardInterrupt:  # finish first, since a mix of two exports is unusable
                _move_in(staging, out, files)
                raise
        for file in stale - set(files):
            (out / file).unlink(missing_ok=True)
            for folder in file.parents[:-1]:
                if not os.listdir(out / folder):  # noqa: PTH208
                    (out / folder).rmdir()
    except OSError as error:
        raise unwritable(out, error, "Give another --out.") from None
    return manifest


def _move_in(staging: Path, out: Path, files: Sequence[Path]) -> None:
    """Move the staged files into `out`.

    Those that `ft.load` reads go last, so that even SIGKILL has only a moment to do harm in.
    """
    for file in sorted(files, key=lambda file: (file.name == FILE_NAME, file.name in _LOADED)):
        if (staging / file).exists():
            (out / file).parent.mkdir(parents=True, exist_ok=True)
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
        builds = read_manifest(out, verified=False).builds  # so that a damaged one can be mended
    except InputError:
        message = f"{out} has a {FILE_NAME} that this fusetune can't read. Give another --out."
        raise InputError(message) from None
    folders = {Path(e.library).parent.name for each in builds for e in each.kernels} - {".."}
    files = {Path(folder, name) for folder in folders for name in _KERNEL_FILES}
    sources = (p.relative_to(out) for folder in folders for p in (out / folder).glob("kernels/*"))
    files |= {file for file in sources if _KERNEL_SOURCE.fullmatch(file.name)}
    return {file for file in files if (out / file).exists()} | files_in(out)


def _why_unchecked(job: Job, library: Library) -> str:
    """Return why the winner can't be run now, or ""."""
    if isinstance(target := job.setup.target, CpuTarget) and not job.remote:
        needed = InstructionSet(target.isa, library.extensions)
        return f"This processor can't run {needed}." if needed.missing_here() else ""
    if not isinstance(target, CudaTarget):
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
    config, name = job.built_as(winner), job.exported_name
    with closing(Builder(fork_server, job.recipe(), job.limits.build_s, width=1)) as builder:
        candidate = builder.submit(config, sources=True).result()
    trial, unchecked = None, ""
    if not isinstance(candidate.outcome, Library):
        trial = build_failure_row(candidate)
    elif not (unchecked := _why_unchecked(job, candidate.outcome)):
        try:
            with job.runner(fork_server) as runner:
                trial = (job.goal or Goal()).judged(runner.measure(candidate))
            if trial.ok:
                job.check_elsewhere(candidate, fork_server)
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


def _write_build(
    winners: Winners, fork_server: ForkServer, out: Path, folders: Sequence[str]
) -> Manifest:
    """Write the winners for one device or instruction set, and return their manifest."""
    entries = tuple(
        _write_kernel(job, row, fork_server, out, folder)
        for (job, row), folder in zip(winners, folders, strict=True)
    )
    target = winners[0][0].setup.target
    arch, threads = target.arch if isinstance(target, CudaTarget) else "", 1
    if isinstance(target, CpuTarget):
        arch, threads = target.isa, target.threads
    machine = target.cross.machine if target.cross else host.machine()
    tvm_version, ffi_version = map(metadata.version, ("apache-tvm", "apache-tvm-ffi"))
    return Manifest(
        target.kind, machine, arch, threads, target.name, tvm_version, entries, ffi_version
    )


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
        file, limits = Path(name, parts.FILE_NAME), workload.exported_limits()
        sha256 = file_sha256(out / file)
        model = ModelEntry(file.as_posix(), sha256, parts.weights, parts.workspace, limits)
    (inputs, outputs), sizes = job.signature, symbols_of(job.signature)
    return Entry(
        workload=job.exported_name,
        library=library.relative_to(out).as_posix(),
        sha256=file_sha256(library),
        function=workload.function,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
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
        sizes=sizes,
        checks_arrays=bool(model or sizes),  # these have a generated driver
    )


def _errors(job: Job, winner: Measurement) -> dict[str, float]:
    """Return a model's stored errors with today's limit, or nothing if it has none."""
    accuracy, errors = job.setup.workload.accuracy, errors_of(winner.metrics)
    return errors | {MAX_ERROR: accuracy.max_error} if accuracy and errors else {}
