"""Put a run together. The commands, `ft.run`, `ft.tune`, `ft.Tuner` and bundles all start here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusetune.devices.target import Target
from fusetune.errors import say
from fusetune.results.failures import retry
from fusetune.results.goal import Goal
from fusetune.results.notes import RUN, Note
from fusetune.results.parts import read_current
from fusetune.results.record import Identity
from fusetune.results.store import Store, open_store
from fusetune.runners.protocol import Runner
from fusetune.search.loop import Budget
from fusetune.search.resuming import SearchOptions, resume
from fusetune.spaces.space import Space
from fusetune.tuning.tasks import Task, Watcher, tune

Watch = Callable[[Sequence[Task], Budget, float], AbstractContextManager[Watcher]]
"""Starts a watcher for these tasks, given the budget for each and the most trials for all."""


@dataclass(frozen=True)
class Settings:
    """Where a run stores its measurements, and how it uses those already stored."""

    results: Path | None
    search: SearchOptions = field(default_factory=SearchOptions)
    retry_failed: bool = False
    more_trials: int | None = None
    """Trials to add to the stored ones, in place of a budget that counts them."""
    also_stored: Sequence[Path] = ()
    """Other folders to resume from, which are only read."""


class Session:
    """One run: its store, what was stored before it, and the tasks that it makes of both."""

    def __init__(self, settings: Settings, store: Store | None, note: Mapping[str, str]) -> None:
        self.settings, self.store = settings, store
        self.stored: Any = None
        if store:
            self.stored = read_current(*settings.also_stored, store.folder)
            Note(store.folder, RUN, store.run_id).write(note)

    def task(
        self,
        space: Space,
        identity: Identity,
        open_runner: Callable[[], AbstractContextManager[Runner]],
        calls: float = 0,
        target: Target | None = None,
        goal: Goal | None = None,
    ) -> Task:
        """Resume a search from its stored trials, with the failures that are due for a retry."""
        settings = self.settings
        options = replace(settings.search, goal=goal or settings.search.goal)
        resumed = resume(space, identity, settings.results, options, target, self.stored)
        task = Task(identity, *resumed, open_runner, calls)
        retry(task.history, identity, self.store, settings.retry_failed)
        return task

    def tune(
        self,
        tasks: Sequence[Task],
        budget: Budget,
        watch: Watch,
        total_trials: float = math.inf,
        confirms: bool = True,
    ) -> None:
        """Spend the budget on the tasks. `budget.trials` is for each, `total_trials` for all."""
        if more := self.settings.more_trials:
            budget, total_trials = replace(budget, trials=0), math.inf
            for task in tasks:
                task.history.ask_for_more(more)
        with watch(tasks, budget, total_trials) as watcher:
            tune(tasks, self.store, budget, watcher, total_trials, confirms)


@contextmanager
def open_session(
    settings: Settings, note: Mapping[str, str], site: str | None = None
) -> Iterator[Session]:
    """Start a run, and merge its files as it ends.

    `note` says how it was started, for the report. Runs at one `site` take turns with its device.
    """
    with ExitStack() as stack:
        store = None
        if (folder := settings.results) and site:
            message = f"Waiting for another run in {folder} to finish with the device."
            store = stack.enter_context(open_store(folder, site, partial(say, message)))
        elif folder:
            store = stack.enter_context(closing(Store(folder)))
        yield Session(settings, store, note)
