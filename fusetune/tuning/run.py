"""Tune jobs: the workloads of a spec, or a template."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.tuning.job import Job
from fusetune.tuning.models.job import ModelJob
from fusetune.tuning.ranges.job import RangedJob
from fusetune.tuning.ranges.stages import FIRST_SHARE, extend
from fusetune.tuning.session import Session, Watch
from fusetune.tuning.sources import keep_source
from fusetune.tuning.tasks import Task


def tune_jobs(
    jobs: Sequence[Job],
    tasks: Sequence[Task],
    session: Session,
    fork_server: ForkServer,
    budget: Budget,
    watch: Watch,
    total_trials: float = math.inf,
) -> None:
    """Tune each job's task, and keep each winner's source for the report."""
    ranged = [(j, t) for j, t in zip(jobs, tasks, strict=True) if isinstance(j, RangedJob)]
    if not ranged:
        jobs[0].tune(tasks, session, fork_server, budget, watch, total_trials)
    else:
        # A model's `trials` counts those of all its kernels, as `total_trials` does.
        if isinstance(jobs[0], ModelJob):
            total_trials, budget = (
                min(budget.trials, total_trials),
                replace(budget, trials=math.inf),
            )
        share = 1 - (1 - FIRST_SHARE) * len(ranged) / len(jobs)
        first = total_trials if total_trials == math.inf else math.ceil(share * total_trials)
        jobs[0].tune(tasks, session, fork_server, _part(budget, share), watch, first)
        each = total_trials if total_trials == math.inf else (total_trials - first) / len(ranged)
        for place, pair in enumerate(ranged):
            own = _part(budget, 1 / (len(ranged) - place))
            extend(*pair, session, fork_server, own, watch, each)
    # The session still holds the device, or these builds would run beside the next run's timings.
    if folder := session.settings.results:
        for job, task in zip(jobs, tasks, strict=True):
            keep_source(job, task.history.winner(), fork_server, folder)


def _part(budget: Budget, share: float) -> Budget:
    """Return the budget with only this share of the time that it has left."""
    now = time.monotonic()
    return replace(budget, deadline=now + share * (budget.deadline - now))
