"""Strided layouts, which say where each element of a view lies in the array that it views."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fusetune.sizes import exact_quotient

Shape = tuple[int, ...]
# One axis as (extent, stride) pairs, outermost first. Merged axes may need more than one.
Runs = tuple[tuple[int, int], ...]
# One view operation, as the name of a method of Layout and its arguments:
# ("reshape", shape), ("broadcast", shape), ("permute", axes), ("slice", axis, start, count, step)
Move = tuple[Any, ...]


class Inexpressible(Exception):
    """Raised if strides can't describe a view, or if no kernel can compute a group of nodes."""


def merged(runs: Iterable[tuple[int, int]]) -> Runs:
    """Join the neighbouring runs that one stride can describe, and drop those of one element."""
    joined: list[tuple[int, int]] = []
    for extent, stride in runs:
        if joined and joined[-1][1] == extent * stride:
            joined[-1] = (joined[-1][0] * extent, stride)
        elif extent != 1:
            joined.append((extent, stride))
    return tuple(joined)


def address(runs: Runs, index: Any) -> Any:
    """Return the offset of `index` along an axis. The index is a number or a TIR expression."""
    total, inner = 0, math.prod(extent for extent, _ in runs)
    for place, (extent, stride) in enumerate(runs):
        inner //= extent
        if stride != 0:
            part = index // inner if inner != 1 else index
            total += (part % extent if place else part) * stride
    return total


def stride_of(runs: Runs) -> int | None:
    """Return an axis's stride, or None if it has more than one."""
    return None if len(runs) > 1 else runs[0][1] if runs else 1


def is_flat(runs: Runs) -> bool:
    """Return whether the whole axis is one element, repeated."""
    return all(stride == 0 for _, stride in runs)


def comes_in_runs(runs: Runs, length: int) -> bool:
    """Return whether the `length` elements from any multiple of `length` are contiguous."""
    return not runs or (runs[-1][1] == 1 and (len(runs) == 1 or runs[-1][0] % length == 0))


@dataclass(frozen=True)
class Layout:
    """The strides of each axis of a view, and the offset of its first element, in elements."""

    axes: tuple[Runs, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Layout:
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(merged([run]) for run in zip(shape, strides, strict=True)))

    def normalised(self) -> Layout:
        """Return the layout with its runs merged, as they may be once its sizes are filled in."""
        return Layout(tuple(map(merged, self.axes)), self.offset)

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(extent for extent, _ in runs) for runs in self.axes)

    @property
    def is_dense(self) -> bool:
        return self.axes == Layout.dense(self.shape).axes

    @property
    def span(self) -> int:
        """The number of elements in memory from the view's first to its last."""
        return 1 + sum((extent - 1) * stride for runs in self.axes for extent, stride in runs)

    @property
    def row_stride(self) -> int:
        """The stride between rows, for a (batch, row, column) layout whose rows have one stride."""
        return self.axes[1][0][1] if self.axes[1] else self.shape[2]

    def row_start(self, batch: Any, row: Any) -> Any:
        """Return the offset of a row in a (batch, row, column) layout."""
        if self.is_dense:
            return (batch * self.shape[1] + row) * self.row_stride
        return address(self.axes[0], batch) + row * self.row_stride

    def after(self, moves: Iterable[Move]) -> Layout:
        """Return the layout that results from applying these view operations in order."""
        layout = self
        for name, *details in moves:
            layout = getattr(layout, name)(*details)
        return layout

    def reshape(self, shape: Shape) -> Layout:
        left = list(merged(run for runs in self.axes for run in runs))
        axes = []
        for wanted in reversed(shape):
            runs = []
            while wanted != 1:
                extent, stride = left.pop()
                taken = wanted if exact_quotient(wanted, extent) is None else extent
                if exact_quotient(extent, taken) is None:
                    raise Inexpressible
                if extent != taken:
                    left.append((extent // taken, stride * taken))
                runs.append((taken, stride))
                wanted //= taken
            axes.append(tuple(reversed(runs)))
        return Layout(tuple(reversed(axes)), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        padded = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(padded, shape, strict=True)
        return Layout(tuple(runs or merged([(size, 0)]) for runs, size in pairs), self.offset)

    def permute(self, axes: Shape) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in axes), self.offset)

    def slice(self, axis: int, start: int, count: int, step: int) -> Layout:
        if (stride := stride_of(self.axes[axis])) is None:
            raise Inexpressible
        axes = (*self.axes[:axis], merged([(count, stride * step)]), *self.axes[axis + 1 :])
        return Layout(axes, self.offset + start * stride)
