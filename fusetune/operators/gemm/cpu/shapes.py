"""Choose the register tiles, block sizes and thread counts that are worth a trial."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from fusetune.arrays import ceil_div, evenly
from fusetune.devices.target import CpuTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.cpu.model import SUMS_IN_FLIGHT
from fusetune.operators.gemm.workload import Gemm

_MAX_TILE_ROWS = 14
MAX_TILE_WIDTH = 8


def up_to(sizes: tuple[int, ...], extent: int) -> tuple[int, ...]:
    """Return the sizes below `extent`, and the first that covers it."""
    return sizes[: sum(size < extent for size in sizes) + 1]


def tile_registers(rows: int, width: int) -> int:
    """Count the vector registers that a tile needs: its sums, its vectors of B and one of A.

    A tile of one row takes B straight from memory.
    """
    return rows * width + (width if rows > 1 else 0) + 1


@lru_cache(64)
def register_tiles(
    m: int, across: int, registers: int, widest: int = MAX_TILE_WIDTH
) -> list[tuple[int, int]]:
    """Return the tiles for `m` rows of `across` vectors, the most promising first."""
    heights = {evenly(m, rows) for rows in range(1, _MAX_TILE_ROWS + 1)}
    fitting = [
        (rows, width)
        for rows in sorted(heights)
        for width in range(1, min(across, widest) + 1)
        if tile_registers(rows, width) <= registers
    ]

    def cycles(tile: tuple[int, int]) -> float:
        """Estimate the relative cost of a step of K, bound by FMAs, loads or latency."""
        rows, width = m / ceil_div(m, tile[0]), tile[1]
        whole, rest = divmod(across, width)
        # The last term stands for cache traffic, which grows with the loads.
        step, last = (
            max(rows * w, rows + w, SUMS_IN_FLIGHT) + 0.2 * (rows + w) for w in (width, rest)
        )
        # Given 32 registers LLVM loads a few values early, and spills if they are all taken.
        crowded = tile_registers(*tile) > 29
        return (whole * step + (last if rest else 0)) / rows * (1.02 if crowded else 1)

    fitting.sort(key=cycles)
    slowest, smallest = 1.15 * cycles(fitting[0]), 0.6 * math.prod(fitting[0])
    # One row of tiles is bound by memory, and then any width can win.
    return [
        tile
        for tile in fitting
        if tile[0] == m or (cycles(tile) <= slowest and math.prod(tile) >= smallest)
    ]


def tiles_as_wide(tile: Sequence[int], fits: Callable[[int, int], bool]) -> list[tuple[int, int]]:
    """Return a tile, and the others of its width that are tall enough to serve any number of rows.

    With few rows a tall tile is shortened anyway, so a short one would add nothing.
    """
    rows, width = tile
    tallest = max(each for each in range(1, _MAX_TILE_ROWS + 1) if fits(each, width))
    heights = {rows, *range(math.ceil(0.6 * tallest), tallest + 1)}
    return [(each, width) for each in sorted(heights) if fits(each, width)]


def thread_counts(threads: int) -> list[int]:
    """Return all the threads, half of them, and so on down to one, the fewest first."""
    return [threads >> halvings for halvings in reversed(range(threads.bit_length()))]


def thread_splits(gemm: Gemm, target: CpuTarget) -> tuple[tuple[int, int, int], ...]:
    """Return the ways to divide the batch, rows and columns among all the threads, or fewer."""
    return tuple(
        (batch, rows, count // (batch * rows))
        for count in thread_counts(target.threads)
        for batch in range(1, min(count, gemm.batch) + 1)
        for rows in range(1, min(count // batch, gemm.m) + 1)
        if count % (batch * rows) == 0 and count // (batch * rows) <= gemm.n
    )


def split_cost(gemm: Gemm, lanes: int, tile: tuple[int, int], split: tuple[int, ...]) -> float:
    """Estimate the slowest thread's work, in multiply-adds."""
    rows = ceil_div(ceil_div(gemm.m, tile[0]), split[1]) * tile[0]
    panel = min(tile[1] * lanes, gemm.n)
    columns = ceil_div(ceil_div(gemm.n, panel), split[2]) * panel
    # Reading a value of B costs about as much as 8 rows, and one of A as much as 4 columns.
    work = ceil_div(gemm.batch, split[0]) * (rows + 8) * (columns + 4) * gemm.k
    return work + 50_000 * math.log2(math.prod(split))  # waking the threads


def split_problems(split: tuple[int, ...], target: CpuTarget) -> list[Problem]:
    if (threads := math.prod(split)) <= target.threads:
        return []
    return [Problem("split", f"split uses {threads} threads, but the target has {target.threads}.")]
