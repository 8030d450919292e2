"""Schedule any TIR function by a config of the `loops` family. Runs in a worker.

The main block's loops become: tiles, in the config's order; the reduction; and one tile, unrolled,
whose inner axis is vectorised. Its elementwise consumer then takes the tile from registers.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from fusetune.devices.target import CpuTarget, Target
from fusetune.operators.tir.blocks import (
    Block,
    Blocks,
    is_one,
    length_of,
    succeeds,
    with_unit_reductions_initialised,
)
from fusetune.operators.tir.space import LONGEST_UNROLLED, STEPS_FOR_THREADS, tiles_of, width_of
from fusetune.operators.tir.threads import CPU_THREADS, finish_sharing, on_a_gpu, share
from fusetune.operators.tir.varying import by_work, with_sizes_free, without_empty_launches
from fusetune.operators.tir.workload import Nest, Tir
from fusetune.spaces.codegen.extremes import keep_nan
from fusetune.spaces.space import Config

Loop = Any

_MOST_LOCAL_ELEMENTS = 4096


def scheduled(workload: Tir, target: Target, config: Config) -> Any:
    """Return the module that holds the scheduled function."""
    nest, on_cpu = workload.nest, isinstance(target, CpuTarget)
    function = with_unit_reductions_initialised(tvm.ir.load_json(workload.source), not nest)
    is_ranged = len(function.params) > len(workload.arguments)
    if nest and is_ranged and on_cpu and config["threads"] > 1:
        function = _threaded_when_large(function, nest, target, config)
    elif nest:
        function = _Scheduler(function, target, config).apply(nest)
    elif not isinstance(target, CpuTarget):
        function = on_a_gpu(function, target)
    if is_ranged:
        function = with_sizes_free(without_empty_launches(function))
    if workload.keeps_nan:  # only now, since a reduction is recognised by its plain Max or Min
        function = tvm_ffi.structural_map(function, ((tirx.Max, tirx.Min), keep_nan), order="post")
    return tvm.IRModule({workload.function: function.with_attr("global_symbol", workload.function)})


def _threaded_when_large(function: Any, nest: Nest, target: Target, config: Config) -> Any:
    def schedule(copy: Any, is_large: bool) -> Any:
        return _Scheduler(copy, target, {**config} | ({} if is_large else {"threads": 1})).apply(
            nest
        )

    blocks = Blocks(function)
    loops = map(blocks.schedule.get, blocks.schedule.get_loops(blocks.main))
    steps = math.prod((each.extent for each in loops), start=tirx.const(1, "int64"))
    return by_work(function, steps, STEPS_FOR_THREADS, schedule)


class _Scheduler:
    def __init__(self, function: Any, target: Target, config: Config) -> None:
        self._blocks, self._config = Blocks(function), config
        self._schedule, self._on_cpu = self._blocks.schedule, isinstance(target, CpuTarget)
        self._untiled = [*self._blocks.others]

    def apply(self, nest: Nest) -> Any:
        schedule, config, main = self._schedule, self._config, self._blocks.main
        placing = config.get("producers", "inline")  # producers with no elements have no knob
        producers = [
            each
            for each in self._blocks.producers
            if placing != "inline" or not succeeds(schedule.compute_inline, each)
        ]
        for block in () if self._on_cpu else (main, *self._untiled):
            self._keep_unread_results_local(block)
        tiles, inner = tiles_of(nest, config), config["inner"]
        order = [*map(int, config["order"].split("/"))]
        spatial, reduced = self._blocks.loops(main)
        if (sums := config.get("partial_sums", 1)) > 1:
            main, spatial, reduced = self._split_sum(main, reduced[-1], sums)
            # The partial sums are one more axis: a CPU's vector, or neighbouring threads of a GPU.
            inner = len(tiles) if self._on_cpu else inner
            tiles, order = [*tiles, sums if self._on_cpu else 1], [*order, len(tiles)]

        parts = [self._tiled(loop, n) for loop, n in zip(spatial, tiles, strict=True)]
        outer, lanes = [parts[axis][0] for axis in order], parts[inner][1]
        rows = [part[1] for axis, part in enumerate(parts) if axis != inner]
        schedule.reorder(*outer, *reduced, *rows, lanes)
        shared, tile_loop = self._fuse(outer)
        if reduced and math.prod(tiles) <= _MOST_LOCAL_ELEMENTS and (self._on_cpu or sums == 1):
            self._accumulate_locally(main, tile_loop)
        for producer in producers:
            if placing != "tile" or not self._compute_for_tile(producer, tile_loop):
                self._untiled.append(producer)
        self._distribute(shared)  # only now, so that its guard covers every block of the tile
        for block in self._untiled:
            self._plain(block)
        for loop in rows:
            schedule.unroll(loop)
        self._vectorise(lanes)
        if reduced:
            may_be_empty = any(map(self._blocks.varies, reduced))
            self._initialise_before(main, self._unroll_sum(reduced), may_be_empty)
        return finish_sharing(schedule.mod["main"])

    def _tiled(self, loop: Loop, tile: int) -> list[Loop]:
        is_whole = tile > 1 and self._blocks.varies(loop)
        return self._schedule.split(loop, [1, None] if is_whole else [None, tile])

    def _initialise_before(self, block: Block, loop: Loop, may_be_empty: bool) -> None:
        """Start a reduction before its loop, and not in its first step, which it may not have."""
        if not succeeds(self._schedule.decompose_reduction, block, loop) and may_be_empty:
            raise ValueError("a reduction of no steps would leave its result unwritten")

    def _keep_unread_results_local(self, block: Block) -> None:
        """TVM would allocate such a buffer within the kernel, where no global memory can be."""
        schedule = self._schedule
        read = [x.source for e in schedule.get_consumers(block) for x in schedule.get(e).reads]
        for place, written in enumerate(schedule.get(block).writes):
            if not any(map(written.source.same_as, (*read, *schedule.mod["main"].params))):
                schedule.set_scope(block, place, "local")

    def _split_sum(
        self, block: Block, loop: Loop, sums: int
    ) -> tuple[Block, list[Loop], list[Loop]]:
        """Give the reduction a block of partial results. Return it, and its two kinds of loop."""
        schedule, (spatial, _) = self._schedule, self._blocks.loops(block)
        schedule.reorder(*spatial, *self._blocks.loops(block)[1])
        partial = schedule.rfactor(schedule.split(loop, [None, sums])[1], -1)
        self._untiled.append(block)
        *loops, lanes = schedule.get_loops(partial)
        return partial, [*loops[: len(spatial)], lanes], loops[len(spatial) :]

    def _fuse(self, outer: list[Loop]) -> tuple[Loop, Loop]:
        """Return one loop for the threads to share, and the innermost loop over tiles.

        Fusing costs a division for each tile, so on a CPU it stops once there is enough to share.
        """
        enough, count = 8 * self._config["threads"] if self._on_cpu else math.inf, 1
        least = [self._blocks.extent(loop, varying=1) for loop in outer]
        while count < len(outer) and math.prod(least[:count]) < enough:
            count += 1
        if self._config["threads"] == 1:
            return outer[0], outer[-1]
        fused = self._schedule.fuse(*outer[:count])
        return fused, fused if count == len(outer) else outer[-1]

    def _distribute(self, loop: Loop) -> None:
        schedule, threads = self._schedule, self._config["threads"]
        if not self._on_cpu:
            group, thread = schedule.split(loop, [None, threads])
            share(schedule, group, "blockIdx.x")
            share(schedule, thread, "threadIdx.x")
        elif threads > 1:
            share(schedule, loop, CPU_THREADS)

    def _accumulate_locally(self, block: Block, tile_loop: Loop) -> None:
        """Keep a tile's sums in registers, and finish it with its consumer or with a copy."""
        schedule = self._schedule
        if len(schedule.get(block).writes) > 1:
            return
        consumers = schedule.get_consumers(block)
        own = [
            each for each in self._untiled if consumers and self._blocks.same(each, consumers[0])
        ]
        is_output = any(
            map(schedule.get(block).writes[0].source.same_as, schedule.mod["main"].params)
        )
        if (
            len(consumers) == len(own) == 1
            and not is_output
            and self._takes_whole_tiles(own[0], block)
            and succeeds(schedule.reverse_compute_at, own[0], tile_loop)
        ):
            self._untiled = [each for each in self._untiled if each is not own[0]]
            schedule.set_scope(block, 0, "local")
            finish = own[0]
        else:
            finish = schedule.cache_write(block, 0, "local")
            schedule.reverse_compute_at(finish, tile_loop)
        last = schedule.get_loops(finish)[-1]
        if self._on_cpu and not schedule.get(last).same_as(schedule.get(tile_loop)):
            self._vectorise(last)

    def _takes_whole_tiles(self, consumer: Block, producer: Block) -> bool:
        """Return whether the consumer reads each element once, at a plain index.

        Any other would need neighbouring tiles, or be computed again for each.
        """
        node, written = self._schedule.get(consumer), self._schedule.get(producer).writes[0].source
        reads = [each for each in node.reads if each.source.same_as(written)]
        ranges = [each for read in reads for each in read.region]
        is_plain = all(
            isinstance(e.min, tirx.Var | tirx.IntImm) and is_one(e.extent) for e in ranges
        )
        same_size = self._blocks.steps(consumer) == math.prod(map(length_of, written.shape))
        return len(reads) == 1 and is_plain and same_size

    def _compute_for_tile(self, producer: Block, tile_loop: Loop) -> bool:
        """Compute just the part of a producer that each tile reads, if TVM allows that."""
        if not succeeds(self._schedule.compute_at, producer, tile_loop):
            return False
        if not self._on_cpu:
            self._schedule.set_scope(producer, 0, "local")
        return True

    def _vectorise(self, loop: Loop) -> None:
        schedule, extent = self._schedule, self._blocks.extent(loop)
        width = width_of(extent, self._config["vector"])
        if width > 1 and (self._on_cpu or width != 3):
            loop, lanes = schedule.split(loop, [None, width])
            succeeds(schedule.vectorize, lanes)
        elif self._on_cpu:
            return  # LLVM's own vectoriser takes the loop
        if extent <= LONGEST_UNROLLED:
            schedule.unroll(loop)

    def _unroll_sum(self, reduced: list[Loop]) -> Loop:
        """Unroll the innermost steps of the reduction, and return its outermost loop."""
        left, first = self._config["unroll"], reduced[0]
        for loop in reversed(reduced):
            extent = self._blocks.extent(loop)
            if (steps := width_of(extent, left)) < extent:
                if steps > 1:
                    rest, unrolled = self._schedule.split(loop, [None, steps])
                    self._schedule.unroll(unrolled)
                    first = rest if loop is first else first
                break
            self._schedule.unroll(loop)
            left //= extent
        return first

    def _plain(self, block: Block) -> None:
        """Schedule a lesser block. On a CPU its last axis goes innermost, for LLVM to vectorise."""
        schedule, (spatial, reduced) = self._schedule, self._blocks.loops(block)
        if not self._on_cpu:
            schedule.reorder(*spatial, *reduced)
            self._distribute(self._fuse(spatial)[0])
        else:
            *outer, inner = spatial
            schedule.reorder(*outer, *reduced, inner)
            if outer:
                self._distribute(self._fuse(outer)[0])
        if reduced:
            self._initialise_before(block, reduced[0], any(map(self._blocks.varies, reduced)))
