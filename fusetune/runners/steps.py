"""Check a narrowed model kernel by kernel, each on the values that it was really given.

Its outputs may be far from float32's, so they would hide a kernel that is a little wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from fusetune.arrays import Argument, Array
from fusetune.devices.interface import Buffer, Device, as_bytes, from_bytes
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class StepCheck:
    """One call of a model.

    Each operand is its argument, the index of the model's parameter that holds it, and its offset
    in bytes there. A weight that the kernel takes packed is given as it was before.
    """

    step: int
    label: str
    function: str
    kernel: Kernel
    operands: Sequence[tuple[Argument, int, int]]

    def arrays(self, parameter: Callable[[int], Array]) -> list[Array]:
        """Return views of the operands, given a function that reads a parameter's bytes."""
        raw = cache(parameter)
        return [from_bytes(raw(n)[at : at + each.nbytes], each) for each, n, at in self.operands]

    def complaint(self, parameter: Callable[[int], Array]) -> str | None:
        """Describe what the call has just got wrong, or return None."""
        *inputs, output = self.arrays(parameter)
        bounds = self.kernel.bounds(inputs)
        wrong = bounds and bounds.complaint(output)
        return f"in the kernel for {self.label}, {wrong}" if wrong else None


def reader(device: Device, buffers: Sequence[Buffer], weights: Array) -> Callable[[int], Array]:
    """Return a function that reads a model's parameters. The weights come from their file."""
    return lambda n: weights if n == len(buffers) - 2 else as_bytes(device.read(buffers[n]))
