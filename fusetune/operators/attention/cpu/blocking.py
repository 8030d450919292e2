"""How a config cuts attention into panels of queries, blocks of keys and threads' shares."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fusetune.arrays import Array, ceil_div, round_up
from fusetune.devices.target import CpuTarget
from fusetune.operators.attention.quantising import KEY_BLOCK
from fusetune.operators.attention.workload import Attention
from fusetune.operators.gemm.cpu.model import SUMS_IN_FLIGHT
from fusetune.sizes import bounds, is_varying, most
from fusetune.spaces.dots import Dot, dot_for
from fusetune.spaces.space import Config

QUERIES, FEATURES = "queries", "features"
LINE = 16  # float32 values in a cache line
_ROWS_AT_ONCE = 4  # when vectors run along the features
PANEL_COST = 16  # of reading a panel's queries and writing its results, in keys


def _feature_vectors(registers: int, width: int) -> int:
    """Return the height of a tile whose vectors run along the features."""
    return min(SUMS_IN_FLIGHT, registers // 2 // width)


def dot_of(attention: Attention, target: CpuTarget) -> Dot | None:
    """Return the instruction for an attention's two matmuls, or None if they are in float32."""
    if not attention.compute_dtype:
        dot = dot_for("bfloat16", target)
        return dot if attention.dtype == "bfloat16" and dot.extensions else None
    dot = dot_for(attention.compute_dtype, target)
    if dot.name == "sdot":  # which is signed, and so can't take the weights
        return dot_for(attention.compute_dtype, replace(target, extensions=()))
    return dot


@dataclass(frozen=True)
class Blocking:
    """A config, fitted to the sizes. Equal blockings give the same code.

    A head of k and v has `rows` queries: the first of each head in its group, then the second of
    each, and so on. They are cut into panels, which are wide or one step narrower. A step is a
    vector of queries, or one query if the vectors run along the features.

    If the length varies, `width` is the widest that a panel gets, and each call cuts the rows just
    as `fit` would for its length.
    """

    attention: Attention
    lanes: int
    registers: int
    along: str
    height: int  # of a register tile, in keys, features or vectors of features
    width: int  # of a wide panel, in steps
    key_block: int
    unroll: int
    copy_kv: bool
    prefetch: bool
    threads: int
    dot: Dot | None  # the instruction that multiplies, unless that is in float32

    @classmethod
    def fit(cls, attention: Attention, target: CpuTarget, config: Config) -> Blocking:
        along, rows = config["vectors_along"], attention.group * most(attention.length)
        unit, dot = target.unit, dot_of(attention, target) if along == QUERIES else None
        if along == QUERIES:
            (height, width), steps = config["score_tile"], ceil_div(rows, unit.lanes)
            unroll, copy_kv = config["tile_unroll"], config.get("copy_kv", False)
            copy_kv |= attention.dtype != "float32"  # or each value would be widened many times
        else:
            width, steps, unroll, copy_kv = min(rows, _ROWS_AT_ONCE), rows, 1, False
            height = _feature_vectors(unit.registers, width)
        panels = ceil_div(steps, width)
        key_block = KEY_BLOCK if attention.compute_dtype else config["key_block"]
        key_block = round_up(min(key_block, most(attention.kv_length)), unit.lanes)
        threads = min(config["thread_count"], most(attention.batch) * attention.kv_heads * panels)
        width = min(width, steps) if is_varying(attention.length) else ceil_div(steps, panels)
        sizes = height, width, key_block, unroll
        switches = copy_kv and not dot, config["fetch_ahead"]
        return cls(attention, unit.lanes, unit.registers, along, *sizes, *switches, threads, dot)

    @property
    def heads(self) -> int:
        """The heads of k and v, over the whole batch."""
        return self.attention.batch * self.attention.kv_heads

    @property
    def rows(self) -> int:
        return self.attention.group * self.attention.length

    @property
    def step(self) -> int:
        return self.lanes if self.along == QUERIES else 1

    @property
    def terms(self) -> int:
        """How many terms of each sum one instruction adds."""
        return self.dot.steps if self.dot else 1

    @property
    def steps(self) -> int:
        """The steps of one head."""
        return (self.rows + self.step - 1) // self.step

    @property
    def panels(self) -> int:
        """The panels of one head."""
        return (self.steps + self.width - 1) // self.width

    @property
    def wide_panels(self) -> int:
        """How many of a head's panels are wide. They come first."""
        return self.steps - self.panels * (self.width - 1)

    @cached_property
    def possible_widths(self) -> list[int]:
        """Every width that a panel has at any length, in ascending order."""
        first, last = bounds(self.attention.length)
        found = set[int]()
        # Past width² steps, the widths only repeat.
        for length in range(max(first, 1), min(last, first + 2 * self.width**2 * self.step) + 1):
            steps = ceil_div(self.attention.group * length, self.step)
            panels = ceil_div(steps, self.width)
            found |= {steps // panels, ceil_div(steps, panels)}
        return sorted(found)

    def short_height(self, width: int) -> int:
        """Return the height of the tiles that finish a block of keys: enough to hide latency."""
        enough = ceil_div(SUMS_IN_FLIGHT, self._suited_to(width))
        return min(self.height, enough, most(self.attention.kv_length))

    def feature_vectors(self, width: int) -> int:
        """Return the height of a panel's tiles, if vectors run along the features."""
        return _feature_vectors(self.registers, self._suited_to(width))

    def _suited_to(self, width: int) -> int:
        """Return the width that a panel's tiles are made for. At one length, they are all alike."""
        return width if is_varying(self.rows) else self.width

    @property
    def pitch(self) -> int:
        """The row stride of a copy of k or v: an odd number of lines, to use every set of L1."""
        return (ceil_div(self.attention.head_size, LINE) | 1) * LINE

    # The rest is for fixed sizes. `sharing.py` has its counterpart for a call's own.

    @cached_property
    def widths(self) -> Array:
        """Each of a head's panels' width."""
        return self.width - (np.arange(self.panels) >= self.wide_panels)

    @cached_property
    def keys_seen(self) -> Array:
        """How many keys each of a head's panels takes."""
        attention = self.attention
        if attention.diagonal is None:
            return np.full(self.panels, attention.kv_length)
        last = (np.minimum(np.cumsum(self.widths) * self.step, self.rows) - 1) // attention.group
        return np.asarray(np.clip(last + attention.diagonal + 1, 0, attention.kv_length))

    @cached_property
    def _work_before(self) -> Array:
        """The share of a head's work that comes before each of its panels, and then 1."""
        costs = self.widths * (self.keys_seen + PANEL_COST)
        return np.concatenate([[0], np.cumsum(costs) / costs.sum()])

    @cached_property
    def shares(self) -> list[int]:
        """Each thread's first panel, counted through all the heads, and then their number."""
        marks = (
            math.modf(self.heads * thread / self.threads) for thread in range(self.threads + 1)
        )
        return [
            int(head) * self.panels + int(np.abs(self._work_before - part).argmin())
            for part, head in marks
        ]

    @property
    def busiest_share(self) -> float:
        """The most work that a thread has, in heads."""
        heads, panels = np.divmod(self.shares, self.panels)
        return float(np.diff(heads + self._work_before[panels]).max())
