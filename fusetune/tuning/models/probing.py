"""Measure what one change to a model is worth, from its kernels' times as the model runs.

The kernels that a change leaves alone show the machine's drift, so even 0.1% can be resolved.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusetune.arrays import Array
from fusetune.errors import CandidateError
from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import Candidate, KernelRunner
from fusetune.search.loop import Record
from fusetune.spaces.space import Config, config_json, parse_config
from fusetune.tuning.models.job import KERNELS, ModelJob
from fusetune.tuning.models.pacing import Pace
from fusetune.workloads.graph.fusion import FusedGraph
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.workload import Kernel

Change = tuple[str, Any]  # a knob, and its other value

_PROBE_S = 0.4
_MEDIAN_ERROR = 2 * 1.253  # two standard errors of a median, over those of a mean


class Ratio(NamedTuple):
    """A time over another, and half the width of its 95% interval. It is infinite for a failure."""

    value: float
    noise: float | None = None


class Prober:
    """Profiles variants of a model, to compare its decisions and its kernels' configs."""

    def __init__(
        self, job: ModelJob, runner: KernelRunner, history: History, record: Record, pace: Pace
    ) -> None:
        self._job, self._runner, self._history, self._record = job, runner, history, record
        self._pace = pace

    def ratios(
        self, config: Config, changes: Iterable[Change], deadline: float
    ) -> dict[Change, Ratio]:
        """Return, for each change that alters the kernels, the time after it over that before.

        Changes that replace the same kernels with the same others are measured once, and the result
        is stored. Those that there is no time to measure by the deadline are left out.
        """
        decisions, ratios = self._job.decisions, dict[Change, Ratio]()
        before, base, slowest_s = decisions.program(config), None, 0.0
        for knob, value in changes:
            changed, start = {**config, knob: value}, time.monotonic()
            has_time = start + (slowest_s or self._pace.probe_s) < deadline
            if not has_time and not decisions.has_run_passes(changed):
                continue
            after = decisions.program(changed)
            if _kernels(after) == _kernels(before):
                continue
            forward, reverse = _key(before, after), _key(after, before)
            if has_time and not self._known().keys() & {forward, reverse}:
                base = base or self._runner.build(config)
                candidates = [each.result() for each in (base, self._runner.build(changed))]
                self._probe({"knob": knob, "value": value}, forward, candidates)
                slowest_s = max(slowest_s, time.monotonic() - start)
            if ratio := (known := self._known()).get(forward):
                ratios[knob, value] = ratio
            elif (ratio := known.get(reverse)) and math.isfinite(ratio.value):
                ratios[knob, value] = Ratio(1 / ratio.value, ratio.noise)
        return ratios

    def _probe(self, change: Config, key: str, candidates: Sequence[Candidate]) -> None:
        """Profile the model before and after a change, and store their ratio."""
        before_ms, after_ms = self._runner.profile(candidates, _PROBE_S)
        if isinstance(before_ms, CandidateError):
            return
        if isinstance(after_ms, CandidateError):
            row = Measurement(config_json(change), Role.PROBE, program=key)
            self._record([row.failed_with(after_ms)])
            return
        before, after = (self._job.decisions.program(each.config) for each in candidates)
        ratio = _ratio(before, before_ms, after, after_ms)
        row = Measurement(config_json({**change, "noise": ratio.noise}), Role.PROBE, program=key)
        self._record([replace(row, relative_time=ratio.value, samples=len(before_ms))])

    def pick_kernels(
        self, config: Config, incumbent: dict[str, Config], ranks: int, seconds: float
    ) -> None:
        """Time each kernel's best `ranks` configs in the model, and set `job.picks` to the fastest.

        There they have their real strides, epilogue and neighbours. `incumbent` holds the kernels
        of the winner so far, which are timed together too.
        """
        job, program = self._job, self._job.decisions.program(config)
        ranked = {kernel: job.ranked(kernel)[:ranks] for kernel in job.configured(config)}
        rounds = [
            {k.name: each[min(n, len(each) - 1)] for k, each in ranked.items()}
            for n in range(ranks)
        ]
        rounds.append({k.name: c for k in ranked if (c := incumbent.get(k.name)) in ranked[k]})
        configs = {config_json(c): c for c in (job.with_kernels(config, picks) for picks in rounds)}
        if len(configs) < 2:
            return
        candidates = list(self._built(configs.values()))
        profiles = zip(candidates, self._runner.profile(candidates, seconds), strict=True)
        timed = [(each, ms) for each, ms in profiles if not isinstance(ms, CandidateError)]
        for kernel in ranked if timed else ():
            steps = [step.kernel.tuned_as == kernel for step in program.steps]
            best = int(times_in_steps([ms for _, ms in timed], steps).argmin())
            job.picks[kernel] = timed[best][0].config[KERNELS][kernel.name]

    def step_times_ms(self, config: Config, seconds: float = _PROBE_S) -> Array | None:
        """Return the times of a config's calls, with a row for each round, or None if it fails."""
        (times_ms,) = self._runner.profile([self._runner.build(config).result()], seconds)
        return None if isinstance(times_ms, CandidateError) else times_ms

    def kernel_times_ms(self, config: Config) -> dict[Kernel, float]:
        """Return the time that each tunable kernel takes in a config, over all its calls."""
        steps, times_ms = self._job.decisions.program(config).steps, self.step_times_ms(config)
        totals: dict[Kernel, float] = {}
        for step, time_ms in zip(
            steps, () if times_ms is None else np.median(times_ms, axis=0), strict=False
        ):
            if kernel := step.kernel.tuned_as:
                totals[kernel] = totals.get(kernel, 0) + float(time_ms)
        return totals

    def _known(self) -> dict[str, Ratio]:
        """Return each stored probe's ratio by its key."""
        probes = (row for row in self._history.rows if row.role == Role.PROBE)
        return {
            row.program or "": Ratio(
                row.relative_time or math.inf, parse_config(row.config).get("noise")
            )
            for row in probes
        }

    def _built(self, configs: Iterable[Config]) -> Iterator[Candidate]:
        """Build the configs, as many at once as there are builders, and yield them in order."""
        waiting = list(configs)
        while waiting:
            batch, waiting = waiting[: self._runner.builders], waiting[self._runner.builders :]
            yield from [build.result() for build in [*map(self._runner.build, batch)]]


def _kernels(program: FusedGraph) -> Counter[object]:
    return Counter(step.kernel for step in program.steps)


def _key(before: FusedGraph, after: FusedGraph) -> str:
    """Return a hash of the kernels that a change removes and adds."""
    ours, theirs = _kernels(before), _kernels(after)
    return digest_of(
        [sorted(map(digest_of, part.items())) for part in (ours - theirs, theirs - ours)]
    )


def _ratio(before: FusedGraph, before_ms: Array, after: FusedGraph, after_ms: Array) -> Ratio:
    """Return the median time after a change over that before it.

    If the unchanged kernels take over half of the time, their own ratio is divided out as drift.
    """

    def calls(program: FusedGraph) -> Sequence[object]:
        return [(step.kernel, step.writes) for step in program.steps]

    common = set(calls(before)) & set(calls(after))
    kept_before, kept_after = (
        times_ms[:, [call in common for call in calls(program)]].sum(axis=1)
        for program, times_ms in ((before, before_ms), (after, after_ms))
    )
    whole_before, whole_after = before_ms.sum(axis=1), after_ms.sum(axis=1)
    drift = kept_after / kept_before if np.median(kept_before / whole_before) > 0.5 else 1
    ratios = whole_after / drift / whole_before
    noise = _MEDIAN_ERROR * np.std(ratios, ddof=1) / math.sqrt(len(ratios))
    return Ratio(float(np.median(ratios)), float(f"{noise:.2g}"))


def times_in_steps(profiles: Sequence[Array], steps: Sequence[bool]) -> Array:
    """Return each model's time in the chosen steps, from profiles that were taken together.

    Each round is scaled to its own mean, so that the machine's drift cancels.
    """
    totals = np.array([ms[:, steps].sum(axis=1) for ms in profiles])
    return np.median(totals / totals.mean(axis=0), axis=1) * np.median(totals)
