"""A CUDA export's arrays and calls, on the caller's stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm_ffi

from fusetune.arrays import Argument, Array
from fusetune.devices.cuda import driver, memory
from fusetune.devices.cuda.memory import Block, Pool
from fusetune.devices.cuda.streams import Stream
from fusetune.errors import InputError
from fusetune.export.arrays import accept, require_not_negated, usable
from fusetune.export.caller_stream import caller_stream, framework_stream, is_on_gpu
from fusetune.export.device_array import ON_GPU, DeviceArray
from fusetune.export.replay import replay
from fusetune.export.variant import Variant


class RoundingPool(Pool):
    """A pool for arrays whose sizes vary. It would otherwise keep a block of every size."""

    def take(self, nbytes: int, stream: Stream) -> Block:
        return super().take(1 << max(nbytes - 1, 0).bit_length(), stream)


@dataclass(frozen=True)
class Gpu:
    """The `Device` of a CUDA export."""

    alignment_bytes: int
    pool: Pool = field(default_factory=Pool)

    @contextlib.contextmanager
    def memory_for(self, arrays: Sequence[Any], stream: Any, lasting: bool) -> Iterator[GpuMemory]:
        handle = caller_stream(stream, arrays)
        with driver.naming_faults(), driver.in_callers_thread():
            found = Stream.of(handle)
            yield GpuMemory(self.alignment_bytes, Pool() if lasting else self.pool, found)
            if lasting and found.capture is None:  # so that any stream may use them from now on
                found.synchronise()


@dataclass(frozen=True)
class GpuMemory:
    """The `Memory` of one call on a GPU, tied to that call's stream."""

    alignment_bytes: int
    pool: Pool
    stream: Stream

    def accept(self, name: str, value: Any) -> Any:
        if isinstance(value, DeviceArray):
            return value
        if is_on_gpu(value):
            require_not_negated(name, value)
            exchanges = hasattr(value, "__dlpack_c_exchange_api__")
            if exchanges and framework_stream(value) == self.stream.handle:
                return tvm_ffi.from_dlpack(value)
            # Given our stream, the producer makes it wait for the work that writes the array.
            return tvm_ffi.from_dlpack(value.__dlpack__(stream=self.stream.handle))
        array = accept(name, value)
        if isinstance(array, np.ndarray) and self.stream.capture is not None:
            raise InputError(f"{name} must be on the GPU while a CUDA graph is being captured.")
        return array

    def empty(self, argument: Argument) -> Any:
        return DeviceArray(argument, self.pool, self.stream)

    def holds(self, value: Any) -> bool:
        return not isinstance(value, np.ndarray)

    def copy_of(self, array: Array) -> Any:
        copy = self.empty(Argument("copy", array.shape, array.dtype.name))
        if array.size:
            memory.upload(copy.data_ptr(), array, self.stream)
        return copy

    def place(self, name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self.copy_of(value).tensor
        if isinstance(value, DeviceArray):
            return value.lend_to(self.stream)
        return usable(name, value, ON_GPU[0], "GPU 0", self.alignment_bytes)

    def run(self, variant: Variant, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        if not (model := variant.entry.model):
            variant.function(arguments, self.stream, self.pool)
        elif self.stream.capture is not None or not replay(
            variant, arguments, self.stream, self.pool
        ):
            # Launch the kernels one by one. During a capture, they join the caller's own graph.
            last = *variant.last_arguments(), self.empty(model.workspace).tensor
            variant.function([*arguments, *last], self.stream, self.pool)
        for result in results:
            if isinstance(result, DeviceArray):
                result.written_on(self.stream)

    def to_numpy(self, argument: Argument, value: Any) -> Any:
        return value.read(self.stream)
