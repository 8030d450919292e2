"""The family's knobs, rules, features and first guesses."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from fusetune.arrays import ceil_div, evenly
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.cpu.model import Analysis
from fusetune.operators.gemm.cpu.shapes import register_tiles, split_problems, thread_counts, up_to
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.grouped.blocking import Blocking
from fusetune.operators.gemm.grouped.model import analyse, tile_registers
from fusetune.operators.gemm.quantising import GROUP_STEP
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.family import FAMILY, Family, Program
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

_K_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_N_BLOCKS = (32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16384)
_UNROLLS = (16, 32, 64)
_PREFETCHES = (0, 1024, 2048, 4096, 8192)
_MAX_DIRECT_ROWS = 8
_MAX_DIRECT_WIDTH = 4  # Wider tiles stream B more slowly, though they do less work.
_CACHE_SIZE = 4096


@lru_cache(8)  # so that the search and the cost model share its analyses
def grouped_space(gemm: Gemm, target: CpuTarget) -> Space:
    methods = _methods(gemm)
    k_blocks, n_blocks = up_to(_K_BLOCKS, gemm.k), up_to(_N_BLOCKS, gemm.n)
    # A direct tile takes whole groups, and one group is too little work to pay for its start.
    shallowest = 0 if "dequantised" in methods else min(2 * gemm.group_size, k_blocks[-1])
    choices: dict[str, tuple[object, ...]] = {
        "method": methods,
        "tile": tuple(sorted({t for method in methods for t in _tiles(gemm, target, method)})),
        "k_block": tuple(each for each in k_blocks if each >= shallowest),
        "n_block": n_blocks if gemm.m > 1 else n_blocks[-1:],  # One row reuses no block.
        "unroll": tuple(each for each in _UNROLLS if gemm.group_size % each == 0),
        "prefetch": _PREFETCHES,
        "split": _splits(gemm, target),
    }
    guesses = _guesses(gemm, target)
    knobs = tuple(
        Knob(name, values, Knob(name, values, values[0]).closest(guesses[0][name]))
        for name, values in choices.items()
    )

    @lru_cache(_CACHE_SIZE)
    def analysed(*values: object) -> Analysis:
        return analyse(Blocking.fit(gemm, target, dict(zip(choices, values, strict=True))), target)

    def model_of(config: Config) -> Analysis:
        return analysed(*(config[name] for name in choices))

    return Space(
        knobs,
        problems=partial(_problems, gemm, target),
        features=lambda config: model_of(config).features,
        estimate_ms=lambda config: model_of(config).estimate_ms,
        signature=partial(Blocking.fit, gemm, target),
        guesses=tuple(map(Space(knobs).snap, guesses[1:])),
    )


def _methods(gemm: Gemm) -> tuple[str, ...]:
    return ("direct",) if gemm.compute_dtype or gemm.m == 1 else ("direct", "dequantised")


def _tiles(gemm: Gemm, target: CpuTarget, method: str) -> list[tuple[int, int]]:
    """Return the tiles that fit the registers and are worth a trial."""
    unit, across = target.unit, ceil_div(gemm.n, target.unit.lanes)
    if method == "dequantised":
        return register_tiles(gemm.m, across, unit.registers)
    limits = range(min(gemm.m, 2), _MAX_DIRECT_ROWS + 1)
    return [
        (rows, width)
        for rows in sorted({evenly(gemm.m, most) for most in limits})
        for width in range(1, min(across, _MAX_DIRECT_WIDTH) + 1)
        if tile_registers(rows, width, dequantises=False) <= unit.registers
    ]


def _splits(gemm: Gemm, target: CpuTarget) -> tuple[tuple[int, int], ...]:
    """Return the ways to divide the rows and columns among all the threads, or fewer."""
    return tuple(
        (rows, count // rows)
        for count in thread_counts(target.threads)
        for rows in range(1, min(count, gemm.m) + 1)
        if count % rows == 0 and count // rows <= gemm.n
    )


def _guesses(gemm: Gemm, target: CpuTarget) -> list[Config]:
    """Return a few configs for each method, the likeliest first."""

    def estimate_ms(config: Config) -> float:
        return analyse(Blocking.fit(gemm, target, config), target).estimate_ms

    def guess(method: str, k_block: int, tile: tuple[int, int]) -> Config:
        weight_bytes = 4 if method == "dequantised" else 1
        n_block = target.l2_bytes // 4 // (weight_bytes * min(k_block, gemm.k))
        is_one_pass = tile[0] == gemm.m and method == "direct"
        config = {
            "method": method,
            "tile": tile,
            "k_block": k_block,
            "n_block": gemm.n if is_one_pass else max(1, n_block),
            "unroll": 32 if gemm.compute_dtype else 16,
            "prefetch": 2048 if is_one_pass else 0,
        }
        return min(({**config, "split": each} for each in _splits(gemm, target)), key=estimate_ms)

    by_method = []
    for method in _methods(gemm):
        depth = max(256, 4 * gemm.group_size) if method == "direct" else 256
        tried = (guess(method, depth, tile) for tile in _tiles(gemm, target, method))
        best, *slower = sorted(tried, key=estimate_ms)
        deeper = guess(method, 2 * depth, best["tile"])
        if method == "direct":
            changed = {**best, "prefetch": 0 if best["prefetch"] else 2048}
        else:
            changed = {**deeper, "n_block": best["tile"][1] * target.unit.lanes}
        by_method.append([best, changed, *slower[:2], deeper])
    likelier, *rest = sorted(by_method, key=lambda configs: estimate_ms(configs[0]))
    return [likelier[0], *(configs[0] for configs in rest), *likelier[1:]]


def _problems(gemm: Gemm, target: CpuTarget, config: Config) -> list[Problem]:
    found = []
    rows, width = config["tile"]
    unit = target.unit
    needed = tile_registers(rows, width, config["method"] == "dequantised")
    if needed > unit.registers:
        message = f"tile {rows} × {width} needs {needed} vector registers"
        found.append(Problem("tile", f"{message}, but {target.isa} has {unit.registers}."))
    if config["unroll"] % GROUP_STEP or config["unroll"] > 2 * _UNROLLS[-1]:
        message = f"unroll must be a multiple of {GROUP_STEP}, up to {2 * _UNROLLS[-1]}."
        found.append(Problem("unroll", message))
    if not isinstance(config["prefetch"], int) or not 0 <= config["prefetch"] <= 2**20:
        found.append(Problem("prefetch", "prefetch is a number of bytes, from 0 to 1048576."))
    return found + split_problems(config["split"], target)


def _lower(kernel: Gemm | FusedGemm, target: CpuTarget, config: Config) -> Program:
    from fusetune.operators.gemm.grouped.kernel import program

    return program(Blocking.fit(kernel, target, config))


def _packing_pins(kernel: Gemm | FusedGemm, target: CpuTarget, config: Config) -> dict[str, Any]:
    """Pin the width and the depth of a panel. Each tile must suit `direct`, which one row needs."""
    if not kernel.tuned_as.b_constant:
        return {}

    def fits(rows: int, width: int) -> bool:
        return tile_registers(rows, width, dequantises=False) <= target.unit.registers

    width = config["tile"][1]
    tiles = [(rows, width) for rows in range(1, _MAX_DIRECT_ROWS + 1) if fits(rows, width)]
    return {FAMILY: CPU_GROUPED.name, "tile": tiles, "k_block": config["k_block"]}


def _declines(gemm: Gemm, target: CpuTarget) -> list[Problem]:
    message = "family cpu_grouped takes only weights that are quantised in groups."
    return [] if gemm.group_size else [Problem(FAMILY, message)]


CPU_GROUPED: Family = Family(
    "cpu_grouped",
    1,
    "gemm",
    ("cpu",),
    grouped_space,
    _lower,
    _declines,
    in_models=True,
    packing_pins=_packing_pins,
)
