"""Search and confirm several tasks, which take turns with one device."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from fusetune.results.history import History
from fusetune.results.record import Identity, Measurement
from fusetune.results.store import Store
from fusetune.runners.protocol import Runner
from fusetune.search.loop import Budget, Proposer, confirm, search
from fusetune.search.task_scheduler import share_budget

CONFIRM_S = 8.0
_CONFIRM_SHARE = 0.15  # the most of a time budget that the confirmations' timings may take


@dataclass(eq=False)
class Task:
    """The search for one workload on one device.

    Its proposer starts on first use, so that it can learn from the tasks before it.
    """

    identity: Identity
    history: History
    start_proposer: Callable[[], Proposer]
    open_runner: Callable[[], AbstractContextManager[Runner]]
    calls: float = 0  # how often one run of a model calls it, or 0 outside a model
    share: float = 1  # of the model's time
    can_check: Callable[[], bool] = lambda: True  # asked before its first trial
    entries: Sequence[int] = ()  # the places of the entries that ask for it, in a list of operators

    @cached_property
    def proposer(self) -> Proposer:
        return self.start_proposer()

    @cached_property
    def is_checkable(self) -> bool:
        return self.can_check()


class Watcher(Protocol):
    """Receives a run's progress, to display it or to call the user's callbacks."""

    def starting(self, task: Task) -> None:
        """Called each time that the device turns to another task."""

    def searching(self, task: Task) -> None:
        """Called after each trial."""

    def confirming(self, task: Task) -> None: ...


class _Turns(ExitStack):
    """Gives the device to one task at a time, and keeps only that task's runner open."""

    def __init__(self, store: Store | None, watcher: Watcher) -> None:
        super().__init__()
        self._store, self._watcher = store, watcher
        self._current: tuple[Task, Runner] | None = None

    def search(self, task: Task, budget: Budget) -> None:
        def record(measurements: Sequence[Measurement]) -> None:
            self._record(task, measurements)
            self._watcher.searching(task)

        # Every task gets one trial, except a model's kernel, which can do with its first guess.
        if task.calls and (budget.trials_left(task.history) <= 0 or not task.is_checkable):
            return
        search(self._runner(task), task.history, record, budget, task.proposer)

    def confirm(self, task: Task, seconds: float) -> None:
        runner = self._runner(task)
        self._watcher.confirming(task)
        confirm(runner, task.history, partial(self._record, task), seconds)

    def _record(self, task: Task, measurements: Sequence[Measurement]) -> None:
        store = self._store
        task.history.add(store.add(task.identity, measurements) if store else measurements)

    def _runner(self, task: Task) -> Runner:
        if not self._current or self._current[0] is not task:
            self.close()
            self._watcher.starting(task)
            self._current = task, self.enter_context(task.open_runner())
        return self._current[1]


def tune(
    tasks: Sequence[Task],
    store: Store | None,
    budget: Budget,
    watcher: Watcher,
    total_trials: float = math.inf,
    confirms: bool = True,
) -> None:
    """Search each task, and confirm its finalists.

    Each measurement reaches the store, then the history, as it is made. `budget.trials` is for each
    task. The tasks share its time, and `total_trials`.
    """
    seconds = max(0.0, budget.deadline - time.monotonic())
    confirm_s = min(CONFIRM_S, _CONFIRM_SHARE * seconds / len(tasks)) if confirms else 0
    # Confirming also builds and checks its finalists, which takes about as long again.
    searching = replace(
        budget,
        trials=min(budget.trials, total_trials),
        deadline=budget.deadline - 2 * confirm_s * len(tasks),
    )
    shared = len(tasks) > 1 and min(seconds, total_trials) < math.inf
    with _Turns(store, watcher) as turns:
        if shared:
            share_budget(
                tasks, searching, total_trials, lambda n, turn: turns.search(tasks[n], turn)
            )
        for task in tasks:
            if not shared:
                turns.search(task, searching)
            if confirms and task.history.winner():
                turns.confirm(task, confirm_s)
