"""An analytic model of a convolution's kernel: a rough time, and features for the cost model."""

from __future__ import annotations

import math

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.conv.cpu.tiling import DEPTHWISE, MOST_POINTERS, WINOGRAD, Tiling
from fusetune.operators.gemm.cpu.model import Analysis, step_cycles

_CYCLES_PER_MS = 3e6
_BYTES_PER_CYCLE = 12  # from beyond L2, for one core
_WAKING_CYCLES = 5_000  # of the other threads
_TRANSFORM_CYCLES = 3  # for one vector at one of Winograd's points, on the way in or out


def analyse(tiling: Tiling, target: CpuTarget) -> Analysis:
    """Model the slowest thread's work."""
    model = _depthwise if tiling.algorithm == DEPTHWISE else _gemm
    multiplying, overhead, moved_bytes, features = model(tiling, target)
    moving = moved_bytes / _BYTES_PER_CYCLE
    cycles = math.hypot(multiplying + overhead, moving) + _WAKING_CYCLES * (tiling.threads > 1)
    features |= {
        "multiplying_over_ideal": multiplying
        * 4
        * tiling.lanes
        * target.threads
        / tiling.conv.flops,
        "overhead_share": overhead / cycles,
        "moving_share": moving / cycles,
        "thread_use": tiling.threads / target.threads,
    }
    return Analysis(cycles / _CYCLES_PER_MS, features)


_Parts = tuple[float, float, float, dict[str, float]]


def _depthwise(tiling: Tiling, target: CpuTarget) -> _Parts:
    conv, width, taps = tiling.conv, tiling.conv.out_size[-1], tiling.conv.kernel[-1]
    lines = ceil_div(conv.pixels // width, tiling.split[0])
    vectors = ceil_div(ceil_div(conv.out_channels, tiling.lanes), tiling.split[1])
    tiles = lines * vectors * ceil_div(width, tiling.height)
    loads = min(tiling.height * taps, (tiling.height - 1) * conv.stride[-1] + conv.reach[-1]) + taps
    line_cycles = max(tiling.height * taps, loads, 8 * taps) / 2 + 0.1 * loads
    moved_bytes = 4 * (conv.inputs[0].size + conv.output.size) / tiling.threads
    features = {
        "register_use": (tiling.height + taps + 1) / target.unit.registers,
        "loads_per_fma": loads / (tiling.height * taps),
    }
    return (
        tiles * line_cycles * conv.depth / taps,
        tiles * (10 + tiling.height),
        moved_bytes,
        features,
    )


def _gemm(tiling: Tiling, target: CpuTarget) -> _Parts:
    conv, lanes, width = tiling.conv, tiling.lanes, tiling.columns // tiling.lanes
    item = tiling.item_bytes
    block_bytes = item * tiling.block_size
    height, row_tiles = tiling.rows / tiling.row_tiles, ceil_div(tiling.row_tiles, tiling.split[0])
    blocks = ceil_div(conv.groups * tiling.out_blocks, tiling.split[1])
    groups = min(conv.groups, blocks * tiling.block_panels / tiling.panels)
    whole, rest = divmod(ceil_div(conv.group_outputs, lanes), width)
    step = whole * step_cycles(height, width) + (step_cycles(height, rest) if rest else 0)
    crosses_lines = tiling.points == 1 < conv.taps and conv.out_size[-1] % tiling.height
    step *= 1.2 if crosses_lines and height > MOST_POINTERS else 1
    passes = row_tiles * groups * tiling.in_blocks * tiling.points
    overhead = passes * tiling.panels * (20 + height * width)

    rows, columns = row_tiles * height, groups * conv.group_outputs
    band_rows, block_columns = (
        tiling.band_tiles * tiling.height,
        tiling.block_panels * tiling.columns,
    )
    band_bytes = item * band_rows * conv.group_inputs
    band_bytes *= math.prod(map(min, conv.stride, conv.kernel))
    if tiling.algorithm in WINOGRAD:
        overhead += rows * tiling.points * (conv.in_channels + columns) / lanes * _TRANSFORM_CYCLES
        band_bytes = 4 * band_rows * tiling.points * (conv.in_channels + block_columns)
    weight_bytes = item * groups * tiling.points * tiling.in_blocks * tiling.panels
    weight_bytes *= tiling.panel_size
    bands, held_bytes = ceil_div(row_tiles, tiling.band_tiles), band_bytes + 2 * block_bytes

    def missing(size: float) -> float:
        """Return the share of the reads of something this large that miss L2."""
        return min(1, max(0, size / target.l2_bytes - 0.6))

    moved_bytes = weight_bytes * (1 + (bands - 1) * missing(weight_bytes + band_bytes) / 2)
    moved_bytes += bands * band_bytes * (blocks - 1) * missing(held_bytes) / 2
    moved_bytes += weight_bytes * row_tiles * missing(2 * block_bytes) / 2
    moved_bytes += item * conv.inputs[0].size / tiling.split[0]
    moved_bytes += item * conv.output.size / tiling.threads
    features = {
        "register_use": (height * width + width + 1) / target.unit.registers,
        "loads_per_fma": (height + width) / (height * width),
        "tile_aspect": height / width,
        "depth": tiling.depth,
        "block_columns": block_columns,
        "bands": bands,
        "band_over_l2": band_bytes / target.l2_bytes,
        "block_over_l2": block_bytes / target.l2_bytes,
        "block_over_l1": block_bytes / target.l1_bytes,
        "unrolled_fmas": tiling.unroll * height * width,
    }
    return passes * step * tiling.depth, overhead, moved_bytes, features
