"""The CPU family's knobs, rules, features and first guesses."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.cpu.model import Analysis, analyse
from fusetune.operators.gemm.cpu.shapes import (
    MAX_TILE_WIDTH,
    register_tiles,
    split_cost,
    split_problems,
    thread_splits,
    tile_registers,
    tiles_as_wide,
    up_to,
)
from fusetune.operators.gemm.cpu.tiling import PACKING, Tiling
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.family import FAMILY, Family, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

_K_BLOCKS = (4, 6, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096)
N_BLOCKS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16384)
UNROLLS = (1, 2, 4, 8)
_CACHE_SIZE = 4096
_MAX_UNROLL = 16
# With at most this many rows, streaming B from memory costs as much as the arithmetic.
_FEW_ROWS = 32
# With at most this many rows, a separate pass to pack B takes enough time to be worth avoiding.
_SOME_ROWS = 384


@lru_cache(8)  # so that the search and the cost model share its analyses
def cpu_space(gemm: Gemm, target: CpuTarget) -> Space:
    methods = ["packed"]
    if not (gemm.b_transposed or gemm.widens_b):
        methods += ["direct"] if gemm.b_constant else ["direct", "fused"]
    if (gemm.b_transposed or gemm.n == 1) and not gemm.widens_b:
        methods.append("dot")
    choices: dict[str, tuple[object, ...]] = {
        "method": tuple(methods),
        "tile": tuple(sorted({t for method in methods for t in _tiles(gemm, target, method)})),
        "k_block": up_to(_K_BLOCKS, gemm.k),
        "n_block": up_to(N_BLOCKS, gemm.n),
        "unroll": UNROLLS,
        "copy_a": (False,) if gemm.a_transposed else (False, True),
        "prefetch": (False, True, "stream") if _may_stream(gemm) else (False, True),
        "split": thread_splits(gemm, target),
    }
    guesses = _guesses(gemm, target, methods)
    knobs = tuple(
        Knob(name, values, Knob(name, values, values[0]).closest(guesses[0][name]))
        for name, values in choices.items()
    )

    @lru_cache(_CACHE_SIZE)
    def analysed(*values: object) -> Analysis:
        config = dict(zip(choices, values, strict=True))
        return analyse(Tiling.fit(gemm, target.unit.lanes, config), target)

    def model_of(config: Config) -> Analysis:
        return analysed(*(config[name] for name in choices))

    return Space(
        knobs,
        problems=partial(tile_problems, target),
        features=lambda config: model_of(config).features,
        estimate_ms=lambda config: model_of(config).estimate_ms,
        signature=partial(Tiling.fit, gemm, target.unit.lanes),
        guesses=tuple(map(Space(knobs).snap, guesses[1:])),
    )


def _may_stream(gemm: Gemm) -> bool:
    return gemm.b_constant and gemm.m <= _SOME_ROWS


def _tiles(gemm: Gemm, target: CpuTarget, method: str) -> list[tuple[int, int]]:
    """Return the tiles that fit the registers and are worth a trial, the most promising first."""
    unit = target.unit
    if method == "dot":
        return register_tiles(gemm.m, gemm.n, unit.registers, min(MAX_TILE_WIDTH, unit.lanes))
    return register_tiles(gemm.m, ceil_div(gemm.n, unit.lanes), unit.registers)


def _guesses(gemm: Gemm, target: CpuTarget, methods: list[str]) -> list[Config]:
    """Return a config for each regime that could win, the likeliest first."""
    lanes, splits = target.unit.lanes, thread_splits(gemm, target)

    def guess(method: str, k_block: int, rank: int = 0, **changes: object) -> Config:
        tiles = _tiles(gemm, target, method)
        tile = changes.get("tile") or tiles[min(rank, len(tiles) - 1)]
        assert isinstance(tile, tuple)
        depth = gemm.k if method == "dot" else min(k_block, gemm.k)
        return {
            "method": method,
            "tile": tile,
            "k_block": k_block,
            "n_block": max(1, target.l2_bytes * 3 // 8 // (4 * depth)),
            "unroll": 2 if method == "dot" else 4,
            "copy_a": gemm.dtype != "float32" and method in PACKING,
            "prefetch": "stream" if method == "packed" and _may_stream(gemm) else method in PACKING,
            "split": min(splits, key=partial(split_cost, gemm, lanes, tile)),
            **changes,
        }

    deep = [guess("packed", 1024), guess("packed", 1024, 1), guess("packed", 384)]
    deep += [guess("packed", 1024, 2, prefetch=False)]
    in_place = [guess("dot", gemm.k)] if "dot" in methods else []
    if "direct" in methods:
        if 4 * gemm.k * gemm.n <= target.l1_bytes:
            in_place.append(guess("direct", gemm.k))
        elif gemm.m <= _FEW_ROWS:
            # A few rows of B at a time, read end to end, suit the hardware's prefetcher.
            narrow = min(_tiles(gemm, target, "direct"), key=lambda t: (-t[0], abs(t[1] - 2)))
            in_place += [guess("direct", k_block, tile=narrow) for k_block in (8, 4)]
    if "fused" in methods and gemm.m <= _FEW_ROWS:
        shallow = [guess(method, 32, n_block=1024) for method in ("fused", "packed")]
        deep = [*shallow, guess("fused", 64, 1), *deep]
    elif "fused" in methods and gemm.m <= _SOME_ROWS:
        deep += [guess("fused", 1024), guess("fused", 384, 1), guess("direct", 384, 1)]
    is_large = gemm.n > 1 and 4 * gemm.k * gemm.n > target.l1_bytes
    guesses = deep + in_place if is_large and gemm.m > 4 else in_place + deep
    if is_large and _may_stream(gemm):
        # With blocks of one panel, the tiles wait for memory only in the first.
        by_panel = guess("packed", 1024, n_block=1)
        guesses.insert(0 if gemm.m <= _FEW_ROWS and gemm.dtype == "float32" else 1, by_panel)
    return guesses


def tile_problems(target: CpuTarget, config: Config) -> list[Problem]:
    """Return what is wrong with a config's tile, unroll and split."""
    found = []
    rows, width = config["tile"]
    unit = target.unit
    if (needed := tile_registers(rows, width)) > unit.registers:
        message = f"tile {rows} × {width} needs {needed} vector registers"
        found.append(Problem("tile", f"{message}, but {target.isa} has {unit.registers}."))
    if config.get("method") == "dot" and width > unit.lanes:
        found.append(Problem("tile", f"a dot tile is at most {unit.lanes} columns wide."))
    if config["unroll"] > _MAX_UNROLL:
        found.append(Problem("unroll", f"unroll is at most {_MAX_UNROLL}."))
    return found + split_problems(config["split"], target)


def _lower(kernel: Gemm | FusedGemm, target: CpuTarget, config: Config) -> Program:
    from fusetune.operators.gemm.cpu.kernel import program

    return program(Tiling.fit(kernel, target.unit.lanes, config))


def _packing_pins(kernel: Gemm | FusedGemm, target: CpuTarget, config: Config) -> dict[str, Any]:
    """Pin the width and the depth of a panel. The depth is rounded to a multiple of the unroll."""
    if not kernel.tuned_as.b_constant:
        return {}
    pins = {FAMILY: CPU.name, "method": config["method"]}

    def layout(unroll: int) -> object:
        return Tiling.fit(kernel, target.unit.lanes, {**config, "unroll": unroll}).packed_b

    if (own := layout(config["unroll"])) is None:
        return pins
    registers = target.unit.registers
    return pins | {
        "tile": tiles_as_wide(config["tile"], lambda *tile: tile_registers(*tile) <= registers),
        "k_block": config["k_block"],
        "unroll": [each for each in sorted({*UNROLLS, config["unroll"]}) if layout(each) == own],
    }


def _declines(gemm: Gemm, target: CpuTarget) -> list[Problem]:
    if gemm.is_plain or gemm.widens_b:
        return []
    return [Problem(FAMILY, "family cpu takes no quantised GEMM.")]


CPU: Family = Family(
    "cpu",
    1,
    "gemm",
    ("cpu",),
    cpu_space,
    _lower,
    _declines,
    in_models=True,
    packing_pins=_packing_pins,
)
