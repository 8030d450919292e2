"""Knobs, and the space of configs that they span."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fusetune.errors import Problem

Config = Mapping[str, Any]

# Tuple knobs have no order, so their neighbours are this many of the closest choices.
_TUPLE_NEIGHBOURS = 6


def config_json(config: Config) -> str:
    """The canonical text of a config, as stored."""
    return json.dumps(dict(config), sort_keys=True, separators=(",", ":"))


def parse_config(text: str) -> Config:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()}


def show(value: Any) -> str:
    """A knob's value as a spec would spell it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    return json.dumps(value) if isinstance(value, bool | None) else str(value)


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def distance(a: Any, b: Any) -> float:
    """Doublings between sizes, summed over tuples. Unlike labels are one apart."""
    if isinstance(a, tuple):
        return sum(distance(x, y) for x, y in zip(a, b, strict=True))
    if _is_size(a):
        return abs(math.log2(a) - math.log2(b))
    return float(a != b)


@dataclass(frozen=True)
class Knob:
    """One decision. Its values are all sizes, all tuples of sizes, or all labels.

    It is part of a config only `when` earlier knobs have these values. Knobs whose conditions
    exclude each other may share a name.
    """

    name: str
    choices: tuple[Any, ...]
    default: Any
    when: tuple[tuple[str, Any], ...] = ()

    def applies(self, config: Config) -> bool:
        return all(config.get(name) == value for name, value in self.when)

    @property
    def is_label(self) -> bool:
        return isinstance(self.default, str | bool)

    def fits(self, value: Any) -> bool:
        """Whether `value` is of this knob's kind. It need not be among the choices."""
        if self.is_label:
            return type(value) is type(self.default)
        if isinstance(self.default, tuple):
            sized = isinstance(value, tuple) and len(value) == len(self.default)
            return sized and all(map(_is_size, value))
        return _is_size(value)

    def closest(self, value: Any) -> list[Any]:
        """The choices, nearest to `value` first."""
        return sorted(self.choices, key=lambda choice: distance(value, choice))

    def neighbours(self, value: Any) -> list[Any]:
        others = [choice for choice in self.closest(value) if choice != value]
        if self.is_label:
            return others
        if isinstance(value, tuple):
            return others[:_TUPLE_NEIGHBOURS]
        return [c for c in others if c < value][:1] + [c for c in others if c > value][:1]

    def encode(self, value: Any) -> dict[str, float]:
        """Features that depend on the value alone, so they outlive an edit to the choices."""
        if self.is_label:
            return {f"{self.name}={value}": 1.0}
        if isinstance(value, tuple):
            return {f"{self.name}[{i}]": math.log2(part) for i, part in enumerate(value)}
        return {self.name: math.log2(value)}


@dataclass(frozen=True)
class Space:
    """Knobs, and what is known about their configs without building them.

    `problems` gives the rules that a config breaks. `features` gives hardware quantities for the
    cost model. Configs with equal `signature`s are the same program. `guesses` are good places to
    start, after the knobs' defaults. `estimate_ms` ranks configs until some have been timed.
    """

    knobs: tuple[Knob, ...]
    problems: Callable[[Config], list[Problem]] = lambda _: []
    features: Callable[[Config], Mapping[str, float]] = lambda _: {}
    signature: Callable[[Config], Hashable] = config_json
    guesses: tuple[Config, ...] = ()
    estimate_ms: Callable[[Config], float] | None = None

    @property
    def size(self) -> int:
        """The number of configs, valid or not."""
        return sum(math.prod(len(knob.choices) for knob in branch) for branch in self.branches())

    @property
    def default(self) -> Config:
        return self._fill(lambda knob: knob.default)

    def valid(self, config: Config) -> bool:
        return not self.problems(config)

    def active(self, config: Config) -> list[Knob]:
        return [knob for knob in self.knobs if knob.applies(config)]

    def __contains__(self, config: Config) -> bool:
        offered = all(config.get(knob.name) in knob.choices for knob in self.active(config))
        return offered and self.valid(config)

    def _fill(self, choose: Callable[[Knob], Any]) -> Config:
        config: dict[str, Any] = {}
        for knob in self.knobs:
            if knob.applies(config):
                config[knob.name] = choose(knob)
        return config

    def adopt(self, config: Config) -> Config | None:
        """A stored config in today's knobs. A knob that it lacks takes its default."""
        adopted = self._fill(lambda knob: config.get(knob.name, knob.default))
        return adopted if all(k.fits(adopted[k.name]) for k in self.active(adopted)) else None

    def snap(self, config: Config) -> Config:
        return self._fill(
            lambda k: k.closest(config[k.name])[0] if k.applies(config) else k.default
        )

    def change(self, config: Config, knob: Knob, value: Any) -> Config:
        """Knobs that come to apply by the change take their defaults."""
        return self._fill(
            lambda k: value if k is knob else config[k.name] if k.applies(config) else k.default
        )

    def draw(self, rng: random.Random) -> Config:
        return self._fill(lambda knob: rng.choice(knob.choices))

    def neighbours(self, config: Config) -> Iterator[Config]:
        for knob in self.active(config):
            for value in knob.neighbours(config[knob.name]):
                yield self.change(config, knob, value)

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

    def encode(self, config: Config) -> dict[str, float]:
        encoded = dict(self.features(config))
        for knob in self.active(config):
            encoded.update(knob.encode(config[knob.name]))
        return encoded
