"""The one place where kernels are checked and timed. Runs in a worker."""

from __future__ import annotations

import time
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fusetune import runtime
from fusetune.results.record import Status
from fusetune.runners import reference
from fusetune.runners.baselines import find_baseline
from fusetune.runners.devices import Call, open_device
from fusetune.runners.protocol import CandidateError, Library, Setup
from fusetune.workload import Array, numpy_dtype

# Bytes after the output, which a kernel must leave alone.
_GUARD_BYTES = 64 * 1024
# As a float of any width this is NaN. As an int32 it is far beyond any likely sum.
_POISON = np.frombuffer(b"\xff\x7f\xff\x7f", np.uint8)


class Bench:
    """One set of inputs on a device. A kernel of None stands for the vendor's library."""

    def __init__(self, setup: Setup) -> None:
        self._gemm, self._target, self._cold = setup.gemm, setup.target, setup.cache == "cold"
        gemm = setup.gemm
        self._device = open_device(setup.target)
        # First, while memory is fresh: recycled heap has small pages, and a user's arrays don't.
        self._inputs = [self._device.allocate(each, 0, aligned=False) for each in gemm.inputs]
        self._output = self._device.allocate(gemm.output, _GUARD_BYTES, aligned=True)
        inputs = reference.random_inputs(gemm, setup.seed)
        self._expected = reference.compute(gemm, inputs, "float64")
        self._tolerance = reference.tolerance(gemm, tensor_cores=setup.target.kind == "cuda")
        self._pristine = [_bytes(array) for array in inputs]
        for buffer, content in zip(self._inputs, self._pristine, strict=True):
            self._device.write(buffer, content)
        size = gemm.output.nbytes + _GUARD_BYTES
        self._poison = np.tile(_POISON, size // _POISON.size + 1)[:size]
        self._calls: dict[Library | None, Call] = {}
        self._last_was_ours: bool | None = None

    def load(self, kernel: Library | None) -> dict[str, str] | None:
        """For the vendor's library, gives its description if it is installed."""
        if kernel is None:
            return self._load_baseline()
        module = runtime.load_library(kernel.path, self._target.kind)
        a, b, *bias = (buffer.tensor for buffer in self._inputs)
        if kernel.packed_b:
            packed = self._device.allocate(kernel.packed_b, 0, aligned=True).tensor
            module["pack_b"](b, packed)
            b = packed
        self._calls[kernel] = partial(module["gemm"], a, b, *bias, self._output.tensor)
        return None

    def _load_baseline(self) -> dict[str, str] | None:
        baseline = find_baseline(self._gemm, self._target, [*self._inputs, self._output])
        if baseline is None:
            return None
        self._calls[None] = baseline.call
        return baseline.description

    def unload(self, kernel: Library | None) -> None:
        del self._calls[kernel]

    def check(self, kernel: Library | None) -> float:
        """Run once on a poisoned output and raise unless all is right. Gives a rough ms."""
        output = self._gemm.output
        self._device.write(self._output, self._poison)
        start = time.perf_counter()
        self._calls[kernel]()
        rough_ms = (time.perf_counter() - start) * 1e3
        written = self._device.read(self._output)
        if not np.array_equal(written[output.nbytes :], self._poison[output.nbytes :]):
            raise CandidateError(Status.WRONG, "it writes past the end of c")
        for each, buffer, content in zip(
            self._gemm.inputs, self._inputs, self._pristine, strict=True
        ):
            if not np.array_equal(self._device.read(buffer), content):
                raise CandidateError(Status.WRONG, f"it changes its input {each.name}")
        actual = written[: output.nbytes].view(numpy_dtype(output.dtype)).reshape(output.shape)
        if message := reference.mismatch(actual, self._expected, *self._tolerance):
            raise CandidateError(Status.WRONG, message)
        return rough_ms

    def sample(self, kernel: Library | None, repeats: int, warm_up: bool) -> float:
        """The mean time of `repeats` calls, in ms."""
        if self._last_was_ours != (kernel is not None):
            self._device.settle()
            self._last_was_ours, warm_up = kernel is not None, True
        if warm_up:
            self._calls[kernel]()
        return self._device.time_ms(self._calls[kernel], repeats, self._cold)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@lru_cache(maxsize=1)
def _bench(setup: Setup) -> Bench:
    return Bench(setup)


def prepare(setup: Setup) -> None:
    _bench(setup)


def use(setup: Setup, method: str, *arguments: Any) -> Any:
    """Call a method of this process's bench."""
    return getattr(_bench(setup), method)(*arguments)
