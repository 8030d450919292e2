"""The loop structure that a CPU config stands for, in plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusetune.arrays import ITEM_BYTES, Argument, Array, ceil_div, evenly, round_up
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import is_varying, least, most

CACHE_LINE_BYTES = 64
PACKING = ("packed", "fused")  # the methods that copy B into panels
# Fewer items than this for each thread may be too few to share out evenly.
FEW_SHARES = 4
_SLICE_BYTES = 16384


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """The loop sizes that every CPU family has, for one config on one kernel.

    C is cut into register tiles of `rows` × `columns`. A *panel* is the strip of B under one column
    of tiles, and a *block* is `block_panels` panels by `depth` steps of K. The knobs give upper
    bounds, which are lowered to divide the work evenly. Where a size varies, the bound is kept.
    """

    kernel: Gemm | FusedGemm
    lanes: int
    rows: int
    columns: int
    depth: int
    block_panels: int
    unroll: int
    split: tuple[int, int, int]  # threads over the batch, the rows and the columns

    @property
    def gemm(self) -> Gemm:
        return self.kernel.tuned_as

    @property
    def in_model(self) -> FusedGemm | None:
        return self.kernel if isinstance(self.kernel, FusedGemm) else None

    @cached_property
    def matmul(self) -> FusedGemm:
        """The GEMM with its strides and epilogue, whether it is a model's or stands alone."""
        return self.in_model or FusedGemm.plain(self.gemm)

    @property
    def arguments(self) -> list[Argument]:
        a, b, *others = self.kernel.arguments
        return [a, self.packed_b or b, *others]

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.gemm.m, self.rows)

    @property
    def thread_row_tiles(self) -> int:
        """The most rows of tiles that one thread may take."""
        tiles, parts = most(self.row_tiles), self.split[1]
        few = min(tiles, FEW_SHARES * parts) if is_varying(self.gemm.m) else 0
        return max(few, ceil_div(tiles, parts))

    def tiles_in_block(self, limit: int) -> int:
        """Return the rows of tiles in each of a thread's even blocks, or their bound."""
        tiles = self.thread_row_tiles
        return min(tiles, limit) if is_varying(self.gemm.m) else evenly(tiles, limit)

    @cached_property
    def heights(self) -> list[int]:
        """The heights that tiles may have, once the rows are shared out evenly among them."""
        first = max(1, least(self.gemm.m))
        # Beyond rows² rows, only the two greatest heights are left.
        counts = range(first, min(most(self.gemm.m), first + self.rows * (self.rows + 1)) + 1)
        shared = [(m, ceil_div(m, self.rows)) for m in counts]
        return sorted({each for m, tiles in shared for each in (m // tiles, ceil_div(m, tiles))})

    def unroll_at(self, height: int) -> int:
        """Return the unroll for a tile. A short one is unrolled less, which saves build time."""
        return self.unroll if height >= self.rows - 1 else math.gcd(self.unroll, 2)

    @property
    def panels(self) -> int:
        return ceil_div(self.gemm.n, self.columns)

    @property
    def threads(self) -> int:
        return math.prod(self.split)

    @property
    def extensions(self) -> tuple[str, ...]:
        """The processor's extensions that the kernel uses."""
        return ()

    @property
    def packed_b(self) -> Argument | None:
        """The array that holds a constant B packed, or None if the kernel takes B as it is."""
        raise NotImplementedError

    def pack(self, b: Array) -> Array:
        """Pack a flat constant B as `packed_b`, in numpy, before any kernel runs."""
        raise NotImplementedError


def block_size(count: int, limit: int) -> int:
    """Return the size of even blocks of `count` within a limit, or their bound if it varies."""
    limit = max(1, limit)
    return min(limit, max(1, most(count))) if is_varying(count) else evenly(count, limit)


@dataclass(frozen=True, kw_only=True)
class Tiling(Tiles):
    """The loop structure of the family `cpu`."""

    method: str
    copy_a: bool
    prefetch: bool
    streams_b: bool  # whether the prefetches suit a packed B that few rows use
    packs_in_tile: bool

    @classmethod
    def fit(cls, kernel: Gemm | FusedGemm, lanes: int, config: Mapping[str, Any]) -> Tiling:
        gemm, method, (rows, width) = kernel.tuned_as, config["method"], config["tile"]
        if gemm.widens_b:
            method = "packed"
        elif method == "dot" and not gemm.b_transposed and gemm.n != 1:
            method = "direct"  # the config comes from where an n that varies is 1
        dot, packs, n = method == "dot", method in PACKING, most(gemm.n)
        columns = min(width, n) if dot else min(width * lanes, round_up(n, lanes))
        # Balance the blocks of K, each a whole number of unrolled steps and of transposed squares.
        step = math.lcm(config["unroll"], lanes if gemm.b_transposed else 1)
        whole = round_up(most(gemm.k), step) if is_varying(gemm.k) else gemm.k
        depth = round_up(block_size(gemm.k, config["k_block"]), step)
        if dot or gemm.out_dtype != gemm.sum_dtype:  # a narrow C can't hold partial sums
            depth = whole
        thread_panels = ceil_div(ceil_div(gemm.n, columns), config["split"][2])
        return cls(
            kernel=kernel,
            lanes=lanes,
            method="packed" if packs else method,
            rows=block_size(gemm.m, rows),
            columns=columns,
            depth=min(depth, whole),
            block_panels=block_size(thread_panels, config["n_block"] // columns),
            unroll=config["unroll"],
            copy_a=config["copy_a"] and packs and not gemm.a_transposed,
            packs_in_tile=method == "fused",
            prefetch=bool(config["prefetch"]),
            streams_b=config["prefetch"] == "stream" and method == "packed" and gemm.b_constant,
            split=tuple(config["split"]),
        )

    @property
    def panel_size(self) -> int:
        """The number of elements in one packed panel."""
        return self.depth * self.columns

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.gemm.k, self.depth)

    @property
    def slice_depth(self) -> int:
        """The steps of K in a slice of a streamed panel, which stays in L1, or 0 if it has none."""
        depth = round_up(ceil_div(_SLICE_BYTES, 4 * self.columns), self.unroll)
        holds_sums = self.gemm.out_dtype == self.gemm.sum_dtype
        return depth if self.streams_b and holds_sums and depth < self.depth else 0

    @property
    def k_stride(self) -> int:
        """The distance in K between a block's consecutive steps.

        When B is read in place, its rows go to the blocks round-robin. Each step then continues
        where the same step of the last block ended, in a stream that the hardware can prefetch.
        """
        return self.k_blocks if self.method == "direct" and not is_varying(self.gemm.k) else 1

    @property
    def copied_a_stride(self) -> int:
        """The row stride of the copy of one tile's rows of A."""
        return odd_lines(self.depth)

    @property
    def transposed_a_stride(self) -> int:
        """The row stride of the copy that a thread makes of its share of a transposed A."""
        return odd_lines(most(self.gemm.k))

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.gemm.dtype]

    @property
    def packed_dtype(self) -> str:
        return "bfloat16" if self.gemm.widens_b else self.gemm.sum_dtype

    @property
    def packed_b(self) -> Argument | None:
        """Its axes are [batch, K block, panel, k, column], padded with zeros."""
        if not (self.gemm.b_constant and self.method == "packed"):
            return None
        shape = (self.gemm.batch, self.k_blocks, self.panels, self.depth, self.columns)
        return Argument("packed_b", shape, self.packed_dtype)

    def pack(self, b: Array) -> Array:
        gemm = self.gemm
        b = b[: gemm.inputs[1].size].reshape(gemm.batch, *gemm.inputs[1].shape[-2:])
        padded = (gemm.batch, self.k_blocks * self.depth, self.panels * self.columns)
        whole = np.zeros(padded, gemm.sum_dtype)
        whole[:, : gemm.k, : gemm.n] = b.swapaxes(1, 2) if gemm.b_transposed else b
        blocks = whole.reshape(gemm.batch, self.k_blocks, self.depth, self.panels, self.columns)
        packed = np.ascontiguousarray(blocks.swapaxes(2, 3))
        if not gemm.widens_b:
            return packed
        low, high = packed.view(np.uint16)[..., ::2], packed.view(np.uint16)[..., 1::2]
        assert not low.any(), "only a weight that loses nothing is held as bfloat16"
        return np.ascontiguousarray(high)


def odd_lines(length: int, item_bytes: int = 4) -> int:
    """Round a row up to an odd number of cache lines, so that rows fall in different sets of L1."""
    line = CACHE_LINE_BYTES // item_bytes
    return (ceil_div(length, line) | 1) * line
