"""The vendor's library, set up to do the workload on the bench's own arrays. Runs in a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import threadpoolctl

from fusetune.cuda import cublas
from fusetune.runners import reference
from fusetune.runners.devices import Buffer, Call
from fusetune.target import CpuTarget, Target
from fusetune.workload import Gemm, numpy_dtype


@dataclass(frozen=True)
class Baseline:
    description: dict[str, str]
    call: Call


def find_baseline(gemm: Gemm, target: Target, buffers: Sequence[Buffer]) -> Baseline | None:
    if isinstance(target, CpuTarget):
        return _numpy(gemm, target.threads, buffers)
    if library := cublas.find_cublas():
        addresses = (buffer.tensor.data_ptr() for buffer in buffers)
        return Baseline({"library": "cuBLAS"}, cublas.bind_gemm(library, gemm, *addresses))
    return None


def blas_name() -> str:
    """numpy's BLAS, with the kernel that it chose for this processor."""
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    pools.sort(key=lambda pool: "numpy" not in pool["filepath"])  # scipy brings its own
    keys = ("internal_api", "version", "architecture")
    return " ".join(str(pools[0][key]) for key in keys if pools[0].get(key)) if pools else "unknown"


def _numpy(gemm: Gemm, threads: int, buffers: Sequence[Buffer]) -> Baseline:
    threadpoolctl.threadpool_limits(threads, user_api="blas")
    *inputs, c = (
        buffer.raw[: each.nbytes].view(numpy_dtype(each.dtype)).reshape(each.shape)
        for buffer, each in zip(buffers, (*gemm.inputs, gemm.output), strict=True)
    )
    # numpy's own loops for narrow types are a hundred times slower than widening for BLAS.
    wide = "float64" if gemm.dtype == "int8" else "float32"
    description = {"library": "numpy", "blas": blas_name()}
    if wide != gemm.dtype:
        description["through"] = wide
    if gemm.b_constant:
        inputs[1] = inputs[1].astype(wide, copy=False)

    if wide == gemm.dtype and not gemm.epilogue:  # nothing of ours in the peer's time
        b = inputs[1].swapaxes(-1, -2) if gemm.b_transposed else inputs[1]
        return Baseline(description, partial(np.matmul, inputs[0], b, out=c))

    def call() -> None:
        if wide == gemm.out_dtype:
            reference.compute(gemm, inputs, wide, out=c)
        else:
            c[...] = reference.compute(gemm, inputs, wide)

    return Baseline(description, call)
