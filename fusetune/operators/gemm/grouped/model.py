"""An analytic model of the kernel: a rough time, and features that hold on any processor."""

from __future__ import annotations

import math

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.gemm.cpu.model import SUMS_IN_FLIGHT, Analysis, step_cycles
from fusetune.operators.gemm.grouped.blocking import Blocking

_CYCLES_PER_MS = 3e6
_VECTOR_PIPES = 3.5  # which share all the vector operations. Two of them can multiply.
_BYTES_PER_CYCLE = 16  # from beyond L2, for one core
_STREAMS = 16  # that the hardware's prefetcher follows
_WAKING_CYCLES = 10_000  # of the other threads
# For each instruction, the operations that add one part's products to a vector of sums.
_DOT_OPERATIONS = {"pmaddwd": 2, "pmaddubsw": 2.5, "smlal": 4}


def tile_registers(rows: int, width: int, dequantises: bool) -> int:
    """Count the vector registers for a tile's sums, its weights and one value of A.

    A tile that unpacks words also holds those, and a mask. With one row it holds neither for long.
    """
    if rows == 1:
        return width + 4
    return rows * width + (width + 1 if dequantises else 2 * width + 2)


def _register_pressure(blocking: Blocking, target: CpuTarget) -> float:
    """Return the share of the registers that LLVM would like for a tile.

    If the tile unpacks words, LLVM also tries to keep its totals and its constants in registers.
    """
    width = blocking.columns // blocking.lanes
    wanted = tile_registers(blocking.rows, width, blocking.dequantises)
    if not blocking.dequantises:
        wanted = 2 * (blocking.rows + 1) * width + (2 if blocking.dot else 8)
    return wanted / target.unit.registers


def _step_cycles(blocking: Blocking, rows: float, width: int) -> float:
    """Return a tile's cycles for one step of K, with its share of the work that ends a group."""
    if blocking.dequantises:
        return step_cycles(rows, width)
    zero_points, dot = blocking.gemm.b_zero_points, blocking.dot
    products = rows * width * (_DOT_OPERATIONS.get(dot.name, 1) if dot else 1)
    parts = blocking.word_steps // blocking.part_steps
    unpacking = width * ((parts > 1) * 1.5 if dot else 2.2 + zero_points)
    busiest = max(max(products, SUMS_IN_FLIGHT / 2) / 2, (products + unpacking) / _VECTOR_PIPES)
    ending = rows * width * (1.5 + zero_points / 2 if dot else 1) + 2
    return (busiest + 0.1 * (rows + width)) / blocking.part_steps + ending / blocking.group


def analyse(blocking: Blocking, target: CpuTarget) -> Analysis:
    """Model the slowest thread's work."""
    gemm, lanes, width = blocking.gemm, blocking.lanes, blocking.columns // blocking.lanes
    rows = gemm.m / blocking.row_tiles
    row_tiles = ceil_div(blocking.row_tiles, blocking.split[1])
    panels = ceil_div(blocking.panels, blocking.split[2])
    share_of_b, passes = panels / blocking.panels, ceil_div(row_tiles, blocking.block_tiles)
    whole, rest = divmod(ceil_div(gemm.n, lanes), width)
    row_of_tiles = whole * _step_cycles(blocking, rows, width)
    row_of_tiles += _step_cycles(blocking, rows, rest) if rest else 0
    pressure = _register_pressure(blocking, target)
    spilling = 1 + 0.35 * max(0, pressure - 0.95)
    multiplying = share_of_b * row_tiles * row_of_tiles * blocking.length * spilling
    tile_ends = row_tiles * panels * (blocking.k_blocks * 12 + rows * width * 3)
    weights = share_of_b * gemm.n * gemm.k * passes
    preparing = 2 * weights / lanes if blocking.dequantises else 0
    if blocking.dequantises:
        tile_ends += row_tiles * panels * blocking.k_blocks * rows * width
    if blocking.dot:
        preparing += row_tiles * rows * (3 * gemm.k / lanes + 12 * blocking.groups)

    weight_bytes = blocking.bits / 8 + 4 * len(gemm.group_inputs) / blocking.group
    block_columns = blocking.block_panels * blocking.columns
    block_bytes = block_columns * blocking.depth * (4 if blocking.dequantises else weight_bytes)
    block_over_l2 = block_bytes / target.l2_bytes
    # A block that outgrows L2 is read again for each row of tiles.
    spilled = min(1, max(0, block_over_l2 - 0.75)) * block_bytes / (block_columns * blocking.depth)
    streams = len(gemm.group_inputs) * ceil_div(blocking.depth, blocking.group)
    is_exposed = streams > _STREAMS or blocking.block_tiles == 1  # to the latency of memory
    waiting = 1.15 if is_exposed and not blocking.prefetch else 1
    b_bytes = weights * (weight_bytes * waiting + spilled * (blocking.block_tiles - 1))
    a_reads = ceil_div(panels, blocking.block_panels) * (0.25 if blocking.dot else 1)
    other_bytes = 4 * row_tiles * rows * (gemm.k * a_reads + panels * blocking.columns)
    moving = (b_bytes + other_bytes) / _BYTES_PER_CYCLE
    waking = _WAKING_CYCLES if blocking.threads > 1 else 0
    cycles = math.hypot(multiplying + tile_ends + preparing, moving) + waking
    features = {
        "register_use": pressure,
        "loads_per_fma": (rows + width) / (rows * width),
        "tile_aspect": rows / width,
        "multiplying_over_ideal": multiplying * 4 * lanes * target.threads / gemm.flops,
        "tile_ends_share": tile_ends / cycles,
        "copying_share": preparing / cycles,
        "moving_share": moving / cycles,
        "depth": blocking.depth,
        "k_blocks": blocking.k_blocks,
        "block_columns": block_columns,
        "row_tiles": row_tiles,
        "scale_streams": streams,
        "b_block_over_l2": block_over_l2,
        "unrolled_fmas": blocking.unroll * rows * width / blocking.part_steps,
        "thread_use": blocking.threads / target.threads,
        "column_padding": blocking.panels * blocking.columns / gemm.n,
    }
    return Analysis(cycles / _CYCLES_PER_MS, features)
