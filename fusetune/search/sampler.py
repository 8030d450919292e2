"""Choose what to measure next: pool proposals, drop invalid and seen ones, rank the rest."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import threadpoolctl

from fusetune.errors import InputError
from fusetune.search.columns import Aspect, KnobColumns, mask, odd_sizes
from fusetune.search.cost_model import TREE_SHARE, CostModel, Forecast
from fusetune.search.description import Description
from fusetune.search.encoding import Encoding
from fusetune.search.pool import HUNT_CONFIGS, Pool, distinct
from fusetune.search.prior import Prior, translate
from fusetune.search.process import squared_distances
from fusetune.search.tpe import Tpe
from fusetune.spaces.space import Config, Space, no_features
from fusetune.spaces.table import Table, keys_of
from fusetune.workload import Array

_OPENING = 4  # trials, before the model ranks
# At a blind start, each size that is no power of two makes a config e to this power rarer.
_ODD_PENALTY = 2.0
_VARIETY = 0.3  # what being unlike the earlier picks is worth, in log speed
_SCATTERED = 600
_PARENTS = 4
_RUNNERS_UP, _RUNNERS_UP_AS_PARENTS = 100, 3
_PENDING = 16  # the most that are allowed for
# After this many trials with no new best, TPE alone makes one pick in this many.
_STALL, _TPE_EVERY = 24, 8


@dataclass(frozen=True)
class Blend:
    """Which parts take part. The benchmark leaves them out in turn."""

    tpe: bool = True
    tree_share: float = TREE_SHARE


@cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()


def _one_thread() -> Any:
    """BLAS's threads gain nothing at these sizes, and would go on spinning beside a timing."""
    return _thread_pools().limit(limits=1, user_api="blas")


def nothing_valid(space: Space) -> InputError:
    """For when a sampler has nothing to offer at all."""
    if space.size <= HUNT_CONFIGS:
        return InputError(f"`valid` rules out all {space.size:,} configs, so the space is empty.")
    return InputError(
        f"`valid` ruled out every config that was drawn, from {space.size:,}. If some are valid, "
        "give one as the space's `start`, and the search will work outwards from it."
    )


class Sampler:
    """The same seed and the same times give the same proposals."""

    def __init__(
        self, space: Space, seed: int, priors: Sequence[Table] = (), blend: Blend | None = None
    ) -> None:
        self._space, self._blend = space, blend or Blend()
        self._rng = np.random.default_rng(seed)
        self._encoding = encoding = Encoding(space)
        self._knobs = KnobColumns(encoding, with_pairs=space.features is no_features)
        self._pool = Pool(space, encoding, self._knobs, self._rng)
        self._tpe = Tpe(encoding, int(self._rng.integers(2**32)))
        self._priors = [
            Prior(codes, times_ms, encoding, self._knobs)
            for codes, times_ms in (translate(table, encoding) for table in priors)
            if not np.isnan(times_ms).all()
        ]
        self._favourites = [self._pool.valid(prior.favourites) for prior in self._priors]
        self._spent: set[int] = set()  # keys of codes that are never to be offered again
        self._signatures: set[Hashable] = set()
        self._exhausted = False
        self._pending: dict[int, Array] = {}
        self._codes: list[Array] = []
        self._costs: list[float] = []
        self._described: list[Array] = []
        self._runners_up = encoding.codes([])

    def tell(self, config: Config, cost: float | None) -> None:
        """Learn from a config, which need not be among today's choices. None is a failure."""
        code = self._encoding.code(config)
        self._pending.pop(self._spend(code, config), None)
        self._codes.append(code)
        self._costs.append(math.nan if cost is None else cost)
        self._tpe.tell(code, self._costs[-1])

    def reserve(self, config: Config) -> None:
        """Note a config that is being measured."""
        code = self._encoding.code(config)
        self._pending[self._spend(code, config)] = code

    def ask(self, count: int) -> list[Config]:
        """Up to `count` valid configs never given before. None once the space is spent."""
        chosen: list[Config] = []
        with _one_thread():
            while len(chosen) < count and (start := next(self._starts, None)) is not None:
                chosen += self._take(start)
            while len(chosen) < count and len(pool := self._candidates()):
                choose = self._ranked if self._ready else self._opening
                chosen += choose(pool, count - len(chosen))
        return chosen

    def offer(self, config: Config) -> bool:
        """Reserve a config that was chosen elsewhere, unless it or its like has been given."""
        return bool(self._take(self._encoding.code(config)))

    @property
    def stalled_for(self) -> int:
        """The trials since the best one."""
        return len(self._costs) - int(
            np.argmin(np.nan_to_num([math.inf, *self._costs], nan=np.inf))
        )

    def expected_gain(self) -> float:
        """What the next trial should add to the best speed, as a share of it."""
        if not self._ready:
            return math.inf
        with _one_thread():
            pool = self._candidates()
            return math.exp(self._forecast(pool).log_gains()[: len(pool)].max()) if len(pool) else 0

    @cached_property
    def _starts(self) -> Iterator[Array]:
        """The space's first guess, each prior's best, then the other guesses."""
        own = self._pool.valid(self._encoding.codes(self._space.starts))
        return iter(np.vstack([own[:1], *(each[:1] for each in self._favourites), own[1:]]))

    @cached_property
    def _describe(self) -> Description:
        starts = self._pool.valid(self._encoding.codes(self._space.starts))
        sample = [self._pool.scattered(_SCATTERED), starts, *self._favourites, *self._codes]
        sample += [self._pool.around(starts[:1]), *self._pending.values()]
        if not len(np.vstack(sample)):
            sample.append(self._hunt(np.zeros(0)))
        return Description(
            self._space, self._encoding, self._knobs, self._priors, np.vstack(sample)
        )

    @cached_property
    def _model(self) -> CostModel:
        return CostModel(self._describe.groups, self._blend.tree_share)

    @property
    def _informed(self) -> bool:
        return bool(self._priors or self._space.estimate_ms)

    @property
    def _ready(self) -> bool:
        return len(self._costs) >= _OPENING and not np.isnan(self._costs).all()

    def _candidates(self) -> Array:
        """Random configs, the priors' favourites, and those near the best and near TPE's draw."""
        if self._exhausted:
            return self._encoding.codes([])
        parents = [self._runners_up[:_RUNNERS_UP_AS_PARENTS]]
        if self._ready:
            parents += [self._codes[place] for place in np.argsort(self._costs)[:_PARENTS]]
            if self._blend.tpe:
                parents.append(self._tpe.proposal())
        elif self._informed:
            parents.append(self._encoding.codes(self._space.starts))
            parents += [prior.favourites[:1] for prior in self._priors]
        near = self._pool.around(self._encoding.snap(np.vstack(parents)))
        pool = np.vstack(
            [near, self._runners_up, *self._favourites, self._pool.scattered(_SCATTERED)]
        )
        spent = np.fromiter(self._spent, np.uint64)
        pool = distinct(pool[~np.isin(keys_of(pool), spent)])
        return pool if len(pool) else self._hunt(spent)

    def _hunt(self, spent: Array) -> Array:
        known = np.vstack([self._encoding.codes([]), *self._codes, *self._pending.values()])
        pool = self._pool.hunt(spent, self._encoding.snap(known))
        self._exhausted = not len(pool)
        if self._exhausted and len(known) and not self._pool.complete:
            message = (
                "The search ends early: it finds no more valid configs, though some may be left."
            )
            warnings.warn(message, stacklevel=2)
        return pool

    def _opening(self, pool: Array, count: int) -> list[Config]:
        """Before there are timings to learn from: what opinion favours, or else at random."""
        rows, groups = self._knobs(pool), self._knobs.groups
        luck = self._rng.gumbel(size=len(pool))
        if not self._informed:
            return self._take_best(
                pool, count, lambda: luck - _ODD_PENALTY * odd_sizes(groups, rows)
            )
        favour = np.log(self._describe.favour(pool) + 1e-9) + 0.02 * luck

        def scores() -> Array:
            if not (taken := [*self._codes, *self._pending.values()][-_PENDING:]):
                return favour
            # On another device it is most often a switch that has turned, so each way is tried.
            early = self._priors and len(taken) < _OPENING
            columns = mask(groups, Aspect.SWITCH)
            if not (early and columns.any()):
                columns |= mask(groups, Aspect.POSITION)
            apart = squared_distances(rows[:, columns], self._knobs(np.array(taken))[:, columns])
            nearest = np.sqrt(apart.min(axis=1))
            return favour + (
                _VARIETY * nearest + (nearest > 0.5) if early else _VARIETY / 3 * nearest
            )

        chosen = self._take_best(pool, count, scores)
        self._runners_up = pool[np.argsort(-favour)[:_RUNNERS_UP]]
        return chosen

    def _ranked(self, pool: Array, count: int) -> list[Config]:
        chosen: list[Config] = []
        asked = len(self._costs) + len(self._pending)
        stalled = self.stalled_for > _STALL
        if self._blend.tpe and stalled and (asked + count) // _TPE_EVERY > asked // _TPE_EVERY:
            apart = squared_distances(self._knobs(pool), self._knobs(self._tpe.proposal()[None]))[
                :, 0
            ]
            chosen += self._take_best(pool, 1, lambda: -apart)
        if len(chosen) < count:
            forecast = self._forecast(pool)
            order = np.argsort(-forecast.log_gains()[: len(pool)])
            self._runners_up = pool[order[1 : _RUNNERS_UP + 1]]
            chosen += self._take_best(
                pool, count - len(chosen), forecast.log_gains, forecast.assume
            )
        return chosen

    def _forecast(self, pool: Array) -> Forecast:
        """Of the pool, and after it the configs that are being measured."""
        if fresh := self._codes[len(self._described) :]:
            self._described.extend(self._describe(np.array(fresh)))
        rows = self._describe(np.vstack([pool, *[*self._pending.values()][-_PENDING:]]))
        offered = (np.array(self._codes) < self._encoding.counts).all(axis=1)
        forecast = self._model.forecast(
            np.array(self._described), np.array(self._costs), offered, rows
        )
        for place in range(len(pool), len(rows)):
            forecast.assume(place)
        return forecast

    def _take_best(
        self,
        pool: Array,
        count: int,
        scores: Callable[[], Array],
        on_taken: Callable[[int], None] = lambda _: None,
    ) -> list[Config]:
        chosen: list[Config] = []
        while len(chosen) < count:
            order: Iterable[int] = np.argsort(-scores()[: len(pool)], kind="stable")
            found = next(((p, taken) for p in order if (taken := self._take(pool[p]))), None)
            if found is None:
                break
            chosen += found[1]
            if len(chosen) < count:
                on_taken(found[0])
        return chosen

    def _take(self, code: Array) -> list[Config]:
        """The config, unless it or one with its signature has been given."""
        config = self._encoding.config(code)
        if self._space.signature(config) in self._signatures:
            self._spent.add(int(keys_of(code[None])[0]))
            return []
        self.reserve(config)
        return [config]

    def _spend(self, code: Array, config: Config) -> int:
        key = int(keys_of(code[None])[0])
        self._spent.add(key)
        if (code < self._encoding.counts).all():
            self._signatures.add(self._space.signature(config))
        return key
