"""The CPU as a device that kernels are checked and timed on. Runs in a worker."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusetune.arrays import Argument, Array, ceil_div, held_dtype, mismatch, narrow, round_up
from fusetune.devices import host, native
from fusetune.devices.interface import (
    MIB,
    Buffer,
    Call,
    Tolerance,
    as_bytes,
    fill_with_poison,
)
from fusetune.devices.library import Library
from fusetune.devices.target import CpuTarget
from fusetune.errors import CandidateError, Status

_MOST_STREAMED_BYTES, _MOST_COPIES = 128 * MIB, 256
_QUIET_STEP_S = 0.01
_QUIET_LIMIT_S = 0.5


def _bind_library(kernel: Library, name: str, *buffers: Buffer) -> Call:
    arrays = [(each.argument, each.address) for each in buffers]
    return native.load(kernel.path, "cpu", name).bind(arrays)


def as_array(buffer: Buffer) -> Array:
    """View a CPU buffer as a numpy array, without copying it."""
    dtype = held_dtype(buffer.argument.dtype)
    return np.ndarray(
        buffer.argument.shape, dtype, buffer.owner, buffer.address - buffer.owner.ctypes.data
    )


class Cpu:
    """The CPU's implementation of `Device`.

    With `streams_b`, calls cycle through copies of the input b, so that b comes from memory and not
    from the cache.
    """

    def __init__(self, target: CpuTarget, streams_b: bool = False) -> None:
        native.use_threads(target.threads)
        self._threads, self._streams_b = target.threads, streams_b
        # Cold timings write this to evict the caches. Its pages take no memory until then.
        self._eviction = np.zeros(2 * max(host.cache_bytes().values(), default=32 * MIB), np.uint8)

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer:
        """Allocate a buffer.

        Unless `aligned`, it starts 16 bytes into a cache line, as numpy's large arrays do.
        """
        skip = 0 if aligned else 16
        raw = native.aligned_empty((skip + argument.nbytes + spare_bytes,), np.dtype(np.uint8))
        return Buffer(argument, raw.ctypes.data + skip, raw)

    def write(self, buffer: Buffer, content: Array) -> None:
        as_array(buffer)[...] = content

    def read(self, buffer: Buffer) -> Array:
        return as_array(buffer)

    def poison(self, buffer: Buffer) -> None:
        fill_with_poison(as_bytes(as_array(buffer)))

    def watch(self, buffer: Buffer) -> Callable[[], bool]:
        now = as_bytes(as_array(buffer))
        before = now.copy()
        return lambda: np.array_equal(now, before)

    def judge(self, buffer: Buffer, expected: Array) -> Callable[[Tolerance], str | None]:
        actual, name = as_array(buffer), buffer.argument.name
        return lambda tolerance: mismatch(actual, expected, *tolerance, name)

    def bind(self, kernel: Library, buffers: Mapping[str, Buffer]) -> Call:
        if not kernel.packed_b and not self._streams_b:
            return _bind_library(kernel, kernel.function, *buffers.values())
        first, given, *others = buffers.values()

        def bound(b: Buffer) -> Call:
            call = _bind_library(kernel, kernel.function, first, b, *others)
            return lambda _keep_alive=b: call()

        b = given
        if kernel.packed_b:
            b = self.allocate(kernel.packed_b, 0, aligned=True)
            _bind_library(kernel, "pack_b", given, b)()
        if not self._streams_b:
            return bound(b)
        calls = itertools.cycle([*map(bound, self._copies(b))])
        return lambda: next(calls)()

    def _copies(self, buffer: Buffer) -> list[Buffer]:
        """Make enough copies of a buffer that each has left the cache before it is used again."""
        stride = round_up(buffer.argument.nbytes, native.ALIGNMENT_BYTES)
        count = min(ceil_div(min(len(self._eviction), _MOST_STREAMED_BYTES), stride), _MOST_COPIES)
        whole = self.allocate(buffer.argument, stride * (count - 1), aligned=True)
        copies = [replace(whole, address=whole.address + n * stride) for n in range(count)]
        for copy in copies:
            self.write(copy, as_array(buffer))
        return copies

    def time_ms(self, call: Call, repeats: int, cold: bool, *step: int) -> float:
        total_s = 0.0
        for _ in range(repeats if cold else 1):
            if cold:
                self._eviction += 1
            start = time.perf_counter()
            for _ in range(1 if cold else repeats):
                call(*step)
            total_s += time.perf_counter() - start
        return total_s / repeats * 1e3

    def settle(self) -> None:
        if self._threads > 1:
            wait_for_idle_threads()


def wait_for_idle_threads() -> None:
    """Wait, up to a limit, until this process's threads stop using the CPU.

    TVM's and OpenBLAS's threads spin long after a call, on the cores that the other one needs.
    """
    deadline = time.monotonic() + _QUIET_LIMIT_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_QUIET_STEP_S)
        if time.process_time() - before < _QUIET_STEP_S / 4:
            return


class Returning:
    """A call of a function that returns its results instead of writing them to the outputs.

    The results are copied to the outputs only for the check, so the copy isn't timed.
    """

    def __init__(self, call: Callable[[], Any], outputs: Sequence[Buffer]) -> None:
        self._call, self._outputs = call, outputs

    def __call__(self) -> None:
        self._results = self._call()

    def deliver(self) -> None:
        """Check the shapes of the last call's results, and copy them to the outputs."""
        results = self._results if isinstance(self._results, tuple | list) else [self._results]
        shapes = [each.argument.shape for each in self._outputs]
        if (given := [*map(np.shape, results)]) != shapes:
            raise CandidateError(Status.WRONG, f"it must return shapes {shapes}, not {given}")
        for output, result in zip(self._outputs, results, strict=True):
            as_array(output)[...] = narrow(np.asarray(result), output.argument.dtype)


def blas_name() -> str:
    """Describe numpy's BLAS: its name, its version and the kernel that it chose for this CPU."""
    import threadpoolctl

    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    pools.sort(key=lambda pool: "numpy" not in pool["filepath"])  # scipy brings its own
    keys = ("internal_api", "version", "architecture")
    return " ".join(str(pools[0][key]) for key in keys if pools[0].get(key)) if pools else "unknown"
