"""Optuna's TPE as a source of proposals. Its study lives in memory and holds only real trials."""

from __future__ import annotations

import math
from collections.abc import Iterable

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from fusetune.spaces.space import Config, Knob, Space


class Tpe:
    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._knobs = [knob for knob in space.knobs if len(knob.choices) > 1]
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
        knobs = [knob for knob in self._knobs if knob.applies(config)]
        positions = {_key(k): k.choices.index(k.closest(config[k.name])[0]) for k in knobs}
        value = math.inf if time_ms is None else time_ms  # TPE would ignore a failed trial
        self._study.add_trial(
            optuna.trial.create_trial(
                params=positions, distributions=_distributions(knobs), value=value
            )
        )

    def draw(self) -> Config:
        """A proposal, which leaves no trace in the study. Each condition's knobs go together."""
        config = self._space.default
        for condition in dict.fromkeys(knob.when for knob in self._knobs):
            knobs = [k for k in self._knobs if k.when == condition and k.applies(config)]
            positions = self._sampler.sample_relative(
                self._study, self._blank, _distributions(knobs)
            )
            for knob in (knob for knob in knobs if _key(knob) in positions):
                config = self._space.change(config, knob, knob.choices[positions[_key(knob)]])
        return config


def _key(knob: Knob) -> str:
    return ".".join([*(str(value) for _, value in knob.when), knob.name])


def _distributions(knobs: Iterable[Knob]) -> dict[str, BaseDistribution]:
    """A knob is searched by the position of its choice, and sizes come in order."""
    return {
        _key(knob): CategoricalDistribution(range(len(knob.choices)))
        if knob.is_label
        else IntDistribution(0, len(knob.choices) - 1)
        for knob in knobs
    }
