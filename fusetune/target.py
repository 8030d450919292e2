"""What a kernel is compiled for. `devices` finds out what this machine has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar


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


@dataclass(frozen=True)
class CpuTarget:
    kind: ClassVar[str] = "cpu"

    model: str
    isa: str
    threads: int
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024

    @property
    def unit(self) -> VectorUnit:
        return VECTOR_UNITS[self.isa]

    @property
    def name(self) -> str:
        """The device's identity in stored results. Changing it orphans them."""
        return f"cpu {self.model} {self.isa} threads={self.threads}"

    def tvm_target(self) -> dict[str, Any]:
        return {"kind": "llvm", "mcpu": self.unit.llvm_cpu}


# The most shared memory that one block can opt in to, in KiB, by compute capability.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
STATIC_SHARED_BYTES = 48 * 1024


def compute_capability(arch: str) -> int:
    """90 for sm_90 and for sm_90a."""
    return int(arch.removeprefix("sm_").rstrip("af"))


@dataclass(frozen=True)
class CudaTarget:
    kind: ClassVar[str] = "cuda"

    model: str
    arch: str
    shared_bytes: int
    multiprocessors: int
    l2_bytes: int = 0
    memory_bytes: int = 0  # 0 when there is no device to ask

    @classmethod
    def from_arch(cls, arch: str) -> CudaTarget:
        """A target to build for when no such GPU is present."""
        shared_kib = _SHARED_KIB.get(compute_capability(arch), STATIC_SHARED_BYTES // 1024)
        return cls("(no device)", arch, shared_kib * 1024, multiprocessors=108)

    @property
    def name(self) -> str:
        """The device's identity in stored results. Changing it orphans them."""
        return f"cuda {self.model} sm_{compute_capability(self.arch)}"

    def tvm_target(self) -> dict[str, Any]:
        return {"kind": "cuda", "arch": self.arch, "max_num_threads": 1024}


Target = CpuTarget | CudaTarget
