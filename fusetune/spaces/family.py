"""What a kernel family gives to the rest of the program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusetune.cuda.program import DeviceProgram
from fusetune.errors import Problem
from fusetune.spaces.space import Config, Space
from fusetune.workload import Argument, Gemm


@dataclass(frozen=True)
class Program:
    """For the CPU: an IRModule with `gemm(a, b, [bias], c)`, and the TVM pipeline that lowers it.

    With `packed_b`, that array takes b's place, and `pack_b(b, packed_b)` makes it.
    """

    module: Any
    pipeline: str
    packed_b: Argument | None = None


@dataclass(frozen=True)
class Family:
    """A way to write kernels. It is sent to workers, so its functions must be importable.

    Raise `version` when a config's generated code changes: older timings then stop counting.
    """

    name: str
    version: int
    target_kind: str
    space: Callable[[Gemm, Any], Space]
    lower: Callable[[Gemm, Any, Config], Program | DeviceProgram]
    declines: Callable[[Gemm, Any], list[Problem]]
