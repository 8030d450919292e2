"""An NVIDIA GPU as a device, through the driver alone. Runs in a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from ctypes import c_size_t, c_uint64, c_ushort, c_void_p
from pathlib import Path

import numpy as np

from fusetune.cuda import driver
from fusetune.cuda.launcher import Module
from fusetune.cuda.program import WORKSPACE, DeviceProgram, Launch
from fusetune.runners import reference
from fusetune.runners.devices import MIB, POISON, Buffer, Call, Tolerance, bind_library
from fusetune.runners.protocol import Library
from fusetune.spaces.gpu.source import template
from fusetune.target import CudaTarget
from fusetune.workload import Argument, Array, ceil_div

_COMPARE_THREADS, _COMPARE_BLOCKS, _COMPARED_BY_A_THREAD = 256, 2048, 64
_COMPARED_TYPES = ("float32", "float16", "bfloat16", "int32")  # by compare.cu


class Gpu:
    def __init__(self, target: CudaTarget) -> None:
        driver.use_primary_context()
        self._target = target
        self._stopwatch = driver.Stopwatch(max(4 * target.l2_bytes, 64 * MIB))
        source = template("gpu/common.cuh") + Path(__file__).with_name("compare.cu").read_text(
            "utf-8"
        )
        self._comparisons = Module.compile(source, target)
        self._found = self.allocate(Argument("found", (1,), "int32"), 0, aligned=True)

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer:
        memory = driver.Allocation(argument.nbytes + spare_bytes)
        return Buffer(argument, memory.address, memory)

    def write(self, buffer: Buffer, content: Array) -> None:
        size = c_size_t(content.nbytes)
        driver.call(
            "cuMemcpyHtoD_v2", c_uint64(buffer.address), c_void_p(content.ctypes.data), size
        )

    def _read(self, buffer: Buffer) -> Array:
        content = np.empty(buffer.argument.shape, reference.held_dtype(buffer.argument.dtype))
        size = c_size_t(content.nbytes)
        driver.call(
            "cuMemcpyDtoH_v2", c_void_p(content.ctypes.data), c_uint64(buffer.address), size
        )
        return content

    def poison(self, buffer: Buffer) -> None:
        if (buffer.address | buffer.argument.nbytes) % 2:
            self.write(buffer, np.full(buffer.argument.nbytes, POISON >> 8, np.uint8))
            return
        count = c_size_t(buffer.argument.nbytes // 2)
        driver.call("cuMemsetD16_v2", c_uint64(buffer.address), c_ushort(POISON), count)

    def _agree(
        self, kernel: str, values: Buffer, expected: Buffer, count: int, *tolerance: float
    ) -> bool:
        arguments = [values.address, expected.address, count, self._found.address, *tolerance]
        named = {str(place): each for place, each in enumerate(arguments)}
        blocks = min(_COMPARE_BLOCKS, ceil_div(count, _COMPARE_THREADS * _COMPARED_BY_A_THREAD))
        launch = Launch(kernel, tuple(named), (blocks, 1), (_COMPARE_THREADS, 1))
        self.write(self._found, np.zeros(1, np.int32))
        self._comparisons.bind(launch, named)()
        return not self._read(self._found)[0]

    def watch(self, buffer: Buffer) -> Callable[[], bool]:
        before, size = self.allocate(buffer.argument, 0, aligned=True), buffer.argument.nbytes
        driver.call(
            "cuMemcpyDtoD_v2", c_uint64(before.address), c_uint64(buffer.address), c_size_t(size)
        )
        return lambda: self._agree("compare_bytes", buffer, before, size)

    def judge(self, buffer: Buffer, expected: Array) -> Callable[[Tolerance], str | None]:
        def on_host(tolerance: Tolerance) -> str | None:
            name = buffer.argument.name
            return reference.mismatch(self._read(buffer), expected, *tolerance, name)

        if buffer.argument.dtype not in _COMPARED_TYPES:
            return on_host
        wanted = self.allocate(Argument("expected", expected.shape, "float64"), 0, aligned=True)
        self.write(wanted, expected.astype(np.float64, copy=False))
        kernel = f"compare_{buffer.argument.dtype}"

        def mismatch(tolerance: Tolerance) -> str | None:
            if self._agree(kernel, buffer, wanted, expected.size, *tolerance):
                return None
            return on_host(tolerance)

        return mismatch

    def bind(self, kernel: Library, buffers: Mapping[str, Buffer]) -> Call:
        if not kernel.bare:
            return bind_library(kernel, "cuda", kernel.function, *buffers.values())
        program = DeviceProgram.from_json(kernel.path.with_suffix(".json").read_text())
        return self.bind_program(Module(kernel.path, self._target), program, buffers)

    def bind_program(
        self, module: Module, program: DeviceProgram, buffers: Mapping[str, Buffer]
    ) -> Call:
        if program.workspace:
            buffers = {**buffers, WORKSPACE: self.allocate(program.workspace, 0, aligned=True)}
            self.poison(buffers[WORKSPACE])
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        launches = [module.bind(launch, addresses) for launch in program.launches]

        def call(_keep_alive: object = buffers) -> None:
            for launch in launches:
                launch()

        return call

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
