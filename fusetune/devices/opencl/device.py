"""An OpenCL device. Runs in a worker."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fusetune.arrays import Argument, Array, mismatch
from fusetune.devices.interface import (
    MIB,
    Buffer,
    Call,
    Tolerance,
    as_bytes,
    fill_with_poison,
    from_bytes,
)
from fusetune.devices.library import Library
from fusetune.devices.opencl.discovery import open_queue, pyopencl
from fusetune.devices.opencl.program import OpenClProgram, allocate
from fusetune.devices.target import OpenClTarget
from fusetune.errors import CandidateError, Status


class OpenCl:
    """OpenCL's implementation of `Device`."""

    def __init__(self, target: OpenClTarget) -> None:
        # Drivers cache all that they compile for good, and most candidates are used only once.
        # So their caches go in the temporary folder.
        for cache in ("POCL_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ.setdefault(cache, tempfile.gettempdir())
        self._cl, self._queue = pyopencl(), open_queue()
        self._eviction_bytes = max(2 * target.cache_bytes, 64 * MIB)
        self._events: list[Any] | None = None  # of the calls that are being timed

    @cached_property
    def _eviction(self) -> Any:
        return allocate(self._queue, self._eviction_bytes)

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer:
        return Buffer(argument, 0, allocate(self._queue, argument.nbytes + spare_bytes))

    def write(self, buffer: Buffer, content: Array) -> None:
        raw = as_bytes(content)
        self._cl.enqueue_copy(self._queue, buffer.owner, raw, dst_offset=buffer.address)

    def read(self, buffer: Buffer) -> Array:
        raw = np.empty(buffer.argument.nbytes, np.uint8)
        self._cl.enqueue_copy(self._queue, raw, buffer.owner, src_offset=buffer.address)
        return raw

    def poison(self, buffer: Buffer) -> None:
        fill_with_poison(raw := np.empty(buffer.argument.nbytes, np.uint8))
        self.write(buffer, raw)

    def watch(self, buffer: Buffer) -> Callable[[], bool]:
        before = self.read(buffer)
        return lambda: np.array_equal(self.read(buffer), before)

    def judge(self, buffer: Buffer, expected: Array) -> Callable[[Tolerance], str | None]:
        def verdict(tolerance: Tolerance) -> str | None:
            actual = from_bytes(self.read(buffer), buffer.argument)
            return mismatch(actual, expected, *tolerance, buffer.argument.name)

        return verdict

    def bind(self, kernel: Library, buffers: Mapping[str, Buffer]) -> Call:
        try:
            enqueue = OpenClProgram.read(kernel.path).compile(self._queue)
        except self._cl.RuntimeError as error:
            raise CandidateError(Status.BUILD_ERROR, str(error)) from None
        arrays = [each.owner for each in buffers.values()]

        def call() -> None:
            events = enqueue(*arrays)
            if self._events is None:
                self._queue.finish()
            else:
                self._events += events

        return call

    def time_ms(self, call: Call, repeats: int, cold: bool, *step: int) -> float:
        """Return the mean time that a call spends in kernels, without gaps between launches."""
        events: list[Any] = []
        self._events = events
        for _ in range(repeats):
            if cold:
                fill = self._eviction, np.uint32(0), 0, self._eviction_bytes // 4 * 4
                self._cl.enqueue_fill_buffer(self._queue, *fill)
            call(*step)
        self._queue.finish()
        self._events = None
        return max(sum(each.profile.end - each.profile.start for each in events), 1) / repeats / 1e6

    def settle(self) -> None:
        """Do nothing, since every timing ends with the device idle."""
