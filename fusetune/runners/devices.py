"""Memory and clocks on the CPU and on a GPU, behind one interface. Runs in a worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tvm_ffi

from fusetune import host, runtime
from fusetune.cuda.driver import Stopwatch
from fusetune.target import CpuTarget, CudaTarget, Target
from fusetune.workload import Argument, Array, numpy_dtype

Call = Callable[[], object]

_MIB = 2**20
_QUIET_STEP_S = 0.01
_QUIET_LIMIT_S = 0.5


@dataclass(frozen=True)
class Buffer:
    """Device memory: all of it as bytes, and its start as the tensor that a kernel takes."""

    raw: Any
    tensor: Any


class Device(Protocol):
    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer: ...

    def write(self, buffer: Buffer, content: Array) -> None: ...

    def read(self, buffer: Buffer) -> Array: ...

    def time_ms(self, call: Call, repeats: int, cold: bool) -> float:
        """The mean time of a call. A cold one starts with empty caches."""

    def settle(self) -> None:
        """Wait until what ran last can no longer disturb what runs next."""


def open_device(target: Target) -> Device:
    return Gpu(target) if isinstance(target, CudaTarget) else Cpu(target)


class Cpu:
    def __init__(self, target: CpuTarget) -> None:
        runtime.use_threads(target.threads)
        self._threads = target.threads
        # Untouched, this takes no memory until a cold timing needs it.
        self._eviction = np.zeros(2 * max(host.cache_bytes().values(), default=32 * _MIB), np.uint8)

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer:
        """Unless `aligned`, it starts 16 bytes into a cache line, as numpy's large arrays do."""
        skip = 0 if aligned else 16
        size = skip + argument.nbytes + spare_bytes
        raw = runtime.aligned_empty((size,), np.dtype(np.uint8))[skip:]
        array = raw[: argument.nbytes].view(numpy_dtype(argument.dtype)).reshape(argument.shape)
        return Buffer(raw, tvm_ffi.convert(runtime.host_tensor(array)))

    def write(self, buffer: Buffer, content: Array) -> None:
        buffer.raw[:] = content

    def read(self, buffer: Buffer) -> Array:
        return buffer.raw

    def time_ms(self, call: Call, repeats: int, cold: bool) -> float:
        total_s = 0.0
        for _ in range(repeats if cold else 1):
            if cold:
                self._eviction += 1
            start = time.perf_counter()
            for _ in range(1 if cold else repeats):
                call()
            total_s += time.perf_counter() - start
        return total_s / repeats * 1e3

    def settle(self) -> None:
        if self._threads > 1:
            wait_for_idle_threads()


def wait_for_idle_threads() -> None:
    """TVM's and OpenBLAS's threads spin long after a call, on the cores that the other needs."""
    deadline = time.monotonic() + _QUIET_LIMIT_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_QUIET_STEP_S)
        if time.process_time() - before < _QUIET_STEP_S / 4:
            return


class Gpu:
    def __init__(self, target: CudaTarget) -> None:
        runtime.start("cuda")
        self._stopwatch = Stopwatch(max(4 * target.l2_bytes, 64 * _MIB))

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer:
        raw = runtime.gpu_empty([argument.nbytes + spare_bytes], "uint8")
        return Buffer(raw, runtime.view(raw, argument.shape, argument.dtype))

    def write(self, buffer: Buffer, content: Array) -> None:
        runtime.upload(content, buffer.raw)

    def read(self, buffer: Buffer) -> Array:
        content = np.empty(tuple(buffer.raw.shape), np.uint8)
        runtime.download(buffer.raw, content)
        return content

    def time_ms(self, call: Call, repeats: int, cold: bool) -> float:
        total_ms = 0.0
        for _ in range(repeats if cold else 1):
            self._stopwatch.flush()
            if not cold:
                call()
            self._stopwatch.start()
            for _ in range(1 if cold else repeats):
                call()
            total_ms += self._stopwatch.stop_ms()
        return total_ms / repeats

    def settle(self) -> None:
        """Every timing ends with the device idle."""
