"""The one place where kernels are checked and timed. Runs in a worker."""

from __future__ import annotations

import time
from functools import lru_cache
from typing import Any

from fusetune.results.record import Status
from fusetune.runners import reference
from fusetune.runners.baselines import find_baseline
from fusetune.runners.devices import Buffer, Call, Cpu, Device
from fusetune.runners.gpu import Gpu
from fusetune.runners.protocol import CandidateError, Library, Setup
from fusetune.target import CudaTarget
from fusetune.workload import Argument

# Bytes after the output, which a kernel must leave alone.
_GUARD = Argument("guard", (32 * 1024,), "float16")


class Bench:
    """One set of inputs on a device. A kernel of None stands for the vendor's library."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        gemm, target = setup.gemm, setup.target
        self.device: Device = Gpu(target) if isinstance(target, CudaTarget) else Cpu(target)
        # First, while memory is fresh: recycled heap has small pages, and a user's arrays don't.
        self.buffers = {
            each.name: self.device.allocate(each, 0, aligned=False) for each in gemm.inputs
        }
        self.buffers["c"] = c = self.device.allocate(gemm.output, _GUARD.nbytes, aligned=True)
        guard = Buffer(_GUARD, c.address + gemm.output.nbytes, c.owner)
        self.device.poison(guard)
        self._untouched = {"it writes past the end of c": self.device.watch(guard)}
        inputs = reference.random_inputs(gemm, setup.seed)
        for each, content in zip(gemm.inputs, inputs, strict=True):
            self.device.write(self.buffers[each.name], content)
            unchanged = self.device.watch(self.buffers[each.name])
            self._untouched[f"it changes its input {each.name}"] = unchanged
        self._mismatch = self.device.judge(c, reference.compute(gemm, inputs, "float64"))
        self._calls: dict[Library | None, Call] = {}
        self._last_was_ours: bool | None = None

    def load(self, kernel: Library | None) -> dict[str, str] | None:
        """For the vendor's library, gives its description if it is installed."""
        if kernel:
            self._calls[kernel] = self.device.bind(kernel, self.buffers)
            return None
        baseline = find_baseline(self._setup.gemm, self._setup.target, self.device, self.buffers)
        if baseline is None:
            return None
        self._calls[None] = baseline.call
        return baseline.description

    def unload(self, kernel: Library | None) -> None:
        del self._calls[kernel]

    def check(self, kernel: Library | None) -> float:
        return self.check_call(self._calls[kernel], ours=kernel is not None)

    def check_call(self, call: Call, ours: bool) -> float:
        """Run once on a poisoned output and raise unless all is right. Gives a rough ms."""
        self.device.poison(self.buffers["c"])
        start = time.perf_counter()
        call()
        rough_ms = (time.perf_counter() - start) * 1e3
        for complaint, untouched in self._untouched.items():
            if not untouched():
                raise CandidateError(Status.WRONG, complaint)
        on_gpu = self._setup.target.kind == "cuda"
        if message := self._mismatch(
            reference.tolerance(self._setup.gemm, on_gpu, on_gpu and not ours)
        ):
            raise CandidateError(Status.WRONG, message)
        return rough_ms

    def sample(self, kernel: Library | None, repeats: int, warm_up: bool) -> float:
        """The mean time of `repeats` calls, in ms."""
        if self._last_was_ours != (kernel is not None):
            self.device.settle()
            self._last_was_ours, warm_up = kernel is not None, True
        if warm_up:
            self._calls[kernel]()
        return self.device.time_ms(self._calls[kernel], repeats, self._setup.cache == "cold")


@lru_cache(maxsize=1)
def _bench(setup: Setup) -> Bench:
    return Bench(setup)


def prepare(setup: Setup) -> None:
    _bench(setup)


def use(setup: Setup, method: str, *arguments: Any) -> Any:
    """Call a method of this process's bench."""
    return getattr(_bench(setup), method)(*arguments)
