"""Optuna's TPE as a source of proposals. Its study lives in memory and holds only real trials."""

from __future__ import annotations

import math

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from fusetune.spaces.space import Config, Space


class Tpe:
    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._knobs = [knob for knob in space.knobs if len(knob.choices) > 1]
        # A knob is searched by the position of its choice, and sizes come in order.
        self._distributions: dict[str, BaseDistribution] = {
            knob.name: CategoricalDistribution(range(len(knob.choices)))
            if knob.is_label
            else IntDistribution(0, len(knob.choices) - 1)
            for knob in self._knobs
        }
        self._sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=1, multivariate=True, constant_liar=False
        )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each new study
        self._study = optuna.create_study(sampler=self._sampler)
        optuna.logging.set_verbosity(verbosity)
        self._blank = optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING)

    def tell(self, config: Config, time_ms: float | None) -> None:
        """A value that is no longer a choice counts as the closest one that is."""
        positions = {k.name: k.choices.index(k.closest(config[k.name])[0]) for k in self._knobs}
        value = math.inf if time_ms is None else time_ms  # TPE would ignore a failed trial
        self._study.add_trial(
            optuna.trial.create_trial(
                params=positions, distributions=self._distributions, value=value
            )
        )

    def draw(self) -> Config:
        """A proposal, which leaves no trace in the study."""
        positions = self._sampler.sample_relative(self._study, self._blank, self._distributions)
        drawn = {k.name: k.choices[positions[k.name]] for k in self._knobs if k.name in positions}
        return {**self._space.default, **drawn}
