"""The space of configs that some knobs span."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from fusetune.errors import Problem
from fusetune.spaces.knob import Knob, plain

Config = Mapping[str, Any]


def config_json(config: Config) -> str:
    """The canonical text of a config, as stored."""
    return json.dumps(dict(config), sort_keys=True, separators=(",", ":"))


def parse_config(text: str) -> Config:
    return {name: plain(value) for name, value in json.loads(text).items()}


def no_features(config: Config) -> Mapping[str, float]:
    return {}


@dataclass(frozen=True)
class Space:
    """Knobs, and what is known about their configs without building them.

    `problems` gives the rules that a config breaks. `features` gives hardware quantities for the
    cost model. Configs with equal `signature`s are the same program. `guesses` are good places to
    start, after the knobs' defaults, unless the space is `blind` and its defaults mean nothing.
    `estimate_ms` is a model's opinion, which the search trusts as far as timings bear it out.
    """

    knobs: tuple[Knob, ...]
    problems: Callable[[Config], list[Problem]] = lambda _: []
    features: Callable[[Config], Mapping[str, float]] = no_features
    signature: Callable[[Config], Hashable] = config_json
    guesses: tuple[Config, ...] = ()
    estimate_ms: Callable[[Config], float] | None = None
    blind: bool = False

    @property
    def size(self) -> int:
        """The number of configs, valid or not."""

        @cache
        def count(place: int, parents: tuple[tuple[str, Any], ...]) -> int:
            """Of the knobs from `place` on, given the values that they depend on."""
            free = 1
            for at, knob in enumerate(self.knobs[place:], place + 1):
                if not knob.applies(dict(parents)):
                    continue
                needed = {name for later in self.knobs[at:] for name, _ in later.when}
                if knob.name in needed:
                    kept = tuple(pair for pair in parents if pair[0] in needed)
                    return free * sum(count(at, (*kept, (knob.name, v))) for v in knob.choices)
                free *= len(knob.choices)
            return free

        return count(0, ())

    @property
    def default(self) -> Config:
        return self._fill(lambda knob: knob.default)

    @property
    def starts(self) -> tuple[Config, ...]:
        """What to try first."""
        return self.guesses if self.blind else (self.default, *self.guesses)

    def valid(self, config: Config) -> bool:
        return not self.problems(config)

    def active(self, config: Config) -> list[Knob]:
        return [knob for knob in self.knobs if knob.applies(config)]

    def __contains__(self, config: Config) -> bool:
        offered = all(knob.offers(config.get(knob.name)) for knob in self.active(config))
        return offered and self.valid(config)

    def _fill(self, choose: Callable[[Knob], Any]) -> Config:
        config: dict[str, Any] = {}
        for knob in self.knobs:
            if knob.applies(config):
                config[knob.name] = choose(knob)
        return config

    def adopt(self, config: Config) -> Config | None:
        """A stored config in today's knobs. A knob that it lacks takes a meaningful default."""
        adopted = self._fill(lambda knob: config.get(knob.name, knob.default))
        if self.blind and adopted.keys() != config.keys():
            return None
        return adopted if all(k.fits(adopted[k.name]) for k in self.active(adopted)) else None

    def snap(self, config: Config) -> Config:
        return self._fill(lambda k: k.closest(config[k.name]) if k.applies(config) else k.default)

    def change(self, config: Config, knob: Knob, value: Any) -> Config:
        """Knobs that come to apply by the change take their defaults."""
        return self._fill(
            lambda k: value if k is knob else config[k.name] if k.applies(config) else k.default
        )

    def draw(self, rng: random.Random) -> Config:
        return self._fill(lambda knob: rng.choice(knob.choices))

    def branches(self) -> list[tuple[Knob, ...]]:
        """The space as plain products: in each, a knob that others depend on has one choice."""
        parents = {name for knob in self.knobs for name, _ in knob.when}

        def grown(branch: tuple[Knob, ...], knob: Knob) -> list[tuple[Knob, ...]]:
            if not knob.applies({each.name: each.default for each in branch}):
                return [branch]
            if knob.name not in parents:
                return [(*branch, knob)]
            return [(*branch, replace(knob, choices=(v,), default=v)) for v in knob.choices]

        found: list[tuple[Knob, ...]] = [()]
        for knob in self.knobs:
            found = [longer for branch in found for longer in grown(branch, knob)]
        return found

    def configs(self) -> Iterator[Config]:
        for branch in self.branches():
            for values in itertools.product(*(knob.choices for knob in branch)):
                yield {knob.name: value for knob, value in zip(branch, values, strict=True)}
