"""The workload and the vendor's library that `tune doctor` tries on each target."""

from __future__ import annotations

from fusetune.devices.target import Target
from fusetune.errors import FusetuneError, install_hint
from fusetune.operators.gemm import cublas
from fusetune.operators.gemm.workload import Gemm
from fusetune.workloads.workload import Workload

DESCRIPTION = "a small GEMM"


def workload_for(target: Target) -> Workload:
    return Gemm(64, 64, 64, dtype="float16" if target.kind == "cuda" else "float32")


def gpu_baseline() -> str:
    """Return the name and version of the baseline's library. Raise if it is missing."""
    if not (library := cublas.find_cublas()):
        raise FusetuneError(f"cuBLASLt was not found. {install_hint('cublas')}")
    return f"cuBLASLt {cublas.version(library)}"
