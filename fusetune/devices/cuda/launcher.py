"""Load a cubin and launch its kernels through the driver alone, with no TVM."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Mapping
from ctypes import byref, c_double, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from fusetune.devices.cuda import driver
from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.cuda.program import TENSOR_MAP_OPTIONS, Launch, TensorMap
from fusetune.devices.cuda.streams import Stream
from fusetune.devices.target import CudaTarget

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
# CUtensorMapDataType, which has no signed byte. A copy only needs the size.
_MAP_TYPES = {"int8": 0, "uint8": 0, "int32": 3, "float16": 6, "float32": 7, "bfloat16": 9}
_MAP_BYTES, _MAP_ALIGNMENT = 128, 128


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),  # grid, block, and dynamic shared bytes
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Module:
    """A cubin that is loaded on the GPU."""

    def __init__(self, cubin: Path, target: CudaTarget) -> None:
        self._target = target
        self._handle = c_void_p(driver.fetch(c_void_p, "cuModuleLoadData", cubin.read_bytes()))
        driver.release_with(self, "cuModuleUnload", self._handle)

    @classmethod
    def compile(cls, source: str, target: CudaTarget) -> Module:
        with tempfile.TemporaryDirectory() as folder:
            cubin = compile_cubin(source, target.build_arch, Path(folder), None, target.cuda_major)
            return cls(cubin.path, target)

    def bind(self, launch: Launch, values: Mapping[str, int | float]) -> Callable[[Stream], None]:
        """Return a function that queues the launch on a stream.

        `values` gives the arguments by name. Addresses, counts and floats are all passed as 64
        bits.
        """
        if not launch.grid[0]:
            return lambda stream: None
        name = launch.kernel.encode()
        function = c_void_p(driver.fetch(c_void_p, "cuModuleGetFunction", self._handle, name))
        if launch.shared_bytes:  # the default is 48 KiB, less what the kernel declares
            driver.call(
                "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes
            )
        arguments = [_argument(each, values) for each in launch.arguments]
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        grid = launch.grid_on(self._target.multiprocessors)
        config = _LaunchConfig((*grid, 1, *launch.block, 1, launch.shared_bytes))

        def queue(stream: Stream, _keep_alive: object = (self, arguments)) -> None:
            config.stream = stream.handle
            driver.call("cuLaunchKernelEx", byref(config), function, pointers, None)

        return queue


def _argument(argument: str | TensorMap | int, values: Mapping[str, Any]) -> Any:
    """Return the ctypes value of a kernel argument: a 64-bit scalar or an encoded tensor map."""
    if not isinstance(argument, TensorMap):
        value = values[argument] if isinstance(argument, str) else argument
        return c_double(value) if isinstance(value, float) else c_uint64(value)
    room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(
        room, -ctypes.addressof(room) % _MAP_ALIGNMENT
    )
    driver.call(
        "cuTensorMapEncodeTiled",
        *(encoded, _MAP_TYPES[argument.dtype], 3, c_void_p(values[argument.array])),
        *((c_uint64 * 3)(*argument.sizes), (c_uint64 * 2)(*argument.strides_bytes)),
        *((c_uint * 3)(*argument.box), (c_uint * 3)(1, 1, 1), *TENSOR_MAP_OPTIONS),
    )
    return encoded
