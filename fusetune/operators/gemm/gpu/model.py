"""An analytic model of a tiled kernel's occupancy and time, to rank configs before any is timed.

Its constants are round figures for NVIDIA's recent GPUs. docs/cuda.md says how far they hold.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fusetune.arrays import ITEM_BYTES, ceil_div, round_up
from fusetune.devices.cuda.program import usable_multiprocessors
from fusetune.devices.cuda.ranges import steps_over
from fusetune.devices.cuda.source import WARP_SIZE
from fusetune.devices.target import CudaTarget
from fusetune.errors import Problem
from fusetune.operators.gemm.workload import Gemm

SHARED_BYTES_PER_CYCLE = 128
MAX_THREADS = 1024
_SCHEDULERS, _REGISTERS_PER_SCHEDULER, _MAX_THREAD_REGISTERS = 4, 16384, 255
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
MAX_BLOCKS = 2**31 - 1
MAX_WORKSPACE_BYTES = 2**28
LATENCY_CYCLES, LAUNCH_CYCLES = 900, 4000
L2_BYTES_PER_CYCLE_ALONE = 48  # what one multiprocessor gets when no other asks


@dataclass(frozen=True)
class Blocking:
    """The block shape and GPU resources of a config. A *step* is a block's work on `depth` of K."""

    rows: int
    columns: int
    depth: int
    threads: int
    registers: int  # an estimate, for one thread
    shared_bytes: int
    split_k: int
    raster: int
    step_cycles: float  # a step's time on a whole multiprocessor, when nothing waits for memory
    steps_in_flight: int  # the steps whose loads are under way while one is multiplied
    cluster: tuple[int, int] = (1, 1)
    persistent: bool = False
    a_share: float = 1  # the bytes in memory behind each byte of A, if A is gathered

    def tiles(self, gemm: Gemm) -> tuple[int, int]:
        """Return the number of tiles down and across C, rounded up to whole clusters."""
        down, across = self.cluster
        return (
            steps_over(gemm.m, self.rows * down) * down,
            steps_over(gemm.n, self.columns * across) * across,
        )

    def blocks(self, gemm: Gemm) -> int:
        return math.prod(self.tiles(gemm)) * gemm.batch * self.split_k

    def turns(self, gemm: Gemm, target: CudaTarget) -> int:
        """Return the number of blocks that the busiest multiprocessor runs."""
        usable = usable_multiprocessors(target.multiprocessors, math.prod(self.cluster))
        return ceil_div(self.blocks(gemm), max(1, usable))

    def resident(self, target: CudaTarget) -> int:
        return resident_blocks(target, self.threads, self.registers, self.shared_bytes)


def resident_blocks(target: CudaTarget, threads: int, registers: int, shared_bytes: int) -> int:
    """Return the number of blocks with these needs that fit on a multiprocessor at once."""
    warps = _REGISTERS_PER_SCHEDULER // (WARP_SIZE * round_up(registers, 8)) * _SCHEDULERS
    by_threads = min(warps * WARP_SIZE, target.chip.resident_threads) // threads
    by_shared = (target.shared_bytes + _RESERVED_SHARED_BYTES) // (
        shared_bytes + _RESERVED_SHARED_BYTES
    )
    return max(1, min(by_threads, by_shared))


def register_limit(threads: int) -> int:
    """Return the most registers that a thread can have in a block of `threads`.

    The block's warps are spread over four schedulers, each with its own registers.
    """
    warps = ceil_div(threads, WARP_SIZE * _SCHEDULERS)
    return min(_MAX_THREAD_REGISTERS, _REGISTERS_PER_SCHEDULER // (WARP_SIZE * warps) // 8 * 8)


def band(raster: int, tiles_down: int, tiles_across: int) -> int:
    """Clamp `raster` to the range where it has an effect, so that equal programs compare equal."""
    return min(raster, tiles_down) if tiles_across > 1 else 1


def exceeded(limits: Iterable[tuple[str, str, int, int]]) -> list[Problem]:
    """Return a problem for each limit that is exceeded.

    A limit is the knob to blame, the quantity's name, its value and its maximum.
    """
    return [
        Problem(knob, f"the config needs {needed} {what}, and the limit is {limit}.")
        for knob, what, needed, limit in limits
        if needed > limit
    ]


def problems(
    gemm: Gemm, blocking: Blocking, shared_limit: int, tile_knob: str, depth_knob: str
) -> list[Problem]:
    """Return the hardware limits that a blocking exceeds, blamed on the given knobs."""
    threads, split_k = blocking.threads, blocking.split_k
    workspace_bytes = 4 * split_k * gemm.output.size if split_k > 1 else 0
    return exceeded(
        [
            (tile_knob, "threads in a block", threads, MAX_THREADS),
            (depth_knob, "bytes of shared memory", blocking.shared_bytes, shared_limit),
            (
                tile_knob,
                f"registers in each of {threads} threads",
                blocking.registers,
                register_limit(threads),
            ),
            (tile_knob, "blocks", blocking.blocks(gemm), MAX_BLOCKS),
            (
                "split_k",
                "steps of K, one for each share",
                split_k,
                ceil_div(gemm.k, blocking.depth),
            ),
            ("split_k", "bytes for partial sums", workspace_bytes, MAX_WORKSPACE_BYTES),
        ]
    )


def features(gemm: Gemm, target: CudaTarget, blocking: Blocking) -> dict[str, float]:
    """Return the features of a blocking that the search's cost model learns from."""
    blocks, resident = blocking.blocks(gemm), blocking.resident(target)
    turns = blocking.turns(gemm, target)
    area = blocking.rows * blocking.columns
    return {
        "block_m": blocking.rows,
        "block_n": blocking.columns,
        "block_k": blocking.depth,
        "block_threads": blocking.threads,
        "shared_bytes": blocking.shared_bytes,
        "registers": blocking.registers,
        "occupancy": min(resident, turns) * blocking.threads / target.chip.resident_threads,
        "waves": blocks / (resident * target.multiprocessors),
        "busy_share": blocks / (turns * target.multiprocessors),
        "useful_share": gemm.m * gemm.n / (area * math.prod(blocking.tiles(gemm))),
        "intensity": 2 * area * blocking.depth / _step_bytes(gemm, blocking),
        "estimated_ms": estimated_ms(gemm, target, blocking),
    }


def _step_bytes(gemm: Gemm, blocking: Blocking) -> float:
    """Return the bytes that a block reads from L2 in a step.

    A cluster's blocks share each strip by multicast.
    """
    rows, columns = min(blocking.rows, gemm.m), min(blocking.columns, gemm.n)
    lines = rows / blocking.cluster[1] + columns / blocking.cluster[0]
    return lines * blocking.depth * ITEM_BYTES[gemm.dtype]


def bottleneck(*cycles: float) -> float:
    """Return a smooth maximum of the times, since they never overlap perfectly."""
    return sum(each**6 for each in cycles) ** (1 / 6)


def estimated_ms(gemm: Gemm, target: CudaTarget, blocking: Blocking) -> float:
    """Estimate the kernel's time from its arithmetic, its memory traffic and their latencies."""
    blocks, chip = blocking.blocks(gemm), target.chip
    turns = blocking.turns(gemm, target)
    together = min(turns, blocking.resident(target))
    crowding = min(1, blocks / target.multiprocessors)
    l2_rate = min(L2_BYTES_PER_CYCLE_ALONE, chip.l2_bytes_per_cycle / crowding)

    idle_schedulers = max(1, _SCHEDULERS * WARP_SIZE / (blocking.threads * together))
    busy = bottleneck(blocking.step_cycles * idle_schedulers, _step_bytes(gemm, blocking) / l2_rate)
    if blocking.steps_in_flight:
        step = bottleneck(busy, LATENCY_CYCLES / (blocking.steps_in_flight * together))
    else:
        step = bottleneck(busy, (LATENCY_CYCLES + busy) / together)
    step *= 1 + 0.02 * (math.prod(blocking.cluster) - 1) ** 2  # a cluster waits for its slowest
    steps = ceil_div(ceil_div(gemm.k, blocking.depth), blocking.split_k)
    stored_bytes = 4 if blocking.split_k > 1 else ITEM_BYTES[gemm.out_dtype]
    write_back = min(blocking.rows, gemm.m) * blocking.columns * stored_bytes / l2_rate
    fills = 1 if blocking.persistent else turns / together
    cycles = turns * (steps * step + write_back / together) + fills * 2 * LATENCY_CYCLES

    memory_bytes = _memory_bytes(gemm, target, blocking, together)
    cycles = LAUNCH_CYCLES + bottleneck(cycles, memory_bytes / chip.memory_bytes_per_cycle)
    if blocking.split_k > 1:
        partial_bytes = 4 * blocking.split_k * gemm.output.size
        cycles += LAUNCH_CYCLES + partial_bytes / (chip.l2_bytes_per_cycle * target.multiprocessors)
    return cycles / (chip.gigahertz * 1e6)


def _memory_bytes(gemm: Gemm, target: CudaTarget, blocking: Blocking, together: int) -> float:
    """Estimate the traffic to and from device memory.

    Unless L2 holds A and B whole, each wave of blocks fetches its strips of them again.
    """
    a, *others = gemm.inputs
    once = a.nbytes * blocking.a_share + sum(each.nbytes for each in others)
    if once > target.l2_bytes / 2:
        down, across = blocking.tiles(gemm)
        wave = min(down * across, together * target.multiprocessors)
        tall = min(down, max(blocking.raster * blocking.cluster[0], wave / across))
        strips = min(gemm.m, tall * blocking.rows) * blocking.a_share
        strips += min(gemm.n, wave / tall * blocking.columns)
        waves = gemm.batch * down * across / wave
        once = max(once, round(waves * strips * gemm.k * ITEM_BYTES[gemm.dtype]))
    return once + gemm.output.nbytes
