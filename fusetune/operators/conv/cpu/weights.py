"""Lay a convolution's weights out in the order in which its kernel reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fusetune.arrays import Argument, Array, ceil_div
from fusetune.operators.conv.cpu.tiling import DEPTHWISE, DIRECT, WINOGRAD, Tiling
from fusetune.operators.conv.cpu.transforms import transforms
from fusetune.spaces.codegen.vector import Memory, function, let, loop
from fusetune.workloads.graph.layout import Layout, Shape, address


@dataclass(frozen=True)
class Weights:
    """The packed weights of one tiling, in float32.

    They start as (group, output, tap, input), with Winograd's points in place of the taps, and the
    outputs padded with zeros. Each axis is split into factors, and those are put in a new order.
    """

    tiling: Tiling

    @cached_property
    def _split(self) -> tuple[tuple[Shape, ...], Shape]:
        """The factors of each of the four axes, and their order."""
        tiling, conv = self.tiling, self.tiling.conv
        if tiling.algorithm == DEPTHWISE:  # its vectors span several groups
            outputs = ceil_div(conv.out_channels, tiling.lanes), tiling.lanes
            taps = conv.taps // conv.kernel[-1], conv.kernel[-1]
            return ((1,), outputs, taps, (conv.group_inputs,)), (0, 1, 3, 5, 4, 2)
        panels = tiling.out_blocks, tiling.block_panels, tiling.columns
        if tiling.algorithm == DIRECT:
            inputs = tiling.in_blocks, tiling.chunk
            return ((conv.groups,), panels, (conv.taps,), inputs), (0, 1, 5, 2, 4, 6, 3)
        return ((1,), panels, (tiling.points,), (conv.in_channels,)), (0, 1, 4, 2, 5, 3)

    @cached_property
    def _padded(self) -> Shape:
        return tuple(map(math.prod, self._split[0]))

    @cached_property
    def _factors(self) -> Shape:
        return tuple(size for axis in self._split[0] for size in axis)

    @cached_property
    def argument(self) -> Argument:
        # A model tells packings apart by shape, so Winograd's has no axis for the groups.
        shape = tuple(self._factors[axis] for axis in self._split[1])
        return Argument("packed_w", shape[self.tiling.algorithm in WINOGRAD :], "float32")

    @cached_property
    def _mixing(self) -> Array | None:
        """The matrix that takes a window's taps to Winograd's points."""
        if side := WINOGRAD.get(self.tiling.algorithm):
            return np.kron(*[transforms(side).of_weights] * 2).astype("float32")
        return None

    def pack(self, w: Array) -> Array:
        """Pack flat, channels-last weights in numpy, before any kernel runs."""
        conv, (groups, *_) = self.tiling.conv, self._padded
        w = w[: conv.inputs[1].size].reshape(groups, -1, conv.taps, conv.group_inputs)
        whole = np.zeros(self._padded, "float32")
        whole[:, : w.shape[1]] = w if self._mixing is None else self._mixing @ w.astype("float32")
        return np.ascontiguousarray(whole.reshape(self._factors).transpose(self._split[1]))

    def pack_function(self) -> Any:
        """Build `pack_b(w, packed_w)`, which does the same at run time, in either layout."""
        conv, order, (groups, _, points, inputs) = self.tiling.conv, self._split[1], self._padded
        outputs = conv.out_channels // groups
        back = tuple(map(order.index, range(len(order))))
        packed_layout = Layout.dense([self._factors[axis] for axis in order])
        places = packed_layout.permute(back).reshape(self._padded).axes
        tap_stride, input_stride = (inputs, 1) if conv.layout == "nhwc" else (1, conv.taps)
        with function("pack_b") as builder:
            w, packed = Memory.parameters([conv.inputs[1], self.argument], "float32", 1)
            if outputs < self._padded[1]:
                with loop(0, self.argument.size) as at:
                    packed.store_scalar(at, np.float32(0).item())
            with loop(0, groups) as group, loop(0, outputs) as output, loop(0, inputs) as channel:
                source = let((group * outputs + output) * conv.depth + channel * input_stride)
                start = let(sum(map(address, (*places[:2], places[3]), (group, output, channel))))
                if self._mixing is None:
                    with loop(0, points) as tap:
                        value = w.scalar(source + tap * tap_stride)
                        packed.store_scalar(start + address(places[2], tap), value)
                else:
                    taps = [let(w.scalar(source + tap * tap_stride)) for tap in range(conv.taps)]
                    for point, row in enumerate(self._mixing.tolist()):
                        value = sum(tap * part for tap, part in zip(taps, row, strict=True) if part)
                        packed.store_scalar(start + address(places[2], point), value)
        return builder.get()
