"""An analytic model of the CPU's attention: a rough time, and features for the cost model."""

from __future__ import annotations

import math

import numpy as np

from fusetune.arrays import ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.attention.cpu.blocking import QUERIES, Blocking
from fusetune.operators.gemm.cpu.model import Analysis, step_cycles

_CYCLES_PER_MS = 3e6
_WAKING_CYCLES = 10_000  # of the other threads
_BYTES_PER_CYCLE = 12  # from beyond L2, for one core
_LEFT_BY_PREFETCH = 0.5  # the share of the waiting for memory
_SOFTMAX_CYCLES, _TRANSPOSE_CYCLES = 5, 3  # for each vector
_TILE_END_CYCLES = 20
_ROUNDING_CYCLES = {"float32": 2, "int32": 6}  # for a vector of q, k or v, by the type of the sums
_WEIGHT_ROUNDING_CYCLES = 2
_DOT_COSTS = {"pmaddwd": 1.5, "smlal": 4}  # in multiply-adds
_CROWDED = 29  # of 32 registers; LLVM loads a few values early, and then spills
_CROWDED_WITH_DOTS = 25  # since a tile then computes its scores too


def analyse(blocking: Blocking, target: CpuTarget) -> Analysis:
    """Model the busiest thread's work."""
    attention, lanes, size = blocking.attention, blocking.lanes, blocking.attention.head_size
    keys = float(blocking.keys_seen.sum())  # over a head's panels
    steps = float(blocking.keys_seen @ blocking.widths)
    blocks = float(np.ceil(blocking.keys_seen / blocking.key_block).sum())
    width, vectors = steps / max(keys, 1), ceil_div(size, lanes)
    if blocking.along == QUERIES:
        height, tiles = blocking.height, ceil_div(size, blocking.height)
        step = step_cycles(height, width) / height + step_cycles(size / tiles, width) * tiles / size
        step *= _DOT_COSTS.get(blocking.dot.name, 1) if blocking.dot else 1
        multiplying = keys * ceil_div(size, blocking.terms) * step * (1 + 0.04 / blocking.unroll)
        if (height + 1) * blocking.width >= (_CROWDED_WITH_DOTS if blocking.dot else _CROWDED):
            multiplying *= 1.06 if blocking.dot else 1.02
        weighing = steps * (_SOFTMAX_CYCLES + _TRANSPOSE_CYCLES * ("query" in attention.mask))
        ends = (keys / height + blocks * tiles) * (_TILE_END_CYCLES + height * width)
        copying = 2 * _TRANSPOSE_CYCLES * size * blocking.widths.sum()
        in_l1 = 4 * lanes * blocking.width * (size + blocking.key_block)
        if blocking.dot:
            rounding = _ROUNDING_CYCLES[blocking.dot.sum_dtype]
            weighing += steps * _WEIGHT_ROUNDING_CYCLES
            copying += rounding * (2 * attention.kv_length + blocking.rows) * vectors
    else:
        multiplying = vectors * (steps + 2 * keys)
        weighing = steps * (2 + _SOFTMAX_CYCLES / lanes)
        ends = blocks * width * (4 * _TILE_END_CYCLES + vectors)
        copying = 2 * vectors * blocking.rows
        in_l1 = 4 * blocking.key_block * (lanes * blocking.width + size)
    if blocking.copy_kv:
        copying += 3 * attention.kv_length * vectors
    over_l1, kv_bytes = in_l1 / target.l1_bytes, 8 * attention.kv_length * size / blocking.terms
    multiplying *= 1 + 0.01 * min(2, max(0, over_l1 - 0.75))
    keys_moved = keys / blocking.terms if kv_bytes > target.l2_bytes else attention.kv_length
    moving = 8 * size * (blocking.rows + keys_moved) / _BYTES_PER_CYCLE
    if blocking.prefetch and blocking.along == QUERIES:
        moving *= _LEFT_BY_PREFETCH
    per_head = math.hypot(multiplying + weighing + ends + copying, moving)
    cycles = blocking.busiest_share * per_head + _WAKING_CYCLES * (blocking.threads > 1)
    ideal = max(1, attention.flops) / (4 * lanes * blocking.terms * blocking.heads)
    features = {
        "register_use": (blocking.height + 1) * blocking.width / target.unit.registers,
        "multiplying_over_ideal": multiplying / ideal,
        "softmax_share": weighing / per_head,
        "tile_ends_share": ends / per_head,
        "copying_share": copying / per_head,
        "moving_share": moving / per_head,
        "depth": blocking.key_block,
        "panel_over_l1": over_l1,
        "kv_over_l2": kv_bytes / target.l2_bytes,
        "unrolled_fmas": blocking.unroll * blocking.height * blocking.width,
        "thread_use": blocking.heads / blocking.busiest_share / target.threads,
    }
    return Analysis(cycles / _CYCLES_PER_MS, features)
