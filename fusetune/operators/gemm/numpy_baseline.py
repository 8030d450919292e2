"""numpy as the baseline of a GEMM on the CPU. Runs in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from fusetune.arrays import narrow, widen
from fusetune.devices.cpu import as_array, blas_name
from fusetune.devices.interface import Baseline, Buffer
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.workload import Gemm
from fusetune.workloads.graph.nodes import BYTES


def numpy_baseline(gemm: Gemm, threads: int, buffers: Mapping[str, Buffer]) -> Baseline:
    import threadpoolctl  # imported late, since a GPU's host needn't have it

    threadpoolctl.threadpool_limits(threads, user_api="blas")
    *inputs, c = map(as_array, buffers.values())
    # numpy's own loops for narrow types are a hundred times slower than widening for BLAS.
    wide = "float64" if gemm.dtype in BYTES else "float32"
    description = {"library": "numpy", "blas": blas_name()}
    if wide != gemm.dtype:
        description["through"] = wide
    if gemm.b_constant:
        inputs[1] = widen(inputs[1], wide)

    if (
        gemm.is_plain and wide == gemm.dtype and not gemm.epilogue
    ):  # call numpy directly, to time none of our code
        return Baseline(description, partial(np.matmul, *reference.factors(gemm, *inputs), out=c))

    def call() -> None:
        if wide == gemm.out_dtype:
            reference.compute(gemm, inputs, wide, out=c)
        else:
            result = reference.compute(gemm, inputs, wide)
            c[...] = narrow(np.rint(result) if gemm.out_dtype in BYTES else result, gemm.out_dtype)

    return Baseline(description, call)
