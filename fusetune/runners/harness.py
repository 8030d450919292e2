"""The one place where kernels are checked and timed. Runs in a worker."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusetune.arrays import Argument, Array
from fusetune.devices.cpu import Cpu, Returning
from fusetune.devices.cuda.device import Gpu
from fusetune.devices.cuda.driver import naming_faults
from fusetune.devices.interface import Buffer, Call, Device, Unsupported
from fusetune.devices.library import Library, ModelParts
from fusetune.devices.opencl.device import OpenCl
from fusetune.devices.target import CpuTarget, CudaTarget
from fusetune.errors import CandidateError, Status
from fusetune.runners.contention import Contention
from fusetune.runners.protocol import Setup
from fusetune.runners.steps import StepCheck, reader
from fusetune.runners.timing import sample_size, take_turns
from fusetune.sizes import at
from fusetune.workloads.accuracy import relative_error
from fusetune.workloads.workload import Case

# Bytes after an output, which a kernel must leave alone.
_GUARD = Argument("guard", (64 * 1024,), "int8")
_CHOOSING_S, _CHOOSING_ROUNDS = 0.3, 2  # spent on choosing the baseline's fastest variant
# Reading a GPU's clock adds microseconds to a sample, so a model's short kernels are repeated.
_SHORT_STEP_MS, _SHORT_STEP_REPEATS = 0.2, 32


class Harness:
    """A workload's arrays on a device and its right answers, for checking and timing kernels.

    A kernel of None stands for the baseline, which is the vendor's library.
    """

    def __init__(self, setup: Setup, device: Device | None = None) -> None:
        self._setup, workload = setup, setup.workload
        self.device = device or _local_device(setup)
        # Checks that memory is unchanged, keyed by the message to give if it isn't.
        self._untouched: dict[str, Callable[[], bool]] = {}
        # Allocate first: recycled heap memory has small pages, and a user's arrays don't.
        self.buffers = {each.name: self._allocate(each) for each in workload.arguments}
        drawn_ahead = _drawn_ahead.pop(setup, None)
        inputs, expected = drawn_ahead or workload.case(setup.seed)
        self._updated: dict[str, Array] = {}  # initial contents of the arrays updated in place
        for each, content in zip(workload.inputs, inputs, strict=True):
            self.device.write(self.buffers[each.name], content)
            if each in workload.outputs:
                self._updated[each.name] = content
            else:
                unchanged = self.device.watch(self.buffers[each.name])
                self._untouched[f"it changes its input {each.name}"] = unchanged
        self._judges = [
            (
                self.device.judge(self.buffers[each.name], values),
                {
                    ours: workload.allowed_error(each, values, setup.target, not ours)
                    for ours in (True, False)
                },
            )
            for each, values in zip(workload.outputs, expected, strict=True)
        ]
        self._calls: dict[Library | None, Call] = {}
        self._weights: dict[str, Buffer] = {}  # of loaded models, by digest
        self._workspaces: dict[Library | None, Buffer] = {}
        self._inputs = inputs if workload.accuracy else []
        self._checked: set[str] = set()  # the functions of narrowed models that have passed
        self._first_outputs: dict[
            Library | None, list[Callable[[], bool]]
        ] = {}  # of narrowed models
        self._last_was_ours: bool | None = None
        self._contention = Contention()

    def _allocate(self, argument: Argument) -> Buffer:
        """Allocate an argument's buffer. An output is followed by watched guard bytes."""
        workload = self._setup.workload
        if argument not in workload.outputs:
            return self.device.allocate(
                argument, 0, aligned=workload.alignment_bytes(self._setup.target) > 1
            )
        buffer = self.device.allocate(argument, _GUARD.nbytes, aligned=True)
        guard = Buffer(_GUARD, buffer.address + argument.nbytes, buffer.owner)
        self.device.poison(guard)
        self._untouched[f"it writes past the end of {argument.name}"] = self.device.watch(guard)
        return buffer

    def load(self, kernel: Library | None) -> dict[str, str] | None:
        """Load a kernel unless it is loaded. A newly loaded baseline returns its description."""
        workload = self._setup.workload
        if kernel in self._calls:
            return None
        if kernel:
            self._calls[kernel] = self.device.bind(kernel, self._arguments(kernel))
        elif baseline := workload.baseline(self._setup.target, self.device, self.buffers):
            self._calls[None] = self.fastest(baseline.calls)
            return baseline.description
        return None

    def fastest(self, calls: Sequence[Call]) -> Call:
        """Return the fastest of a baseline's variants that pass the check.

        They are timed with the same clock and cache mode as our kernels.
        """
        if len(calls) == 1:
            return calls[0]
        right, failures = [], []
        for call in calls:
            try:
                self.check_call(call, ours=False)
                right.append(call)
            except (CandidateError, Unsupported) as failure:
                failures.append(failure)
        if not right:
            raise failures[0]
        cold = self._setup.cache == "cold"
        repeats, _ = sample_size(self.device.time_ms(right[0], 1, cold), cold, self._setup.graphs)
        samplers = [partial(self.device.time_ms, call, repeats, cold) for call in right]
        times_ms = take_turns(samplers, _CHOOSING_S, _CHOOSING_ROUNDS)
        return right[int(np.median(times_ms, axis=0).argmin())]

    def _arguments(self, kernel: Library) -> dict[str, Buffer]:
        """Return the buffers that a kernel takes. A model also takes weights and a workspace."""
        if not (parts := kernel.model):
            return self.buffers
        if parts.weights_digest not in self._weights:
            weights = self._weights[parts.weights_digest] = self.device.allocate(
                parts.weights, 0, True
            )
            self.device.write(weights, _weights_file(kernel)[: parts.weights.nbytes])
        if kernel not in self._workspaces:
            self._workspaces[kernel] = self.device.allocate(parts.workspace, 0, True)
        workspace = self._workspaces[kernel]
        # These two keys can't clash with the name of a model's input.
        return {**self.buffers, "": self._weights[parts.weights_digest], "\0": workspace}

    def unload(self, kernel: Library | None) -> None:
        del self._calls[kernel]
        self._workspaces.pop(kernel, None)
        self._first_outputs.pop(kernel, None)
        used = {each.model.weights_digest for each in self._calls if each and each.model}
        self._weights = {digest: self._weights[digest] for digest in used}

    def profile(self, kernel: Library, warm_up: bool) -> list[float]:
        """Return the time in ms of each of a model's kernels, measured within the model."""
        assert kernel.model
        if warm_up:
            self._calls[kernel]()
        return [self._step_ms(self._calls[kernel], step) for step in range(kernel.model.steps)]

    def _step_ms(self, call: Call, step: int) -> float:
        time_ms = self.device.time_ms(call, 1, False, step)
        if self._setup.graphs and time_ms < _SHORT_STEP_MS:
            return self.device.time_ms(call, _SHORT_STEP_REPEATS, False, step)
        return time_ms

    def check(self, kernel: Library | None) -> float:
        """Check a loaded kernel as `check_call` does, after poisoning its workspace."""
        if kernel in self._workspaces:
            self.device.poison(self._workspaces[kernel])
        if kernel and kernel.model and kernel.model.checks:
            return self._check_narrowed(kernel)
        return self.check_call(self._calls[kernel], ours=kernel is not None)

    def _check_narrowed(self, kernel: Library) -> float:
        """Check each distinct kernel of a narrowed model once, and then that its outputs repeat."""
        if kernel not in self._first_outputs:
            self._check_steps(kernel)
            outputs = (self.buffers[each.name] for each in self._setup.workload.outputs)
            self._first_outputs[kernel] = [*map(self.device.watch, outputs)]
            self.device.poison(self._workspaces[kernel])
        rough_ms = self._run_on_poison(self._calls[kernel])
        if not all(unchanged() for unchanged in self._first_outputs[kernel]):
            raise CandidateError(Status.WRONG, "it gives other outputs when it runs again")
        return rough_ms

    def _check_steps(self, kernel: Library) -> None:
        assert kernel.model
        checks: dict[int, StepCheck] = {c.step: c for c in pickle.loads(kernel.model.checks)}
        point = dict(self._setup.workload.point)
        read = reader(self.device, [*self._arguments(kernel).values()], _weights_file(kernel))
        self._poison_outputs()
        for step in range(kernel.model.steps):
            self._calls[kernel](step)
            if (check := checks.get(step)) and check.function not in self._checked:
                if complaint := at(check, point).complaint(read):
                    raise CandidateError(Status.WRONG, complaint)
                self._checked.add(check.function)

    def errors(self, kernel: Library, sample: int) -> list[float]:
        """Return the relative error of each of a loaded model's outputs, on one sample."""
        workload = self._setup.workload
        inputs, expected = workload.sample_case(sample)
        try:
            self._write_inputs(inputs)
            self._poison_outputs()
            self._calls[kernel]()
            outputs = (self.device.read(self.buffers[each.name]) for each in workload.outputs)
            return [*map(relative_error, outputs, expected)]
        finally:
            self._write_inputs(self._inputs)

    def _write_inputs(self, inputs: Sequence[Array]) -> None:
        for each, content in zip(self._setup.workload.inputs, inputs, strict=True):
            self.device.write(self.buffers[each.name], content)

    def _poison_outputs(self) -> None:
        for each in self._setup.workload.outputs:
            self.device.poison(self.buffers[each.name])

    def check_call(self, call: Call, ours: bool) -> float:
        """Run once on poisoned outputs, and return a rough time in ms.

        Raise if an output is wrong, or if an input or a guard has changed.
        """
        rough_ms = self._run_on_poison(call)
        for mismatch, tolerances in self._judges:
            if message := mismatch(tolerances[ours]):
                raise CandidateError(Status.WRONG, message)
        return rough_ms

    def _run_on_poison(self, call: Call) -> float:
        self._poison_outputs()
        self._restore()
        start = time.perf_counter()
        call()
        rough_ms = (time.perf_counter() - start) * 1e3
        if isinstance(call, Returning):
            call.deliver()
        for complaint, untouched in self._untouched.items():
            if not untouched():
                raise CandidateError(Status.WRONG, complaint)
        return rough_ms

    def sample(self, kernel: Library | None, repeats: int, warm_up: bool) -> float:
        """Return the mean time of `repeats` calls, in ms."""
        if self._last_was_ours != (kernel is not None):
            self.device.settle()
            self._last_was_ours, warm_up = kernel is not None, True

        def time_ms() -> float:
            self._restore()
            if warm_up:
                self._calls[kernel]()
            return self.device.time_ms(self._calls[kernel], repeats, self._setup.cache == "cold")

        return self._contention.undisturbed(time_ms) if isinstance(self.device, Cpu) else time_ms()

    def contention(self) -> float | None:
        return self._contention.take()

    def _restore(self) -> None:
        """Reset the arrays that the kernel updates in place."""
        for name, content in self._updated.items():
            self.device.write(self.buffers[name], content)


def _weights_file(model: Library) -> Array:
    return np.memmap(model.path.with_name(ModelParts.FILE_NAME), mode="r")


def _local_device(setup: Setup) -> Device:
    if isinstance(target := setup.target, CpuTarget):
        return Cpu(target, setup.cache == "streamed")
    return Gpu(target, setup.graphs) if isinstance(target, CudaTarget) else OpenCl(target)


_drawn_ahead: dict[Setup, Case] = {}
_prepared: list[Harness] = []


def draw_case_ahead(setup: Setup) -> None:
    """Compute the inputs and right answers, which is the part of `prepare` that needs no device."""
    _drawn_ahead[setup] = setup.workload.case(setup.seed)


def prepare(setup: Setup, device: Device | None = None) -> None:
    """Create this process's harness."""
    with naming_faults():
        _prepared[:] = [Harness(setup, device)]


def use(method: str, *arguments: Any) -> Any:
    """Call a method of this process's harness."""
    with naming_faults():
        return getattr(_prepared[0], method)(*arguments)
