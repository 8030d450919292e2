"""The `conv` family's knobs, rules and first guesses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.conv.cpu.model import analyse
from fusetune.operators.conv.cpu.tiling import DEPTHWISE, DIRECT, WINOGRAD, Tiling, gemm_rows
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.operators.gemm.cpu.model import Analysis
from fusetune.operators.gemm.cpu.shapes import register_tiles, thread_counts, tile_registers, up_to
from fusetune.sizes import bounds
from fusetune.spaces.family import FAMILY, Family, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

_CHANNEL_BLOCKS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_PIXEL_BLOCKS = (32, 64, 128, 256, 512, 1024, 4096, 16384)
_MOST_UNROLL, _MOST_PIXELS = 16, 16
_MOST_DEPTHWISE_TAPS = 64  # along a line, which the depthwise kernel unrolls
_LEAST_WINOGRAD_CHANNELS = 8  # with fewer, the transforms cost more than they save
_WORTH_A_TRIAL = 1.6  # another algorithm's guesses are tried if its estimate is this close

_Choices = dict[str, tuple[Any, ...]]


@lru_cache(8)  # so that the search and the cost model share its analyses
def conv_space(conv: Conv, target: CpuTarget) -> Space:
    fit = partial(Tiling.fit, conv, target.unit.lanes)

    @lru_cache(4096)
    def analysed(tiling: Tiling) -> Analysis:
        return analyse(tiling, target)

    def estimate_ms(config: Config) -> float:
        return analysed(fit(config)).estimate_ms

    def ranked(algorithm: str) -> list[Config]:
        """Return an algorithm's guesses, led by one that the estimate clearly prefers."""
        own: list[Config] = [
            min(({**guess, "thread_split": n} for n in _splits(target.threads)), key=estimate_ms)
            for guess in _guesses(conv, target, algorithm)
        ]
        if estimate_ms(quickest := min(own, key=estimate_ms)) < 0.97 * estimate_ms(own[0]):
            own.insert(0, own.pop(own.index(quickest)))
        return own

    algorithms = _algorithms(conv, target.unit.lanes)
    best, *others = sorted(map(ranked, algorithms), key=lambda own: estimate_ms(own[0]))
    close = [e[0] for e in others if estimate_ms(e[0]) <= _WORTH_A_TRIAL * estimate_ms(best[0])]
    guesses = [best[0], *close, *best[1:], *(own[0] for own in others if own[0] not in close)]

    knobs = [Knob("algorithm", tuple(algorithms), best[0]["algorithm"])]
    choices = {algorithm: knob_choices(conv, target, algorithm) for algorithm in algorithms}
    for name in dict.fromkeys(name for own in choices.values() for name in own):
        takers = tuple(algorithm for algorithm in algorithms if name in choices[algorithm])
        values = tuple(sorted({value for each in takers for value in choices[each][name]}))
        default = Knob(name, values, 0).closest(next(g[name] for g in guesses if name in g))
        when = (("algorithm", takers),) if len(takers) < len(algorithms) else ()
        knobs.append(Knob(name, values, default, when))
    return Space(
        tuple(knobs),
        problems=partial(config_problems, conv, target),
        features=lambda config: analysed(fit(config)).features,
        estimate_ms=estimate_ms,
        signature=fit,
        guesses=tuple(map(Space(tuple(knobs)).snap, guesses[1:])),
    )


def fills_lanes(conv: Conv, lanes: int) -> bool:
    """Return whether several groups fill a vector, as the depthwise algorithm needs."""
    is_narrow = conv.group_inputs <= conv.group_outputs < lanes and lanes % conv.group_outputs == 0
    is_short = conv.kernel[-1] * conv.group_inputs <= _MOST_DEPTHWISE_TAPS
    return is_narrow and is_short and conv.groups > 1


def _algorithms(conv: Conv, lanes: int) -> list[str]:
    if fills_lanes(conv, lanes):
        return [DEPTHWISE] if conv.group_inputs == 1 or conv.is_integer else [DEPTHWISE, DIRECT]
    is_wide = min(conv.in_channels, conv.out_channels) >= _LEAST_WINOGRAD_CHANNELS
    transforms = conv.suits_winograd and is_wide and max(conv.padding) <= 2
    return [DIRECT, *WINOGRAD] if transforms else [DIRECT]


def _splits(threads: int) -> tuple[tuple[int, int], ...]:
    """Return the ways to divide the pixels and the channels among all the threads, or fewer."""
    counts = thread_counts(threads)
    return tuple((n, used // n) for used in counts for n in range(used, 0, -1) if used % n == 0)


def knob_choices(conv: Conv, target: CpuTarget, algorithm: str) -> _Choices:
    splits = _splits(target.threads)
    if algorithm == DEPTHWISE:
        width, most = conv.out_size[-1], min(_MOST_PIXELS, target.unit.registers - 2)
        pixels = {ceil_div(width, ceil_div(width, n)) for n in range(4, most + 1)}
        return {"pixels": tuple(sorted(pixels)), "thread_split": splits}
    vectors = ceil_div(conv.group_outputs, target.unit.lanes)
    tiles = register_tiles(gemm_rows(conv, algorithm), vectors, target.unit.registers)
    in_blocks = {"in_block": up_to(_CHANNEL_BLOCKS, conv.group_inputs)}
    return {
        "register_tile": tuple(sorted(tiles)),
        **(in_blocks if algorithm == DIRECT else {}),
        "out_block": up_to(_CHANNEL_BLOCKS, conv.group_outputs),
        "pixel_block": up_to(
            _PIXEL_BLOCKS, gemm_rows(conv, algorithm) * WINOGRAD.get(algorithm, 1) ** 2
        ),
        "sum_unroll": (1, 2, 4, 8),
        "lookahead": (False, True),
        "thread_split": splits,
    }


def _guesses(conv: Conv, target: CpuTarget, algorithm: str) -> list[Config]:
    """Return a few configs for one algorithm, the likeliest first, with no choice of threads."""
    choices = knob_choices(conv, target, algorithm)
    if algorithm == DEPTHWISE:
        room = target.unit.registers - conv.kernel[-1] - 2
        sizes = sorted(choices["pixels"], key=lambda n: (n > room, conv.out_size[-1] % n > 0, -n))
        return [{"algorithm": algorithm, "pixels": size} for size in sizes[:2]]
    lanes, floats = target.unit.lanes, target.l2_bytes // 4
    vectors = ceil_div(conv.group_outputs, lanes)
    tiles = register_tiles(gemm_rows(conv, algorithm), vectors, target.unit.registers)

    def guess(tile: tuple[int, int], **changes: object) -> Config:
        columns = tile[1] * lanes
        if side := WINOGRAD.get(algorithm):
            patch = (side + 2) ** 2 * (conv.in_channels + columns)
            sizes = {
                "out_block": columns,
                "pixel_block": max(4 * tile[0], floats // 2 // patch) * side**2,
            }
        else:  # a block and the next take half of L2 at most
            inputs = largest_within(choices["in_block"], floats // 4 // (conv.taps * columns))
            depth = conv.taps * min(inputs, conv.group_inputs)
            sizes = {
                "in_block": inputs,
                "out_block": largest_within(choices["out_block"], floats // 4 // depth),
            }
            sizes["pixel_block"] = max(256, floats // 4 // conv.group_inputs)
        fixed = {"algorithm": algorithm, "register_tile": tile, "sum_unroll": 4}
        return {**fixed, "lookahead": conv.inputs[1].size > floats // 16, **sizes, **changes}

    first = guess(tiles[0])
    narrower = guess(tiles[0], out_block=max(1, first["out_block"] // 2), pixel_block=1024)
    return [first, *map(guess, tiles[1:3]), narrower]


def largest_within(sizes: Sequence[int], most: int) -> int:
    return max((size for size in sizes if size <= most), default=sizes[0])


def config_problems(conv: Conv, target: CpuTarget, config: Config) -> list[Problem]:
    found, unit = [], target.unit
    if config["algorithm"] == DEPTHWISE:
        if config["pixels"] > 2 * _MOST_PIXELS:
            found.append(Problem("pixels", f"pixels is at most {2 * _MOST_PIXELS}."))
    else:
        rows, width = config["register_tile"]
        if (needed := tile_registers(rows, width)) > unit.registers:
            message = f"register_tile {rows} × {width} needs {needed} vector registers"
            found.append(
                Problem("register_tile", f"{message}, but {target.isa} has {unit.registers}.")
            )
        if config["sum_unroll"] > _MOST_UNROLL:
            found.append(Problem("sum_unroll", f"sum_unroll is at most {_MOST_UNROLL}."))
    if (threads := math.prod(config["thread_split"])) > target.threads:
        message = f"thread_split uses {threads} threads, but the target has {target.threads}."
        found.append(Problem("thread_split", message))
    return found


def pins_for_packing(conv: Conv, target: CpuTarget, config: Config) -> dict[str, Any]:
    """Return the pins that keep a GEMM's panels, and the blocks that they make, as they are."""
    fit, unit = partial(Tiling.fit, conv, target.unit.lanes), target.unit
    own = fit(config)
    width, vectors = own.columns // unit.lanes, ceil_div(conv.group_outputs, unit.lanes)
    ends = (max(1, rows) for rows in bounds(own.rows))
    tiles = (tile for rows in ends for tile in register_tiles(rows, vectors, unit.registers))
    heights = {config["register_tile"][0], *(rows for rows, wide in tiles if wide == width)}
    splits = {own.split, *_splits(target.threads)}
    return {
        "register_tile": [(rows, width) for rows in sorted(heights)],
        "thread_split": [
            each
            for each in sorted(splits)
            if fit({**config, "thread_split": each}).block_panels == own.block_panels
        ],
        **{name: config[name] for name in ("in_block", "out_block") if name in config},
    }


def _packing_pins(kernel: Conv | FusedConv, target: CpuTarget, config: Config) -> dict[str, Any]:
    pins = {"algorithm": config["algorithm"]}
    if config["algorithm"] == DEPTHWISE:
        return pins
    return pins | pins_for_packing(kernel.tuned_as, target, config)


def _declines(conv: Conv, target: CpuTarget) -> list[Problem]:
    if conv.is_integer and not fills_lanes(conv, target.unit.lanes):
        return [Problem(FAMILY, "family conv takes 8-bit inputs only if they are depthwise.")]
    return []


def _lower(kernel: Conv | FusedConv, target: CpuTarget, config: Config) -> Program:
    from fusetune.operators.conv.cpu.kernel import conv_program

    return conv_program(kernel, Tiling.fit(kernel.tuned_as, target.unit.lanes, config), target)


CONV = Family(
    "conv",
    1,
    Conv.op,
    ("cpu",),
    conv_space,
    _lower,
    _declines,
    in_models=True,
    packing_pins=_packing_pins,
)
