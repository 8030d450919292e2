"""The loop structure and the packed layout that a config stands for, in plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusetune.arrays import Argument, Array, ceil_div, round_up
from fusetune.devices.target import CpuTarget
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.quantising import GROUP_STEP
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.dots import Dot, dot_for

WORD_BITS = 32
# It saturates at 16 bits, which a sum of a few products with 4-bit weights can't reach.
PMADDUBSW = Dot("pmaddubsw", "uint8", "int8", "int32", 4)
_BLOCK_ROWS = 384  # enough to hide the cost of dequantising B again for each block of rows


def dot_of(gemm: Gemm, target: CpuTarget) -> Dot | None:
    """Return the instruction that multiplies rounded activations, or None for float32 ones."""
    if gemm.compute_dtype != "int8":
        return None
    dot = dot_for("int8", target)
    return PMADDUBSW if (dot.name, gemm.b_dtype) == ("pmaddwd", "int4") else dot


def _evenly(extent: int, most: int) -> int:
    """Return the size of the fewest equal blocks, of at most `most`, that cover `extent`."""
    return ceil_div(extent, ceil_div(extent, max(1, most)))


@dataclass(frozen=True)
class Blocking:
    """The loop sizes for one config on one workload.

    C is cut into register tiles of `rows` × `columns`. A *panel* is the strip of B under one column
    of tiles, and a *block* is `block_panels` panels by `depth` steps of K.

    B is packed in 32-bit *words*, each of which holds consecutive weights of one column. A shift
    and a mask then give a *part* of a word: the weights that one instruction multiplies.
    """

    gemm: Gemm
    lanes: int
    dot: Dot | None
    dequantises: bool  # whether each block is first written out as float32
    rows: int
    columns: int
    depth: int
    unroll: int  # in steps of K. It divides the size of a group.
    block_panels: int
    prefetch: int  # how many bytes ahead in the packed B
    split: tuple[int, int]  # threads over the rows and the columns
    in_model: FusedGemm | None = None

    @classmethod
    def fit(cls, gemm: Gemm, target: CpuTarget, config: Mapping[str, Any]) -> Blocking:
        (rows, width), lanes = config["tile"], target.unit.lanes
        dequantises = config["method"] == "dequantised"
        unroll = GROUP_STEP if dequantises else math.gcd(config["unroll"], gemm.group_size)
        length = round_up(gemm.k, unroll)
        unit = unroll if dequantises else min(gemm.group_size, length)
        columns = min(width * lanes, round_up(gemm.n, lanes))
        thread_panels = ceil_div(ceil_div(gemm.n, columns), config["split"][1])
        return cls(
            gemm=gemm,
            lanes=lanes,
            dot=dot_of(gemm, target),
            dequantises=dequantises,
            rows=_evenly(gemm.m, rows),
            columns=columns,
            depth=min(length, unit * _evenly(ceil_div(length, unit), config["k_block"] // unit)),
            unroll=unroll,
            block_panels=_evenly(thread_panels, config["n_block"] // columns),
            prefetch=config["prefetch"],
            split=tuple(config["split"]),
        )

    @cached_property
    def matmul(self) -> FusedGemm:
        """The GEMM with its strides and epilogue, whether it is a model's or stands alone."""
        return self.in_model or FusedGemm.plain(self.gemm)

    @property
    def length(self) -> int:
        """K, with the padding that makes it a whole number of unrolled steps."""
        return round_up(self.gemm.k, self.unroll)

    @property
    def group(self) -> int:
        return min(self.gemm.group_size, self.length)

    @property
    def groups(self) -> int:
        return ceil_div(self.length, self.group)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.gemm.m, self.rows)

    @property
    def block_tiles(self) -> int:
        """The number of row tiles that pass over a block of B."""
        return _evenly(ceil_div(self.row_tiles, self.split[0]), _BLOCK_ROWS // self.rows)

    @property
    def panels(self) -> int:
        return ceil_div(self.gemm.n, self.columns)

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.length, self.depth)

    @property
    def threads(self) -> int:
        return self.split[0] * self.split[1]

    @property
    def bits(self) -> int:
        return 4 if self.gemm.b_dtype == "int4" else 8

    @property
    def word_steps(self) -> int:
        """The number of weights in a word."""
        return WORD_BITS // self.bits

    @property
    def part_steps(self) -> int:
        """The number of weights in a part of a word."""
        return self.dot.steps if self.dot else 1

    @property
    def bias(self) -> int:
        """The number that is added to each weight, so that a mask leaves it right for a dot.

        The weights are thus the unsigned operand on x86. Arm's sdot takes whole bytes as they are.
        """
        is_signed = not self.dot or (self.dot.name, self.bits) == ("sdot", 8)
        return 0 if is_signed else 2 ** (self.bits - 1)

    def shift(self, step: int) -> int:
        """Return the lowest bit of a word's weight number `step`."""
        part, place = divmod(step, self.part_steps)
        return part * self.bits + place * WORD_BITS // self.part_steps

    @property
    def packed(self) -> Argument:
        """The array of B's words, whose axes are [K block, panel, word, column]."""
        shape = (self.k_blocks, self.panels, self.depth // self.word_steps, self.columns)
        return Argument("packed_b", shape, "int32")

    def pack(self, b: Array) -> Array:
        """Pack a flat constant B in numpy, before any kernel runs."""
        gemm, shape = self.gemm, self.packed.shape
        b = b[: gemm.k * gemm.n].reshape(gemm.inputs[1].shape)
        whole = np.zeros((self.k_blocks * self.depth, self.panels * self.columns), np.uint8)
        whole[: gemm.k, : gemm.n] = (b.T if gemm.b_transposed else b).view(np.uint8)
        whole = (whole + np.uint8(self.bias)) & np.uint8(2**self.bits - 1)
        words = np.zeros((len(whole) // self.word_steps, whole.shape[1]), np.uint32)
        for step in range(self.word_steps):
            words |= whole[step :: self.word_steps].astype(np.uint32) << self.shift(step)
        blocks = words.view(np.int32).reshape(shape[0], shape[2], shape[1], shape[3])
        return np.ascontiguousarray(blocks.swapaxes(1, 2))
