"""Quantised weights, which the passes take for float32 ones while their integers are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fusetune.arrays import Array
from fusetune.passes.stored import Stored, store
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.graph.layout import Shape


@dataclass(frozen=True)
class Blocks:
    """Levels, with a float32 scale and zero point for each block of them.

    All three arrays have one rank, and `sizes` has a block's length along each axis.
    """

    levels: Array
    scales: Array
    zeros: Array
    sizes: Shape

    @classmethod
    def of(cls, levels: Array, scales: Array, zeros: Array, axis: int, block: int = 0) -> Blocks:
        """Read the operands as ONNX does: for the tensor, along `axis`, or in blocks along it."""
        scales, zeros = np.broadcast_arrays(scales.astype("float32"), zeros.astype("float32"))
        if scales.size == 1 or scales.ndim != levels.ndim:
            shape = [1] * levels.ndim
            if scales.size > 1:
                shape[axis] = levels.shape[axis]
            scales, zeros = scales.reshape(shape), zeros.reshape(shape)
        counts = zip(levels.shape, scales.shape, strict=True)
        sizes = [length if count == 1 else 1 for length, count in counts]
        if block and scales.size > 1:
            sizes[axis] = block
        return cls(levels, scales, zeros, tuple(sizes))

    def spread(self, axes: Sequence[int]) -> Blocks:
        """Return the same values, with a scale for each place along these axes."""
        scales, zeros, sizes = self.scales, self.zeros, [*self.sizes]
        for axis in axes:
            places = np.arange(self.levels.shape[axis]) // sizes[axis]
            scales, zeros, sizes[axis] = scales.take(places, axis), zeros.take(places, axis), 1
        return Blocks(self.levels, scales, zeros, tuple(sizes))

    def each(self) -> Blocks:
        """Return the same values, with scales that broadcast against the levels."""
        return self.spread([axis for axis, count in enumerate(self.scales.shape) if count > 1])

    def values(self) -> Array:
        each = self.each()
        return np.asarray((self.levels.astype("float32") - each.zeros) * each.scales)


@dataclass(frozen=True)
class Quantised(Stored):
    """A float32 weight that is stored as int8 levels. Its own `file` is written only if needed."""

    parts: tuple[Stored, ...]  # the arrays of its `Blocks`
    sizes: Shape
    bits: int
    compute: str  # int8 if the file lets a matmul round its other operand, in groups

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.parts)

    def blocks(self) -> Blocks:
        levels, scales, zeros = (each.read() for each in self.parts)
        return Blocks(levels, scales, zeros, self.sizes)

    def read(self) -> Array:
        return self.blocks().values()

    def transposed(self, axes: Sequence[int]) -> Quantised:
        levels, scales, zeros = (each.read().transpose(axes) for each in self.parts)
        return self._like(Blocks(levels, scales, zeros, tuple(self.sizes[axis] for axis in axes)))

    def scaled(self, apply: np.ufunc, factor: Array) -> Quantised:
        """Multiply or divide by a factor that broadcasts to the weight's shape."""
        old = self.blocks().spread([n for n in range(-factor.ndim, 0) if factor.shape[n] > 1])
        with np.errstate(all="ignore"):
            return self._like(replace(old, scales=apply(old.scales, factor)))

    def _like(self, blocks: Blocks) -> Quantised:
        return store_blocks(blocks, self.bits, self.compute, self.file.parent)


def store_blocks(blocks: Blocks, bits: int, compute: str, folder: Path) -> Quantised:
    """Store levels of at most 8 bits. Unsigned ones are shifted to the signed range."""
    levels, zeros = blocks.levels, blocks.zeros
    if levels.dtype.name.startswith("u"):
        middle = 2 ** (bits - 1)
        levels, zeros = (levels.astype("uint8") - np.uint8(middle)).view("int8"), zeros - middle
    parts = tuple(store(each, folder) for each in (levels.astype("int8"), blocks.scales, zeros))
    name = digest_of(([(e.file.name, e.shape) for e in parts], blocks.sizes, bits, compute))
    return Quantised(folder / name, levels.shape, "float32", parts, blocks.sizes, bits, compute)


def joined(weights: Sequence[Quantised], axis: int) -> Quantised | None:
    """Concatenate weights, or return None if their blocks differ along another axis."""
    parts = [each.blocks().spread([axis]) for each in weights]
    if len({each.sizes for each in parts}) > 1:
        return None
    arrays = zip(*((each.levels, each.scales, each.zeros) for each in parts), strict=True)
    levels, scales, zeros = (np.concatenate(each, axis) for each in arrays)
    bits, compute = max(each.bits for each in weights), min(each.compute for each in weights)
    blocks = Blocks(levels, scales, zeros, parts[0].sizes)
    return store_blocks(blocks, bits, compute, weights[0].file.parent)
