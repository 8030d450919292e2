"""Choose the row that each job exports: its stored winner, or the cost model's choice."""

from __future__ import annotations

from contextlib import closing

import pyarrow.compute as pc

from fusetune.analysis.selection import listed
from fusetune.errors import CandidateError, FusetuneError
from fusetune.results.history import History
from fusetune.results.parts import read_current
from fusetune.results.record import Measurement
from fusetune.results.store import read_measurements
from fusetune.runners.builder import Builder
from fusetune.runners.workers import ForkServer
from fusetune.spaces.space import config_json
from fusetune.spec.plan import Plan
from fusetune.tuning.job import Job
from fusetune.tuning.ranges.job import RangedJob
from fusetune.workloads.ranges import spelt

_MOST_BUILDS = 8


def best_ranked(job: Job, plan: Plan, fork_server: ForkServer) -> Measurement:
    """Return a row with no time, for the best-ranked config that builds."""
    ranking, cause = job.predict(read_current(plan.results), plan.search), "Each has failed before."
    with closing(Builder(fork_server, job.recipe(), job.limits.build_s, width=1)) as builder:
        for config, _ in ranking.configs[:_MOST_BUILDS]:
            built = builder.submit(config).result().outcome
            if not isinstance(built, CandidateError):
                return Measurement(config_json(config))
            cause = f"The last fails to build, with {built}"
    raise FusetuneError(f"No best-ranked config of {job.identity.workload} will do. {cause}")


def winner_if_any(job: Job, plan: Plan) -> Measurement | None:
    return job.winner(_history(job, plan))


def _history(job: Job, plan: Plan) -> History:
    return History(job.space, read_measurements(plan.results, job.identity), job.goal)


def stored_winner(job: Job, plan: Plan, remedy: str) -> Measurement:
    """Return the job's stored winner, or raise an error that says what is stored instead."""
    history = _history(job, plan)
    if winner := job.winner(history):
        return winner
    workload, device = job.setup.workload.name, plan.target.name
    stored = read_current(plan.results).filter(pc.field("workload") == workload)
    here = stored.filter(pc.field("device") == device)
    sentences = [
        f"{plan.results} has no correct candidate in this spec's space for {workload} on {device}."
    ]
    if isinstance(job, RangedJob):
        first = spelt(job.ranges.first)
        sentences.append(f"This range is tuned first at {first}, which typical or max decides.")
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
