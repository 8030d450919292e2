"""cuBLAS as a baseline, where it is installed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_longlong, c_void_p

from fusetune.cuda.libraries import open_library
from fusetune.workload import Gemm

_DATA_TYPES = {"float32": 0, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}  # cudaDataType
_COMPUTE_TYPES = {"float32": 68, "int32": 72}  # cublasComputeType_t. 68 rules out TF32.
_DEFAULT_ALGORITHM = -1


def find_cublas() -> ctypes.CDLL | None:
    return open_library("libcublas.so.13") or open_library("libcublas.so.12")


def bind_gemm(library: ctypes.CDLL, gemm: Gemm, a: int, b: int, c: int) -> Callable[[], None]:
    """A call that computes row-major c = a @ b at these device addresses."""

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise RuntimeError(f"{function} failed with status {status}")

    batched = gemm.batch > 1

    def matrix(address: int, dtype: str, rows: int, columns: int) -> tuple[object, ...]:
        stride = [c_longlong(rows * columns)] * batched
        return c_void_p(address), _DATA_TYPES[dtype], columns, *stride

    handle = c_void_p()
    call("cublasCreate_v2", byref(handle))
    scalar = c_int if gemm.sum_dtype == "int32" else c_float
    # cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ aᵀ.
    arguments = (
        *(handle, int(gemm.b_transposed), 0, gemm.n, gemm.m, gemm.k, byref(scalar(1))),
        *matrix(b, gemm.dtype, *gemm.inputs[1].shape[-2:]),
        *matrix(a, gemm.dtype, gemm.m, gemm.k),
        byref(scalar(0)),
        *matrix(c, gemm.out_dtype, gemm.m, gemm.n),
        *[gemm.batch] * batched,
        *(_COMPUTE_TYPES[gemm.sum_dtype], _DEFAULT_ALGORITHM),
    )
    return lambda: call("cublasGemmStridedBatchedEx" if batched else "cublasGemmEx", *arguments)
