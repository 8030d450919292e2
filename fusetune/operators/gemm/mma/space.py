"""The mma family: `mma_schedule`'s factors, and the knobs of the pipelined kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from fusetune.arrays import ceil_div
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.target import STATIC_SHARED_BYTES, CudaTarget, compute_capability
from fusetune.errors import Problem
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.gpu import guesses, model
from fusetune.operators.gemm.gpu.guesses import BlockingOf
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.gpu.source import ImplicitGemm, mixed_problems
from fusetune.operators.gemm.mma import pipelined, plain
from fusetune.operators.gemm.mma.factors import MAX_SUM_REGISTERS, SCOPES, MmaShape, factor_problems
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import symbols_of
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space
from fusetune.workloads.graph.nodes import BYTES

_WARPS, _FRAGMENTS, _STEPS = (1, 2, 4), (1, 2, 3, 4, 8), (1, 2, 4, 8)
_MAX_STEPS = 16


def is_plain(gemm: Gemm, config: Config) -> bool:
    """Return whether a config is lowered by `mma_schedule`, and not by the pipelined kernel."""
    return (
        plain.PLAIN.items() <= config.items()
        and not plain.workload_problems(gemm)
        and all(
            step * math.prod(config[knob]) == size
            for knob, (_, size, step, _) in MmaShape.of(gemm).axes.items()
        )
    )


def _space(gemm: Gemm, target: CudaTarget) -> Space:
    """Return the pipelined kernel's space, in which some configs stand for the schedule."""
    return _ruled_space(
        gemm,
        target,
        partial(_blocking, gemm, target),
        partial(_problems, gemm, target),
        partial(_signature, gemm, target),
    )


def pipelined_space(gemm: Gemm, target: CudaTarget, blocking: BlockingOf) -> Space:
    """Return the space of the pipelined kernel alone, for an operator that runs as this GEMM."""
    problems = partial(_pipelined_problems, gemm, target, blocking)
    return _ruled_space(gemm, target, blocking, problems, partial(_pipelined_signature, blocking))


def _ruled_space(
    gemm: Gemm,
    target: CudaTarget,
    blocking: BlockingOf,
    problems: Callable[[Config], list[Problem]],
    signature: Callable[[Config], Hashable],
) -> Space:
    down, across, deep = (
        ceil_div(size, step) for _, size, step, _ in MmaShape.of(gemm).axes.values()
    )

    def tiles(extent: int) -> tuple[tuple[int, ...], ...]:
        """Return one side's factors in order of block size, so that nearby choices are alike."""
        sizes = sorted((warps * each, warps, each) for warps in _WARPS for each in _FRAGMENTS)
        return tuple(
            (ceil_div(extent, size), 1, warps, 1, each)
            for size, warps, each in sizes
            if size < 2 * extent and size <= 16
        )

    counts = (*_STEPS, _MAX_STEPS) if gemm.dtype in BYTES else _STEPS
    depths = tuple((ceil_div(deep, steps), steps, 1) for steps in counts if steps < 2 * deep)
    choices = {
        "i_factors": tiles(down),
        "j_factors": tiles(across),
        "k_factors": depths,
        "shared_scope": SCOPES[::-1],
        "stages": (1, 2, 3, 4, 5, 6),
        "swizzle": (True, False),
        **guesses.tile_order_choices(gemm, target),
    }
    space = guesses.modelled_space(
        gemm,
        target,
        choices,
        blocking,
        problems,
        signature,
        likely={
            "k_factors": depths[:3][-1:],
            "shared_scope": ["shared.dyn"],
            "stages": [3],
            "swizzle": [True],
            "raster": [8],
        },
        refined=["raster", "k_factors", "shared_scope", "stages", "swizzle", "split_k"],
    )
    if gemm.dtype not in BYTES:
        return space
    deeper = _with_deeper_tiles(space, depths)
    return replace(space, guesses=(*space.guesses[:1], *deeper, *space.guesses[1:]))


def _with_deeper_tiles(space: Space, depths: Sequence[tuple[int, ...]]) -> Sequence[Config]:
    """Return at most one more guess: the best that has room for the next depth of tile.

    It keeps as many of its stages as then fit. int8 gets through a tile's K twice as fast as
    float16, so each barrier costs twice the share of the time.
    """
    configs = (
        {**guess, "k_factors": depth, "stages": stages}
        for guess in space.starts
        for depth in [each for each in depths if each[1] > guess["k_factors"][1]][:1]
        for stages in range(guess["stages"], 1, -1)
    )
    return [*itertools.islice(filter(space.valid, configs), 1)]


def _blocking(gemm: Gemm, target: CudaTarget, config: Config) -> Blocking:
    return (plain if is_plain(gemm, config) else pipelined).blocking(gemm, target, config)


def _signature(gemm: Gemm, target: CudaTarget, config: Config) -> Hashable:
    if is_plain(gemm, config):
        return plain.signature(config)
    return _pipelined_signature(partial(pipelined.blocking, gemm, target), config)


def _pipelined_signature(blocking: BlockingOf, config: Config) -> Hashable:
    return *pipelined.constants(config).values(), blocking(config)


def _problems(gemm: Gemm, target: CudaTarget, config: Config) -> list[Problem]:
    if is_plain(gemm, config):
        return factor_problems(MmaShape.of(gemm), target.shared_bytes, config)
    return _pipelined_problems(gemm, target, partial(pipelined.blocking, gemm, target), config)


def _pipelined_problems(
    gemm: Gemm, target: CudaTarget, blocking: BlockingOf, config: Config
) -> list[Problem]:
    found = []
    for knob, (name, size, step, _) in MmaShape.of(gemm).axes.items():
        outer = 1 if knob == "k_factors" else 2
        factors, extent = config[knob], ceil_div(size, step)
        # The last block may hang over the edge, but none may be missing or wholly outside.
        if math.prod(factors[:outer]) != ceil_div(extent, math.prod(factors[outer:])):
            message = f"{knob} multiply to {math.prod(factors)}, but {name} / {step} is {extent}."
            found.append(Problem(knob, message))
    sizes = pipelined.constants(config)
    limit = STATIC_SHARED_BYTES if config["shared_scope"] == "shared" else target.shared_bytes
    limits = [
        (
            "i_factors",
            "accumulator registers a thread",
            8 * sizes["DOWN"] * sizes["ACROSS"],
            MAX_SUM_REGISTERS,
        ),
        ("k_factors", "unrolled mma steps (k1·k2)", sizes["MMA_STEPS"], _MAX_STEPS),
    ]
    return found or model.exceeded(limits) + model.problems(
        gemm, blocking(config), limit, "i_factors", "k_factors"
    )


def _lower(kernel: Gemm | FusedGemm, target: CudaTarget, config: Config) -> DeviceProgram:
    if symbols_of(kernel):
        if plain.PLAIN.items() <= config.items():  # it may have been valid only as a schedule
            config = plain.nearest(kernel.tuned_as, target, config)
    elif isinstance(kernel, Gemm) and is_plain(kernel, config):
        return plain.lower(kernel, target, config)
    return pipelined.program(ImplicitGemm.of(kernel), target, config)


def _declines(gemm: Gemm, target: CudaTarget) -> list[Problem]:
    found = mixed_problems("mma", gemm)
    if compute_capability(target.arch) < 80:
        found.append(Problem("target", f"mma needs sm_80 or later, and this is {target.arch}."))
    if gemm.dtype == "float32":
        found.append(Problem("dtype", "mma takes float16, bfloat16 or int8, not float32."))
    return found


MMA = Family("mma", 1, "gemm", ("cuda",), _space, _lower, _declines, in_models=True)
