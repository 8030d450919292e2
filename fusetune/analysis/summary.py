"""The summary of one workload on one device, and the warnings that go with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fusetune import formatting
from fusetune.analysis.limits import errors_of
from fusetune.errors import Status
from fusetune.operators.registry import workload_named
from fusetune.results.goal import TIME
from fusetune.results.history import History
from fusetune.results.record import GRAPH, Measurement, Role
from fusetune.spaces.space import Config, readable_config

_BUSY = 0.1  # a timing is busy if it spent more than this share waiting for a processor
_BUSY_TRIALS = 0.25  # warn if more than this share of a run's trials were busy
_ENOUGH_TRIALS = 32
_SLOWED = 1.5  # a confirmed time above this multiple of its trial's time is more than noise


@dataclass(frozen=True)
class WorkloadSummary:
    """The winner, baseline and trial counts of one workload on one device.

    `baseline` was timed in the winner's run. A greater `recency` means a later measurement.
    """

    workload: str
    device: str
    timing: str
    tvm_version: str
    trials: int
    failures: Counter[str]
    family: str | None
    winner: Measurement | None
    baseline: Measurement | None
    run_id: str = ""  # the last run that measured it
    recency: int = 0
    part_of: str | None = None  # the model that it was tuned for

    @property
    def confirmed(self) -> bool:
        return self.winner is not None and self.winner.role == Role.CONFIRM

    @property
    def config(self) -> Config:
        """The winner's config with `family` first, or an empty one if there is no winner."""
        stored = readable_config(self.winner.config) if self.winner else {}
        return {"family": None, **stored} if "family" in stored else stored

    @property
    def errors(self) -> dict[str, float]:
        """The winner's errors and their limit, if it is a model that has `max_error`."""
        return errors_of(self.winner.metrics) if self.winner and self.family == GRAPH else {}

    @property
    def faults(self) -> Counter[str]:
        """The failures, less a model's trials that were only beyond its limit on error."""
        normal = Status.OUT_OF_BOUNDS if self.workload.startswith(f"{GRAPH} ") else None
        return Counter({status: n for status, n in self.failures.items() if status != normal})

    @property
    def other_numbers(self) -> str:
        """What the winner's `measure` gave beside its time, as text."""
        stored = self.winner.metrics if self.winner and not self.errors else None
        numbers = readable_config(stored or "{}")
        return ", ".join(f"{k} {formatting.show(v)}" for k, v in numbers.items() if k != TIME)

    @property
    def library(self) -> str:
        """The name of the baseline's library."""
        about = readable_config(self.baseline.config) if self.baseline else {}
        return str(about.get("library", "baseline"))

    @property
    def speedup(self) -> float | None:
        if self.winner and self.winner.time_ms and self.baseline and self.baseline.time_ms:
            return self.baseline.time_ms / self.winner.time_ms
        return None

    def gflops(self, row: Measurement) -> float | None:
        workload = workload_named(self.workload)
        return (
            workload.flops / row.time_ms / 1e6
            if workload and workload.flops and row.time_ms
            else None
        )

    def summary(self) -> dict[str, Any]:
        """Return this workload's entry in the JSON of `tune run` and `tune best`."""
        best = baseline = None
        if self.winner:
            best = {"config": self.config, "confirmed": self.confirmed, **self._speed(self.winner)}
            best |= {"speedup": self.speedup} if self.speedup else {}
            best |= self.errors
        if self.baseline:
            baseline = {**readable_config(self.baseline.config), "error": self.baseline.error}
            baseline |= self._speed(self.baseline) if self.baseline.time_ms else {}
        return {
            "workload": self.workload,
            "device": self.device,
            "timing": self.timing,
            "tvm_version": self.tvm_version,
            "run_id": self.winner.run_id if self.winner else self.run_id or None,
            "family": self.family,
            "part_of": self.part_of,
            "trials": self.trials,
            "failures": dict(self.failures),
            "best": best,
            "baseline": baseline,
        }

    def _speed(self, row: Measurement) -> dict[str, Any]:
        return {
            "time_ms": row.time_ms,
            "spread_ms": row.spread_ms,
            "samples": row.samples,
            "gflops": self.gflops(row),
        }


def busy_warning(winner: Measurement, trials: Iterable[Measurement]) -> str | None:
    """Return a warning if other programs seem to have disturbed the winner's run."""
    remedy = "Run it again when the machine is quiet."
    if (winner.contention or 0) > _BUSY:
        return (
            f"The machine was busy: the winner waited for a processor for {winner.contention:.0%} "
            f"of the time that it was measured, so its time and speed may be far off. {remedy}"
        )
    own = [row for row in trials if row.run_id == winner.run_id and row.time_ms]
    for row in own:
        if row.program == winner.program and (winner.time_ms or 0) > _SLOWED * (row.time_ms or 0):
            return (
                f"The machine was busy or slowed: the winner took {row.time_ms:.4g} ms in the "
                f"search, and {winner.time_ms:.4g} ms when it was confirmed. {remedy}"
            )
    if (busy := sum((row.contention or 0) > _BUSY for row in own)) > _BUSY_TRIALS * len(own):
        return (
            f"The machine was busy during {busy} of {len(own)} trials, though not when the winner "
            "was measured. The search may have passed over a faster config."
        )
    return None


def narrowed_warning(history: History, remedy: str) -> str | None:
    """Return a warning if most of the budget went on configs that the space no longer holds."""
    inside, trials = len(history.eligible()), len(history.trials)
    if history.least_trials or not 0 < inside < min(history.space.size, trials / 2, _ENOUGH_TRIALS):
        return None
    return (
        f"Only {formatting.counted(inside, 'config')} of this space "
        f"{'has' if inside == 1 else 'have'} been measured. "
        f"The other {formatting.counted(trials - inside, 'stored trial')} lie outside it, "
        f"and count against the budget. To search it, give {remedy}."
    )


def shortfall_warnings(history: History, winner: Measurement | None) -> list[str]:
    """Return warnings of requested trials that never ran, and of a confirmation that failed."""
    found = []
    if missing := max(0, history.least_trials - len(history.trials)):
        trials = formatting.counted(missing, "trial")
        found.append(f"The time or the space ran out, with {trials} still to go.")
    last = next((row for row in reversed(history.rows) if row.role == Role.CONFIRM), None)
    if winner and last and not last.ok and last.run_id != winner.run_id:
        found.append(f"The winner's time is an earlier run's. Confirming it failed: {last.error}.")
    return found


def explain(rows: Iterable[Measurement], winner: Measurement) -> dict[str, Any]:
    """Collect a model's rivals, decisions, kernels and block from the rows of its winner's run.

    A speedup of None wasn't measured.
    """
    own = [(row, readable_config(row.config)) for row in rows if row.run_id == winner.run_id]
    decisions = [
        {**about, "speedup": row.relative_time, "time_ms": row.time_ms}
        for row, about in own
        if row.role == Role.DECISION
    ]
    kernels = [{**about, "time_ms": r.time_ms} for r, about in own if r.role == Role.KERNEL]
    block = [
        {**call, "kernel": each["kernel"]} for each in kernels for call in each.pop("block", ())
    ]
    return {
        "rivals": [each for each in decisions if "knob" not in each],
        "decisions": sorted((each for each in decisions if "knob" in each), key=_decision_order),
        "kernels": kernels,
        "block": sorted(block, key=lambda call: call["place"]),
    }


def _decision_order(decision: dict[str, Any]) -> tuple[bool, float]:
    """Return a sort key that puts `combine.` decisions first, then the largest effects."""
    return not decision["knob"].startswith("combine."), -abs((decision["speedup"] or 1) - 1)
