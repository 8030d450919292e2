"""Load a CUDA export's library, and find out at once whether this GPU can launch it."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from fusetune.devices.cuda import driver, memory, tvm_runtime
from fusetune.devices.cuda.memory import Pool
from fusetune.devices.cuda.streams import LEGACY, Graph, Stream
from fusetune.devices.target import CudaTarget
from fusetune.errors import InputError
from fusetune.export import tensors
from fusetune.export.device_array import DeviceArray
from fusetune.export.manifest import Entry
from fusetune.sizes import Point, Symbol
from fusetune.workloads.template import Custom

_TOO_MUCH_SHARED = re.compile(r"allowed dynamic shared memory size to (\d+)")  # in TVM's words


class GpuFunction:
    """A CUDA export's function, which launches on a given stream and allocates from a pool."""

    def __init__(self, library: Path, entry: Entry) -> None:
        with tensors.uniquely_named(library, entry.sha256) as alias:
            self._module = tensors.load_library(alias, "cuda")
            tvm_runtime.redirect_workspaces(alias)
        self._function = self._module[entry.function]

    def __call__(self, arguments: Sequence[Any], stream: Stream, pool: Pool) -> None:
        with tvm_runtime.launching_on(stream, pool):
            self._function(*arguments)


# A library's code keeps pointers into the first module that loaded it, so kernels share that one.
_loaded: WeakValueDictionary[str, GpuFunction] = WeakValueDictionary()
_loading = threading.Lock()


def load_function(library: Path, entry: Entry, gpu: CudaTarget) -> GpuFunction:
    with _loading, driver.naming_faults(), driver.in_callers_thread():
        if not (function := _loaded.get(entry.sha256)):
            function = GpuFunction(library, entry)
            for point in _spread_over(entry.sizes):
                _warm_up(function, library, entry.at(point), gpu)
            _loaded[entry.sha256] = function
        return function


def _spread_over(symbols: Sequence[Symbol]) -> Iterator[Point]:
    """Yield sizes from the least to the most, so that each piece of a range is likely to run."""
    length = 1
    while True:
        yield {each.name: min(max(length, each.least), each.most) for each in symbols}
        if all(length >= each.most for each in symbols):
            return
        length *= 4


def _warm_up(function: GpuFunction, library: Path, entry: Entry, gpu: CudaTarget) -> None:
    """Launch the kernel once, on arrays of zeros.

    TVM loads a cubin and asks for its shared memory at the first launch. Left to the caller's first
    call, that would make it wait, and be too late to refuse the export.
    """
    last = (entry.model.weights, entry.model.workspace) if entry.model else ()
    pool, stream = Pool(), Stream.of(LEGACY)
    arrays = [DeviceArray(each, pool, stream).tensor for each in (*entry.arguments, *last)]
    try:
        if entry.function == Custom.function:
            # A user's kernel may not be safe on zeros, so it is captured and never run.
            Graph(lambda captured: function(arrays, captured, pool))
            return
        for array, each in zip(arrays, (*entry.arguments, *last), strict=True):
            memory.clear(array.data_ptr(), each.nbytes, stream)
        function(arrays, stream, pool)
        stream.synchronise()
    except RuntimeError as error:
        if not (needed := _TOO_MUCH_SHARED.search(str(error))):
            raise
        raise InputError(
            f"{library} needs {int(needed[1]):,} bytes of shared memory, and this {gpu.arch} GPU "
            f"gives a block {gpu.shared_bytes:,}. Tune and export on a GPU like this one."
        ) from None
