"""The task scheduler: divide one budget among several searches, by their expected gains."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from fusetune.results.history import History
from fusetune.search.loop import Budget, Proposer

_INITIAL_TRIALS = 12  # for each task, since its gain can't be estimated from fewer
_INITIAL_TRIALS_IN_A_MODEL = 6  # fewer, since a task's share of the model's time matters most
_INITIAL_SHARE = 0.5  # the most of the time budget that the initial trials may take
_TRIALS_PER_TURN = 8
_SHORTEST_TURN_S = (
    2.5  # for a kernel of a model. In less, a turn would end with its builds unmeasured
)
# A gain has a bonus for what no model foresees, and a cap. Each is divided by the trials so far.
_GAIN_BONUS, _GAIN_CAP = 0.05, 2.0


class SharedTask(Protocol):
    """What the task scheduler needs of a task."""

    @property
    def history(self) -> History: ...

    @property
    def proposer(self) -> Proposer: ...

    @property
    def calls(self) -> float:
        """How often a model calls this kernel, or 0 outside a model.

        In a model, a gain counts by the time that it saves, and not as a share of the task's own.
        """

    @property
    def share(self) -> float:
        """Its weight in the first turns: in a model, its share of the model's time."""

    @property
    def entries(self) -> Sequence[int]:
        """The places, in a spec's list of operators, of the entries that ask for this task."""


def _weights(tasks: Sequence[SharedTask]) -> list[float]:
    """Return how much a relative gain of each task counts: the time of the entries that it serves.

    An entry's shapes are alternatives, so all count alike, by the time of the slowest.
    """
    entry_ms: dict[int, float] = {}
    for task in tasks:
        if task.entries and (ranked := task.history.ranked()):
            for entry in task.entries:
                entry_ms[entry] = max(entry_ms.get(entry, 0), ranked[0].time_ms or 0)
    unknown_ms = max(entry_ms.values(), default=1)  # for an entry with no correct trial yet
    return [sum(entry_ms.get(each, unknown_ms) for each in task.entries) or 1 for task in tasks]


def share_budget(
    tasks: Sequence[SharedTask],
    budget: Budget,
    total_trials: float,
    spend: Callable[[int, Budget], None],
) -> None:
    """Give turns to the tasks with the highest expected gain, until the budget is spent.

    `spend` runs a turn, given a task's index and the turn's budget. `budget.trials` is the most for
    any one task. With a deadline, gains are compared per second, and otherwise per trial.
    """
    priority: dict[int, float] = {}

    def trials_left() -> float:
        return total_trials - sum(len(task.history.trials) for task in tasks)

    def turn(place: int, trials: float, deadline: float) -> None:
        history, start = tasks[place].history, time.monotonic()
        before, wanted = len(history.trials), min(budget.trials, len(history.trials) + trials)
        spend(place, replace(budget, trials=wanted, deadline=deadline))
        done = len(history.trials)
        exhausted = done < wanted and time.monotonic() < deadline
        if exhausted or not done or budget.trials_left(history) <= 0:
            priority.pop(place, None)
            return
        gain = min(tasks[place].proposer.expected_gain(), _GAIN_CAP / done) + _GAIN_BONUS / done
        if tasks[place].calls and (ranked := history.ranked()):
            gain *= tasks[place].calls * (ranked[0].time_ms or 0)
        timed = budget.deadline < math.inf
        priority[place] = gain / (
            (time.monotonic() - start) / max(1, done - before) if timed else 1
        )

    start = time.monotonic()
    initial = _INITIAL_TRIALS_IN_A_MODEL if tasks[0].calls else _INITIAL_TRIALS
    for place, task in enumerate(tasks):
        even = max(0, min(trials_left(), initial * len(tasks)) // (len(tasks) - place))
        deadline = start + (budget.deadline - start) * _INITIAL_SHARE * (place + 1) / len(tasks)
        if task.calls:  # an overrun is spread over the later ones, so that each gets a turn
            now, part = time.monotonic(), task.share / (sum(t.share for t in tasks[place:]) or 1)
            deadline = now + max(_SHORTEST_TURN_S, (budget.deadline - now) * _INITIAL_SHARE * part)
            deadline = min(deadline, budget.deadline) if budget.deadline < math.inf else math.inf
        turn(place, min(even, max(0, initial - len(task.history.trials))), deadline)
    while priority and trials_left() > 0 and time.monotonic() < budget.deadline:
        weights = _weights(tasks)
        worth = {place: gain * weights[place] for place, gain in priority.items()}
        turn(
            max(worth, key=worth.__getitem__), min(_TRIALS_PER_TURN, trials_left()), budget.deadline
        )
