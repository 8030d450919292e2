"""Check and time built candidates on one device, and attribute each failure to its kernel."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from fusetune.arrays import Array
from fusetune.devices.library import Library
from fusetune.errors import CandidateError, FusetuneError, Status
from fusetune.results.goal import TIME
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import Candidate, Setup
from fusetune.runners.timing import Race, race, sample_size, summarise, take_turns, with_measure_ms
from fusetune.runners.workers import Worker, WorkerCrash, WorkerError, WorkerLost, WorkerTimeout
from fusetune.spaces.space import config_json

_TRIAL_S, _TRIAL_ROUNDS = 0.25, 4
CONFIRM_ROUNDS, _PROFILE_ROUNDS = 15, 6
# Below this, a first call's page faults and lazy loading may be most of its time.
_FIRST_CALL_MS = 20
PREPARE_LIMIT_S = 3600
# Loading a baseline may read a library of hundreds of megabytes, and times its algorithms.
_BASELINE_LOAD_S, _BASELINE_LOAD_CALLS = 60, 4
# A worker is replaced after this many calls, so that what kernels leak can't pile up.
_CALLS_PER_WORKER = 20_000


class _KernelFailed(Exception):
    """A failure, and which of the kernels being measured caused it."""

    def __init__(self, kernel: Library | None, failure: CandidateError) -> None:
        self.kernel, self.failure = kernel, failure


class HarnessWorker(Worker):
    """A worker that holds a `Harness`."""

    def prepare(self, setup: Setup) -> None:
        self.call("fusetune.runners.harness:prepare", setup, limit_s=PREPARE_LIMIT_S)

    def use(self, method: str, *arguments: Any, limit_s: float) -> Any:
        return self.call("fusetune.runners.harness:use", method, *arguments, limit_s=limit_s)


class Measurer:
    """Checks and times candidates on one device, through a worker that holds the harness.

    As in the harness, a kernel of None stands for the baseline.
    """

    def __init__(self, worker: HarnessWorker, setup: Setup, limit_s: float) -> None:
        self._worker, self._setup, self._limit_s = worker, setup, limit_s
        self._prepared = False
        self._sample_sizes: dict[Library | None, tuple[int, bool]] = {}  # of loaded kernels
        self._failed_references: set[Library | None] = set()

    def close(self) -> None:
        self._worker.close()

    def measure(
        self,
        candidate: Candidate,
        reference: Candidate | None = None,
        best: Measurement | None = None,
    ) -> Measurement:
        """Check a candidate, then time it interleaved with the `reference` trial's candidate."""
        return with_measure_ms(partial(self._trial, candidate, reference, best))

    def _trial(
        self, candidate: Candidate, reference: Candidate | None, best: Measurement | None
    ) -> Measurement:
        if not isinstance(kernel := candidate.outcome, Library):
            return build_failure_row(candidate)
        others = [
            each.outcome for each in [reference] if each and isinstance(each.outcome, Library)
        ]
        others = [each for each in others if each not in self._failed_references]

        def race_state(times_ms: Array) -> Race:
            if not others:
                return Race.OPEN
            best_ratio = best.relative_time if best and best.yardstick == others[0].digest else None
            return race(times_ms[:, 0] / times_ms[:, 1] / (best_ratio or 1))

        try:
            times_ms, contention = self._time(
                [kernel, *others], [kernel], _TRIAL_S, _TRIAL_ROUNDS, race_state
            )
            errors = self._errors(kernel)
        except _KernelFailed as failed:
            if failed.kernel == kernel:
                return _row(candidate, Role.SEARCH).failed_with(failed.failure)
            alone = self.measure(candidate)
            if alone.ok:  # so the reference failed by itself, and isn't used again
                self._failed_references.add(failed.kernel)
            return alone
        timing = asdict(summarise(times_ms[:, :1])[0])
        row = _with(errors, replace(_row(candidate, Role.SEARCH), **timing, contention=contention))
        if not others:
            return row
        ratio = float(np.median(times_ms[:, 0] / times_ms[:, 1]))
        return replace(row, yardstick=others[0].digest, relative_time=ratio)

    def check(self, candidate: Candidate) -> list[CandidateError]:
        """Check a candidate without timing it, and return its failure if it has one."""
        if not isinstance(kernel := candidate.outcome, Library):
            return [kernel] if kernel else []

        def attempt() -> None:
            self._call("load", kernel, kernel)
            self._call("check", kernel, kernel)
            self._call("unload", kernel, kernel)
            self._sample_sizes.pop(kernel, None)

        try:
            self._with_retry(attempt)
        except _KernelFailed as failed:
            return [failed.failure]
        return []

    def compare(self, finalists: Sequence[Candidate], seconds: float) -> list[Measurement]:
        """Check the finalists on new inputs, then time them and the baseline interleaved.

        A kernel that fails gets a failed row, and the timing starts again without it.
        """
        self._worker.stop()
        self._setup = replace(self._setup, seed=self._setup.seed + 1)
        failures = []
        rows: dict[Library | None, Measurement] = {}
        for finalist in finalists:
            if isinstance(finalist.outcome, Library):
                rows[finalist.outcome] = _row(finalist, Role.CONFIRM)
            elif finalist.outcome:
                failures.append(_row(finalist, Role.CONFIRM).failed_with(finalist.outcome))
        try:
            if description := self._with_retry(lambda: self._call("load", None, None)):
                rows[None] = Measurement(config_json(description), Role.BASELINE)
        except _KernelFailed as failed:
            failures.append(Measurement("{}", Role.BASELINE).failed_with(failed.failure))
        while any(rows):
            try:
                times_ms, contention = self._time([*rows], [*rows], seconds, CONFIRM_ROUNDS)
                errors = [*map(self._errors, rows)]
            except _KernelFailed as failed:
                failures.append(rows.pop(failed.kernel).failed_with(failed.failure))
                continue
            timed = zip(rows.values(), summarise(times_ms), strict=True)
            filled = (replace(r, **asdict(t), contention=contention) for r, t in timed)
            return [*failures, *map(_with, errors, filled)]
        return failures

    def profile(self, models: Sequence[Candidate], seconds: float) -> list[Array | CandidateError]:
        """Check the models, then time their steps interleaved.

        Each model gets its failure, or its times in ms with a row for each round.
        """
        outcomes = [each.outcome for each in models]
        found: dict[Any, Array | CandidateError] = {
            e: e for e in outcomes if isinstance(e, CandidateError)
        }

        def attempt(kernels: Sequence[Library]) -> dict[Library, Array]:
            self._keep_only(kernels, ())
            rounds: dict[Library, list[list[float]]] = {kernel: [] for kernel in kernels}

            def sample(kernel: Library) -> float:
                warm_up = self._sample_sizes[kernel][1]
                rounds[kernel].append(self._call("profile", kernel, kernel, warm_up))
                return sum(rounds[kernel][-1])

            take_turns([partial(sample, kernel) for kernel in kernels], seconds, _PROFILE_ROUNDS)
            return {kernel: np.array(times_ms) for kernel, times_ms in rounds.items()}

        while kernels := [e for e in outcomes if isinstance(e, Library) and e not in found]:
            try:
                found |= self._with_retry(partial(attempt, kernels))
            except _KernelFailed as failed:
                found[failed.kernel] = failed.failure
        return [found[each] for each in outcomes]

    def _errors(self, kernel: Library | None) -> dict[str, float]:
        """Return a loaded model's errors, if its workload limits them.

        One that isn't narrowed has passed the check as the float32 model, so its errors are 0.
        """
        if not (kernel and kernel.model and (accuracy := self._setup.workload.accuracy)):
            return {}
        errors = [
            self._call("errors", kernel, kernel, sample) if kernel.model.checks else [0.0]
            for sample in range(accuracy.samples)
        ]
        return accuracy.metrics(errors)

    def _keep_only(
        self, kernels: Sequence[Library | None], to_check: Sequence[Library | None]
    ) -> None:
        """Load `kernels` and unload all others. Those in `to_check` are checked even if loaded."""
        for stale in self._sample_sizes.keys() - set(kernels):
            self._call("unload", kernels[0], stale)
            del self._sample_sizes[stale]
        for kernel in kernels:
            if kernel in to_check or kernel not in self._sample_sizes:
                self._load_and_check(kernel)

    def _time(
        self,
        kernels: Sequence[Library | None],
        to_check: Sequence[Library | None],
        seconds: float,
        rounds: int,
        race_state: Callable[[Array], Race] = lambda _: Race.OPEN,
    ) -> tuple[Array, float | None]:
        """Check the kernels in `to_check`, time all `kernels` interleaved, and check again.

        Return the times, and the share of them that was spent waiting for a processor.
        """

        def attempt() -> tuple[Array, float | None]:
            self._keep_only(kernels, to_check)
            samplers = [
                partial(self._call, "sample", kernel, kernel, *self._sample_sizes[kernel])
                for kernel in kernels
            ]
            times_ms = take_turns(samplers, seconds, rounds, race_state)
            for kernel in to_check:  # a data race, or state kept between calls, may show only now
                self._call("check", kernel, kernel)
            return times_ms, self._call("contention", kernels[0])

        return self._with_retry(attempt)

    def _load_and_check(self, kernel: Library | None) -> None:
        """Load and check a kernel, and find how many of its calls make a sample."""
        self._call("load", kernel, kernel)
        rough_ms = self._call("check", kernel, kernel)
        # On a GPU, that was the time to load and launch the kernel, and not to run it.
        if rough_ms < _FIRST_CALL_MS or self._setup.target.kind == "cuda":
            rough_ms = self._call("sample", kernel, kernel, 1, False)
        cold = self._setup.cache == "cold"
        self._sample_sizes[kernel] = sample_size(rough_ms, cold, self._setup.graphs)

    def _with_retry(self, work: Callable[[], Any]) -> Any:
        """Run `work` on a prepared worker, and once more if that is killed from outside."""
        try:
            self.prepare()
            return work()
        except _KernelFailed as failed:
            if not isinstance(failed.__cause__, WorkerLost):
                raise
        self.prepare()
        return work()

    def prepare(self) -> None:
        """Make sure that the worker holds a harness, replacing a worker that is dead or too old."""
        if self._worker.calls > _CALLS_PER_WORKER:
            self._worker.stop()
        if self._prepared and self._worker.calls:
            return
        self._sample_sizes.clear()
        try:
            self._worker.prepare(self._setup)
            self._prepared = True
        except WorkerError as error:
            raise FusetuneError(f"Can't set up {self._setup.target.name}: {error}") from None

    def _call(self, method: str, blamed: Library | None, *arguments: Any) -> Any:
        """Call a method of the worker's harness, and attribute any failure to `blamed`."""
        limit_s = self._limit_s
        if method == "load" and blamed is None:
            limit_s = _BASELINE_LOAD_S + _BASELINE_LOAD_CALLS * limit_s
        try:
            return self._worker.use(method, *arguments, limit_s=limit_s)
        except CandidateError as error:
            raise _KernelFailed(blamed, error) from None
        except WorkerTimeout:
            raise _KernelFailed(blamed, too_slow(limit_s)) from None
        except WorkerError as error:
            status = Status.CRASH if isinstance(error, WorkerCrash) else Status.RUN_ERROR
            raise _KernelFailed(blamed, CandidateError(status, str(error))) from error


def _with(errors: dict[str, float], row: Measurement) -> Measurement:
    return replace(row, metrics=json.dumps({TIME: row.time_ms, **errors})) if errors else row


def too_slow(limit_s: float) -> CandidateError:
    message = f"the kernel took over {limit_s:g} s. runner.timeout sets the limit"
    return CandidateError(Status.TIMEOUT, message)


def build_failure_row(candidate: Candidate) -> Measurement:
    assert isinstance(candidate.outcome, CandidateError)
    return _row(candidate, Role.SEARCH).failed_with(candidate.outcome)


def _row(candidate: Candidate, role: Role) -> Measurement:
    config = config_json(candidate.config)
    return Measurement(config, role, program=candidate.program, build_ms=candidate.build_ms)
