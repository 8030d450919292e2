"""The flash family, on tensor cores: its knobs, the resources that they need, and its source."""

from __future__ import annotations

import math
from functools import partial

from fusetune.arrays import round_up
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.cuda.source import WARP_SIZE, ampere_source, source_beside
from fusetune.devices.target import CudaTarget, compute_capability
from fusetune.errors import Problem
from fusetune.operators.attention.cuda import model, source
from fusetune.operators.attention.cuda.model import SCHEDULERS, Tiling
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.gpu.model import SHARED_BYTES_PER_CYCLE
from fusetune.operators.gemm.gpu.source import PTX_TYPES
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space

_SUPPORTED = {
    "query_warps": (1, 2, 4, 8),
    "warp_queries": (16, 32),
    "key_tile": (32, 64, 96, 128),
    "key_stages": (1, 2, 3, 4),
}
_LANES = 4  # that share a row of an mma's sums
_MOST_HEAD_SIZE = 256  # at which the sums of 16 rows fill half of a warp's registers
_SPARE_REGISTERS = 44


def _space(attention: Attention, target: CudaTarget) -> Space:
    rows = model.matrix_rows(attention)
    choices = {
        # Warps that have no rows still help to load.
        "query_warps": tuple(n for n in _SUPPORTED["query_warps"] if 16 * n < max(2 * rows, 65)),
        "warp_queries": _SUPPORTED["warp_queries"][: 1 + (rows > 16)],
        "key_tile": tuple(n for n in _SUPPORTED["key_tile"] if n < attention.kv_length + 32),
        "key_stages": _SUPPORTED["key_stages"][:3],
        "hold_queries": (False, True),
        "key_splits": model.split_choices(attention, target),
    }
    tiling = partial(_tiling, attention, target)
    return model.modelled_space(target, choices, _SUPPORTED, tiling, "key_tile")


def _tiling(attention: Attention, target: CudaTarget, config: Config) -> Tiling:
    warps, warp_rows, keys, stages = (config[name] for name in _SUPPORTED)
    holds, rows, width = (
        config["hold_queries"],
        warps * warp_rows,
        round_up(attention.head_size, 16),
    )
    pitch = 2 * width + (16 if width % 64 else 0)
    ring = 2 * stages * keys
    lines = max(ring, keys + rows) if holds else ring + rows

    # The sums and the products take a register each, and the queries and a mask half of one.
    halves = 2 * (width + keys) + width * holds + keys * bool(attention.mask)
    registers = warp_rows * halves // (2 * WARP_SIZE) + warp_rows // 2 + _SPARE_REGISTERS

    math_cycles = 2 * rows * keys * width / target.chip.mma_products_per_cycle
    moved_bytes = 2 * width * (2 * keys * (warps + 1) + (0 if holds else rows))
    # A score takes about seven instructions, or ten with a mask, and each sum is rescaled.
    instructions = rows * (keys * (10 if attention.mask else 7) + width + 80) / WARP_SIZE
    barrier_cycles = 30 if stages > 1 else 60
    others = 0.7 * moved_bytes / SHARED_BYTES_PER_CYCLE, instructions / SCHEDULERS
    return Tiling(
        attention,
        warps,
        warp_rows,
        keys,
        config["key_splits"],
        registers,
        shared_bytes=lines * pitch,
        step_cycles=math.hypot(math_cycles, *others) + barrier_cycles,
        steps_in_flight=max(0.5, stages - 1),
    )


def _multiply(dtype: str) -> str:
    """Return the source of one mma. A lane has two sums in a high row, and two in a low one."""
    item = PTX_TYPES[dtype]
    operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    return f"""
DEVICE void multiply(float* high, float* low, const unsigned (&a)[4], unsigned b0, unsigned b1) {{
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{item}.{item}.f32 {operands};"
      : "+f"(high[0]), "+f"(high[1]), "+f"(low[0]), "+f"(low[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}}
"""


def _lower(kernel: Attention | FusedAttention, target: CudaTarget, config: Config) -> DeviceProgram:
    attention = kernel.tuned_as
    constants = {
        "LANES": _LANES,
        "STAGES": config["key_stages"],
        "HOLDS_QUERIES": config["hold_queries"],
    }
    parts = ampere_source(), _multiply(attention.dtype), source_beside(__file__, "mma.cu")
    return source.assemble(kernel, target, _tiling(attention, target, config), constants, *parts)


def _declines(attention: Attention, target: CudaTarget) -> list[Problem]:
    found = model.too_large(attention)
    if compute_capability(target.arch) < 80:
        found.append(Problem("target", f"flash needs sm_80 or later, and this is {target.arch}."))
    if attention.dtype == "float32":
        found.append(Problem("dtype", "flash takes float16 or bfloat16, not float32."))
    if (size := attention.head_size) > _MOST_HEAD_SIZE:
        message = f"flash takes a head_size of at most {_MOST_HEAD_SIZE}, not {size}."
        found.append(Problem("head_size", message))
    return found


FLASH = Family("flash", 1, Attention.op, ("cuda",), _space, _lower, _declines, in_models=True)
