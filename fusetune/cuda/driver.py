"""The CUDA driver through ctypes, so that a GPU is seen before any extra is installed."""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from fusetune.errors import InputError
from fusetune.target import CudaTarget

_NO_DEVICE = 100
_STUB_LIBRARY = 34
# CUdevice_attribute
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR, _SHARED_OPT_IN = 16, 38, 75, 76, 97
# TVM's wheel links CUDA 13's runtime.
_OLDEST_DRIVER = 13000


class DriverError(RuntimeError):
    """In a worker this is the kernel's failure, which costs one trial, and not the run's."""

    def __init__(self, function: str, code: int) -> None:
        name = ctypes.c_char_p()
        _library().cuGetErrorName(code, byref(name))
        super().__init__(f"{function} failed: {(name.value or b'error').decode()} ({code})")
        self.code = code


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise DriverError(function, code)


def release(function: str, handle: Any) -> None:
    """Free something. In a poisoned context that fails, and the worker is about to end anyway."""
    getattr(_library(), function)(handle)


def fetch(kind: Any, function: str, *arguments: Any) -> Any:
    """Call a function whose first argument is its result."""
    result = kind()
    call(function, byref(result), *arguments)
    return result.value


def find_gpu() -> CudaTarget | None:
    """The first visible GPU. One that is there but can't be used is an error, never None."""
    try:
        call("cuInit", 0)
        return _first_device()
    except (OSError, DriverError) as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        absent = isinstance(error, OSError) or error.code in (_NO_DEVICE, _STUB_LIBRARY)
        if hidden or (absent and not any(Path("/dev").glob("nvidia[0-9]*"))):
            return None
        raise InputError(
            f"this machine has an NVIDIA GPU, but its driver doesn't answer ({error}). "
            "Repair the driver until nvidia-smi works, or use target: cpu."
        ) from None


def _first_device() -> CudaTarget:
    device = fetch(c_int, "cuDeviceGet", 0)
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)

    def attribute(which: int) -> int:
        return fetch(c_int, "cuDeviceGetAttribute", which, device)

    return CudaTarget(
        model=name.value.decode(),
        arch=f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}",
        shared_bytes=attribute(_SHARED_OPT_IN),
        multiprocessors=attribute(_MULTIPROCESSORS),
        l2_bytes=attribute(_L2_BYTES),
        memory_bytes=fetch(c_size_t, "cuDeviceTotalMem_v2", device),
    )


def require_recent_driver() -> None:
    version = fetch(c_int, "cuDriverGetVersion")
    if version < _OLDEST_DRIVER:
        raise InputError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and TVM's "
            "runtime needs 13.0. Install driver 580 or later, or use target: cpu."
        )


def use_primary_context() -> None:
    """The one that TVM and cuBLAS use too."""
    context = fetch(c_void_p, "cuDevicePrimaryCtxRetain", fetch(c_int, "cuDeviceGet", 0))
    call("cuCtxSetCurrent", c_void_p(context))


class Allocation:
    """Device memory that lasts as long as this object."""

    def __init__(self, nbytes: int) -> None:
        self.address: int = fetch(c_uint64, "cuMemAlloc_v2", c_size_t(nbytes))
        weakref.finalize(self, release, "cuMemFree_v2", c_uint64(self.address))


class Stopwatch:
    """Device events on the default stream."""

    def __init__(self, scratch_bytes: int) -> None:
        self._start, self._stop = (c_void_p(fetch(c_void_p, "cuEventCreate", 0)) for _ in range(2))
        self._scratch, self._scratch_bytes = Allocation(scratch_bytes), c_size_t(scratch_bytes)

    def flush(self) -> None:
        """Queue a write that evicts L2. While it runs, the host gets ahead with its launches."""
        call("cuMemsetD8Async", c_uint64(self._scratch.address), 0, self._scratch_bytes, None)

    def start(self) -> None:
        call("cuEventRecord", self._start, None)

    def stop_ms(self) -> float:
        call("cuEventRecord", self._stop, None)
        call("cuEventSynchronize", self._stop)
        return fetch(c_float, "cuEventElapsedTime", self._start, self._stop)
