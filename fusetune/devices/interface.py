"""The interface through which a worker checks and times kernels on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fusetune.arrays import Argument, Array, held_dtype
from fusetune.devices.library import Library

Call = Callable[..., object]  # a model's call may take the number of a single step to run
Tolerance = tuple[float, float]  # absolute and relative

# Repeated, this is NaN as a float of any width. As an int32 it is far beyond any likely sum.
POISON = 0x7FFF
MIB = 2**20


@dataclass(frozen=True)
class Buffer:
    """An array in device memory, which lasts as long as `owner` does.

    Where a device shows no addresses, `address` counts from the start of `owner`.
    """

    argument: Argument
    address: int
    owner: Any


class Baseline:
    """The vendor library's ways to compute a workload. The fastest correct call counts."""

    def __init__(self, description: dict[str, str], *calls: Call) -> None:
        self.description, self.calls = description, calls


class Device(Protocol):
    """A device's memory, comparisons and clock."""

    def allocate(self, argument: Argument, spare_bytes: int, aligned: bool) -> Buffer: ...

    def write(self, buffer: Buffer, content: Array) -> None: ...

    def read(self, buffer: Buffer) -> Array:
        """Return a buffer's content. On the CPU it is a view, which the next call may change."""

    def poison(self, buffer: Buffer) -> None: ...

    def watch(self, buffer: Buffer) -> Callable[[], bool]:
        """Snapshot a buffer, and return a function that says whether it is still unchanged."""

    def judge(self, buffer: Buffer, expected: Array) -> Callable[[Tolerance], str | None]:
        """Return a function that compares the buffer with `expected`, within a tolerance.

        The function describes the mismatch, or returns None if there is none.
        """

    def bind(self, kernel: Library, buffers: Mapping[str, Buffer]) -> Call:
        """Return a callable that runs the kernel on the buffers, passed in their order."""

    def time_ms(self, call: Call, repeats: int, cold: bool, *step: int) -> float:
        """Return the mean time of a call, or of one `step` of a model.

        If `cold`, each call starts with none of its data in the caches.
        """

    def settle(self) -> None:
        """Wait until what ran last can no longer disturb what runs next."""


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_bytes(raw: Array, argument: Argument) -> Array:
    return raw.view(held_dtype(argument.dtype)).reshape(argument.shape)


def fill_with_poison(raw: Array) -> None:
    """Fill bytes with the POISON pattern, so that an output left unwritten fails the check."""
    raw[-1:] = POISON & 0xFF  # an odd size leaves one byte beyond the last pair
    raw[: len(raw) & ~1].view(np.uint16)[...] = POISON


class Unsupported(RuntimeError):
    """The vendor's library has no kernel for this workload on this device."""
