"""A convolution with the strides and the epilogue that fusion, or a spec, gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from fusetune.arrays import Argument, Array, Bounds, widen
from fusetune.operators.conv import reference
from fusetune.operators.conv.keys import COLUMN_SCALE
from fusetune.operators.conv.workload import Conv
from fusetune.workloads import epilogues
from fusetune.workloads.graph.bounds import formula_bounds, product_error, viewed
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.kernels import flat_arguments
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class FusedConv(Kernel):
    """A kernel y = epilogue(conv(x - zero_point, w)). `conv` is the bare convolution.

    Whatever the order in memory, the axes of `x` are (batch, *size, channel), each with one stride.
    Those of `y`, and of the epilogue's operands, are (pixel, channel). In a model, `conv` has the
    layout nhwc, which is that of w. On a GPU, x and y are then dense. On the CPU, y may also be
    channels first, and an 8-bit x may have a zero point. `conv.output` has y's type.
    """

    op: ClassVar[str] = "conv2d"
    function: ClassVar[str] = "conv2d"

    conv: Conv
    x: Layout
    y: Layout
    epilogue: Formula
    zero_point: int = field(default=0, metadata={"added_later": True})

    @classmethod
    def of(cls, kernel: Conv | FusedConv) -> FusedConv:
        """Return a model's kernel as it is, or a spec's convolution in the same form."""
        if isinstance(kernel, FusedConv):
            return kernel
        x, y = (Layout.dense(each.shape) for each in (kernel.inputs[0], kernel.output))
        if kernel.layout == "nchw":
            x, y = (each.permute((0, *range(2, kernel.rank + 2), 1)) for each in (x, y))
        y = y.reshape((kernel.pixels, kernel.out_channels))
        by_channel = Layout.dense((kernel.out_channels,)).broadcast(y.shape)
        operands = {
            each.name: Operand(each.dtype, y if each.name == "residual" else by_channel)
            for each in kernel.inputs[2:]
        }
        epilogue = epilogues.formula(kernel.epilogue, operands, out_dtype=kernel.output.dtype)
        return cls(replace(kernel, epilogue=()), x, y, epilogue)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """x, w, the epilogue's operands and y, as flat arrays."""
        conv, weights = self.conv, self.conv.inputs[1]
        x, w = Operand(conv.dtype, self.x), Operand(weights.dtype, Layout.dense(weights.shape))
        return flat_arguments(x, w, *self.epilogue.operands, Operand(conv.output.dtype, self.y))

    def bounds(self, inputs: Sequence[Array]) -> Bounds:
        conv = self.conv
        with np.errstate(all="ignore"):
            x = widen(viewed(inputs[0], self.x), "float64") - self.zero_point
            w = widen(inputs[1], "float64").reshape(conv.inputs[1].shape)
            error = 0 if conv.is_integer else product_error(reference.norms(conv, x, w), conv.depth)
            y, sums = Operand(conv.output.dtype, self.y), reference.sums(conv, x, w)
            return formula_bounds(self.epilogue, inputs[2:], y, sums, error)

    @property
    def tuned_as(self) -> Conv:
        """The convolution that gives x's type. 8-bit sums need a scale and an offset for that."""
        steps = (COLUMN_SCALE, "bias") if self.conv.is_integer else ()
        return replace(self.conv, epilogue=steps, out_dtype="")

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return self.conv.takes_its_ranges(on_gpu)

    @property
    def deciding_size(self) -> int:
        return self.conv.deciding_size

    @property
    def sizes(self) -> tuple[str]:
        conv = self.conv
        x, y, window = (
            "×".join(map(str, each))
            for each in (
                (*conv.size, conv.in_channels),
                (*conv.out_size, conv.out_channels),
                conv.kernel,
            )
        )
        return (f"{x}→{y} by {window}" + (f" in {conv.groups} groups" if conv.groups > 1 else ""),)
