"""An analytic model of a dot-product kernel, on the same scale as that of the family `cpu`."""

from __future__ import annotations

import math

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.gemm.cpu.model import (
    BYTES_PER_CYCLE,
    CYCLES_PER_MS,
    FROM_L3,
    WAKING_CYCLES,
    Analysis,
    step_cycles,
)
from fusetune.operators.gemm.dots.tiling import DotTiling

# The time of the operations that take several instructions, as a multiple of an FMA's.
_SLOWER = {"fma": 1.1, "pmaddwd": 1.5, "smlal": 3}


def analyse(tiling: DotTiling, target: CpuTarget) -> Analysis:
    """Model the slowest thread's work."""
    gemm, dot, lanes = tiling.gemm, tiling.dot, tiling.lanes
    rows, width = gemm.m / tiling.row_tiles, tiling.columns // lanes
    wholes = (gemm.batch, tiling.row_tiles, tiling.panels)
    batches, row_tiles, panels = map(ceil_div, wholes, tiling.split)
    m_blocks, n_blocks = (
        ceil_div(row_tiles, tiling.block_tiles),
        ceil_div(panels, tiling.block_panels),
    )
    share_of_b = batches * panels / tiling.panels
    whole_panels, rest = divmod(ceil_div(gemm.n, lanes), width)
    word = whole_panels * step_cycles(rows, width) + (step_cycles(rows, rest) if rest else 0)
    multiplying = share_of_b * row_tiles * word * tiling.words * _SLOWER.get(dot.name, 1)
    tile_ends = batches * row_tiles * panels * (20 + rows * width * (2 if tiling.quantises else 1))

    a_elements, b_elements = batches * row_tiles * rows * gemm.k, share_of_b * gemm.n * gemm.k
    per_a_vector = (3 if tiling.quantises else tiling.copy_a) + 6 * gemm.a_transposed
    per_b_vector = 0 if gemm.b_constant else m_blocks * (4 if gemm.b_transposed else 1.5)
    copying = (a_elements * per_a_vector + b_elements * per_b_vector) / lanes

    row_bytes = gemm.k * ITEM_BYTES[dot.a_dtype]
    a_over_l2 = tiling.block_tiles * rows * row_bytes / target.l2_bytes
    b_over_l2 = tiling.block_panels * tiling.panel_bytes / target.l2_bytes
    # A block that outgrows L2 is read again each time that it is used.
    a_misses, b_misses = (min(1, max(0, x - 0.75)) for x in (a_over_l2 + b_over_l2, b_over_l2))
    a_bytes = ITEM_BYTES[gemm.dtype] + (n_blocks - 1) * FROM_L3 * a_misses * row_bytes / gemm.k
    b_reads = 1 + FROM_L3 * (m_blocks - 1 + (row_tiles - m_blocks) * b_misses)
    b_bytes = b_reads * ITEM_BYTES[dot.b_dtype if gemm.b_constant else gemm.inputs[1].dtype]
    c_bytes = batches * row_tiles * rows * panels * tiling.columns * ITEM_BYTES[gemm.out_dtype]
    moving = (a_elements * a_bytes + b_elements * b_bytes + c_bytes) / BYTES_PER_CYCLE
    waking = WAKING_CYCLES if tiling.threads > 1 else 0
    cycles = math.hypot(multiplying + tile_ends + copying, moving) + waking
    features = {
        "register_use": (rows * width + width + 1) / target.unit.registers,
        "loads_per_fma": (rows + width) / (rows * width),
        "tile_aspect": rows / width,
        "multiplying_over_ideal": multiplying * 4 * lanes * dot.steps * target.threads / gemm.flops,
        "tile_ends_share": tile_ends / cycles,
        "copying_share": copying / cycles,
        "moving_share": moving / cycles,
        "depth": tiling.words,
        "block_columns": tiling.block_panels * tiling.columns,
        "row_tiles": row_tiles,
        "a_block_over_l2": a_over_l2,
        "b_block_over_l2": b_over_l2,
        "panel_over_l1": tiling.panel_bytes / target.l1_bytes,
        "a_rows_over_l1": tiling.rows * row_bytes / target.l1_bytes,
        "unrolled_fmas": tiling.unroll * rows * width,
        "thread_use": tiling.threads / target.threads,
        "column_padding": tiling.panels * tiling.columns / gemm.n,
    }
    return Analysis(cycles / CYCLES_PER_MS, features)
