"""Search for the fastest precisions whose error stays within the limit.

Each precision is first tried everywhere. If the fastest mix is then too far off, each group's own
error is probed, and mixes are tried along the front of time against error. The held-out samples
play no part, except that a mix which fails on them is ruled out.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from fusetune.errors import CandidateError, say
from fusetune.results.goal import metrics_of
from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import KernelRunner
from fusetune.search.loop import Record
from fusetune.spaces.space import Config, config_json
from fusetune.tuning.models.front import Option, Point, pareto_front
from fusetune.tuning.models.job import ModelJob
from fusetune.tuning.models.pacing import Pace
from fusetune.workloads.accuracy import ERROR
from fusetune.workloads.graph.precisions import precisions_of

Choice = tuple[str, str]  # a knob and a precision

MIXES = 6  # the most that are tried along the front
_AIM = 0.9  # of the limit, which leaves room for inputs that differ from the samples
_BACKING_OFF = 0.85  # the aim is multiplied by this after a mix fails on held-out samples alone
# A precision's groups are probed if its error everywhere lies between these multiples of the limit.
_WORTH_PROBING = (0.5, 30)
_MOST_PROBES, _PROFILE_S = 64, 1.5
# The shares of the time left for searching by which the probes, and the whole stage, must end.
_PROBES_SHARE, _STAGE_SHARE = 0.3, 0.45


class PrecisionSearch:
    """`try_config` measures a config as a trial. It is called while `has_trials_left`."""

    def __init__(
        self,
        job: ModelJob,
        runner: KernelRunner,
        history: History,
        record: Record,
        try_config: Callable[[Config], None],
    ) -> None:
        self._job, self._runner, self._history = job, runner, history
        self._record, self._try_config, self._start = record, try_config, job.space.default
        knobs = (k for k in job.space.knobs if k.name in precisions_of(self._start))
        self._choices = {knob.name: knob.choices for knob in knobs if knob.choices[1:]}
        self._uniform = {
            precision: {
                **self._start,
                **{k: precision for k, c in self._choices.items() if precision in c},
            }
            for precision in dict.fromkeys(
                each for own in self._choices.values() for each in own[1:]
            )
        }
        accuracy = job.decisions.model.accuracy
        self._limit = accuracy.max_error if accuracy else 0

    @property
    def first_trials(self) -> int:
        """The trials that it takes to try each precision, or 0 if there is nothing to search."""
        return len(self._uniform)

    def run(self, pace: Pace, has_trials_left: Callable[[], bool]) -> None:
        probes_end, end = pace.after(_PROBES_SHARE), pace.after(_STAGE_SHARE)
        for precision, config in self._uniform.items():
            if not self._trial_of(config):
                if pace.is_out_of_time or not has_trials_left():
                    return
                say(f"narrowing: the whole model to {precision}")
                self._try_config(config)
        errors = {
            p: e for p, config in self._uniform.items() if (e := self._error(config)) is not None
        }
        errors = {
            p: error for p, error in errors.items() if error <= _WORTH_PROBING[1] * self._limit
        }
        if not errors or time.monotonic() > end or not has_trials_left():
            return
        if not (times_ms := self._times_ms(errors)):
            return
        front = self._front(times_ms, errors)
        if front[-1].squared_error > self._limit**2:
            doubtful = [p for p, error in errors.items() if error > _WORTH_PROBING[0] * self._limit]
            self._probe((c for c in times_ms if c[1] in doubtful), times_ms, probes_end)
            front = self._front(times_ms, errors)
        self._walk(front, lambda: has_trials_left() and not pace.is_out_of_time, end)

    def _trial_of(self, config: Config) -> Measurement | None:
        """Return the last trial in a config's precisions."""
        wanted, history = precisions_of(config), self._history
        rows = (
            row
            for row in history.trials[::-1]
            if precisions_of(history.config(row) or {}) == wanted
        )
        return next(rows, None)

    def _error(self, config: Config) -> float | None:
        row = self._trial_of(config)
        return metrics_of(row).get(ERROR) if row else None

    def _times_ms(self, precisions: Iterable[str]) -> dict[Choice, float]:
        """Return each group's time in each precision, from the whole model in each, timed in turn.

        A change in the other kernels' time, as from conversions, is shared out among the groups.
        """
        configs = [self._start, *(self._uniform[each] for each in precisions)]
        candidates = [self._runner.build(config).result() for config in configs]
        found, first_rest_ms = dict[Choice, float](), 0.0
        for config, rounds in zip(
            configs, self._runner.profile(candidates, _PROFILE_S), strict=True
        ):
            if isinstance(rounds, CandidateError):
                return {}
            spent_ms = dict.fromkeys(["", *self._choices], 0.0)
            knobs = self._job.decisions.precision_knobs(config)
            for knob, time_ms in zip(knobs, np.median(rounds, axis=0).tolist(), strict=True):
                spent_ms[knob if knob in self._choices else ""] += time_ms
            rest_ms = spent_ms.pop("")
            first_rest_ms = first_rest_ms if found else rest_ms
            changed = {k: ms for k, ms in spent_ms.items() if (k, config[k]) not in found}
            factor = max(0.5, 1 + (rest_ms - first_rest_ms) / (sum(changed.values()) or math.inf))
            found |= {(knob, config[knob]): ms * factor for knob, ms in changed.items()}
        return found

    def _probed(self) -> dict[Choice, float]:
        """Return the error of each group that has been narrowed alone."""
        rows = {row.config: row for row in self._history.rows if row.role == Role.PROBE}
        every = ((knob, each) for knob, own in self._choices.items() for each in own)
        found = ((choice, rows.get(_about(choice))) for choice in every)
        return {choice: metrics_of(row).get(ERROR, math.inf) for choice, row in found if row}

    def _probe(self, choices: Iterable[Choice], times_ms: dict[Choice, float], end: float) -> None:
        """Measure the error of each choice alone. Those that save the most time come first."""
        known = self._probed()
        saved_ms = {c: times_ms[c[0], self._start[c[0]]] - times_ms[c] for c in choices}
        wanted = sorted((c for c, ms in saved_ms.items() if ms > 0), key=lambda c: -saved_ms[c])
        if wanted := [choice for choice in wanted[:_MOST_PROBES] if choice not in known]:
            say("probing: the error of each group of kernels")
        for knob, precision in wanted:
            if time.monotonic() > end:
                return
            row = self._runner.measure(
                self._runner.build({**self._start, knob: precision}).result()
            )
            self._record([replace(row, role=Role.PROBE, config=_about((knob, precision)))])

    def _front(self, times_ms: dict[Choice, float], errors: dict[str, float]) -> list[Point]:
        """Return the front. What no probe explains of a precision's error is shared out evenly."""
        start = (self._error(self._start) or 0) ** 2  # above 0 if a pin narrows some groups
        squares = {choice: max(0, error**2 - start) for choice, error in self._probed().items()}
        sizes = Counter(self._job.decisions.outline.groups.knobs.values())
        for precision, error in errors.items():
            own = [(k, p) for k, p in times_ms if p == precision and p != self._start[k]]
            whole, unknown = max(0, error**2 - start), [c for c in own if c not in squares]
            left = whole - sum(squares.get(choice, 0) for choice in own)
            even = whole / sum(sizes[knob] for knob, _ in own)
            each = max(left / (sum(sizes[knob] for knob, _ in unknown) or 1), even / 4)
            squares |= {choice: each * sizes[choice[0]] for choice in unknown}
        options = {
            knob: [
                Option(p, times_ms[knob, p], squares.get((knob, p), 0))
                for p in own
                if (knob, p) in times_ms
            ]
            for knob, own in self._choices.items()
        }
        return [p._replace(squared_error=p.squared_error + start) for p in pareto_front(options)]

    def _walk(self, front: list[Point], may_try: Callable[[], bool], end: float) -> None:
        """Try the fastest point that should pass, correct the predictions by it, and repeat."""
        passed, failed, correction, aim = 0, len(front), 1.0, _AIM * self._limit
        for _ in range(MIXES):
            predicted = {n: math.sqrt(front[n].squared_error) for n in range(passed + 1, failed)}
            hopeful = [n for n, error in predicted.items() if error * correction <= aim]
            if predicted.get(len(front) - 1, math.inf) * correction <= self._limit:
                hopeful.append(len(front) - 1)  # there is nothing faster to leave room for
            if not hopeful or (passed and time.monotonic() > end):
                return
            place = hopeful[-1]
            config = {
                **self._start,
                **dict(zip(self._choices, front[place].precisions, strict=True)),
            }
            if not self._trial_of(config) and may_try():
                self._try_config(config)
            if not (row := self._trial_of(config)):
                return
            error = metrics_of(row).get(ERROR, 0)
            correction = error / predicted[place] if error and predicted[place] else correction
            passed, failed = (place, failed) if row.ok else (passed, place)
            if not row.ok and error <= self._limit:
                aim = _BACKING_OFF * min(aim, error or aim)


def _about(choice: Choice) -> str:
    return config_json({"knob": choice[0], "value": choice[1]})
