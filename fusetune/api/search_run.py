"""`fusetune.Run` and `fusetune.Trial`: what a search has found."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusetune.errors import FusetuneError, InputError
from fusetune.results.failures import commonest_failure
from fusetune.results.goal import TIME, metrics_of
from fusetune.results.record import Measurement
from fusetune.runners.workers import ForkServer
from fusetune.search.study import StudySearch
from fusetune.spaces.space import parse_config
from fusetune.tuning.custom.tables import frame_of
from fusetune.tuning.export import export
from fusetune.tuning.job import Job
from fusetune.tuning.tasks import Task


@dataclass(frozen=True)
class Trial:
    """One measured config, with its time or the cause of its failure.

    Args:
        config: The value of each knob.
        time_ms: The measured time, or None if it failed.
        status: "ok", or the kind of failure.
        error: The failure's message, if it failed.
        spread_ms: How much its samples varied, if that is known.
        samples: How many timings `time_ms` is taken from.
        metrics: Every number that `measure` returned, by its name.
    """

    config: dict[str, Any]
    time_ms: float | None
    status: str
    error: str | None
    spread_ms: float | None
    samples: int
    metrics: dict[str, float] = field(default_factory=dict)


class Run:
    """A search so far, with the trials that it resumed from. `tune` and `Tuner` make these."""

    def __init__(self, task: Task, job: Job | None = None, has_ended: bool = False) -> None:
        self._task, self._history, self._job = task, task.history, job
        self._has_ended = has_ended
        self._trials: list[Trial] = []
        self._stopped = False

    @property
    def trials(self) -> list[Trial]:
        """The trials so far, in the order that they were measured."""
        self._trials += map(self._trial, self._history.trials[len(self._trials) :])
        return [*self._trials]

    @property
    def best(self) -> Trial | Any:  # so that a caller need not rule None out for the type checker
        """The best trial, or None until one has succeeded. If confirmed, its time is fresh."""
        winner = self._history.best_so_far()
        return self._trial(winner) if winner else None

    @property
    def study(self) -> Any:
        """The Optuna study that was asked for each trial. Its best trial is this run's `best`."""
        search = self._task.proposer
        assert isinstance(search, StudySearch)
        if self._has_ended:
            search.finish()
        return search.study

    def stop(self) -> None:
        """End the search after the current trial. A callback may call this."""
        self._stopped = True

    def to_frame(self) -> Any:
        """Return a pandas DataFrame of the trials, with a column for each knob."""
        return frame_of(self.trials)

    def export(self, folder: str | os.PathLike[str], *, name: str | None = None) -> None:
        """Build a template's winner again, check it, and write it for `fusetune.load`.

        `name` starts the C library's symbols. By default it is the folder's.
        """
        if self._job is None:
            raise InputError("Only a Template has a kernel to export. This run's is best.config.")
        if (winner := self._history.best_so_far()) is None:
            raise FusetuneError(f"There is nothing to export. {commonest_failure(self._history)}")
        with closing(ForkServer()) as fork_server:
            export([(self._job, winner)], fork_server, Path(folder), library=name)

    def _trial(self, row: Measurement) -> Trial:
        stored = parse_config(row.config)
        config = dict(self._history.space.adopt(stored) or stored)
        outcome = row.time_ms, str(row.status), row.error, row.spread_ms, row.samples
        return Trial(config, *outcome, metrics_of(row))

    def __repr__(self) -> str:
        best, failed = self.best, self._history.failures().total()
        found, objective = "no best", self._history.goal.objective
        if best:
            unit = "ms" if objective == TIME else objective
            found = f"best {best.metrics[objective]:.4g} {unit} with {best.config}"
        return f"<Run of {len(self._history.trials)} trials, {failed} failed, {found}>"
