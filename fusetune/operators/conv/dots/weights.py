"""Lay narrow weights out in panels, with each column's values for one step side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from tvm import tirx

from fusetune.arrays import Argument, Array
from fusetune.operators.conv.dots.tiling import DotTiling
from fusetune.spaces.codegen.vector import Memory, function, let, loop


@dataclass(frozen=True)
class DotWeights:
    """The packed weights of one tiling. Columns past a group's outputs are zero."""

    tiling: DotTiling

    @cached_property
    def argument(self) -> Argument:
        tiling = self.tiling
        blocks = tiling.conv.groups * tiling.out_blocks, tiling.block_panels
        panel = tiling.panel_size // tiling.step_size, tiling.columns, tiling.dot.steps
        return Argument("packed_w", (*blocks, *panel), tiling.dot.b_dtype)

    @property
    def _group_panels(self) -> int:
        return self.tiling.out_blocks * self.tiling.block_panels

    def pack(self, w: Array) -> Array:
        """Pack flat, channels-last weights in numpy, before any kernel runs."""
        tiling, conv = self.tiling, self.tiling.conv
        runs = w[: conv.inputs[1].size].reshape(conv.groups, conv.group_outputs, -1, tiling.run)
        shape = self._group_panels * tiling.columns, runs.shape[2], tiling.run + tiling.overrun
        whole = np.zeros((conv.groups, *shape), w.dtype)
        whole[:, : conv.group_outputs, :, : tiling.run] = runs
        panels = whole.reshape(-1, tiling.columns, tiling.depth, tiling.dot.steps)
        packed = panels.swapaxes(1, 2).reshape(len(panels), -1)
        if tiling.head_size:
            packed = np.hstack([panels.sum(axis=(2, 3), dtype="<i4").view("int8"), packed])
        return np.ascontiguousarray(packed.reshape(self.argument.shape))

    def pack_function(self) -> Any:
        """Build `pack_b(w, packed_w)`, which does the same at run time, in either layout."""
        tiling, conv, steps = self.tiling, self.tiling.conv, self.tiling.dot.steps
        inputs = conv.group_inputs
        tap_stride, input_stride = (inputs, 1) if conv.layout == "nhwc" else (1, conv.taps)
        with function("pack_b") as builder:
            w, packed = map(as_stored, Memory.parameters([conv.inputs[1], self.argument], "", 1))
            with loop(0, self.argument.size) as at:
                packed.store_scalar(at, tirx.const(0, packed.dtype))
            with loop(0, conv.groups) as group, loop(0, conv.group_outputs) as output:
                source = let((group * conv.group_outputs + output) * conv.depth)
                panel = group * self._group_panels + output // tiling.columns
                start, column = let(panel * tiling.panel_size), let(output % tiling.columns)
                total = Memory.stack(1, "int32", 1)
                total.store_scalar(0, tirx.const(0, "int32"))
                with loop(0, conv.taps) as tap, loop(0, inputs) as channel:
                    value = let(w.scalar(source + tap * tap_stride + channel * input_stride))
                    place = tap * inputs + channel
                    place = let(place + place // tiling.run * tiling.overrun)
                    at = place // steps * tiling.step_size + column * steps + place % steps
                    packed.store_scalar(start + tiling.head_size + at, value)
                    total.store_scalar(0, total.scalar(0) + value.astype("int32"))
                if tiling.head_size:
                    as_bytes = tirx.reinterpret("int8x4", total.scalar(0))
                    replace(packed, lanes=4).store(start + 4 * column, as_bytes)
        return builder.get()


def as_stored(memory: Memory) -> Memory:
    """View an array so that nothing is converted. bfloat16 is then uint16."""
    held = str(memory.buffer.dtype)
    return replace(memory, dtype=held, sum_dtype=held)
