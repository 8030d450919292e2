"""The `loops` family: tiles, order, vectors, threads and producers, for any TIR function."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fusetune.arrays import ceil_div
from fusetune.devices.target import TARGETS, CpuTarget, Target
from fusetune.errors import Problem
from fusetune.operators.tir.workload import VARYING, Nest, Tir
from fusetune.spaces.family import Family, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space, config_json

LONGEST_UNROLLED = 64  # a longer tile of the inner axis stays a loop
_MOST_VECTORS, _MOST_LONG_ROWS, _MOST_PER_GPU_THREAD = 48, 8, 64  # in one tile
_MOST_STATEMENTS = 192
STEPS_FOR_THREADS = 8192  # with fewer, waking a thread costs more than it saves
_MOST_PERMUTED = 3  # of more loops than this, only rotations are offered


def tiles_of(nest: Nest, config: Config) -> list[int]:
    return [config[f"tile_{axis}"] for axis in range(len(nest.spatial))]


def width_of(extent: int, most: int) -> int:
    """Return the largest divisor of `extent` that is at most `most`."""
    return max(n for n in range(1, max(1, min(extent, most)) + 1) if extent % n == 0)


def _statements(config: Config, rows: int, inner: int, is_strided: bool) -> int:
    """Estimate the statements that a CPU's tile unrolls to. A strided vector takes several."""
    width = 4 if is_strided else width_of(inner, config["vector"])
    along = ceil_div(inner, width) if width > 1 and inner <= LONGEST_UNROLLED else 1
    return rows * along * config.get("unroll", 1)


def space_of(workload: Tir, target: Target) -> Space:
    if not (nest := workload.nest):
        return Space((Knob("threads", (1,), 1),))
    on_cpu = isinstance(target, CpuTarget)
    choices = _choices(workload, nest, target)
    first, *others = (_cpu_guesses if on_cpu else _gpu_guesses)(workload, nest, target)

    def problems(config: Config) -> list[Problem]:
        found = []
        tiles, sums = tiles_of(nest, config), config.get("partial_sums", 1)
        for axis, (tile, extent) in enumerate(zip(tiles, nest.spatial, strict=True)):
            if extent % tile:
                found.append(Problem(f"tile_{axis}", f"tile_{axis} must divide {extent}."))
        if sums > 1 and nest.reduced[-1] % sums:
            found.append(Problem("partial_sums", f"partial_sums must divide {nest.reduced[-1]}."))
        for name in ("vector", "threads", "unroll"):
            if name in config and config[name] > max(choices[name]):
                found.append(Problem(name, f"{name} must be at most {max(choices[name])}."))
        inner = sums if on_cpu and sums > 1 else tiles.pop(config["inner"])
        is_strided = sums == 1 and config["inner"] != len(nest.spatial) - 1
        size, most = math.prod(tiles) * inner, _MOST_PER_GPU_THREAD
        if isinstance(target, CpuTarget) and inner > LONGEST_UNROLLED:
            size, most = math.prod(tiles), _MOST_LONG_ROWS
        elif isinstance(target, CpuTarget):
            size, most = math.prod(tiles) * ceil_div(inner, target.unit.lanes), _MOST_VECTORS
        if size > most:
            found.append(Problem("tile_0", f"the tile is too large: {size} values, of {most}."))
        elif on_cpu and _statements(config, math.prod(tiles), inner, is_strided) > _MOST_STATEMENTS:
            found.append(Problem("unroll", "the unrolled tile would take too long to compile."))
        return found

    def features(config: Config) -> dict[str, float]:
        tiles, sums = tiles_of(nest, config), config.get("partial_sums", 1)
        inner = sums if on_cpu and sums > 1 else tiles[config["inner"]]
        width, size = width_of(inner, config["vector"]), math.prod(tiles) * sums
        return {
            "tile_size": size,
            "inner_tile": inner,
            "width": width,
            "vectors": size / width,
            "shared_rows": math.prod(tiles[n] for n in nest.shared_along if n != config["inner"]),
        }

    def signature(config: Config) -> str:
        same = {"vector": features(config)["width"]}
        return config_json(
            {
                **config,
                **same,
                **({"inner": 0} if on_cpu and config.get("partial_sums", 1) > 1 else {}),
            }
        )

    knobs = tuple(
        Knob(name, values, first[name], ordered=False if name == "inner" else None)
        for name, values in choices.items()
    )
    guesses = tuple({name: guess[name] for name in choices} for guess in others)
    return Space(knobs, problems, features, signature, tuple(g for g in guesses if not problems(g)))


def _choices(workload: Tir, nest: Nest, target: Target) -> dict[str, tuple[Any, ...]]:
    axes = range(len(nest.spatial))
    found: dict[str, tuple[Any, ...]] = {}
    for axis, extent in enumerate(nest.spatial):
        divisors = (n for n in range(1, LONGEST_UNROLLED + 1) if extent % n == 0)
        found[f"tile_{axis}"] = tuple(dict.fromkeys((*divisors, extent)))
    found["inner"] = tuple(axes)
    orders: Sequence[Sequence[int]] = [[*axes[n:], *axes[:n]] for n in axes]
    if len(axes) <= _MOST_PERMUTED:
        orders = [*itertools.permutations(axes)]
    found["order"] = tuple(map(_spelt, orders))
    if isinstance(target, CpuTarget):
        lanes = target.unit.lanes
        found["vector"] = (1, lanes // 2, lanes) if _has_plain_types(workload) else (1,)
        found["threads"] = tuple(dict.fromkeys((1, target.threads)))
    else:
        found["vector"] = (1, 2, 4) if _has_plain_types(workload) else (1,)
        found["threads"] = tuple(n for n in (32, 64, 128, 256, 512) if n <= target.max_threads)
    if nest.reduced:
        found["unroll"] = (1, 4, 16)
    if nest.can_split_sum:
        found["partial_sums"] = tuple(n for n in (1, 4, 8, 16, 32, 64) if nest.reduced[-1] % n == 0)
    if nest.producer_steps:
        found["producers"] = ("inline", "tile", "root")
    return found


def _spelt(order: Sequence[int]) -> str:
    return "/".join(map(str, order))


def _has_plain_types(workload: Tir) -> bool:
    """Return whether TVM's vectors of all its types are sound on every target."""
    return {each.dtype for each in workload.arguments} <= {"float32", "float64", "int32", "int64"}


def _untiled(nest: Nest) -> dict[str, Any]:
    """Return the config that leaves the loops as they are. A producer that is reused is stored."""
    axes, steps = range(len(nest.spatial)), math.prod((*nest.spatial, *nest.reduced))
    return {
        **{f"tile_{axis}": 1 for axis in axes},
        "inner": axes[-1],
        "order": _spelt(axes),
        "vector": 1,
        "unroll": 1,
        "partial_sums": 1,
        "producers": "root" if nest.reduced and 2 * nest.producer_steps <= steps else "inline",
    }


def _cpu_guesses(workload: Tir, nest: Nest, target: Target) -> list[Config]:
    """Return configs to start from, the likeliest first.

    A reduction gets a tile of accumulators, with rows along an axis that shares their loads.
    """
    assert isinstance(target, CpuTarget)
    lanes, extent, last = target.unit.lanes, nest.spatial[-1], f"tile_{len(nest.spatial) - 1}"
    is_large = math.prod((*nest.spatial, *nest.reduced)) >= STEPS_FOR_THREADS
    plain = {**_untiled(nest), last: extent, "threads": target.threads if is_large else 1}
    if not _has_plain_types(workload):
        return [plain]
    if not nest.reduced:
        return [plain, {**plain, "vector": lanes}, {**plain, "producers": "root"}]
    tiled = []
    shared = [axis for axis in nest.shared_along if nest.spatial[axis] != VARYING]
    has_rows = shared or not nest.shared_along
    for vectors, rows in ((2, 4), (1, 8), (4, 2), (2, 8)) if has_rows else ((8, 1),):
        guess = {**plain, last: width_of(extent, vectors * lanes), "vector": lanes, "unroll": 4}
        for axis in shared[:1]:
            guess[f"tile_{axis}"] = width_of(nest.spatial[axis], rows)
        tiled.append(guess)
    split = []
    for sums in (
        n for n in (lanes, 4 * lanes, 4) if nest.can_split_sum and nest.reduced[-1] % n == 0
    ):
        split.append({**plain, last: 1, "vector": lanes, "partial_sums": sums})
    if nest.sums_along_memory and split:
        return [*split, *tiled, plain]
    is_ragged = width_of(extent, lanes) < min(extent, lanes // 4)
    return [plain, *tiled, *split] if is_ragged else [*tiled, plain, *split]


def _gpu_guesses(workload: Tir, nest: Nest, target: Target) -> list[Config]:
    assert not isinstance(target, CpuTarget)
    plain = {**_untiled(nest), "threads": max(n for n in (32, 64, 128) if n <= target.max_threads)}
    guesses = [plain, {**plain, "unroll": 4}]
    for axis, rows in itertools.product(nest.shared_along[:1], (4, 8)):
        guesses.append({**plain, f"tile_{axis}": width_of(nest.spatial[axis], rows), "unroll": 4})
    if nest.can_split_sum and nest.reduced[-1] % 32 == 0:
        guesses.append({**plain, "partial_sums": 32})
    return [*guesses]


def _lower(workload: Tir, target: Target, config: Config) -> Program:
    from fusetune.operators.tir.schedule import scheduled

    return Program(scheduled(workload, target, {**space_of(workload, target).default, **config}))


LOOPS = Family("loops", 1, Tir.op, tuple(TARGETS), space_of, _lower, in_models=True)
