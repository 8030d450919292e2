"""Spend a budget on one space, then confirm the finalists."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import Runner
from fusetune.search.pipeline import Pipeline
from fusetune.spaces.space import Config

_FINALISTS = 7

# Stores measurements, and adds them to the history.
Record = Callable[[Sequence[Measurement]], None]


@dataclass(frozen=True)
class Budget:
    """The limits of a search, which ends at the first that it reaches.

    `trials` counts stored trials too. `deadline` is on the clock of `time.monotonic`. `patience` is
    a number of trials with no progress. `called_off` tells whether the caller has asked to stop.
    """

    trials: float = math.inf
    deadline: float = math.inf
    patience: float = math.inf
    called_off: Callable[[], bool] = lambda: False
    cutoff: float = math.inf
    """When the search ends even if it has no trial yet, as that of a model's kernel may."""

    def trials_left(self, history: History) -> float:
        """Return how many more trials may be stored. It is 0 or less once the budget is spent."""
        if time.monotonic() >= self.deadline or self.called_off():
            return 0
        stale = self.patience < math.inf and history.stale_trials() >= self.patience
        done = len(history.trials)
        return max(done if stale else self.trials, history.least_trials) - done


class Proposer(Protocol):
    """What the search loop needs of a sampler."""

    def ask(self, count: int) -> list[Config]:
        """Return up to `count` new configs, or none when there are no more."""

    def tell(self, config: Config, cost: float | None) -> None: ...

    def expected_gain(self) -> float:
        """Return the next trial's expected improvement, as a share of the best speed."""

    def predicted_cost(self, config: Config) -> float | None:
        """Return the cost that the model predicted when it chose this config, if it did."""


class NoProposals:
    """The proposer for a search that measures only the configs that are waiting."""

    def ask(self, count: int) -> list[Config]:
        return []

    def tell(self, config: Config, cost: float | None) -> None:
        pass

    def expected_gain(self) -> float:
        return 0

    def predicted_cost(self, config: Config) -> float | None:
        return None


def search(
    runner: Runner, history: History, record: Record, budget: Budget, proposer: Proposer
) -> None:
    """Propose and rank, build, check, time and store, until the budget or the space is spent."""
    pipeline, proposals = Pipeline(runner, history), _Proposals(proposer, history)

    def trials_left() -> float:
        left = budget.trials_left(history)
        # Earlier runs may have spent the budget on configs that the spec now rules out.
        return left if history.eligible() or time.monotonic() >= budget.cutoff else max(left, 1)

    def store_finished() -> None:
        for config, row in pipeline.finished():
            record([proposals.annotated(config, row)])
            proposer.tell(config, history.cost(history.trials[-1]))

    try:
        while trials_left() > 0 or pipeline.is_measuring:
            while configs := proposals.best(pipeline.room(trials_left())):
                pipeline.build(configs)
            if pipeline.is_empty:
                break  # every valid config has been tried
            pipeline.measure_next(trials_left())
            store_finished()
            pipeline.withdraw_beyond(trials_left())
    finally:
        pipeline.stop()
        store_finished()


class _Proposals:
    """The configs to try: those that the history has waiting, and then the proposer's."""

    def __init__(self, proposer: Proposer, history: History) -> None:
        self._proposer, self._history, self._were_waiting = proposer, history, [*history.waiting]
        self._spent_s = 0.0  # since the last trial was stored

    def best(self, count: int) -> list[Config]:
        """Return up to `count` configs, the best ranked first."""
        history, start = self._history, time.monotonic()
        configs, history.waiting = history.waiting[:count], history.waiting[count:]
        while count and not configs and (asked := self._proposer.ask(count)):
            configs = [config for config in asked if config not in self._were_waiting]
        self._spent_s += time.monotonic() - start
        return configs

    def annotated(self, config: Config, row: Measurement) -> Measurement:
        """Return the row with the time spent on proposing, and the predicted time, filled in."""
        spent_ms, self._spent_s = self._spent_s * 1e3, 0.0
        return replace(row, propose_ms=spent_ms, predicted_ms=self._proposer.predicted_cost(config))


def confirm(
    runner: Runner,
    history: History,
    record: Record,
    seconds: float,
    choose: Callable[[History], Sequence[Config]] | None = None,
) -> None:
    """Time the finalists afresh, beside the baseline, and record the results.

    The least of many noisy times is biased low, so the search's own times can't name the winner.
    `choose` may give other configs to time in the finalists' place.
    """
    while contenders := finalists_of(history):
        configs = choose(history) if choose else [*map(history.whole_config, contenders)]
        finalists = [build.result() for build in [*map(runner.build, configs)]]
        outcome = runner.compare(finalists, seconds)
        record(outcome)
        if history.sound(
            row for row in outcome if row.role == Role.CONFIRM and history.may_win(row)
        ):
            return
        if finalists_of(history) == contenders:  # or else they failed, and the next best follow
            if not choose:
                return
            choose = None  # it chose variants of the stored configs, which have yet to be checked


def finalists_of(history: History) -> list[Measurement]:
    """Return the rows to confirm: earlier winners, the fastest trials and the first correct one."""
    ranked = history.ranked()
    # The first guess and earlier winners always take part, in case others only had lucky timings.
    first = min(ranked, key=lambda row: row.created_at, default=None)
    finalists = {row.program: row for row in [*ranked[:_FINALISTS], first] if row}
    earlier_winners = history.earlier_winners()
    taken = {row.program for row in earlier_winners}
    return [*earlier_winners, *(row for row in finalists.values() if row.program not in taken)]
