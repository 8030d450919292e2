"""cuBLAS as a baseline, where it is installed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_void_p

from fusetune.cuda.libraries import open_library
from fusetune.workload import Gemm

_DATA_TYPES = {"float32": 0, "float16": 2, "int8": 3, "int32": 10}  # cudaDataType
_COMPUTE_TYPES = {"float32": 68, "int32": 72}  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1


def find_cublas() -> ctypes.CDLL | None:
    return open_library("libcublas.so.13") or open_library("libcublas.so.12")


def bind_gemm(library: ctypes.CDLL, gemm: Gemm, a: int, b: int, c: int) -> Callable[[], None]:
    """A call that computes row-major c = a @ b at these device addresses."""

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise RuntimeError(f"{function} failed with status {status}")

    handle = c_void_p()
    call("cublasCreate_v2", byref(handle))
    scalar = c_int if gemm.sum_dtype == "int32" else c_float
    inputs = _DATA_TYPES[gemm.dtype]
    # cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ aᵀ.
    arguments = (
        *(handle, int(gemm.b_transposed), 0, gemm.n, gemm.m, gemm.k, byref(scalar(1))),
        *(c_void_p(b), inputs, gemm.k if gemm.b_transposed else gemm.n),
        *(c_void_p(a), inputs, gemm.k, byref(scalar(0))),
        *(c_void_p(c), _DATA_TYPES[gemm.out_dtype], gemm.n),
        *(_COMPUTE_TYPES[gemm.sum_dtype], _DEFAULT_ALGORITHM),
    )
    return lambda: call("cublasGemmEx", *arguments)
