"""An analytic model of a CPU kernel: a rough time, and features that hold on any processor.

The cost model learns to correct the time, so only its trend with each knob matters.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.gemm.cpu.tiling import Tiling

CYCLES_PER_MS = 3e6
SUMS_IN_FLIGHT = 8  # two FMA units with a latency of four cycles need this many independent sums
BYTES_PER_CYCLE = 12  # from beyond L2, for one core
FROM_L3 = 0.3  # what such a read costs if it is repeated soon, and is easy to prefetch
WAKING_CYCLES = 10_000  # of the other threads


class Analysis(NamedTuple):
    estimate_ms: float
    features: dict[str, float]


def step_cycles(rows: float, width: float) -> float:
    """Return the cycles of one step of K for a tile: bound by FMAs, loads or their latency."""
    return (max(rows * width, rows + width, SUMS_IN_FLIGHT) + 0.1 * (rows + width)) / 2


def analyse(tiling: Tiling, target: CpuTarget) -> Analysis:
    """Model the slowest thread's work."""
    gemm, lanes, is_dot = tiling.gemm, tiling.lanes, tiling.method == "dot"
    rows = gemm.m / tiling.row_tiles
    width = tiling.columns if is_dot else tiling.columns // lanes
    batches, row_tiles, panels = (
        ceil_div(whole, parts)
        for whole, parts in zip(
            (gemm.batch, tiling.row_tiles, tiling.panels), tiling.split, strict=True
        )
    )
    share_of_b = batches * panels / tiling.panels
    whole_panels, rest = divmod(gemm.n if is_dot else ceil_div(gemm.n, lanes), width)
    row_of_tiles = whole_panels * step_cycles(rows, width) + (
        step_cycles(rows, rest) if rest else 0
    )
    steps = ceil_div(gemm.k, lanes) if is_dot else gemm.k
    multiplying = share_of_b * row_tiles * row_of_tiles * steps
    multiplying *= 2 if gemm.sum_dtype == "int32" else 1  # integers have no multiply-add
    # Each block of K starts the pipeline again, and loads and stores the tile's sums.
    tile_ends = (
        batches * row_tiles * panels * tiling.k_blocks * (20 + rows * width * (3 if is_dot else 1))
    )
    b_vectors = share_of_b * gemm.n * gemm.k / lanes
    packs = tiling.method == "packed" and not gemm.b_constant
    packing = (
        b_vectors * (3 if gemm.b_transposed else 1) / (2 if tiling.packs_in_tile else 1)
        if packs
        else 0
    )
    n_blocks = ceil_div(panels, tiling.block_panels)
    a_elements = batches * row_tiles * rows * gemm.k * n_blocks
    copying = 2 * a_elements / lanes if tiling.copy_a else 0
    if gemm.a_transposed:  # each thread transposes all of its rows, once
        copying = 6 * a_elements / n_blocks / lanes

    block_columns = tiling.block_panels * tiling.columns
    block_over_l2 = 4 * block_columns * tiling.depth / target.l2_bytes
    # A block that outgrows L2 is read again for each row of tiles.
    b_reads = 1 + (row_tiles - 1) * FROM_L3 * min(1, max(0, block_over_l2 - 0.75))
    c_elements = batches * row_tiles * rows * panels * tiling.columns * tiling.k_blocks
    moved_bytes = 4 * (b_vectors * lanes * b_reads + a_elements + c_elements)
    moving = moved_bytes / BYTES_PER_CYCLE
    waking = WAKING_CYCLES if tiling.threads > 1 else 0
    cycles = math.hypot(multiplying + tile_ends + packing + copying, moving) + waking
    ideal = gemm.flops / (4 * lanes * target.threads)
    features = {
        "register_use": (rows * width + width + 1) / target.unit.registers,
        "loads_per_fma": (rows + width) / (rows * width),
        "tile_aspect": rows / width,
        "multiplying_over_ideal": multiplying / ideal,
        "tile_ends_share": tile_ends / cycles,
        "copying_share": (packing + copying) / cycles,
        "moving_share": moving / cycles,
        "depth": tiling.depth,
        "k_blocks": tiling.k_blocks,
        "block_columns": block_columns,
        "row_tiles": row_tiles,
        "b_block_over_l2": block_over_l2,
        "panel_over_l1": 4 * tiling.columns * tiling.depth / target.l1_bytes,
        "a_rows_over_l1": 4 * tiling.rows * tiling.depth / target.l1_bytes,
        "unrolled_fmas": tiling.unroll * rows * width,
        "thread_use": tiling.threads / target.threads,
        "column_padding": tiling.panels * tiling.columns / gemm.n,
    }
    return Analysis(cycles / CYCLES_PER_MS, features)
