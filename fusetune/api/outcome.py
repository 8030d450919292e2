"""Tune a spec. `ft.run` returns the outcome as a `SpecRun`, and `tune run` prints it."""

from __future__ import annotations

import importlib
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusetune.devices.requirements import require
from fusetune.errors import FusetuneError, InputError, Status, say
from fusetune.results.failures import commonest_failure
from fusetune.results.history import History
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.spec.document import Document
from fusetune.spec.plan import Plan, names_a_model, read_plan
from fusetune.tuning.job import Job
from fusetune.tuning.progress import Progress
from fusetune.tuning.run import tune_jobs
from fusetune.tuning.session import Settings, open_session
from fusetune.tuning.summary import render, summarise
from fusetune.tuning.tasks import Task


@dataclass
class Outcome:
    """The result of tuning a spec: each job's history, and whatever ended the run early."""

    plan: Plan
    searches: list[tuple[Job, History]] = field(default_factory=list)
    tasks: dict[str, Task] = field(default_factory=dict)  # by the workload's name
    cut_short_by: KeyboardInterrupt | FusetuneError | None = None

    def summaries(self) -> list[dict[str, Any]]:
        """Return each workload's summary, as `tune run --json` prints it."""
        return [summarise(job, history, bool(self.cut_short_by)) for job, history in self.searches]

    def tables(self) -> str:
        """Return the summaries as the text that `tune run` prints."""
        tables = []
        for (job, _), summary in zip(self.searches, self.summaries(), strict=True):
            no_baseline = job.setup.workload.why_no_baseline(job.setup.target, bool(job.remote))
            tables.append(render(summary, no_baseline))
        return "\n".join(tables)

    def failures(self) -> list[str]:
        """Return a message for each workload that has no correct candidate."""
        messages = []
        for job, history in self.searches:
            if not history.winner():
                cause, tolerance = commonest_failure(history), job.identity.tolerance
                if tolerance and Status.WRONG in history.failures():
                    cause += f"\nThe check's limit is workload.tolerance, {tolerance:g}."
                cause = job.beyond_limit(history) or cause
                messages.append(f"No correct candidate for {job.title}. {cause}")
        return messages


def tune_spec(
    spec: Document,
    trials: int | None,
    kind: str | None,
    results: Path | None,
    more_trials: int | None,
    retry_failed: bool,
    note: Mapping[str, str],
    fork_server: ForkServer | None = None,
) -> Outcome:
    """Tune a spec. An interrupt or a fault of the machine ends the run, and is in its outcome."""
    start = time.monotonic()
    is_model = names_a_model(spec)
    with ExitStack() as stack:
        try:
            if is_model:
                say("importing: the model, and the answers to check it against")
            fork_server = fork_server or stack.enter_context(closing(ForkServer()))
            plan = read_plan(
                spec, kind=kind, trials=trials, results=results, fork_server=fork_server
            )
        except KeyboardInterrupt:
            if is_model:
                say("This run has timed nothing yet, so it leaves no model to export.")
            raise
        require(plan.target, to_run=not plan.jobs[0].remote)
        say(f"device: {plan.device_line}")
        if trials and trials * len(plan.jobs) > plan.total_trials:
            say(f"warning: search.total_trials holds the run to {plan.total_trials} trials in all.")
        outcome, jobs = Outcome(plan), plan.jobs
        settings = Settings(plan.results, plan.search, retry_failed, more_trials)
        note = {**note, str(spec.path or "spec.json"): plan.text}
        try:
            # The sampler takes seconds to import, so do that while the fork server starts.
            importlib.import_module("fusetune.search.study")
            spent_s = time.monotonic() - start if is_model else 0
            with open_session(settings, note, jobs[0].site) as session:
                tasks = [job.task(session, fork_server) for job in jobs]
                outcome.searches = [(j, t.history) for j, t in zip(jobs, tasks, strict=True)]
                outcome.tasks = {task.identity.workload: task for task in tasks}
                budget = Budget(
                    plan.trials, time.monotonic() + plan.seconds - spent_s, plan.patience
                )
                tune_jobs(jobs, tasks, session, fork_server, budget, Progress, plan.total_trials)
        except KeyboardInterrupt as interrupt:
            outcome.cut_short_by = interrupt
        except FusetuneError as error:
            if isinstance(error, InputError) or not outcome.searches:
                raise
            outcome.cut_short_by = error
    begun = [(job, history) for job, history in outcome.searches if history.trials]
    outcome.searches = begun or outcome.searches[:1]
    for summary in outcome.summaries():
        for warning in summary["warnings"]:
            say(f"warning: {warning}")
    return outcome
