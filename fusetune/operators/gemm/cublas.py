"""A ctypes binding to cuBLASLt's matmul, for the baseline on NVIDIA GPUs."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from fusetune.arrays import Argument
from fusetune.devices.cuda.libraries import majors_up_to, open_library
from fusetune.devices.cuda.memory import Allocation
from fusetune.devices.cuda.streams import Stream
from fusetune.devices.interface import Unsupported
from fusetune.devices.target import CUDA_MAJOR
from fusetune.operators.gemm.workload import Gemm

_DATA_TYPES = {"float32": 0, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}  # cudaDataType
_COMPUTE_TYPES = {"float32": 68, "int32": 72}  # cublasComputeType_t. 68 rules out TF32.
# cublasLtEpilogue_t. Its GELU is the tanh form, and int8 takes none.
_NO_EPILOGUE, _BIAS, _ACTIVATIONS = 1, 4, {"relu": 2, "gelu": 32, "gelu_tanh": 32}
# The attributes of an operation, of a matrix's layout and of a preference.
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE = 1
_ARCH_MISMATCH, _NOT_SUPPORTED = 8, 15  # cublasStatus_t

_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA recommends for Hopper, and more than others need
_CANDIDATES = 16


class Algorithm(ctypes.Structure):
    """A cublasLtMatmulHeuristicResult_t.

    It starts with the algorithm, so it can be passed as one.
    """

    _fields_ = (
        *(("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t)),
        *(("status", c_int), ("waves", c_float), ("reserved", c_int * 4)),
    )


def find_cublas(cuda_major: int = CUDA_MAJOR) -> ctypes.CDLL | None:
    """Load the newest cuBLASLt that a driver for this major version of CUDA can run, if any."""
    found = (open_library(f"libcublasLt.so.{major}") for major in majors_up_to(cuda_major))
    return next(filter(None, found), None)


def version(library: ctypes.CDLL) -> str:
    library.cublasLtGetVersion.restype = c_size_t
    number = library.cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def fusable_steps(gemm: Gemm) -> int:
    """Return how many of the epilogue's first steps cuBLASLt can fuse into its matmul.

    It computes activation(alpha · a @ b + beta · residual + bias).
    """
    linear = {"residual"} if gemm.dtype == "int8" else {"scale", "residual", "bias"}
    for count, step in enumerate(gemm.epilogue):
        if step not in linear:
            return count + (step in _ACTIVATIONS and gemm.dtype != "int8")
        if step == "bias":
            linear.remove("scale")  # no factor reaches the bias
    return len(gemm.epilogue)


def _factors(gemm: Gemm) -> tuple[float, float]:
    """Return alpha and beta, the factors of the product and of the residual."""
    steps = gemm.epilogue
    if "scale" not in steps:
        return 1, int("residual" in steps)
    is_scaled = "residual" in steps[: steps.index("scale")]
    return gemm.scale, gemm.scale if is_scaled else int("residual" in steps)


class Matmul:
    """A cuBLASLt operation for row-major c = epilogue(a @ b).

    cuBLASLt is column-major, so it is asked for cᵀ = bᵀ aᵀ. A worker makes only one or two of
    these, so their descriptors are not freed before it exits.
    """

    def __init__(self, library: ctypes.CDLL, gemm: Gemm) -> None:
        self._library, self._gemm = library, gemm
        library.cublasLtGetStatusName.restype = c_char_p
        self._handle = self._create("")
        types = _COMPUTE_TYPES[gemm.sum_dtype], _DATA_TYPES[gemm.sum_dtype]
        self._operation = self._create("MatmulDesc", *types)
        self._set("MatmulDesc", self._operation, _TRANSPOSE_FIRST, c_int(gemm.b_transposed))
        self._set("MatmulDesc", self._operation, _TRANSPOSE_SECOND, c_int(gemm.a_transposed))
        flags = sum((_ACTIVATIONS | {"bias": _BIAS}).get(step, 0) for step in gemm.epilogue)
        self._set("MatmulDesc", self._operation, _EPILOGUE, c_int(flags or _NO_EPILOGUE))
        self._a, self._b, self._c = map(self._layout, (*gemm.inputs[:2], gemm.output))
        self._workspace = Allocation(_WORKSPACE_BYTES)

    def algorithms(self, addresses: Mapping[str, int]) -> list[Algorithm]:
        """Return the algorithms that cuBLASLt's heuristic proposes, which may be none."""
        self._point_at_bias(addresses)  # the heuristic looks at its alignment
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        found, count = (Algorithm * _CANDIDATES)(), c_int()
        problem = self._operation, self._b, self._a, self._c, self._c
        try:
            answers = _CANDIDATES, found, byref(count)
            self._call("MatmulAlgoGetHeuristic", self._handle, *problem, preference, *answers)
        except Unsupported:
            return []
        return [each for each in found[: count.value] if each.status == 0]

    def queue(self, algorithm: Algorithm, addresses: Mapping[str, int], stream: Stream) -> None:
        """Enqueue the matmul on a stream, with one of the heuristic's algorithms."""
        self._point_at_bias(addresses)
        scalar: Any = c_int if self._gemm.sum_dtype == "int32" else c_float
        a, b, c = (c_void_p(addresses[name]) for name in "abc")
        alpha, beta = _factors(self._gemm)
        added = c_void_p(addresses["residual"]) if beta else c
        self._call(
            "Matmul",
            *(self._handle, self._operation, byref(scalar(alpha)), b, self._b, a, self._a),
            *(byref(scalar(beta)), added, self._c, c, self._c, byref(algorithm)),
            *(c_void_p(self._workspace.address), c_size_t(_WORKSPACE_BYTES), stream.pointer),
        )

    def _point_at_bias(self, addresses: Mapping[str, int]) -> None:
        if "bias" in self._gemm.epilogue:
            self._set("MatmulDesc", self._operation, _BIAS_POINTER, c_void_p(addresses["bias"]))

    def _layout(self, array: Argument) -> c_void_p:
        rows, columns = array.shape[-2:]
        sizes = c_uint64(columns), c_uint64(rows), c_int64(columns)
        layout = self._create("MatrixLayout", _DATA_TYPES[array.dtype], *sizes)
        if self._gemm.batch > 1:
            self._set("MatrixLayout", layout, _BATCH_COUNT, c_int(self._gemm.batch))
            self._set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(rows * columns))
        return layout

    def _create(self, kind: str, *arguments: object) -> c_void_p:
        self._call(f"{kind}Create", byref(created := c_void_p()), *arguments)
        return created

    def _set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        self._call(f"{kind}SetAttribute", descriptor, attribute, byref(value), size)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            kind = Unsupported if status in (_ARCH_MISMATCH, _NOT_SUPPORTED) else RuntimeError
            raise kind(
                f"cublasLt{name} failed: {self._library.cublasLtGetStatusName(status).decode()}"
            )
