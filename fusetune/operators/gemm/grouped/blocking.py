"""The loop structure and the packed layout that a config stands for, in plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusetune.arrays import Argument, Array, ceil_div, round_up
from fusetune.devices.target import CpuTarget
from fusetune.operators.gemm.cpu.tiling import Tiles, block_size
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.quantising import GROUP_STEP
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import is_varying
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


@dataclass(frozen=True, kw_only=True)
class Blocking(Tiles):
    """The loop sizes for one config on one kernel. `unroll` divides the size of a group.

    B is packed in 32-bit *words*, each of which holds consecutive weights of one column. A shift
    and a mask then give a *part* of a word: the weights that one instruction multiplies.
    """

    dot: Dot | None
    dequantises: bool  # whether each block is first written out as float32
    prefetch: int  # how many bytes ahead in the packed B

    @classmethod
    def fit(
        cls, kernel: Gemm | FusedGemm, target: CpuTarget, config: Mapping[str, Any]
    ) -> Blocking:
        gemm, (rows, width), lanes = kernel.tuned_as, config["tile"], target.unit.lanes
        dequantises, k_block, n_block = (
            config["method"] == "dequantised",
            config["k_block"],
            config["n_block"],
        )
        unroll = GROUP_STEP if dequantises else math.gcd(config["unroll"], gemm.group_size)
        # If m varies, one packed B serves every method and unroll, so neither may change a block.
        if is_shared := is_varying(gemm.m):
            unroll = math.gcd(unroll, round_up(gemm.k, GROUP_STEP))
        length = round_up(gemm.k, unroll)
        unit = unroll if dequantises and not is_shared else min(gemm.group_size, length)
        if dequantises and unit > k_block >= unroll:  # so that a deeper block still fits the cache
            n_block = n_block * k_block // unit
        columns = min(width * lanes, round_up(gemm.n, lanes))
        row_parts, column_parts = config["split"]
        thread_panels = ceil_div(ceil_div(gemm.n, columns), column_parts)
        return cls(
            kernel=kernel,
            lanes=lanes,
            dot=dot_of(gemm, target),
            dequantises=dequantises,
            rows=block_size(gemm.m, rows),
            columns=columns,
            depth=min(length, unit * block_size(ceil_div(length, unit), k_block // unit)),
            unroll=unroll,
            block_panels=block_size(thread_panels, n_block // columns),
            prefetch=config["prefetch"],
            split=(1, row_parts, column_parts),
        )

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
    def block_tiles(self) -> int:
        """The number of row tiles that pass over a block of B."""
        return self.tiles_in_block(max(1, _BLOCK_ROWS // self.rows))

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.length, self.depth)

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.dot.extensions if self.dot else ()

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

    @property
    def packed_b(self) -> Argument | None:
        return self.packed if self.gemm.b_constant else None

    def pack(self, b: Array) -> Array:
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
