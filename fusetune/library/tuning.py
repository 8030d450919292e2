"""`fusetune.tune`."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusetune import tuning
from fusetune.custom.rows import read_priors
from fusetune.custom.space import Space, inner_of
from fusetune.custom.template import Template
from fusetune.durations import parse_seconds
from fusetune.errors import InputError
from fusetune.library.run import Run, Trial
from fusetune.library.settings import Folder, measured_by_caller, whole, writable
from fusetune.requirements import require
from fusetune.results.store import Store, open_store
from fusetune.runners.function import FunctionRunner
from fusetune.runners.workers import Nursery
from fusetune.search.loop import Budget
from fusetune.search.resuming import resume
from fusetune.search.sampler import nothing_valid
from fusetune.spec.plan import DEFAULT_TRIALS
from fusetune.spec.templates import job_in_python

Callback = Callable[[Run, Trial], object]


def tune(
    space: Space | Template,
    measure: Callable[[dict[str, Any]], float | None] | None = None,
    *,
    trials: int | None = None,
    time_budget: float | str | None = None,
    patience: int | None = None,
    seed: int = 0,
    prior: Any = None,
    callbacks: Iterable[Callback] | Callback = (),
    results: Folder = None,
    repeats: int = 1,
    name: str | None = None,
    device: str | None = None,
    target: str | Mapping[str, Any] | None = None,
    runner: Mapping[str, Any] | None = None,
) -> Run:
    """Find the fastest config of a Space, by `measure(config) -> ms`, or of a Template.

    `repeats`, `name` and `device` go with `measure`. `target` and `runner` go with a Template, and
    take a spec's keys. docs/library.md describes each argument.
    """
    seconds = _seconds(time_budget)
    most: float = DEFAULT_TRIALS if seconds == math.inf else math.inf
    most = most if trials is None else whole("trials", trials)
    waits = math.inf if patience is None else whole("patience", patience)
    seed, repeats = whole("seed", seed, 0), whole("repeats", repeats)
    listeners = [*callbacks] if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, listeners)):
        raise InputError("Each callback must be a function of (run, trial).")

    with ExitStack() as stack:
        if isinstance(space, Template):
            _refuse(
                "a Template", measure=measure, repeats=repeats > 1 or None, name=name, device=device
            )
            nursery = stack.enter_context(closing(Nursery()))
            job = job_in_python(space, target, runner, nursery)
            require(job.setup.target.kind, to_run=True)
            inner, identity = job.space, job.identity
            open_runner: Any = partial(job.runner, nursery)
        else:
            _refuse("`measure`", target=target, runner=runner)
            inner, job = inner_of(space), None
            if not callable(measure):
                raise InputError("Give measure=, a function from a config to its time in ms.")
            identity = measured_by_caller(_name_of(measure) if name is None else name, device)
            open_runner = partial(nullcontext, FunctionRunner(measure, repeats))
        priors, folder, store = read_priors(prior, inner), writable(results), None
        if folder and job:
            waiting = partial(warnings.warn, f"Waiting for another run in {folder} to finish.")
            store = stack.enter_context(open_store(folder, job.setup.target.kind, waiting))
        elif folder:
            store = stack.enter_context(closing(Store(folder)))

        task = tuning.Task(identity, *resume(inner, identity, folder, seed, priors), open_runner)
        run = Run(task.history, job)
        budget = Budget(most, time.monotonic() + seconds, waits, lambda: run._stopped)
        confirms = job is not None or repeats > 1
        tuning.tune([task], store, budget, _Callbacks(run, listeners), confirms=confirms)
    if not task.history.eligible():
        raise nothing_valid(inner)
    if run.best is None:
        warnings.warn(f"Every trial failed. {task.history.commonest_failure()}", stacklevel=2)
    return run


@dataclass(frozen=True)
class _Callbacks:
    run: Run
    callbacks: Sequence[Callback]

    def searching(self, task: tuning.Task) -> None:
        for callback in self.callbacks:
            callback(self.run, self.run._trial(task.history.trials[-1]))

    def starting(self, task: tuning.Task) -> None:
        """Callbacks hear only of trials."""

    confirming = starting


def _seconds(time_budget: float | str | None) -> float:
    try:
        return math.inf if time_budget is None else parse_seconds(time_budget)
    except ValueError as error:
        raise InputError(f"time_budget {error}") from None


def _refuse(what: str, **arguments: object) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise InputError(f"{given[0]}= doesn't go with {what}. Remove it.")


def _name_of(measure: Any) -> str:
    if isinstance(measure, partial):
        plain = [v for v in (*measure.args, *measure.keywords.values()) if isinstance(v, int | str)]
        return " ".join([_name_of(measure.func), *map(str, plain)])
    return getattr(measure, "__name__", type(measure).__name__)
