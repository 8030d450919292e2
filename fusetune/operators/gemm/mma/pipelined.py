"""The pipelined mma kernel: the GPU resources that it needs, and its source."""

from __future__ import annotations

import math

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.cuda.ranges import at_largest
from fusetune.devices.cuda.source import WARP_SIZE, ampere_source, source_beside
from fusetune.devices.target import STATIC_SHARED_BYTES, CudaTarget
from fusetune.operators.gemm.gpu import model, source
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.gpu.source import ImplicitGemm
from fusetune.operators.gemm.mma.factors import FRAGMENT, STEP_BYTES, VECTOR_BYTES
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.space import Config

_SPARE_REGISTERS = 40
_FRAGMENT_BYTES = FRAGMENT * STEP_BYTES


def constants(config: Config) -> dict[str, int]:
    """Return the template's constants for a config.

    The kernel has one level of grid, of fragments and of steps, where the schedule has two.
    """
    i, j, k = config["i_factors"], config["j_factors"], config["k_factors"]
    return {
        "WARPS_DOWN": i[2],
        "WARPS_ACROSS": j[2],
        "DOWN": i[3] * i[4],
        "ACROSS": j[3] * j[4],
        "MMA_STEPS": k[1] * k[2],
        "STAGES": config["stages"],
        "SWIZZLE": config["swizzle"],
    }


def _tile_bytes(rows: int, row_bytes: int, swizzle: bool) -> int:
    """Return a tile's size in shared memory.

    Rows that aren't swizzled are padded to an odd number of 16-byte chunks.
    """
    chunks = row_bytes // VECTOR_BYTES
    swizzled = swizzle and math.gcd(chunks, 8) in (8, chunks)
    return rows * VECTOR_BYTES * (chunks if swizzled else chunks | 1)


def blocking(gemm: Gemm, target: CudaTarget, config: Config) -> Blocking:
    warps_down, warps_across, down, across, steps, stages, swizzle = constants(config).values()
    item_bytes, warps = ITEM_BYTES[gemm.dtype], warps_down * warps_across
    rows, columns = FRAGMENT * warps_down * down, FRAGMENT * warps_across * across
    depth = steps * STEP_BYTES // item_bytes
    a_rows, a_columns = (depth, rows) if gemm.a_transposed else (rows, depth)
    b_rows, b_columns = (columns, depth) if gemm.b_transposed else (depth, columns)
    stage_bytes = _tile_bytes(a_rows, a_columns * item_bytes, bool(swizzle))
    stage_bytes += _tile_bytes(b_rows, b_columns * item_bytes, bool(swizzle))
    stored_bytes = ITEM_BYTES[source.stored_dtype(gemm, config["split_k"])]
    write_back_bytes = warps * FRAGMENT * (FRAGMENT * across + 8) * stored_bytes

    math_cycles = rows * columns * depth * item_bytes / 2 / target.chip.mma_products_per_cycle
    moved_bytes = warps * (down + across) * steps * _FRAGMENT_BYTES + stage_bytes
    move_cycles = moved_bytes / model.SHARED_BYTES_PER_CYCLE
    barrier_cycles = 30
    return Blocking(
        rows,
        columns,
        depth,
        threads=WARP_SIZE * warps,
        # The sums, and the operands of this mma step and the next.
        registers=8 * down * across + 8 * (down + across) + _SPARE_REGISTERS,
        shared_bytes=max(stages * stage_bytes, write_back_bytes),
        split_k=config["split_k"],
        raster=model.band(config["raster"], ceil_div(gemm.m, rows), ceil_div(gemm.n, columns)),
        step_cycles=math.hypot(math_cycles, 0.7 * move_cycles) + barrier_cycles,
        steps_in_flight=stages - 1,
    )


def _multiply(gemm: Gemm) -> str:
    """Return the source of a function for one mma: 16 rows by 8 columns by 32 bytes of K."""
    types = f"{source.product_types(gemm)}.{source.PTX_TYPES[gemm.sum_dtype]}"
    shape = f"m16n8k{STEP_BYTES // ITEM_BYTES[gemm.dtype]}"
    operands = ", ".join(source.registers(*each) for each in ((0, 4), (4, 4), (8, 2), (0, 4)))
    kind = source.sum_constraint(gemm)
    return f"""
DEVICE void multiply(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {{
  asm volatile("mma.sync.aligned.{shape}.row.col.{types} {operands};"
      : {", ".join(f'"+{kind}"(d[{i}])' for i in range(4))}
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}}
"""


def program(implicit: ImplicitGemm, target: CudaTarget, config: Config) -> DeviceProgram:
    gemm = implicit.gemm
    blocks = blocking(at_largest(gemm), target, config)
    # A model's convolution may write a wider type than it was tuned with, through more memory.
    static = config["shared_scope"] == "shared" and blocks.shared_bytes <= STATIC_SHARED_BYTES
    dynamic_bytes = 0 if static else blocks.shared_bytes
    launch = implicit.launch(implicit.arrays(blocks.split_k), blocks, dynamic_bytes)
    parts = [
        f"#define STATIC_SHARED {static:d}",
        ampere_source(),
        _multiply(gemm),
        source_beside(__file__, "kernel.cu"),
    ]
    return source.assemble(implicit, blocks, launch, constants(config), *parts)
