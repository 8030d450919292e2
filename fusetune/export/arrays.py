"""Check a caller's arrays and pass them to a kernel, copying them only when necessary."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import tvm_ffi

from fusetune.arrays import Argument, Array, numpy_dtype
from fusetune.devices import native
from fusetune.errors import InputError
from fusetune.export import tensors

if TYPE_CHECKING:
    from fusetune.export.variant import Variant

_DLPACK_CPU = native.DEVICE_TYPES["cpu"]

_dtype = cache(numpy_dtype)


def accept(name: str, value: Any) -> Any:
    """View a caller's array as a numpy array, or as a TVM tensor if numpy can't describe it."""
    if isinstance(value, np.ndarray):
        return value
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"{name} must be a numpy or DLPack array, not {type(value).__name__}.")
    require_not_negated(name, value)
    try:
        array = np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError):  # on a GPU, or bfloat16
        try:
            return tvm_ffi.from_dlpack(value)
        except (BufferError, RuntimeError) as error:  # such as a sparse tensor
            cause = str(error).partition("\n")[0]
            raise InputError(f"{name} can't be passed through DLPack: {cause}") from None
    return array if array.flags.writeable or _has_read_only_flag(value) else _writable(array)


def is_negated(value: Any) -> bool:
    """Return whether this is a PyTorch view such as `z.conj().imag`, whose sign DLPack drops."""
    return hasattr(value, "is_neg") and value.is_neg()


def require_not_negated(name: str, value: Any) -> None:
    if is_negated(value):
        raise InputError(f"{name} is a lazily negated view. Pass {name}.resolve_neg().")


def _has_read_only_flag(producer: Any) -> bool:
    """Return whether a producer's read-only flag can be trusted.

    DLPack had no such flag before 1.0, and numpy treats every array from an older producer as
    read-only.
    """
    try:
        return "dltensor_versioned" in repr(producer.__dlpack__(max_version=(1, 0)))
    except TypeError:
        return False


def _writable(array: Array) -> Array:
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(owner=array, __array_interface__=interface))


def has_type(argument: Argument, value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == _dtype(argument.dtype)
    return str(value.dtype) == argument.dtype


def check_type(argument: Argument, value: Any) -> None:
    if not has_type(argument, value):
        message = f"{argument.name} must be {argument.dtype}, and it is {value.dtype}."
        if argument.name == "mask" and "float" in argument.dtype and "bool" in str(value.dtype):
            message += " A mask that is added to scores holds 0 to keep one, and -inf to hide it."
        raise InputError(message)


class Memory(Protocol):
    """The memory that a kernel's arrays must be in, and the ways to get them there and back."""

    def accept(self, name: str, value: Any) -> Any:
        """View a caller's array as a numpy array, or as a tensor if numpy can't describe it."""

    def empty(self, argument: Argument) -> Any: ...

    def holds(self, value: Any) -> bool:
        """Return whether the kernel can use this array without a copy."""

    def copy_of(self, array: Array) -> Any:
        """Copy a numpy array into memory that the kernel can use."""

    def place(self, name: str, value: Any) -> Any:
        """Return what to pass to the kernel for an array from `accept`, `empty` or `copy_of`."""

    def run(self, variant: Variant, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """Call the kernel on placed arguments. `results` are its outputs, not yet placed."""

    def to_numpy(self, argument: Argument, value: Any) -> Any: ...


class Device(Protocol):
    """The device that an export runs on."""

    def memory_for(
        self, arrays: Sequence[Any], stream: Any, lasting: bool
    ) -> AbstractContextManager[Memory]:
        """Return a context that gives the `Memory` for one call with these arrays.

        With `lasting`, what is placed in it stays usable by later calls on any stream.
        """


class WithoutStreams:
    """A base for devices that have no streams, and so are their own `Memory` for every call."""

    accept = staticmethod(accept)

    def memory_for(self, arrays: Sequence[Any], stream: Any, lasting: bool) -> Any:
        if stream is not None:
            raise InputError("stream is only for a CUDA export.")
        return nullcontext(self)

    def run(self, variant: Variant, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        variant.function(*arguments, *variant.last_arguments())


@dataclass(frozen=True)
class HostMemory(WithoutStreams):
    """The `Device` and `Memory` of a CPU export."""

    alignment_bytes: int

    def empty(self, argument: Argument) -> Any:
        return native.aligned_empty(argument.shape, _dtype(argument.dtype))

    def holds(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray):
            return True
        aligned = self.alignment_bytes == 1 or value.ctypes.data % self.alignment_bytes == 0
        return value.flags.c_contiguous and value.flags.aligned and aligned

    def copy_of(self, array: Array) -> Any:
        copy = native.aligned_empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def place(self, name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return usable(name, value, _DLPACK_CPU, "the CPU", self.alignment_bytes)
        return tensors.host_tensor(value if self.holds(value) else self.copy_of(value))

    def to_numpy(self, argument: Argument, value: Any) -> Any:
        return value


def usable(name: str, tensor: Any, device_type: int, device: str, alignment: int) -> Any:
    """Return the tensor, after checking that it is on the right device, contiguous and aligned."""
    if tensor.__dlpack_device__() != (device_type, 0):
        raise InputError(f"{name} is on {tensor.device}, and this kernel runs on {device}.")
    if all(tensor.shape) and (not tensor.is_contiguous() or tensor.data_ptr() % alignment):
        raise InputError(f"{name} must be contiguous and {alignment}-byte aligned. Pass a copy.")
    return tensor


def overlap(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    (first, first_end), (second, second_end) = bounds_of(a), bounds_of(b)
    return max(first, second) < min(first_end, second_end)


def bounds_of(array: Any) -> tuple[int, int]:
    """Return an array's start and end addresses.

    GPU and host addresses never coincide, so they can be compared. An OpenCL buffer has no address,
    but it is always a copy, so it overlaps nothing.
    """
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    if not hasattr(array, "data_ptr"):
        return 0, 0
    size = int(np.prod(array.shape)) * _dtype(str(array.dtype)).itemsize
    return array.data_ptr(), array.data_ptr() + size
