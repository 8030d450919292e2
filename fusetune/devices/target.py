"""The targets that kernels are compiled for. `host` finds out what this machine has."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

NO_DEVICE = "(no device)"  # the model of a target that is only built for


@dataclass(frozen=True)
class VectorUnit:
    """An instruction set level. Kernels are built for a level, so they run on any such CPU."""

    machine: str
    llvm_cpu: str
    lanes: int  # of 32 bits
    registers: int
    features: tuple[str, ...]  # as numpy names them


_V2 = ("SSE42", "POPCNT")
_V3 = (*_V2, "AVX2", "FMA3", "F16C")
_V4 = (*_V3, "AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL")

# Widest first.
VECTOR_UNITS = {
    "avx512": VectorUnit("x86_64", "x86-64-v4", 16, 32, _V4),
    "avx2": VectorUnit("x86_64", "x86-64-v3", 8, 16, _V3),
    "sse4": VectorUnit("x86_64", "x86-64-v2", 4, 16, _V2),
    "neon": VectorUnit("aarch64", "generic", 4, 32, ("ASIMD",)),
}


def is_within(isa: str, other: str) -> bool:
    """Return whether every processor of the level `other` runs code of the level `isa`."""
    return {*VECTOR_UNITS[isa].features} <= {*VECTOR_UNITS[other].features}


@dataclass(frozen=True)
class Extension:
    """Instructions beyond a level. Only a kernel that uses them needs a processor with them."""

    isa: str
    llvm_feature: str
    linux_flag: str  # in /proc/cpuinfo


EXTENSIONS = {
    "avx512_vnni": Extension("avx512", "avx512vnni", "avx512_vnni"),
    "avx512_bf16": Extension("avx512", "avx512bf16", "avx512_bf16"),
    "avx_vnni": Extension("avx2", "avxvnni", "avx_vnni"),
    "dotprod": Extension("neon", "dotprod", "asimddp"),
}
NO_EXTENSIONS = "none"  # in a spec and in a device's name


def extensions_of(isa: str) -> tuple[str, ...]:
    return tuple(name for name, each in EXTENSIONS.items() if each.isa == isa)


@dataclass(frozen=True)
class Cross:
    """How to build for a machine whose processor is not this one's."""

    triple: str
    compiler: str  # a command

    @classmethod
    def usual(cls, machine: str) -> Cross:
        """Return the triple and cross compiler that Debian uses for a processor type."""
        return cls(f"{machine}-linux-gnu", f"{machine}-linux-gnu-gcc")

    @property
    def machine(self) -> str:
        return machine_name(self.triple.partition("-")[0])


def machine_name(spelling: str) -> str:
    """Normalise a processor type's name, so that amd64 is x86_64 and arm64 is aarch64."""
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(spelling.lower(), spelling.lower())


@dataclass(frozen=True)
class CpuTarget:
    kind: ClassVar[str] = "cpu"

    model: str
    isa: str
    threads: int
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024
    l3_bytes: int = 0
    cross: Cross | None = None
    extensions: tuple[str, ...] = ()  # those of `EXTENSIONS` that kernels may use
    states_extensions: bool = False  # whether they were chosen, and not simply the processor's

    def __post_init__(self) -> None:
        """Put the extensions in one order, and in a tuple even if they come from JSON."""
        object.__setattr__(self, "extensions", tuple(e for e in EXTENSIONS if e in self.extensions))

    @property
    def unit(self) -> VectorUnit:
        return VECTOR_UNITS[self.isa]

    @property
    def name(self) -> str:
        """The device's identity in stored results. Changing it orphans them."""
        stated = f" extensions={self.extension_names}" if self.states_extensions else ""
        return f"cpu {self.model} {self.isa}{stated} threads={self.threads}"

    @property
    def extension_names(self) -> str:
        return "+".join(self.extensions) or NO_EXTENSIONS

    def with_extensions(self, wanted: Sequence[str]) -> CpuTarget:
        """Return the target with just these extensions. Its timings are stored apart."""
        return replace(self, extensions=tuple(wanted), states_extensions=True)

    def at_level(self, isa: str) -> CpuTarget:
        """Return the target at this level. At any but its own, it starts with no extensions."""
        other = replace(self, isa=isa, extensions=(), states_extensions=False)
        return self if isa == self.isa else other

    def why_not_with(self, wanted: Sequence[str], is_real: bool = True) -> str:
        """Return why kernels can't use these extensions, or "". Only a real device can lack one."""
        for name in wanted:
            if (level := EXTENSIONS[name].isa) != self.isa:
                return f"{name} extends {level}, and the target's level is {self.isa}"
            if is_real and name not in self.extensions:
                return f"the {self.model} lacks {name}"
        return ""

    def tvm_target(self, extensions: Sequence[str] = ()) -> dict[str, Any]:
        """Return TVM's target for the level, and for the extensions that one kernel uses."""
        triple = {"mtriple": self.cross.triple} if self.cross else {}
        features = [f"+{EXTENSIONS[name].llvm_feature}" for name in extensions]
        added = {"mattr": features} if features else {}
        return {"kind": "llvm", "mcpu": self.unit.llvm_cpu, **triple, **added}


@dataclass(frozen=True)
class Chip:
    """A GPU architecture.

    Sizes and rates are those of its best-known card.

    The `products_per_cycle` fields count one multiprocessor's multiply-adds: in float32 for the
    plain field, and in float16 on tensor cores for the other two.
    """

    shared_kib: int  # the most that one block can opt in to
    resident_threads: int
    multiprocessors: int
    l2_mib: int
    gigahertz: float
    memory_bytes_per_cycle: int
    products_per_cycle: int
    mma_products_per_cycle: int
    tensor_products_per_cycle: int  # through the newest instructions
    l2_bytes_per_cycle: int = 26  # for each multiprocessor, when all of them ask at once


_CHIPS = {
    75: Chip(64, 1024, 40, 4, 1.5, 200, 64, 512, 512),  # T4
    80: Chip(163, 2048, 108, 40, 1.4, 1200, 64, 1024, 1024),  # A100
    86: Chip(99, 1536, 84, 6, 1.7, 420, 128, 512, 512),  # A40
    87: Chip(163, 1536, 16, 4, 1.3, 150, 128, 1024, 1024),  # Orin
    89: Chip(99, 1536, 142, 96, 1.3, 670, 128, 512, 512),  # L40S, throttled to 188 TFLOP/s
    90: Chip(227, 2048, 132, 50, 1.7, 1750, 128, 1300, 2048, 42),  # H100 SXM
    100: Chip(227, 2048, 148, 126, 1.9, 3800, 128, 1300, 4096),  # B200
    120: Chip(99, 1536, 170, 96, 2.4, 700, 128, 512, 512),  # RTX 5090
}
# Cards whose memory bandwidth is far from their architecture's, keyed by a word of their name.
_MEMORY_BYTES_PER_CYCLE = {"H200": 2350}  # 4.0 TB/s
# TVM's wheel links the runtime of this CUDA version, which compiles for these architectures.
CUDA_MAJOR, OLDEST_CAPABILITY = 13, 75
ARCHS = (
    *("sm_75", "sm_80", "sm_86", "sm_87", "sm_88", "sm_89", "sm_90", "sm_90a"),
    *(f"sm_{number}{suffix}" for number in (100, 103, 110, 120, 121) for suffix in ("", "a", "f")),
)
STATIC_SHARED_BYTES = 48 * 1024


def compute_capability(arch: str) -> int:
    """Return an architecture's number, such as 90 for both sm_90 and sm_90a."""
    return int(arch.removeprefix("sm_").rstrip("af"))


@cache
def _chip(arch: str, model: str = "") -> Chip:
    """Return the figures for an architecture, or for the closest earlier one that is listed."""
    earlier = (listed for listed in _CHIPS if listed <= compute_capability(arch))
    chip = _CHIPS[max(earlier, default=OLDEST_CAPABILITY)]
    rates = (rate for word, rate in _MEMORY_BYTES_PER_CYCLE.items() if word in model)
    return replace(chip, memory_bytes_per_cycle=next(rates, chip.memory_bytes_per_cycle))


@dataclass(frozen=True)
class CudaTarget:
    kind: ClassVar[str] = "cuda"

    model: str
    arch: str
    shared_bytes: int
    multiprocessors: int
    l2_bytes: int = 0
    memory_bytes: int = 0  # 0 when there is no device to ask
    cross: Cross | None = None  # for the host code that launches the kernels
    cuda_major: int = CUDA_MAJOR  # of the compiler and cuBLASLt; lower on a bundle's old driver
    max_threads: ClassVar[int] = 1024  # in a block

    @classmethod
    def from_arch(cls, arch: str) -> CudaTarget:
        """Return a target to build for when no such GPU is present."""
        chip = _chip(arch)
        return cls(
            NO_DEVICE, arch, chip.shared_kib * 1024, chip.multiprocessors, chip.l2_mib * 2**20
        )

    @classmethod
    def from_name(cls, name: str) -> CudaTarget | None:
        """Rebuild a target from its stored name, or return None if that isn't a CUDA device's.

        Sizes that the name doesn't give are the architecture's typical ones.
        """
        found = re.fullmatch(r"cuda (.*) (sm_\d{2,3})", name)
        return replace(cls.from_arch(found[2]), model=found[1]) if found else None

    @property
    def present(self) -> bool:
        """Whether this describes a real device, and not only an architecture."""
        return self.memory_bytes > 0

    @property
    def chip(self) -> Chip:
        return _chip(self.arch, self.model)

    @property
    def build_arch(self) -> str:
        """The architecture to compile for. Every sm_90 GPU runs sm_90a code, which wgmma needs."""
        return "sm_90a" if self.arch == "sm_90" else self.arch

    @property
    def name(self) -> str:
        """The device's identity in stored results. Changing it orphans them."""
        return f"cuda {self.model} sm_{compute_capability(self.arch)}"

    def tvm_target(self) -> dict[str, Any]:
        host = {"host": {"kind": "llvm", "mtriple": self.cross.triple}} if self.cross else {}
        return {"kind": "cuda", "arch": self.arch, "max_num_threads": self.max_threads, **host}


@dataclass(frozen=True)
class OpenClTarget:
    """An OpenCL device. The defaults, used when none is present, hold for nearly every device."""

    kind: ClassVar[str] = "opencl"
    cross: ClassVar[None] = None  # kernels ship as source, so nothing is cross-compiled

    model: str = NO_DEVICE
    max_threads: int = 256  # in a work-group
    shared_bytes: int = 32 * 1024
    cache_bytes: int = 0
    memory_bytes: int = 0
    has_float16: bool = True
    is_cpu: bool = False

    @property
    def name(self) -> str:
        """The device's identity in stored results. Changing it orphans them."""
        return f"opencl {self.model}"

    def tvm_target(self) -> dict[str, Any]:
        threads = dict.fromkeys(("max_num_threads", "max_threads_per_block"), self.max_threads)
        return {"kind": "opencl", "max_shared_memory_per_block": self.shared_bytes, **threads}


Target = CpuTarget | CudaTarget | OpenClTarget
TARGETS: dict[str, type[Target]] = {"cpu": CpuTarget, "cuda": CudaTarget, "opencl": OpenClTarget}


def target_named(name: str) -> Target | None:
    """Return the target that has this name in stored results, with typical caches and limits."""
    levels = "|".join(VECTOR_UNITS)
    if found := re.fullmatch(
        rf"cpu (.*) ({levels})(?: extensions=(\S+))? threads=([1-9]\d{{0,3}})", name
    ):
        target = CpuTarget(found[1], found[2], int(found[4]))
        return target.with_extensions(found[3].split("+")) if found[3] else target
    if name.startswith("opencl "):
        return OpenClTarget(name.removeprefix("opencl "))
    return CudaTarget.from_name(name)
