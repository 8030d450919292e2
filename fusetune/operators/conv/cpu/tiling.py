"""The loop structure that a convolution's config stands for, in plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fusetune.arrays import ceil_div, evenly
from fusetune.operators.conv.workload import Conv
from fusetune.sizes import is_varying, least, most
from fusetune.workloads.graph.layout import Runs, Shape, merged

DIRECT, DEPTHWISE = "direct", "depthwise"
WINOGRAD = {"winograd2": 2, "winograd4": 4}  # with the side of the patch of y that each gives
MOST_POINTERS = 8  # the rows whose addresses fit in general registers
_LEAST_CHANNELS_IN_PLACE = 32


@dataclass(frozen=True)
class Tiling:
    """The loop sizes for one config on one convolution.

    The knobs give upper bounds, which are lowered to divide the work evenly. The direct and
    Winograd kernels are GEMMs. Their *rows* are y's pixels, or Winograd's patches, and their
    columns are a group's output channels. A register tile is `height` rows by `columns`. A *panel*
    is the weights under one column of tiles, and a *block* is `block_panels` panels by `chunk`
    input channels. A depthwise kernel's tile is `height` pixels of one line, by one vector of
    channels.

    If the rows vary, every tile has `height` of them but the last, and `band_tiles` is an upper
    bound that each call lowers.
    """

    conv: Conv
    lanes: int
    algorithm: str
    height: int
    split: tuple[int, int]  # threads over the rows, and over the output channels
    columns: int = 0
    chunk: int = 0
    block_panels: int = 1
    band_tiles: int = 1  # the rows of tiles that pass over a block before the next is taken
    unroll: int = 1
    lookahead: bool = False
    fetching_tiles: int = 1  # those of a band that share out the next block's prefetch

    @classmethod
    def fit(cls, conv: Conv, lanes: int, config: Mapping[str, Any]) -> Tiling:
        algorithm, (row_parts, channel_parts) = config["algorithm"], config["thread_split"]
        split = row_parts, channel_parts
        if algorithm == DEPTHWISE:
            return cls(
                conv, lanes, algorithm, _tile_height(conv.out_size[-1], config["pixels"]), split
            )
        rows, (height, width) = gemm_rows(conv, algorithm), config["register_tile"]
        height = _tile_height(rows, height)
        columns = lanes * min(width, ceil_div(conv.group_outputs, lanes))
        panels = ceil_div(conv.group_outputs, columns)
        parts = channel_parts // math.gcd(channel_parts, conv.groups)
        blocks = parts * ceil_div(panels, parts * max(1, config["out_block"] // columns))
        chunk = conv.group_inputs
        if algorithm == DIRECT and conv.dtype == "float32":
            fitting = (n for n in range(min(chunk, config["in_block"]), 0, -1) if chunk % n == 0)
            chunk = next((n for n in fitting if 4 * n > config["in_block"]), chunk)
        band_rows = ceil_div(config["pixel_block"], _area(algorithm))

        def band_for(rows: int) -> int:
            return evenly(ceil_div(ceil_div(rows, height), row_parts), ceil_div(band_rows, height))

        band_tiles = fetching_tiles = band_for(most(rows))
        if is_varying(rows):  # it is better to fetch too far than to leave some of a block out
            band_tiles = ceil_div(min(band_rows, most(rows)), height)
            fetching_tiles = band_for(max(least(rows), min(band_rows // 2 + 1, most(rows))))
        blocking = columns, chunk, ceil_div(panels, blocks), band_tiles
        return cls(
            conv,
            lanes,
            algorithm,
            height,
            split,
            *blocking,
            config["sum_unroll"],
            config["lookahead"],
            fetching_tiles,
        )

    @property
    def threads(self) -> int:
        return math.prod(self.split)

    @cached_property
    def rows(self) -> int:
        return gemm_rows(self.conv, self.algorithm)

    @property
    def row_tiles(self) -> int:
        return (self.rows + self.height - 1) // self.height

    @property
    def tall_tiles(self) -> int:
        """The number of tiles with `height` rows. The rest have one fewer, so that none is tiny."""
        return self.rows - self.row_tiles * (self.height - 1)

    @property
    def panels(self) -> int:
        """The panels of one group."""
        return ceil_div(self.conv.group_outputs, self.columns)

    @property
    def out_blocks(self) -> int:
        """The blocks that one group's panels make."""
        return ceil_div(self.panels, self.block_panels)

    @property
    def in_blocks(self) -> int:
        return self.conv.group_inputs // self.chunk

    @property
    def points(self) -> int:
        """The number of GEMMs that Winograd's transforms give."""
        return (WINOGRAD[self.algorithm] + 2) ** 2 if self.algorithm in WINOGRAD else 1

    @property
    def depth(self) -> int:
        """The steps that a tile sums over."""
        return self.chunk * (self.conv.taps if self.algorithm == DIRECT else 1)

    def steps(self, taps: Runs, channel_stride: int) -> Runs:
        """Return a direct tile's steps through x, given those from tap to tap."""
        return merged([*taps, (self.chunk, channel_stride)])

    @property
    def pads_by_pointer(self) -> bool:
        """Whether a direct kernel reads zeros in place of x at the taps that lie in the padding.

        With few channels, or narrow ones, it is cheaper to copy x with its padding.
        """
        is_long = self.chunk >= _LEAST_CHANNELS_IN_PLACE and self.height <= MOST_POINTERS
        is_plain = self.algorithm == DIRECT and self.conv.dtype == "float32"
        return is_plain and is_long and any(self.conv.padding)

    @property
    def step_size(self) -> int:
        """The packed weights that one step of a tile reads."""
        return self.columns

    @property
    def panel_size(self) -> int:
        return self.depth * self.step_size

    @property
    def block_size(self) -> int:
        return self.block_panels * self.panel_size

    @property
    def item_bytes(self) -> int:
        """The size of a packed weight, and about that of a value of x as the tiles read it."""
        return 4


def patches(conv: Conv, algorithm: str) -> Shape:
    """Return how many of the algorithm's patches cover each axis of y."""
    side = WINOGRAD.get(algorithm, 1)
    return tuple((size + side - 1) // side for size in conv.out_size)


def gemm_rows(conv: Conv, algorithm: str) -> int:
    return conv.batch * math.prod(patches(conv, algorithm))


def _area(algorithm: str) -> int:
    return WINOGRAD.get(algorithm, 1) ** 2


def _tile_height(count: int, limit: int) -> int:
    return min(limit, most(count)) if is_varying(count) else evenly(count, limit)
