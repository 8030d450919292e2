"""The array that a CUDA export returns when its inputs are on the GPU."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import tvm_ffi

from fusetune.arrays import ITEM_BYTES, Argument, Array, numpy_dtype
from fusetune.devices import native
from fusetune.devices.cuda import driver, memory
from fusetune.devices.cuda.memory import Pool
from fusetune.devices.cuda.streams import LEGACY, Stream

ON_GPU = (native.DEVICE_TYPES["cuda"], 0)  # DLPack's device type and id for the first GPU
_NO_ORDERING = -1  # the stream that a DLPack consumer passes to do its own synchronisation

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tvms_stream() -> int:
    """Return this thread's current TVM stream, as `tvm_ffi.use_raw_stream` sets it, or 0."""
    return tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", 0)) or 0


def tensor_at(address: int, argument: Argument, owner: object) -> Any:
    """Wrap device memory as a TVM tensor that keeps `owner` alive.

    numpy makes the DLPack capsule, since its deleter is safe in any thread and at exit. It never
    reads the memory, and the capsule's device and type are corrected afterwards.
    """
    item = f"<u{ITEM_BYTES[argument.dtype]}"
    interface = {"shape": argument.shape, "typestr": item, "data": (address, False), "version": 3}
    capsule = np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface)).__dlpack__()
    tensor = native.DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = ON_GPU
    tensor.code, tensor.bits = native.item_type(argument.dtype)
    return tvm_ffi.from_dlpack(capsule)


class DeviceArray:
    """A DLPack array that makes each consumer's stream wait for the kernel that writes it.

    It also serves wherever a TVM tensor does.
    """

    def __init__(self, argument: Argument, pool: Pool, stream: Stream) -> None:
        self._argument, self._block = argument, pool.take(argument.nbytes, stream)
        self.tensor = tensor_at(self._block.address, argument, self._block)
        self.shape, self.dtype = argument.shape, self.tensor.dtype
        self._owner = stream
        self._writer: Stream | None = None

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on GPU 0>"

    def data_ptr(self) -> int:
        return self._block.address

    def written_on(self, stream: Stream) -> None:
        """Record that the work queued so far on `stream` writes this array."""
        self._block.memory.written.record(stream)
        self._writer = stream

    def lend_to(self, stream: Stream) -> Any:
        """Return the tensor for use on `stream`, which is made to wait for the last write."""
        if stream != self._owner:
            self._block.other_streams.add(stream)
        # Events can't cross into or out of a capture. The graph's launch sets the order there.
        if self._writer and self._writer != stream and self._writer.capture == stream.capture:
            stream.wait_for(self._block.memory.written)
        return self.tensor

    def read(self, stream: Stream) -> Array:
        array = np.empty(self.shape, numpy_dtype(self._argument.dtype))
        if array.size:
            memory.download(array, self.lend_to(stream).data_ptr(), stream)
        return array

    def numpy(self) -> Array:
        """Wait for the kernel to finish, and return a copy on the host."""
        with driver.in_callers_thread():
            if self._writer and self._writer.capture is not None:  # its graph may be on any stream
                driver.call("cuCtxSynchronize")
            return self.read(Stream.of(tvms_stream()))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("This array is on the GPU. Call its numpy() for a copy on the host.")

    def __dlpack_device__(self) -> tuple[int, int]:
        return ON_GPU

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != _NO_ORDERING:
            self._lend_to_handle(stream or LEGACY)
        return self.tensor.__dlpack__(**options)

    def __tvm_ffi_object__(self) -> Any:
        return self._lend_to_handle(tvms_stream())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__tvm_ffi_object__(), name)

    def _lend_to_handle(self, handle: int) -> Any:
        with driver.in_callers_thread():
            return self.lend_to(Stream.of(handle))
