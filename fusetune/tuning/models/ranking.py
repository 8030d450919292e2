"""Rank a model's graph decisions, from the kernels that they yield and the timings so far."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fusetune.arrays import Array
from fusetune.results.history import History
from fusetune.search.prior import Advice
from fusetune.search.resuming import SearchOptions, start_search
from fusetune.search.study import StudySearch
from fusetune.search.trees import fit_trees
from fusetune.spaces.space import Config, config_json
from fusetune.tuning.models.job import ModelJob
from fusetune.tuning.models.probing import Change

_BYTES_PER_MS = {"cpu": 1e7, "cuda": 5e8}  # for a value that is written and then read again
_FAILED_RATIO = 10.0  # a config that fails counts as this many times slower


def decision_search(
    job: ModelJob, history: History, ratios: Mapping[Change, float], options: SearchOptions
) -> StudySearch:
    """Return the search over a model's decisions, given the probed time ratio of some changes."""
    ranking = DecisionRanking(job, history, ratios)
    best = {k.name: min(k.choices, key=partial(ranking.log_cost, k.name)) for k in job.space.knobs}
    guesses = (best, job.space.snap(job.decisions.tvm_default))
    space = replace(job.space, guesses=guesses, estimate_ms=ranking.estimate_ms)
    return start_search(history, options, partial(Advice, rerank=ranking), space)


class DecisionRanking:
    """Predicts the time of a whole model under some decisions, relative to the starting ones.

    The estimate adds up the costs of single changes, and so misses how they interact. XGBoost
    corrects it, from the kernels that the decisions yield. It is trained on the probes and on the
    end-to-end trials, afresh for each shortlist.
    """

    def __init__(self, job: ModelJob, history: History, ratios: Mapping[Change, float]) -> None:
        self._history, self._decisions, self._start = history, job.decisions, job.space.default
        self._ratios = {
            change: min(ratio, _FAILED_RATIO) for change, ratio in ratios.items() if ratio > 0
        }
        main = self._decisions.program(self._start).main_kernels()
        tuned = (job.histories[each].ranked() for each in main if each in job.histories)
        self._start_ms = sum(rows[0].time_ms or 0 for rows in tuned if rows) or 1.0
        rate = _BYTES_PER_MS[job.setup.target.kind]
        self._moved_ms = {k: self._decisions.bytes_behind(k) / rate for k in self._decisions.values}

    def log_cost(self, knob: str, value: Any) -> float:
        """Return what one change costs: as probed, or else by the memory that it moves."""
        if (knob, value) in self._ratios:
            return math.log(self._ratios[knob, value])
        if value == self._start[knob]:
            return 0
        return math.log1p(self._moved_ms.get(knob, 0) / self._start_ms)

    def estimate_ms(self, config: Config) -> float:
        return self._start_ms * math.exp(self._log_estimate(config))

    def __call__(self, configs: Sequence[Config]) -> Array:
        known, errors = self._training_rows()
        described = [*map(self._features, (*known, *configs))]
        names = sorted({name for each in described for name in each})
        rows = np.array([[each[name] for name in names] for each in described], np.float32)
        trees = fit_trees(rows[: len(known)], errors, len(known), depth=3)
        return np.exp(np.array([*map(self._log_estimate, configs)]) + trees(rows[len(known) :]))

    def _log_estimate(self, config: Config) -> float:
        return sum(self.log_cost(knob, config[knob]) for knob in self._start)

    def _training_rows(self) -> tuple[list[Config], Array]:
        """Return the configs that have been timed, and the estimate's error for each, in logs."""
        probed = [self._start, *({**self._start, knob: value} for knob, value in self._ratios)]
        # Of two trials of the same decisions, the later has the tuned kernels.
        trials = [*{config_json(t[0]): t for t in self._history.training_trials()}.values()]
        logs = np.log([cost or math.nan for _, cost in trials])
        errors = logs - [self._log_estimate(config) for config, _ in trials]
        timed = np.isfinite(errors)
        errors = np.where(timed, errors - (errors[timed][0] if timed.any() else 0), np.inf)
        errors = errors.clip(-math.log(_FAILED_RATIO), math.log(_FAILED_RATIO))
        return [*probed, *(config for config, _ in trials)], np.append([0] * len(probed), errors)

    def _features(self, config: Config) -> Counter[str]:
        """Count the calls of each kernel, and the bytes that all of them write.

        A way of combining that no pass has been run for would take seconds. So it is described as
        the starting one is.
        """
        if not self._decisions.has_run_passes(config):
            uncombined = self._decisions.uncombined({})
            config = {**config, **{knob: self._start[knob] for knob in uncombined}}
        program = self._decisions.program(config)
        features = Counter(map(program.label, program.steps))
        written = (program.graph.nodes[step.writes].argument.nbytes for step in program.steps)
        features.update(
            {"calls": len(program.steps), "bytes written": self._decisions.fixed(sum(written))}
        )
        return features
