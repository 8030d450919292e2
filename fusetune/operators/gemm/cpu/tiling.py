"""The loop structure that a CPU config stands for, in plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusetune.arrays import ITEM_BYTES, Argument, Array, ceil_div, round_up
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import Gemm

CACHE_LINE_BYTES = 64
PACKING = ("packed", "fused")  # the methods that copy B into panels


@dataclass(frozen=True)
class Tiling:
    """The loop sizes for one config on one workload.

    The knobs give upper bounds, which are lowered to divide the work evenly. C is cut into register
    tiles of `rows` × `columns`. A *panel* is the strip of B under one column of tiles, and a
    *block* is `block_panels` panels by `depth` steps of K.
    """

    gemm: Gemm
    lanes: int
    method: str
    rows: int
    columns: int
    depth: int
    block_panels: int
    unroll: int
    copy_a: bool
    prefetch: bool
    packs_in_tile: bool
    split: tuple[int, int, int]  # threads over the batch, the rows and the columns
    in_model: FusedGemm | None = None  # the model's kernel, which gives strides and an epilogue

    @classmethod
    def fit(cls, gemm: Gemm, lanes: int, config: Mapping[str, Any]) -> Tiling:
        rows, width = config["tile"]
        dot = config["method"] == "dot"
        packs = config["method"] in PACKING
        columns = min(width, gemm.n) if dot else min(width * lanes, round_up(gemm.n, lanes))
        # Balance the blocks of K, each a whole number of unrolled steps and of transposed squares.
        step = max(config["unroll"], lanes if gemm.b_transposed else 1)
        depth = round_up(ceil_div(gemm.k, ceil_div(gemm.k, config["k_block"])), step)
        if dot or gemm.out_dtype != gemm.sum_dtype:  # a narrow C can't hold partial sums
            depth = gemm.k
        thread_panels = ceil_div(ceil_div(gemm.n, columns), config["split"][2])
        blocks = ceil_div(thread_panels, max(1, config["n_block"] // columns))
        return cls(
            gemm=gemm,
            lanes=lanes,
            method="packed" if packs else config["method"],
            rows=ceil_div(gemm.m, ceil_div(gemm.m, rows)),
            columns=columns,
            depth=min(depth, gemm.k),
            block_panels=ceil_div(thread_panels, blocks),
            unroll=config["unroll"],
            copy_a=config["copy_a"] and packs and not gemm.a_transposed,
            packs_in_tile=config["method"] == "fused",
            prefetch=config["prefetch"],
            split=tuple(config["split"]),
        )

    @cached_property
    def matmul(self) -> FusedGemm:
        """The GEMM with its strides and epilogue, whether it is a model's or stands alone."""
        return self.in_model or FusedGemm.plain(self.gemm)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.gemm.m, self.rows)

    @property
    def tall_tiles(self) -> int:
        """The number of row tiles with `rows` rows.

        The rest have one fewer, so that none is tiny.
        """
        return self.gemm.m - self.row_tiles * (self.rows - 1)

    @property
    def panels(self) -> int:
        return ceil_div(self.gemm.n, self.columns)

    @property
    def panel_size(self) -> int:
        """The number of elements in one packed panel."""
        return self.depth * self.columns

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.gemm.k, self.depth)

    @property
    def k_stride(self) -> int:
        """The distance in K between a block's consecutive steps.

        When B is read in place, its rows go to the blocks round-robin. Each step then continues
        where the same step of the last block ended, in a stream that the hardware can prefetch.
        """
        return self.k_blocks if self.method == "direct" else 1

    @property
    def copied_a_stride(self) -> int:
        """The row stride of the copy of one tile's rows of A."""
        return odd_lines(self.depth)

    @property
    def transposed_a_stride(self) -> int:
        """The row stride of the copy that a thread makes of its share of a transposed A."""
        return odd_lines(self.gemm.k)

    @property
    def threads(self) -> int:
        return self.split[0] * self.split[1] * self.split[2]

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.gemm.dtype]

    @property
    def packed_b(self) -> Argument | None:
        """The array that holds a constant B packed, or None if the kernel takes B as it is.

        Its axes are [batch, K block, panel, k, column], padded with zeros.
        """
        if not (self.gemm.b_constant and self.method == "packed"):
            return None
        shape = (self.gemm.batch, self.k_blocks, self.panels, self.depth, self.columns)
        return Argument("packed_b", shape, self.gemm.sum_dtype)

    def pack(self, b: Array) -> Array:
        """Pack a flat constant B as `packed_b`, in numpy, before any kernel runs."""
        gemm = self.gemm
        b = b[: gemm.inputs[1].size].reshape(gemm.batch, *gemm.inputs[1].shape[-2:])
        padded = (gemm.batch, self.k_blocks * self.depth, self.panels * self.columns)
        whole = np.zeros(padded, gemm.sum_dtype)
        whole[:, : gemm.k, : gemm.n] = b.swapaxes(1, 2) if gemm.b_transposed else b
        blocks = whole.reshape(gemm.batch, self.k_blocks, self.depth, self.panels, self.columns)
        return np.ascontiguousarray(blocks.swapaxes(2, 3))


def odd_lines(length: int, item_bytes: int = 4) -> int:
    """Round a row up to an odd number of cache lines, so that rows fall in different sets of L1."""
    line = CACHE_LINE_BYTES // item_bytes
    return (ceil_div(length, line) | 1) * line
