"""numpy as the baseline of a GEMM on the CPU. Runs in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from fusetune.arrays import narrow
from fusetune.devices.cpu import as_array, blas_name
from fusetune.devices.interface import Baseline, Buffer
from fusetune.operators.gemm import quantising, reference
from fusetune.operators.gemm.workload import Gemm
from fusetune.workloads.graph.nodes import BYTES


def numpy_baseline(gemm: Gemm, threads: int, buffers: Mapping[str, Buffer]) -> Baseline:
    import threadpoolctl  # imported late, since a GPU's host needn't have it

    threadpoolctl.threadpool_limits(threads, user_api="blas")
    *inputs, c = map(as_array, buffers.values())
    # numpy's own loops for narrow types are a hundred times slower than widening for BLAS.
    wide = "float64" if gemm.out_dtype == "int32" else "float32"
    description = {"library": "numpy", "blas": blas_name()}
    if wide != gemm.dtype or not gemm.is_plain:
        description["through"] = wide
    a, b = reference.factors(gemm, *inputs[:2])
    if "through" not in description and not gemm.epilogue:
        return Baseline(description, partial(np.matmul, a, b, out=c))  # to time none of our code

    b_factor = partial(quantising.b_factor, gemm, b, reference.groups_of(gemm, inputs), wide)
    weights = b_factor() if gemm.b_constant else None  # converted once, as a kernel packs them once

    def call() -> None:
        factors = quantising.a_factor(gemm, a, wide), b_factor() if weights is None else weights
        product = np.matmul(*factors, out=c if wide == gemm.out_dtype else None)
        result = reference.finish(gemm, product, inputs)
        if result is not c:
            c[...] = narrow(np.rint(result) if gemm.out_dtype in BYTES else result, gemm.out_dtype)

    return Baseline(description, call)
