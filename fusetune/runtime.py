"""TVM's runtime without its compiler: libraries, tensors and the thread pool.

Tuning and `fusetune.load` both run kernels through this module, so they run them alike.
"""

from __future__ import annotations

import ctypes
import importlib.util
import math
import os
import threading
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from fusetune import host
from fusetune.cuda.libraries import load_cudart
from fusetune.errors import FusetuneError, InputError
from fusetune.workload import Array, numpy_dtype

ALIGNMENT_BYTES = 64
_BFLOAT16 = numpy_dtype("bfloat16")
# TVM's affinity modes.
_PIN_EACH_THREAD, _SHARE_CPUS = -2, -3

_pool = threading.local()  # like TVM's, which belongs to the calling thread


def _tvm_library(name: str) -> str:
    package = importlib.util.find_spec("tvm")
    found = package and package.origin and [*Path(package.origin).parent.glob(f"lib/lib{name}.*")]
    if not found:
        raise FusetuneError(f"TVM's lib{name} was not found. Install apache-tvm 0.27.")
    return str(found[0])


@cache
def _function(name: str) -> Any:
    start("cpu")
    return tvm_ffi.get_global_func(name)


@cache
def start(kind: str) -> None:
    """Load the runtime for a kind of target. TVM itself hides a failure to load CUDA's."""
    ctypes.CDLL(_tvm_library("tvm_runtime"), ctypes.RTLD_GLOBAL)
    if kind != "cuda":
        return
    load_cudart()
    try:
        ctypes.CDLL(_tvm_library("tvm_runtime_cuda"))
    except OSError as error:
        raise InputError(f"TVM's CUDA runtime doesn't load: {error}") from None


def load_library(path: Path, kind: str) -> Any:
    start(kind)
    return tvm_ffi.load_module(str(path), keep_module_alive=False)


def use_threads(threads: int) -> None:
    """Size the calling thread's pool. Left alone, TVM uses half of an x86 machine's processors."""
    if threads == 1 or getattr(_pool, "threads", 0) in (threads, -1):
        return
    configure, cpus = _function("runtime.config_threadpool"), [*map(str, host.allowed_cpus())]
    wanted = min(threads, host.usable_threads())
    if not hasattr(_pool, "threads"):
        # The first call makes the pool, with a thread for each processor named. It can't grow.
        configure(_SHARE_CPUS, 0, cpus[: host.usable_threads()])
    configure(_PIN_EACH_THREAD if wanted == len(cpus) else _SHARE_CPUS, wanted, cpus)
    _pool.threads = threads
    if (got := _function("runtime.NumThreads")()) < threads:
        warnings.warn(
            f"This kernel was tuned for {threads} threads and gets {got}, so it will be slower. "
            "If other TVM code ran first, set TVM_NUM_THREADS before it does.",
            stacklevel=3,
        )


def _leave_pool_behind() -> None:
    """A forked child has none of the pool's threads, and would wait for them for ever."""
    if hasattr(_pool, "threads"):
        os.environ["TVM_BIND_THREADS"] = "0"  # or TVM would set the affinity of those threads
        _function("runtime.config_threadpool")(_SHARE_CPUS, 1, ["0"])
        _pool.threads = -1


os.register_at_fork(after_in_child=_leave_pool_behind)


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array on a cache line's boundary. numpy's own start 16 bytes in, and split stores."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    return np.ndarray(shape, dtype, raw, -address % ALIGNMENT_BYTES)


def view(tensor: Any, shape: Sequence[int], dtype: str) -> Any:
    create = _function("runtime.TVMTensorCreateView")
    return create(tensor, tvm_ffi.Shape(tuple(shape)), tvm_ffi.dtype(dtype), 0)


def host_tensor(array: Array) -> Any:
    """A contiguous array in a form that a kernel takes, with no copy."""
    if not array.flags.writeable:  # DLPack, as TVM asks for it, can't say read-only
        memory: Any = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
        memory.owner = array
        array = np.ndarray(array.shape, array.dtype, memory)
    if array.dtype == _BFLOAT16:  # numpy's DLPack doesn't know this type
        return view(tvm_ffi.from_dlpack(array.view(np.uint16)), array.shape, "bfloat16")
    return array


def gpu_empty(shape: Sequence[int], dtype: str, index: int = 0) -> Any:
    allocate, device = _function("runtime.TVMTensorAllocWithScope"), tvm_ffi.device("cuda", index)
    return allocate(tvm_ffi.Shape(tuple(shape)), tvm_ffi.dtype(dtype), device, None)


def upload(array: Array, tensor: Any) -> None:
    copy = _function("runtime.TVMTensorCopyFromBytes")
    copy(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)


def download(tensor: Any, array: Array) -> None:
    copy = _function("runtime.TVMTensorCopyToBytes")
    copy(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
