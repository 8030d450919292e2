"""A convolution with the strides and the epilogue that fusion, or a spec, gives it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from fusetune.arrays import Argument
from fusetune.operators.conv.workload import Conv
from fusetune.workloads import epilogues
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.kernels import flat_arguments
from fusetune.workloads.graph.layout import Layout
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class FusedConv(Kernel):
    """A kernel y = epilogue(conv(x, w)). `conv` is the bare convolution, which is what gets tuned.

    Whatever the order in memory, the axes of `x` are (batch, *size, channel), each with one stride.
    Those of `y`, and of the epilogue's operands, are (pixel, channel). In a model, `conv` has the
    layout nhwc, which is that of w. On a GPU, x and y are then dense. On the CPU, y may also be
    channels first.
    """

    op: ClassVar[str] = "conv2d"
    function: ClassVar[str] = "conv2d"

    conv: Conv
    x: Layout
    y: Layout
    epilogue: Formula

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
        operands = {"bias": Operand(kernel.dtype, by_channel), "residual": Operand(kernel.dtype, y)}
        return cls(replace(kernel, epilogue=()), x, y, epilogues.formula(kernel.epilogue, operands))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """x, w, the epilogue's operands and y, as flat arrays."""
        layouts = self.x, Layout.dense(self.conv.inputs[1].shape), self.y
        x, w, y = (Operand(self.conv.dtype, each) for each in layouts)
        return flat_arguments(x, w, *self.epilogue.operands, y)

    @property
    def tuned_as(self) -> Conv:
        return self.conv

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
