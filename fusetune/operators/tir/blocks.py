"""Find a function's main block and its loops, and inline the blocks around it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import Schedule, ScheduleError, dlight

from fusetune.operators.tir.workload import VARYING, Nest

Block = Any  # a schedule's handle on a block

_REDUCES = tirx.IterVar.CommReduce
_kind_of_loop = tvm_ffi.get_global_func("s_tir.schedule.GetLoopIterType")


def succeeds(primitive: Callable[..., Any], *arguments: Any) -> bool:
    """Apply a schedule primitive if TVM allows it here. A refusal leaves the schedule unchanged."""
    with contextlib.suppress(ScheduleError):
        primitive(*arguments)
        return True
    return False


class Blocks:
    """A schedule in which each block has one loop for each of its axes.

    `main` is its largest reduction, or else its last block. `producers` are the elementwise blocks
    that `main` reads. Every other elementwise block is inlined if it can be, and `others` holds
    the rest. Raises ValueError for a function that isn't loops over blocks.
    """

    def __init__(self, function: Any) -> None:
        self.schedule = schedule = Schedule(function)
        if not (found := dlight.normalize_prim_func(schedule)):
            raise ValueError("the function is not a sequence of loop nests over blocks")
        blocks = [each.block_rv for each in found]
        if any(schedule.get_child_blocks(each) for each in blocks):
            raise ValueError("the function has blocks within blocks")
        if not all(schedule.get(each).iter_vars and schedule.get(each).writes for each in blocks):
            raise ValueError("the function has a block that doesn't say what it writes")
        if not all(_keeps_to_itself(schedule.get(each)) for each in blocks):
            raise ValueError("a step of the function reads what another step writes")
        reductions = [each for each in blocks if self.loops(each)[1]]
        self.main = max(reductions, key=self.steps) if reductions else blocks[-1]
        if not self.loops(self.main)[0]:
            raise ValueError("the main block has no spatial loop")
        self.producers: list[Block] = []
        self.others: list[Block] = []
        for block in (each for each in blocks if each is not self.main):
            if block not in reductions and self._feeds_main(block):
                self.producers.append(block)
            elif not succeeds(schedule.compute_inline, block):
                self.others.append(block)

    def loops(self, block: Block) -> tuple[list[Any], list[Any]]:
        """Return a block's spatial loops and its reduction loops."""
        loops = self.schedule.get_loops(block)
        kinds = [(loop, _kind_of_loop(self.schedule, loop) == "R") for loop in loops]
        return [loop for loop, sums in kinds if not sums], [loop for loop, sums in kinds if sums]

    def extent(self, loop: Any, varying: int = VARYING) -> int:
        return length_of(self.schedule.get(loop).extent, varying)

    def varies(self, loop: Any) -> bool:
        return not isinstance(self.schedule.get(loop).extent, tirx.IntImm)

    def steps(self, block: Block) -> int:
        return math.prod(map(self.extent, self.schedule.get_loops(block)))

    def same(self, one: Block, other: Block) -> bool:
        return self.schedule.get(one).same_as(self.schedule.get(other))

    def _feeds_main(self, block: Block) -> bool:
        return any(self.same(each, self.main) for each in self.schedule.get_consumers(block))

    def nest(self) -> Nest:
        """Describe the main block's loops."""
        spatial, reduced = self.loops(self.main)
        block = self.schedule.get(self.main)
        axes = [each.var for each in block.iter_vars if each.iter_type != _REDUCES]
        sums = [each.var for each in block.iter_vars if each.iter_type == _REDUCES]
        reads = [[each.min for each in read.region] for read in block.reads if read.region]
        along_last = [read for read in reads if _uses(read, axes[-1])]
        summed = [read for read in reads if sums and _uses(read, sums[-1])]
        # A 16-bit sum would round differently enough to fail its check.
        is_wide = not any("16" in str(each.source.dtype) for each in block.writes)
        trial = Schedule(self.schedule.mod)
        trial_loops = trial.get_loops(trial.get_sblock(block.name_hint))
        last_sum = [n for n, each in enumerate(block.iter_vars) if each.iter_type == _REDUCES][-1:]
        return Nest(
            tuple(map(self.extent, spatial)),
            tuple(map(self.extent, reduced)),
            sum(map(self.steps, self.producers)),
            tuple(n for n, v in enumerate(axes) if not all(_uses(r, v) for r in along_last)),
            bool(summed) and all(_uses(read[-1:], sums[-1]) for read in summed),
            is_wide and any(succeeds(trial.rfactor, trial_loops[n], -1) for n in last_sum),
        )


def _keeps_to_itself(block: Any) -> bool:
    """Return whether no step of a block reads an element that another of its steps writes."""
    axes = [
        e.var for e in block.iter_vars if e.iter_type != _REDUCES and length_of(e.dom.extent) > 1
    ]
    pairs = [(r, w) for r in block.reads for w in block.writes if r.source.same_as(w.source)]
    return all(
        any(
            all(each.min.same_as(axis) and is_one(each.extent) for each in ranges)
            for ranges in zip(read.region, write.region, strict=True)
        )
        for read, write in pairs
        for axis in axes
    )


def length_of(extent: Any, varying: int = VARYING) -> int:
    return int(extent) if isinstance(extent, tirx.IntImm) else varying


def is_one(extent: Any) -> bool:
    return isinstance(extent, tirx.IntImm) and int(extent) == 1


def _uses(indices: list[Any], variable: Any) -> bool:
    used = (each for index in indices for each in tirx.analysis.undefined_vars(index))
    return any(map(variable.same_as, used))


def with_unit_reductions_initialised(function: Any, varying_too: bool = False) -> Any:
    """Move the initialisation of each one-element reduction into its own block.

    Normalising takes such a reduction for elementwise work, and loses its initial value. One whose
    length varies loses it if it has no steps.
    """
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    schedule = Schedule(function)
    for block in schedule.get_child_blocks(dlight.analysis.get_root_block(schedule)):
        node = schedule.get(block)
        steps = {length_of(e.dom.extent, -1) for e in node.iter_vars if e.iter_type == _REDUCES}
        if (steps == {1} or (varying_too and -1 in steps)) and node.init is not None:
            schedule.decompose_reduction(block, schedule.get_loops(block)[0])
    return schedule.mod["main"]
