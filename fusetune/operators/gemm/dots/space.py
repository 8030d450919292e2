"""The family's knobs, rules, features and first guesses."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.cpu.shapes import (
    register_tiles,
    split_cost,
    thread_splits,
    tile_registers,
    tiles_as_wide,
    up_to,
)
from fusetune.operators.gemm.cpu.space import CPU, N_BLOCKS, UNROLLS, cpu_space, tile_problems
from fusetune.operators.gemm.dots.model import analyse
from fusetune.operators.gemm.dots.tiling import DotTiling, can_read_a_in_place, dot_of
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import is_varying
from fusetune.spaces.family import FAMILY, Family, Lowered
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space

_M_BLOCKS = (16, 32, 64, 128, 256, 512, 1024, 4096)
_CACHE_SIZE = 4096
_FEW_ROWS = 4
_DEEP_BLOCK = 1024


@lru_cache(8)  # so that the search and the cost model share its analyses
def _space(gemm: Gemm, target: CpuTarget) -> Space:
    choices: dict[str, tuple[object, ...]] = {
        "tile": tuple(sorted(_tiles(gemm, target))),
        "m_block": up_to(_M_BLOCKS, gemm.m),
        "n_block": up_to(N_BLOCKS, gemm.n),
        "unroll": UNROLLS,
        "copy_a": (False, True) if can_read_a_in_place(gemm, dot_of(gemm, target)) else (True,),
        "prefetch": (False, True) if gemm.b_constant else (False,),
        "split": thread_splits(gemm, target),
    }
    first, *others = _guesses(gemm, target)
    knobs = tuple(
        Knob(name, values, Knob(name, values, values[0]).closest(first[name]))
        for name, values in choices.items()
    )
    tiling_of = partial(DotTiling.of, gemm, target)
    analysed = lru_cache(_CACHE_SIZE)(partial(analyse, target=target))
    handicap_ms = _handicap_ms(gemm, target)
    return Space(
        knobs,
        problems=partial(tile_problems, target),
        features=lambda config: analysed(tiling_of(config)).features,
        estimate_ms=lambda config: analysed(tiling_of(config)).estimate_ms + handicap_ms,
        signature=tiling_of,
        guesses=tuple(map(Space(knobs).snap, others)),
    )


def _handicap_ms(gemm: Gemm, target: CpuTarget) -> float:
    """Return a time that ranks this family behind `cpu`, where reading B in place is faster.

    The model of `cpu` overestimates those kernels' times, so the estimates alone would not.
    """
    if not (gemm.is_plain and (gemm.n == 1 or (gemm.m <= _FEW_ROWS and not gemm.b_constant))):
        return 0
    rival = cpu_space(gemm, target)
    return rival.estimate_ms(rival.default) if rival.estimate_ms else 0


def _tiles(gemm: Gemm, target: CpuTarget) -> list[tuple[int, int]]:
    """Return the tiles that fit the registers and are worth a trial, the most promising first."""
    spare = dot_of(gemm, target).spare_registers
    unit = target.unit
    return register_tiles(gemm.m, ceil_div(gemm.n, unit.lanes), unit.registers - spare)


def _guesses(gemm: Gemm, target: CpuTarget) -> list[Config]:
    """Return a config for each regime that could win, the likeliest first."""
    dot, lanes, tiles = dot_of(gemm, target), target.unit.lanes, _tiles(gemm, target)
    # The numbers of A's rows, and of B's columns, that would fill L2.
    rows, columns = (target.l2_bytes / (gemm.k * ITEM_BYTES[x]) for x in (dot.a_dtype, dot.b_dtype))

    def guess(rank: int, m_block: float, n_block: float, **changes: object) -> Config:
        tile = tiles[min(rank, len(tiles) - 1)]
        return {
            "tile": tile,
            "m_block": max(1, int(m_block)),
            "n_block": max(1, int(n_block)),
            # Where the addition is apart, LLVM would reorder those of several steps, and spill.
            "unroll": 1 if dot.a_dtype == "int16" else 4,
            "copy_a": False,
            "prefetch": True,
            "split": min(thread_splits(gemm, target), key=partial(split_cost, gemm, lanes, tile)),
            **changes,
        }

    # Either one panel at a time passes over a block of rows, or the rows pass over a block of B.
    by_panel = [guess(rank, rows / 4, 1) for rank in range(3)]
    by_rows = [guess(rank, gemm.m, columns / 4) for rank in range(2)]
    others = [guess(0, rows / 4, 1, unroll=8), guess(0, gemm.m, columns / 2, prefetch=False)]
    if not gemm.b_constant:  # B is packed again for each block of rows
        return [*by_rows, guess(0, gemm.m, 1), *others]
    if gemm.m <= 2 * tiles[0][0]:  # the hardware's prefetcher is often better at one stream
        return [guess(0, gemm.m, 1, prefetch=False), *by_panel, guess(1, gemm.m, 1, prefetch=False)]
    return [*by_panel, *others, *by_rows]


def _lower(kernel: Gemm | FusedGemm, target: CpuTarget, config: Config) -> Lowered:
    from fusetune.operators.gemm.dots.kernel import program

    if is_varying((gemm := kernel.tuned_as).n) or is_varying(gemm.k):  # which only `cpu` takes
        return CPU.lower(kernel, target, {**config, "method": "packed", "k_block": _DEEP_BLOCK})
    return program(DotTiling.of(kernel, target, config))


def _packing_pins(kernel: Gemm | FusedGemm, target: CpuTarget, config: Config) -> dict[str, Any]:
    """Pin the width of a panel, which spans all of K."""
    if not kernel.tuned_as.b_constant:
        return {}
    rows, width = config["tile"]
    registers = target.unit.registers - dot_of(kernel.tuned_as, target).spare_registers
    registers = max(registers, tile_registers(rows, width))
    tiles = tiles_as_wide(config["tile"], lambda *tile: tile_registers(*tile) <= registers)
    return {FAMILY: CPU_DOT.name, "tile": tiles}


def _declines(gemm: Gemm, target: CpuTarget) -> list[Problem]:
    if (gemm.compute_dtype or gemm.dtype) in ("bfloat16", "int8", "uint8") and not gemm.group_size:
        return []
    return [Problem(FAMILY, "family cpu_dot takes only bfloat16 and 8-bit GEMMs with no groups.")]


CPU_DOT: Family = Family(
    "cpu_dot",
    1,
    "gemm",
    ("cpu",),
    _space,
    _lower,
    _declines,
    in_models=True,
    packing_pins=_packing_pins,
)
