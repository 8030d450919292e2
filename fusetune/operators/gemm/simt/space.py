"""The simt family's knobs, rules and source. It takes every shape, on every GPU."""

from __future__ import annotations

import math
from functools import partial

from fusetune.arrays import ITEM_BYTES, ceil_div, round_up
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.cuda.ranges import at_largest
from fusetune.devices.cuda.source import WARP_SIZE, source_beside
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.gpu import guesses, model, source
from fusetune.operators.gemm.gpu.guesses import BlockingOf
from fusetune.operators.gemm.gpu.model import Blocking
from fusetune.operators.gemm.gpu.source import ImplicitGemm
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, Space

_THREADS = (
    (8, 8),
    (8, 16),
    (8, 32),
    (16, 8),
    (16, 16),
    (32, 4),
    (32, 8),
    (64, 4),
    (128, 1),
    (128, 2),
)
_FEW_ROWS = 32  # beyond this, or as many columns, streaming reads the other operand too often
_MAX_DEPTH = 64
_SPARE_REGISTERS = 36
_SECTOR_BYTES = 32


def _space(gemm: Gemm, target: CudaTarget) -> Space:
    return simt_space(gemm, target, partial(blocking, gemm, target))


def simt_space(gemm: Gemm, target: CudaTarget, blocking_of: BlockingOf) -> Space:
    """Return the space for a GEMM, or for an operator that runs as one."""
    heights = [rows for rows in (1, 2, 4, 8, 16) if rows < 2 * gemm.m]
    widths = [columns for columns in (1, 2, 4, 8) if columns < 2 * gemm.n]
    choices = {
        "method": ("tiled", "stream") if min(gemm.m, gemm.n) <= _FEW_ROWS else ("tiled",),
        "thread_tile": tuple((rows, columns) for rows in heights for columns in widths),
        "threads": _THREADS,
        "depth": (4, 8, 16, 32),
        **guesses.tile_order_choices(gemm, target),
    }
    return guesses.modelled_space(
        gemm,
        target,
        choices,
        blocking_of,
        partial(_problems, gemm, target, blocking_of),
        lambda config: (config["method"], config["thread_tile"], blocking_of(config)),
        likely={"depth": [8], "raster": [8]},
        refined=["raster", "depth", "split_k"],
    )


def blocking(gemm: Gemm, target: CudaTarget, config: Config) -> Blocking:
    (rows, columns), (down, across) = config["thread_tile"], config["threads"]
    depth, threads, block_n = config["depth"], down * across, across * columns
    item_bytes, lanes = ITEM_BYTES[gemm.dtype], target.chip.products_per_cycle
    if config["method"] == "tiled":
        block_m, block_k, in_flight = down * rows, depth, 1
        shared_bytes = 2 * 4 * depth * (round_up(block_m, 4) + round_up(block_n, 4) + 8)
        fetched = sum(round_up(ceil_div(side * depth, threads), 4) for side in (block_m, block_n))
        registers = rows * columns + 2 * (rows + columns) + 2 * fetched
        # A load from shared memory takes the place of about four multiply-adds.
        loads = rows / math.gcd(4, rows) + columns / math.gcd(4, columns)
        slots = depth * (rows * columns + 4 * loads) + 6 * fetched + 20
    else:
        block_m, block_k, in_flight = rows, down * depth, 0
        shared_bytes = 4 * ceil_div(threads, WARP_SIZE) * rows * block_n
        registers = rows * columns + depth * (columns + 2) + 2 * (rows + depth)
        run, length = (depth, gemm.k) if gemm.b_transposed else (columns, gemm.n)
        loads = depth * columns / math.gcd(run, length, 16 // item_bytes)
        a_run = 1 if gemm.a_transposed else math.gcd(depth, gemm.k, 16 // item_bytes)
        loads += rows * depth / a_run
        row_bytes = item_bytes * (block_k if gemm.b_transposed else block_n)
        waste = max(1, 4 * _SECTOR_BYTES / row_bytes)
        slots = depth * (rows + 1) * (columns + 1) + 8 * loads * waste + 20
    return Blocking(
        block_m,
        block_n,
        block_k,
        threads,
        registers + _SPARE_REGISTERS,
        shared_bytes,
        config["split_k"],
        model.band(config["raster"], ceil_div(gemm.m, block_m), ceil_div(gemm.n, block_n)),
        step_cycles=slots * threads / lanes,
        steps_in_flight=in_flight,
    )


def _problems(
    gemm: Gemm, target: CudaTarget, blocking_of: BlockingOf, config: Config
) -> list[Problem]:
    down, across = config["threads"]
    if down * across % WARP_SIZE:
        return [Problem("threads", f"{down} × {across} threads aren't whole warps of 32.")]
    if config["method"] == "stream" and WARP_SIZE % across:
        return [Problem("threads", f"stream needs the threads across, {across}, to divide 32.")]
    return model.exceeded(
        [("depth", "unrolled steps", config["depth"], _MAX_DEPTH)]
    ) + model.problems(gemm, blocking_of(config), target.shared_bytes, "thread_tile", "depth")


def _lower(kernel: Gemm | FusedGemm, target: CudaTarget, config: Config) -> DeviceProgram:
    return program(ImplicitGemm.of(kernel), target, config)


def program(implicit: ImplicitGemm, target: CudaTarget, config: Config) -> DeviceProgram:
    blocks = blocking(at_largest(implicit.gemm), target, config)
    launch = implicit.launch(implicit.arrays(blocks.split_k), blocks, blocks.shared_bytes)
    constants = {
        **dict(zip(("ROWS", "COLUMNS"), config["thread_tile"], strict=True)),
        **dict(zip(("THREADS_DOWN", "THREADS_ACROSS"), config["threads"], strict=True)),
        "DEPTH": config["depth"],
    }
    return source.assemble(
        implicit, blocks, launch, constants, source_beside(__file__, f"{config['method']}.cu")
    )


def _declines(gemm: Gemm, target: CudaTarget) -> list[Problem]:
    return source.mixed_problems("simt", gemm)


SIMT = Family("simt", 1, "gemm", ("cuda",), _space, _lower, _declines, in_models=True)
