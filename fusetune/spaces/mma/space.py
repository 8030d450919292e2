"""The mma family's knobs, features and first guesses."""

from __future__ import annotations

import itertools
import math
from functools import partial

from fusetune.errors import Problem
from fusetune.spaces.family import Family, Program
from fusetune.spaces.mma.factors import (
    FRAGMENT,
    REGISTER_FILE,
    SCOPES,
    WARP_SIZE,
    Launch,
    MmaShape,
    factor_problems,
    factorisations,
    shape_problems,
)
from fusetune.spaces.space import Config, Knob, Space
from fusetune.target import STATIC_SHARED_BYTES, CudaTarget, compute_capability
from fusetune.workload import Gemm

_GUESSES = 4
_MAX_WARPS_ALONG = 8
_MAX_FRAGMENTS_ALONG = 8
_MAX_K_STEPS = 16
_MAX_RESIDENT_THREADS = 2048


def factor_space(shape: MmaShape, target: CudaTarget) -> Space:
    def tiles(size: int) -> tuple[tuple[int, ...], ...]:
        kept = [
            f
            for f in factorisations(size // FRAGMENT, 5)
            if f[2] <= _MAX_WARPS_ALONG and f[3] * f[4] <= _MAX_FRAGMENTS_ALONG
        ]
        # In order of block size, so that nearby choices are alike.
        return tuple(sorted(kept, key=lambda f: (math.prod(f[2:]), f[2:], f)))

    steps = [f for f in factorisations(shape.k // shape.k_inner, 3) if f[1] * f[2] <= _MAX_K_STEPS]
    choices: dict[str, tuple[object, ...]] = {
        "i_factors": tiles(shape.m),
        "j_factors": tiles(shape.n),
        "k_factors": tuple(sorted(steps, reverse=True)),
        "shared_scope": SCOPES,
    }
    first, *guesses = _guesses(shape, target)
    return Space(
        tuple(Knob(name, values, first[name]) for name, values in choices.items()),
        problems=partial(factor_problems, shape, target.shared_bytes),
        features=partial(_features, shape, target),
        guesses=tuple(guesses),
    )


def _features(shape: MmaShape, target: CudaTarget, config: Config) -> dict[str, float]:
    launch = Launch.of(shape, config)
    down, across = launch.warp_fragments
    blocks = math.prod(launch.grid)
    resident = min(
        target.shared_bytes // launch.shared_bytes,
        REGISTER_FILE // (launch.registers * launch.threads),
        _MAX_RESIDENT_THREADS // launch.threads,
    )
    rounds = math.ceil(blocks / target.multiprocessors)
    return {
        "block_m": launch.block_m,
        "block_n": launch.block_n,
        "block_k": launch.block_k,
        "threads": launch.threads,
        "shared_bytes": launch.shared_bytes,
        "registers": launch.registers,
        "resident_warps": max(1, min(resident, rounds)) * launch.threads / WARP_SIZE,
        "busy_share": blocks / (rounds * target.multiprocessors),
        "global_loads_per_mma": FRAGMENT / launch.block_m + FRAGMENT / launch.block_n,
        "shared_loads_per_mma": 1 / down + 1 / across,
    }


def _guesses(shape: MmaShape, target: CudaTarget) -> list[Config]:
    """The block shapes that a rough model of traffic and occupancy likes best."""

    def tiles(size: int) -> list[tuple[int, ...]]:
        return [
            (blocks, 1, warps, 1, fragments)
            for blocks, warps, fragments in factorisations(size // FRAGMENT, 3)
            if warps <= 4 and fragments <= 4
        ]

    def cost(config: Config) -> float:
        f = _features(shape, target, config)
        traffic = 1 + 4 * f["global_loads_per_mma"] + f["shared_loads_per_mma"]
        # With no pipeline, only other warps and deeper blocks hide the wait for memory.
        stalls = 1 + 8 / f["resident_warps"] + shape.k_inner / f["block_k"]
        return traffic * stalls / f["busy_share"]

    k_steps = shape.k // shape.k_inner
    depths = [(k_steps // steps, steps, 1) for steps in (1, 2, 3, 4) if k_steps % steps == 0]
    configs: list[Config] = []
    for i, j, k in itertools.product(tiles(shape.m), tiles(shape.n), depths):
        config: Config = {"i_factors": i, "j_factors": j, "k_factors": k, "shared_scope": "shared"}
        if Launch.of(shape, config).shared_bytes > STATIC_SHARED_BYTES:
            config = {**config, "shared_scope": "shared.dyn"}
        if not factor_problems(shape, target.shared_bytes, config):
            configs.append(config)
    return sorted(configs, key=cost)[:_GUESSES]


def _shape(gemm: Gemm) -> MmaShape:
    return MmaShape(gemm.m, gemm.n, gemm.k, gemm.dtype, gemm.sum_dtype, gemm.b_transposed)


def _space(gemm: Gemm, target: CudaTarget) -> Space:
    return factor_space(_shape(gemm), target)


def _lower(gemm: Gemm, target: CudaTarget, config: Config) -> Program:
    from fusetune.spaces.mma.schedule import gemm_function, schedule_gemm

    schedule = schedule_gemm(gemm_function(gemm), _shape(gemm), config)
    return Program(schedule.mod, "s_tir")


def _declines(gemm: Gemm, target: CudaTarget) -> list[Problem]:
    found = []
    elsewhere = "or use target: cpu."
    if compute_capability(target.arch) < 80:
        message = f"mma needs sm_80 or later, and this is {target.arch}. Use a newer GPU, "
        found.append(Problem("target", message + elsewhere))
    if gemm.dtype in ("float16", "int8"):
        found += shape_problems(_shape(gemm))
    else:
        message = f"mma takes float16 or int8, not {gemm.dtype}. Change dtype, {elsewhere}"
        found.append(Problem("dtype", message))
    if gemm.batch > 1:
        found.append(Problem("batch", f"mma has no batch. Remove it, {elsewhere}"))
    if gemm.epilogue:
        found.append(Problem("epilogue", f"mma has no epilogues. Remove them, {elsewhere}"))
    if max(argument.size for argument in (*gemm.inputs, gemm.output)) >= 2**31:
        message = "mma indexes in 32 bits, and an array has 2^31 elements or more. Split the GEMM."
        found.append(Problem("m", message))
    return found


MMA = Family("mma", 1, "cuda", _space, _lower, _declines)
