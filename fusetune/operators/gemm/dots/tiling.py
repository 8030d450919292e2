"""The loop structure that a config stands for, and the packed form of B, in plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fusetune.arrays import ITEM_BYTES, Argument, Array, ceil_div, numpy_dtype, round_up
from fusetune.devices.target import VECTOR_UNITS, CpuTarget
from fusetune.operators.gemm.cpu.tiling import Tiling, odd_lines
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import Gemm
from fusetune.spaces.dots import Dot, dot_for

_LEAST_BYTE = {"uint8": 0, "int8": -128}


def dot_of(gemm: Gemm, target: CpuTarget) -> Dot:
    return dot_for(gemm.compute_dtype or gemm.dtype, target)


def can_read_a_in_place(gemm: Gemm, dot: Dot) -> bool:
    is_as_wanted = gemm.dtype == dot.a_dtype and not gemm.compute_dtype
    return is_as_wanted and not gemm.a_transposed and gemm.k % dot.steps == 0


def held(dtype: str) -> str:
    """Return the type of an array of our own that holds `dtype`. TVM would widen bfloat16."""
    return "int16" if dtype == "bfloat16" else dtype


@dataclass(frozen=True, kw_only=True)
class DotTiling(Tiling):
    """A tiling whose tiles sum over all of K, a *word* of `dot.steps` values at a time.

    The rows of `block_tiles` rows of tiles are converted to the instruction's type once, and then
    multiplied by every block of B.
    """

    dot: Dot
    block_tiles: int

    @classmethod
    def of(
        cls, kernel: Gemm | FusedGemm, target: CpuTarget, config: Mapping[str, Any]
    ) -> DotTiling:
        gemm = kernel.tuned_as
        dot = dot_of(gemm, target)
        whole_k = {**config, "method": "packed", "k_block": gemm.k}
        plain = Tiling.fit(kernel, target.unit.lanes, whole_k)
        block_tiles = plain.tiles_in_block(ceil_div(config["m_block"], plain.rows))
        values = {each.name: getattr(plain, each.name) for each in fields(plain)}
        values["copy_a"] = config["copy_a"] or not can_read_a_in_place(gemm, dot)
        return cls(**values, dot=dot, block_tiles=block_tiles)

    @cached_property
    def matmul(self) -> FusedGemm:
        """The GEMM with its strides, and its epilogue in the quickest form that the level has."""
        matmul = self.in_model or FusedGemm.plain(self.gemm)
        quicker = {"gelu": "gelu_avx512"} if self.lanes == VECTOR_UNITS["avx512"].lanes else {}
        terms = (term._replace(op=quicker.get(term.op, term.op)) for term in matmul.epilogue.terms)
        return replace(matmul, epilogue=replace(matmul.epilogue, terms=tuple(terms)))

    @property
    def words(self) -> int:
        return ceil_div(self.gemm.k, self.dot.steps)

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.dot.extensions

    @property
    def quantises(self) -> bool:
        """Whether each row of A is given a step and a zero point of its own."""
        return self.gemm.compute_dtype == "int8"

    @property
    def a_shift(self) -> int:
        """The number that is added to A's 8-bit values, to bring them to the instruction's sign."""
        if self.dot.a_dtype not in _LEAST_BYTE:
            return 0
        return _LEAST_BYTE[self.dot.a_dtype] - _LEAST_BYTE.get(self.gemm.dtype, 0)

    @property
    def header_size(self) -> int:
        """The number of bytes before a panel's first word, which hold its columns' int32 sums.

        Those sums take A's shift and zero points back out of the product.
        """
        return 4 * self.columns if self.quantises or self.a_shift else 0

    @property
    def word_size(self) -> int:
        """The number of elements that a panel has for each word of K."""
        return self.columns * self.dot.steps

    @property
    def panel_size(self) -> int:
        return self.header_size + self.words * self.word_size

    @property
    def panel_bytes(self) -> int:
        return self.panel_size * ITEM_BYTES[self.dot.b_dtype]

    @property
    def copied_a_stride(self) -> int:
        return odd_lines(round_up(self.gemm.k, self.lanes), ITEM_BYTES[self.dot.a_dtype])

    @property
    def packed_b(self) -> Argument | None:
        """After its header, a panel has the axes [word, column, step], padded with zeros."""
        shape = (self.gemm.batch, self.panels, self.panel_size // self.columns, self.columns)
        return Argument("packed_b", shape, held(self.dot.b_dtype)) if self.gemm.b_constant else None

    def pack(self, b: Array) -> Array:
        gemm, steps = self.gemm, self.dot.steps
        b = b[: gemm.inputs[1].size].reshape(gemm.batch, *gemm.inputs[1].shape[-2:])
        if b.dtype == np.float32:
            b = b.astype(numpy_dtype("bfloat16"))
        b = b.view(held(self.dot.b_dtype))
        whole = np.zeros((gemm.batch, self.words * steps, self.panels * self.columns), b.dtype)
        whole[:, : gemm.k, : gemm.n] = b.swapaxes(1, 2) if gemm.b_transposed else b
        words = whole.reshape(gemm.batch, self.words, steps, self.panels, self.columns)
        parts = [words.transpose(0, 3, 1, 4, 2)]
        if self.header_size:
            parts.insert(0, whole.sum(axis=1, dtype=np.int32).view(np.int8))
        by_panel = [part.reshape(gemm.batch, self.panels, -1) for part in parts]
        return np.concatenate(by_panel, axis=2).reshape(gemm.batch, self.panels, -1, self.columns)
