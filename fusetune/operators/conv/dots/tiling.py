"""The loop structure that a `conv_dot` config stands for, in plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.devices.target import CpuTarget
from fusetune.operators.conv.cpu.tiling import DIRECT, Tiling
from fusetune.operators.conv.workload import Conv
from fusetune.spaces.dots import Dot, dot_for
from fusetune.workloads.graph.layout import Runs, merged


@dataclass(frozen=True)
class DotTiling(Tiling):
    """A direct convolution whose every step takes `dot.steps` neighbouring values of x.

    A sum is cut into *runs* that are contiguous in x, and each run is padded to whole steps with
    weights of zero. An integer panel starts with its columns' totals, for x's zero point.
    """

    dot: Dot = field(kw_only=True)

    @classmethod
    def of(cls, conv: Conv, target: CpuTarget, config: Mapping[str, Any]) -> DotTiling:
        plain = Tiling.fit(conv, target.unit.lanes, {**config, "algorithm": DIRECT})
        sizes = (getattr(plain, each.name) for each in fields(plain))
        return cls(*sizes, dot=dot_for(conv.dtype, target))

    @property
    def run(self) -> int:
        """The length of a run: a tap's channels, or a window's line if those leave a step partial.

        So a 7 × 7 window on 3 channels takes 7 × 6 steps of four, and not 49.
        """
        conv = self.conv
        is_contiguous = conv.groups == conv.dilation[-1] == 1
        joins_taps = is_contiguous and conv.group_inputs % self.dot.steps
        return conv.group_inputs * (conv.kernel[-1] if joins_taps else 1)

    @property
    def run_steps(self) -> int:
        return ceil_div(self.run, self.dot.steps)

    @property
    def overrun(self) -> int:
        """The values of x past a run's end that its last step reads."""
        return -self.run % self.dot.steps

    @property
    def depth(self) -> int:
        return self.conv.depth // self.run * self.run_steps

    def steps(self, taps: Runs, channel_stride: int) -> Runs:
        outer = taps if self.run == self.conv.group_inputs else taps[:-1]
        along_run = self.run_steps, self.dot.steps
        return (*merged(outer), along_run) if self.overrun else merged([*outer, along_run])

    @property
    def step_size(self) -> int:
        return self.columns * self.dot.steps

    @property
    def head_size(self) -> int:
        """The room for a panel's int32 totals, in weights."""
        return 4 * self.columns if self.conv.is_integer else 0

    @property
    def panel_size(self) -> int:
        return self.head_size + self.depth * self.step_size

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dot.b_dtype]
