"""Choose what to measure next: pool proposals, drop invalid and seen ones, rank the rest."""

from __future__ import annotations

import itertools
import random
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from fusetune.results.history import History
from fusetune.search.cost_model import Features, promise
from fusetune.search.tpe import Tpe
from fusetune.spaces.space import Config, Space

# Guesses, then estimated or random configs, until the model has something to learn from.
_STARTUP_TRIALS = 8
_TPE_DRAWS = 12
_RANDOM_DRAWS = 300
_PARENTS = 4
_MUTANTS = 30  # of each parent
_EXPLORE_EVERY = 8
_ENUMERATION_LIMIT = 100_000


class Sampler:
    """The same seed and the same times give the same proposals."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._rng = random.Random(seed)
        self._tpe = Tpe(space, self._rng.getrandbits(32))
        self._seen: set[Hashable] = set()
        self._asked = 0
        self._configs: list[Config] = []
        self._features: list[Features] = []
        self._times_ms: list[float | None] = []

    @classmethod
    def resumed(cls, history: History, seed: int) -> Sampler:
        sampler = cls(history.space, seed)
        sound = {row.measurement_id for row in history.sound(history.trials)}
        for row in history.trials:
            if (config := history.config(row)) is not None:
                sampler.tell(
                    config, history.steady_ms(row) if row.measurement_id in sound else None
                )
        return sampler

    def tell(self, config: Config, time_ms: float | None) -> None:
        """Learn from a config, which need not be among today's choices. None is a failure."""
        if config in self._space:
            self._seen.add(self._space.signature(config))
        self._configs.append(config)
        self._features.append(self._space.encode(config))
        self._times_ms.append(time_ms)
        self._tpe.tell(config, time_ms)

    def ask(self, count: int) -> list[Config]:
        """Up to `count` valid configs never given before. None once the space is spent."""
        chosen = self._take([self._space.default, *self._space.guesses], count)
        if len(self._times_ms) >= _STARTUP_TRIALS and len(chosen) < count:
            chosen += self._take_ranked(count - len(chosen))
        elif self._space.estimate_ms and len(chosen) < count:
            pool = [*self._near([self._space.default, *self._space.guesses]), *self._scattered()]
            chosen += self._take(
                sorted(self._fresh(pool), key=self._space.estimate_ms), count - len(chosen)
            )
        return chosen + self._take(self._anything(), count - len(chosen))

    def _take_ranked(self, count: int) -> list[Config]:
        drawn = [self._tpe.draw() for _ in range(_TPE_DRAWS)]
        timed = sorted((time_ms, place) for place, time_ms in enumerate(self._times_ms) if time_ms)
        best = [self._space.snap(self._configs[place]) for _, place in timed[:_PARENTS]]
        pool = list(self._fresh([*drawn, *self._near(best), *self._scattered()]))
        if not pool:
            return []
        candidates = [self._space.encode(config) for config in pool]
        scores = promise(self._features, self._times_ms, candidates, self._rng.getrandbits(30))
        ranked = [pool[place] for place in np.argsort(-scores, kind="stable")]
        # Now and then TPE's word goes unranked: trees stall on what they have already seen.
        explore = (self._asked + count) // _EXPLORE_EVERY - self._asked // _EXPLORE_EVERY
        chosen = self._take(drawn, explore)
        return chosen + self._take(ranked, count - len(chosen))

    def _scattered(self) -> list[Config]:
        return [self._space.draw(self._rng) for _ in range(_RANDOM_DRAWS)]

    def _near(self, parents: Iterable[Config]) -> Iterator[Config]:
        for parent in parents:
            neighbours = list(self._space.neighbours(parent))
            yield from neighbours
            for _ in range(_MUTANTS if neighbours else 0):
                neighbour = self._rng.choice(neighbours)
                knob = self._rng.choice(self._space.active(neighbour))
                yield self._space.change(neighbour, knob, self._rng.choice(knob.choices))

    def _anything(self) -> Iterator[Config]:
        """Random configs. When those keep missing, a small space is walked to its end."""
        small = self._space.size <= _ENUMERATION_LIMIT
        for _ in range(_RANDOM_DRAWS if small else _ENUMERATION_LIMIT):
            yield self._space.draw(self._rng)
        if small:
            yield from self._space.configs()

    def _fresh(self, configs: Iterable[Config]) -> Iterator[Config]:
        offered = set()
        for config in filter(self._space.valid, configs):
            signature = self._space.signature(config)
            if signature not in self._seen and signature not in offered:
                offered.add(signature)
                yield config

    def _take(self, configs: Iterable[Config], count: int) -> list[Config]:
        taken = list(itertools.islice(self._fresh(configs), count))
        self._seen.update(map(self._space.signature, taken))
        self._asked += len(taken)
        return taken
