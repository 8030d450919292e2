"""The mma_schedule family: the factors of `fusetune.mma_schedule`, with no other knob."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.cuda.ranges import at_largest
from fusetune.devices.target import CudaTarget, compute_capability
from fusetune.errors import Problem
from fusetune.operators.gemm.gpu import guesses
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.gpu.source import ImplicitGemm
from fusetune.operators.gemm.mma import pipelined
from fusetune.operators.gemm.mma.factors import (
    MAX_GRID_Y,
    SCOPES,
    MmaShape,
    Resources,
    factor_problems,
    shape_problems,
)
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import symbols_of
from fusetune.spaces.family import Family
from fusetune.spaces.knob import factorisations
from fusetune.spaces.space import Config, Space, config_json

# The pipelined kernel's other knobs, at the values that describe the schedule.
PLAIN = {"stages": 1, "swizzle": False, "raster": 1, "split_k": 1}
# The limits along one side: warps in a block, fragments in a warp, and fragments in a block.
_MOST_WARPS, _MOST_IN_WARP, _MOST_IN_BLOCK = 8, 8, 16
_MOST_STEPS = 16


def workload_problems(gemm: Gemm) -> list[Problem]:
    """Return the reasons why `mma_schedule` can't take this GEMM on any GPU."""
    rules = [
        ("dtype", gemm.dtype not in ("float16", "int8"), f"float16 or int8, not {gemm.dtype}"),
        ("out_dtype", gemm.dtype == "int8" and not gemm.is_plain, "int8 only to give int32"),
        ("batch", gemm.batch > 1, "no batch"),
        ("a_transposed", gemm.a_transposed, "no transposed a"),
        ("epilogue", gemm.epilogue, "no epilogue"),
        ("m", max(a.size for a in gemm.arguments) >= 2**31, "arrays of under 2³¹ elements"),
    ]
    found = [Problem(key, f"mma_schedule takes {what}.") for key, broken, what in rules if broken]
    return found or shape_problems(MmaShape.of(gemm))


def _declines(gemm: Gemm, target: CudaTarget) -> list[Problem]:
    if compute_capability(target.arch) < 80:
        message = f"mma_schedule needs sm_80 or later, and this is {target.arch}."
        return [Problem("target", message)]
    return workload_problems(gemm)


def _side_factors(extent: int) -> tuple[tuple[int, ...], ...]:
    """Return the choices of i or j factors for a side of `extent` fragments.

    They are in order of block size, so that nearby choices are alike.
    """
    sizes = range(1, _MOST_WARPS + 1), range(1, _MOST_IN_WARP + 1)
    blocks = sorted((warps * each, warps, each) for warps, each in itertools.product(*sizes))
    return tuple(
        (x, y, warps, groups, group)
        for size, warps, each in blocks
        if size <= _MOST_IN_BLOCK and extent % size == 0
        for groups, group in factorisations(each, 2)
        for y, x in factorisations(extent // size, 2)
        if y <= MAX_GRID_Y
    )


def _space(gemm: Gemm, target: CudaTarget) -> Space:
    shape = MmaShape.of(gemm)
    down, across, deep = (size // step for _, size, step, _ in shape.axes.values())
    choices: dict[str, tuple[Any, ...]] = {
        "i_factors": _side_factors(down),
        "j_factors": _side_factors(across),
        "k_factors": tuple(
            (deep // steps, loads, each)
            for steps in range(1, _MOST_STEPS + 1)
            if deep % steps == 0
            for each, loads in factorisations(steps, 2)
        ),
        "shared_scope": SCOPES[::-1],
    }
    # The model can't tell the two levels of a grid, a warp or a tile apart, so it starts with one.
    # It also overrates deep tiles, whose loads the schedule waits for one after another.
    likely: dict[str, list[Any]] = {
        "i_factors": [f for f in choices["i_factors"] if f[1] == f[3] == 1],
        "j_factors": [f for f in choices["j_factors"] if f[1] == f[3] == 1],
        "k_factors": [f for f in choices["k_factors"] if f[2] == 1 and f[1] <= 4][-1:],
        "shared_scope": ["shared.dyn"],
    }
    return guesses.modelled_space(
        gemm,
        target,
        choices,
        partial(blocking, gemm, target),
        partial(factor_problems, shape, target.shared_bytes),
        signature,
        likely,
        refined=(),
    )


def blocking(gemm: Gemm, target: CudaTarget, config: Config) -> Blocking:
    """Return the pipelined kernel's blocking, with the schedule's shared memory and registers."""
    needs = Resources.of(MmaShape.of(gemm), config)
    alike = pipelined.blocking(gemm, target, {**config, **PLAIN})
    return replace(alike, shared_bytes=needs.shared_bytes, registers=needs.registers)


def signature(config: Config) -> Hashable:
    """Return a key that is equal for configs that differ only in `shared_scope`."""
    return config_json({**config, "shared_scope": None})


def nearest(gemm: Gemm, target: CudaTarget, config: Config) -> Config:
    """Return the pipelined kernel's config for the same tiles, or lower ones if those don't fit.

    That kernel's results pass through shared memory, where the schedule's don't.
    """
    config, largest = {**config, **PLAIN}, at_largest(gemm)
    while pipelined.blocking(largest, target, config).shared_bytes > target.shared_bytes:
        x, y, warps, *fragments = config["i_factors"]
        if warps == 1:
            break
        config = {**config, "i_factors": (x, y, warps // 2, *fragments)}
    return config


def lower(gemm: Gemm, target: CudaTarget, config: Config) -> DeviceProgram:
    if symbols_of(gemm):  # which no factors divide exactly
        return pipelined.program(ImplicitGemm.of(gemm), target, nearest(gemm, target, config))
    from fusetune.operators.gemm.mma.schedule import plain_program

    return plain_program(gemm, target, config)


MMA_SCHEDULE = Family("mma_schedule", 1, "gemm", ("cuda",), _space, lower, _declines)
