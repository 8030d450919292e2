"""The `conv_dot` family's knobs, rules and first guesses."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.conv.cpu.model import analyse
from fusetune.operators.conv.cpu.space import (
    config_problems,
    fills_lanes,
    knob_choices,
    largest_within,
    pins_for_packing,
)
from fusetune.operators.conv.cpu.tiling import DIRECT
from fusetune.operators.conv.dots.tiling import DotTiling
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.operators.gemm.cpu.model import Analysis
from fusetune.operators.gemm.cpu.shapes import register_tiles
from fusetune.spaces.dots import dot_for
from fusetune.spaces.family import FAMILY, Family, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space


@lru_cache(8)  # so that the search and the cost model share its analyses
def dot_space(conv: Conv, target: CpuTarget) -> Space:
    fit, choices = partial(DotTiling.of, conv, target), knob_choices(conv, target, DIRECT)
    del choices["in_block"]
    guesses = _guesses(conv, target, choices["out_block"])
    tiles = {*choices["register_tile"], *(each["register_tile"] for each in guesses)}
    choices["register_tile"] = tuple(sorted(tiles))

    @lru_cache(4096)
    def analysed(tiling: DotTiling) -> Analysis:
        return analyse(tiling, target)

    def estimate_ms(config: Config) -> float:
        return analysed(fit(config)).estimate_ms

    first, *others = (
        min(({**guess, "thread_split": n} for n in choices["thread_split"]), key=estimate_ms)
        for guess in guesses
    )
    knobs = tuple(
        Knob(name, values, Knob(name, values, 0).closest(first[name]))
        for name, values in choices.items()
    )
    return Space(
        knobs,
        problems=lambda config: config_problems(conv, target, {**config, "algorithm": DIRECT}),
        features=lambda config: analysed(fit(config)).features,
        estimate_ms=estimate_ms,
        signature=fit,
        guesses=tuple(map(Space(knobs).snap, others)),
    )


def _guesses(conv: Conv, target: CpuTarget, blocks: tuple[int, ...]) -> list[Config]:
    """Return a few configs, the likeliest first, with no choice of threads."""
    unit, room = target.unit, target.l2_bytes
    registers = unit.registers - dot_for(conv.dtype, target).spare_registers
    tiles = register_tiles(conv.pixels, ceil_div(conv.group_outputs, unit.lanes), registers)
    column_bytes = conv.inputs[1].nbytes // conv.out_channels
    pixel_bytes = column_bytes // conv.taps

    def guess(tile: tuple[int, int], **changes: object) -> Config:
        return {
            "register_tile": tile,
            "out_block": largest_within(blocks, room // 16 // column_bytes),
            "pixel_block": max(256, room // 2 // pixel_bytes),
            "sum_unroll": 4,
            "lookahead": conv.inputs[1].nbytes > room // 16,
            **changes,
        }

    return [*map(guess, tiles[:3]), guess(tiles[0], out_block=blocks[-1], pixel_block=256)]


def _packing_pins(kernel: Conv | FusedConv, target: CpuTarget, config: Config) -> dict[str, Any]:
    return pins_for_packing(kernel.tuned_as, target, {**config, "algorithm": DIRECT})


def _declines(conv: Conv, target: CpuTarget) -> list[Problem]:
    if not conv.is_integer and conv.dtype != "bfloat16":
        return [Problem(FAMILY, "family conv_dot takes only bfloat16, int8 and uint8.")]
    if conv.group_inputs == 1 and fills_lanes(conv, target.unit.lanes):
        return [Problem(FAMILY, "family conv_dot takes no depthwise convolution.")]
    return []


def _lower(kernel: Conv | FusedConv, target: CpuTarget, config: Config) -> Program:
    from fusetune.operators.conv.dots.kernel import dot_program

    return dot_program(kernel, DotTiling.of(kernel.tuned_as, target, config), target)


CONV_DOT = Family(
    "conv_dot",
    1,
    Conv.op,
    ("cpu",),
    dot_space,
    _lower,
    _declines,
    in_models=True,
    packing_pins=_packing_pins,
)
