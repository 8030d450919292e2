"""Export the stored winners of a spec."""

from __future__ import annotations

import re
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pyarrow.compute as pc

from fusetune.analysis.selection import listed
from fusetune.devices.requirements import require
from fusetune.errors import CandidateError, FusetuneError, InputError, say
from fusetune.export.manifest import Manifest
from fusetune.results.history import History
from fusetune.results.parts import read_current
from fusetune.results.record import Measurement
from fusetune.results.store import read_measurements
from fusetune.runners.builder import Builder
from fusetune.runners.workers import ForkServer
from fusetune.spaces.space import config_json
from fusetune.spec.document import Document
from fusetune.spec.plan import Plan, read_plan
from fusetune.tuning.export import export
from fusetune.tuning.job import Job

_MOST_BUILDS = 8


def export_spec(
    spec: Document,
    out: Path,
    kind: str | None,
    results: Path | None,
    device: str,
    remedy: str,
    predicted: bool = False,
    arch: str | None = None,
) -> tuple[Plan, Manifest]:
    """Build each winner again and write the export. `remedy` ends the error if there is none.

    With `predicted`, the cost model's best-ranked config stands in for each winner.
    """
    with closing(ForkServer()) as fork_server:
        plan = read_plan_away_from_device(spec, kind, results, device, fork_server, predicted, arch)
        require(plan.target, to_run=False)
        say(f"device: {plan.device_line}")
        winners = [
            (
                job,
                _best_ranked(job, plan, fork_server)
                if predicted
                else stored_winner(job, plan, remedy),
            )
            for job in plan.jobs
        ]
        return plan, export(winners, fork_server, out)


def read_plan_away_from_device(
    spec: Document,
    kind: str | None,
    results: Path | None,
    device: str,
    fork_server: ForkServer,
    predicts: bool,
    arch: str | None,
) -> Plan:
    """Read a plan whose GPU may be known only by its stored rows, or if it `predicts`, by `arch`.

    With no GPU here, `auto` means the CPU. A spec that pins a GPU's knobs is then read for CUDA.
    """
    read = partial(
        read_plan,
        spec,
        needs_device=not predicts,
        arch=arch,
        results=results,
        fork_server=fork_server,
        exported=device,
    )
    try:
        return read(kind=kind)
    except InputError as error:
        if kind or not re.search("is not a knob of|needs target: cuda", str(error)):
            raise
        with suppress(InputError):
            return read(kind="cuda")
        raise


def _best_ranked(job: Job, plan: Plan, fork_server: ForkServer) -> Measurement:
    """Return a row with no time, for the best-ranked config that builds."""
    ranking, cause = job.predict(read_current(plan.results), plan.search), "Each has failed before."
    with closing(Builder(fork_server, job.recipe(), job.limits.build_s, width=1)) as builder:
        for config, _ in ranking.configs[:_MOST_BUILDS]:
            built = builder.submit(config).result().outcome
            if not isinstance(built, CandidateError):
                return Measurement(config_json(config))
            cause = f"The last fails to build, with {built}"
    raise FusetuneError(f"No best-ranked config of {job.identity.workload} will do. {cause}")


def stored_winner(job: Job, plan: Plan, remedy: str) -> Measurement:
    """Return the job's stored winner, or raise an error that says what is stored instead."""
    history = History(job.space, read_measurements(plan.results, job.identity), job.goal)
    if winner := job.winner(history):
        return winner
    workload, device = job.setup.workload.name, plan.target.name
    stored = read_current(plan.results).filter(pc.field("workload") == workload)
    here = stored.filter(pc.field("device") == device)
    sentences = [
        f"{plan.results} has no correct candidate in this spec's space for {workload} on {device}."
    ]
    if beyond := job.beyond_limit(history):
        raise FusetuneError(f"{sentences[0]} {beyond}")
    if history.sound(history.trials):
        sentences.append("It has some outside that space, which pinning their knobs would offer.")
    if modes := sorted({*here["timing"].unique().to_pylist()} - {job.identity.timing}):
        sentences.append(
            f"It has {' and '.join(modes)} timings, and the spec asks for {job.identity.timing}."
        )
    sentences.append(remedy)
    if others := sorted({*stored["device"].unique().to_pylist()} - {device}):
        sentences.append(f"For another of its devices, give --device:{listed(others)}")
    raise FusetuneError(" ".join(sentences))
