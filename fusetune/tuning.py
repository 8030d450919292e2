"""Put a runner, a proposer, the search and the store together."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Protocol

from fusetune.results.history import History
from fusetune.results.record import Identity, Measurement
from fusetune.results.store import Store
from fusetune.runners.protocol import Runner
from fusetune.search.loop import Budget, Proposer, confirm, search

_CONFIRM_S = 8.0
_CONFIRM_SHARE = 0.15  # of a time budget, at most


class Watcher(Protocol):
    def searching(self) -> None:
        """Called after each trial."""

    def confirming(self) -> None: ...


def tune(
    runner: Runner,
    proposer: Proposer,
    store: Store,
    identity: Identity,
    history: History,
    budget: Budget,
    watcher: Watcher,
) -> None:
    """Search and confirm. Each measurement reaches the store, then `history`, as it is made."""

    def record(measurements: Sequence[Measurement]) -> None:
        history.add(store.add(identity, measurements))

    def record_trial(measurements: Sequence[Measurement]) -> None:
        record(measurements)
        watcher.searching()

    confirm_s = min(_CONFIRM_S, _CONFIRM_SHARE * max(0.0, budget.deadline - time.monotonic()))
    # Confirming also builds and checks its finalists, which takes about as long again.
    searching = Budget(budget.trials, budget.deadline - 2 * confirm_s)
    search(runner, history, record_trial, searching, proposer)
    watcher.confirming()
    confirm(runner, history, record, confirm_s)
