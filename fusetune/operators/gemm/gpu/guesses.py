"""Build a GPU family's space, with first guesses from the analytic model."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusetune.arrays import ceil_div
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.gpu.model import Blocking, estimated_ms, features
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

BlockingOf = Callable[[Config], Blocking]

_RASTERS = (1, 2, 4, 8, 16)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_GUESSES = 4


def tile_order_choices(gemm: Gemm, target: CudaTarget) -> dict[str, tuple[Any, ...]]:
    """Return the choices of `raster` and `split_k`.

    K is split only as far as large tiles alone would leave the GPU short of blocks.
    """
    tiles = gemm.batch * ceil_div(gemm.m, 128) * ceil_div(gemm.n, 256)
    most = min(gemm.k // 64, 8 * target.multiprocessors // tiles)
    return {"raster": _RASTERS, "split_k": (1, *(each for each in _SPLITS[1:] if each <= most))}


def modelled_space(
    gemm: Gemm,
    target: CudaTarget,
    choices: Mapping[str, tuple[Any, ...]],
    blocking: BlockingOf,
    broken_rules: Callable[[Config], list[Problem]],
    signature: Callable[[Config], Any],
    likely: Mapping[str, Iterable[Any]],
    refined: Sequence[str],
) -> Space:
    """Build a space whose default and guesses are the configs that the model ranks best.

    The model ranks every combination of the `likely` values, taking all the choices of a knob that
    has none, and keeps one config for each shape of block. Each of those then tries the other
    values of the `refined` knobs, one knob at a time. The model knows least about clusters and a
    split K, so one of the first two guesses has neither.
    """

    def estimate(config: Config) -> float:
        return math.inf if broken_rules(config) else estimated_ms(gemm, target, blocking(config))

    def refine(config: Config, names: Iterable[str]) -> Config:
        for name in names:
            config = min([config, *({**config, name: v} for v in choices[name])], key=estimate)
        return config

    def is_simple(config: Config) -> bool:
        return (blocks := blocking(config)).split_k == 1 and blocks.cluster == (1, 1)

    tried = itertools.product(*(likely.get(name, each) for name, each in choices.items()))
    configs: Iterable[Config] = (dict(zip(choices, values, strict=True)) for values in tried)
    timed = ((estimate(config), config) for config in configs)
    ranked = [config for ms, config in sorted(timed, key=lambda pair: pair[0]) if ms < math.inf]
    by_shape: dict[tuple[int, int], Config] = {}
    for config in ranked:
        if len(by_shape) == 2 * _GUESSES:
            break
        by_shape.setdefault((blocking(config).rows, blocking(config).columns), config)
    shortlist = [refine(config, refined) for config in by_shape.values()]
    unsplit = [name for name in refined if name != "split_k"]
    simple = refine(next(filter(is_simple, ranked)), unsplit)
    simple = min([*filter(is_simple, shortlist), simple], key=estimate)
    first = min([*shortlist, simple], key=estimate)
    others = heapq.nsmallest(_GUESSES, shortlist, key=estimate)
    guesses = [simple] if simple != first else []
    guesses += [each for each in others if each not in (first, simple)]
    return Space(
        tuple(Knob(name, values, first[name]) for name, values in choices.items()),
        problems=broken_rules,
        features=lambda config: features(gemm, target, blocking(config)),
        signature=signature,
        guesses=tuple(guesses[: _GUESSES - 1]),
        estimate_ms=estimate,
    )
