"""The conv_depthwise family, for convolutions with one input channel in each group."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES, ceil_div
from fusetune.devices.cuda.program import DeviceProgram, Launch
from fusetune.devices.cuda.ranges import extents_source, sizes_source, steps_over, with_sizes
from fusetune.devices.cuda.source import C_TYPES, WARP_SIZE, template_beside
from fusetune.devices.target import STATIC_SHARED_BYTES, CudaTarget
from fusetune.errors import Problem
from fusetune.operators.conv.cuda.axes import axes_source, size_problems
from fusetune.operators.conv.fused import FusedConv
from fusetune.operators.conv.workload import Conv
from fusetune.operators.gemm.gpu import model
from fusetune.sizes import symbols_of
from fusetune.spaces.cuda.epilogue import epilogue_source
from fusetune.spaces.cuda.formula import formula_source
from fusetune.spaces.family import Family
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space
from fusetune.workloads.graph.formula import Operand

_MOST_HELD = 7  # taps whose weights are in registers at once
_MOST_PIXELS, _MOST_UNROLLED = 16, 7
_SPARE_REGISTERS = 32
_SECTOR_BYTES = 32
_GUESSES = 4


@dataclass(frozen=True)
class _Plan:
    """One config for one convolution, with the resources that it needs."""

    conv: Conv
    vector: int
    pixels: int
    lanes: int
    threads: int
    unroll: int

    @classmethod
    def of(cls, conv: Conv, config: Config) -> _Plan:
        lines = math.prod(conv.kernel[:-1])
        sizes = config["vector"], config["pixels"], config["lanes"], config["threads"]
        return cls(conv, *sizes, min(config["unroll"], lines))

    @property
    def held(self) -> int:
        width = self.conv.kernel[-1]
        return ceil_div(width, ceil_div(width, _MOST_HELD))

    @property
    def loads(self) -> int:
        """The positions of x that a thread loads for the taps that it holds."""
        stride = self.conv.stride[-1]
        overlaps = self.conv.dilation[-1] == 1 and stride < self.held
        return (self.pixels - 1) * (stride if overlaps else self.held) + self.held

    @property
    def run(self) -> int:
        """The channels of x in one load."""
        return self.vector if self.conv.is_depthwise and self.conv.layout == "nhwc" else 1

    @cached_property
    def blocks(self) -> int:
        conv, width = self.conv, self.conv.out_size[-1]
        strips = conv.pixels // width * ceil_div(width, self.pixels)
        across = ceil_div(conv.out_channels, self.lanes * self.vector)
        return across * steps_over(strips, self.threads // self.lanes)

    @property
    def shared_bytes(self) -> int:
        return self.conv.taps * self.lanes * self.vector * ITEM_BYTES[self.conv.dtype]

    @property
    def registers(self) -> int:
        """An estimate: the sums, the weights, and the loads of up to two lines at once."""
        in_flight = (
            self.loads
            * self.vector
            // self.run
            * ceil_div(self.run * ITEM_BYTES[self.conv.dtype], 4)
        )
        return (
            (self.pixels + self.held + 1) * self.vector
            + min(self.unroll, 2) * in_flight
            + _SPARE_REGISTERS
        )

    def problems(self) -> list[Problem]:
        widest = _widest_vector(self.conv)
        rules = [
            ("vector", widest % self.vector, f"vector must divide {widest}."),
            ("threads", self.threads % WARP_SIZE, "threads must be whole warps of 32."),
            ("lanes", self.threads % self.lanes, f"lanes must divide the {self.threads} threads."),
        ]
        if broken := [Problem(knob, message) for knob, is_broken, message in rules if is_broken]:
            return broken
        return model.exceeded(
            [
                ("threads", "threads in a block", self.threads, model.MAX_THREADS),
                ("pixels", "pixels in a strip", self.pixels, _MOST_PIXELS),
                ("unroll", "unrolled lines", self.unroll, _MOST_UNROLLED),
                ("lanes", "bytes of shared memory", self.shared_bytes, STATIC_SHARED_BYTES),
                (
                    "pixels",
                    "registers a thread",
                    self.registers,
                    model.register_limit(self.threads),
                ),
                ("threads", "blocks", self.blocks, model.MAX_BLOCKS),
            ]
        )

    def features(self, target: CudaTarget) -> dict[str, float]:
        """Return what the search's cost model learns from, with an estimate of the time."""
        conv, chip, item_bytes = self.conv, target.chip, ITEM_BYTES[self.conv.dtype]
        passes = conv.taps // conv.kernel[-1] * ceil_div(conv.kernel[-1], self.held)
        loads = passes * self.loads * self.vector // self.run
        widening = (passes * self.loads + conv.taps) * self.vector * (item_bytes < 4)
        staging = 12 * ceil_div(conv.taps * self.lanes * self.vector, self.threads)
        slots = (conv.taps + 4) * self.pixels * self.vector + 4 * loads + widening + staging + 60

        # A warp fetches whole sectors, of which only its neighbouring lanes' part is of use.
        if conv.layout == "nhwc":
            used_bytes = min(self.lanes * self.run, conv.in_channels) * item_bytes
        else:
            used_bytes = max(item_bytes, _SECTOR_BYTES // (self.pixels * conv.stride[-1]))
        sector_use = min(1, used_bytes / _SECTOR_BYTES)
        cached_bytes = loads * self.run * item_bytes / sector_use

        turns = ceil_div(self.blocks, target.multiprocessors)
        together = min(
            turns, model.resident_blocks(target, self.threads, self.registers, self.shared_bytes)
        )
        memory_bytes = sum(each.nbytes for each in conv.arguments)
        cycles = model.LAUNCH_CYCLES + model.bottleneck(
            turns * self.threads * slots / chip.products_per_cycle,
            turns * self.threads * cached_bytes / model.SHARED_BYTES_PER_CYCLE,
            turns / together * (slots + model.LATENCY_CYCLES * (1 + ceil_div(passes, self.unroll))),
            memory_bytes
            / chip.memory_bytes_per_cycle
            / (sector_use if conv.layout == "nhwc" else 1),
        )
        outputs = self.blocks * self.threads * self.pixels * self.vector
        return {
            "registers": self.registers,
            "shared_bytes": self.shared_bytes,
            "occupancy": together * self.threads / chip.resident_threads,
            "waves": self.blocks / (together * target.multiprocessors),
            "useful_share": conv.output.size / outputs,
            "loads_per_output": loads / (self.pixels * self.vector),
            "sector_use": sector_use,
            "estimated_ms": cycles / (chip.gigahertz * 1e6),
        }


def _widest_vector(conv: Conv) -> int:
    return math.gcd(conv.out_channels, GPU_ALIGNMENT_BYTES // ITEM_BYTES[conv.dtype])


def _space(conv: Conv, target: CudaTarget) -> Space:
    lines = math.prod(conv.kernel[:-1])
    choices = {
        "vector": tuple(n for n in (1, 2, 4, 8) if n <= _widest_vector(conv)),
        "pixels": tuple(n for n in (1, 2, 4, 7, 8) if n < 2 * conv.out_size[-1]),
        "lanes": tuple(n for n in (1, 2, 4, 8, 16, 32) if n < 2 * conv.out_channels),
        "threads": (32, 64, 128, 256),
        "unroll": tuple(sorted({1, lines if lines <= _MOST_UNROLLED else 3})),
    }

    def estimate_ms(config: Config) -> float:
        plan = _Plan.of(conv, config)
        return math.inf if plan.problems() else plan.features(target)["estimated_ms"]

    configs = (
        dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())
    )
    by_tile: dict[tuple[int, int], Config] = {}
    for config in sorted(configs, key=estimate_ms):
        by_tile.setdefault((config["vector"], config["pixels"]), config)
    first, *others = (each for each in by_tile.values() if estimate_ms(each) < math.inf)
    return Space(
        tuple(Knob(name, values, first[name]) for name, values in choices.items()),
        problems=lambda config: _Plan.of(conv, config).problems(),
        features=lambda config: _Plan.of(conv, config).features(target),
        signature=lambda config: _Plan.of(conv, config),
        guesses=tuple(others[: _GUESSES - 1]),
        estimate_ms=estimate_ms,
    )


def _lower(kernel: Conv | FusedConv, target: CudaTarget, config: Config) -> DeviceProgram:
    fused = FusedConv.of(kernel)
    conv, plan = fused.conv, _Plan.of(fused.conv, config)
    constants = {
        "CHANNELS": conv.out_channels,
        "MULTIPLIER": conv.group_outputs,
        "VECTOR": plan.vector,
        "PIXELS": plan.pixels,
        "LANES": plan.lanes,
        "THREADS": plan.threads,
        "UNROLL": plan.unroll,
        "HELD": plan.held,
    }
    y = Operand(conv.output.dtype, fused.y)
    result = "Item" if y.dtype == conv.dtype else C_TYPES[y.dtype]
    parts = [
        f"// {conv.name}",
        formula_source(y.dtype),
        f"using Item = {C_TYPES[conv.dtype]};\nusing Sum = float;",
        sizes_source(symbols := symbols_of(fused)),
        extents_source({"PIXEL_ROWS": conv.pixels // conv.out_size[-1]}),
        *(f"constexpr unsigned {name} = {value};" for name, value in constants.items()),
        axes_source(fused),
        epilogue_source(fused.epilogue, y, conv.out_channels),
        template_beside(__file__, "depthwise.cu", result=result),
    ]
    arguments = with_sizes(symbols, *(each.name for each in kernel.arguments))
    launch = Launch("depthwise", arguments, (plan.blocks, 1), (plan.threads, 1), plan.shared_bytes)
    return DeviceProgram("\n".join(parts), (launch,))


def _declines(conv: Conv, target: CudaTarget) -> list[Problem]:
    if conv.group_inputs > 1:
        return [Problem("groups", "conv_depthwise needs one input channel in each group.")]
    if conv.is_integer:
        return [Problem("dtype", f"conv_depthwise takes floats, not {conv.dtype}.")]
    return size_problems(conv, target) or _Plan(conv, 1, 1, 1, 256, 1).problems()


CONV_DEPTHWISE = Family(
    "conv_depthwise", 1, Conv.op, ("cuda",), _space, _lower, _declines, in_models=True
)
