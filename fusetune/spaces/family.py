"""A kernel family: one way to write an operator's kernels, with its own search space."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusetune.arrays import Argument, Array
from fusetune.devices.cuda.program import DeviceProgram
from fusetune.devices.opencl.program import OpenClProgram
from fusetune.devices.target import CpuTarget, Target
from fusetune.errors import Problem
from fusetune.spaces.space import Config, Space
from fusetune.workloads.workload import Kernel

FAMILY = "family"
"""The knob that names a config's family."""


@dataclass(frozen=True)
class Program:
    """An IRModule that holds the kernel's function, and the TVM pipeline that lowers it.

    `pipeline` is "default" for a schedule, and "tirx" for IR with no blocks.

    A kernel may want its second argument, a constant, in another layout. `packed_b` is then that
    array. The module's `pack_b(b, packed_b)` makes it at run time, and `pack` ahead of time.

    `extensions` names those of a CPU target's extensions that the code uses.
    """

    module: Any
    pipeline: str = "default"
    packed_b: Argument | None = None
    pack: Callable[[Array], Array] | None = None
    extensions: tuple[str, ...] = ()

    def tvm_target(self, target: Target) -> dict[str, Any]:
        if isinstance(target, CpuTarget):
            return target.tvm_target(self.extensions)
        return target.tvm_target()


Lowered = Program | DeviceProgram | OpenClProgram


def declines_none(kernel: Kernel, target: Target) -> list[Problem]:
    return []


def no_pins(kernel: Kernel, target: Target, config: Config) -> dict[str, Any]:
    return {}


def no_knobs(kernel: Kernel, target: Target) -> Space:
    return Space(())


@dataclass(frozen=True)
class Family:
    """A way to write kernels. It is sent to workers, so its functions must be importable."""

    name: str
    version: int
    """The version of its code. Raise it when a change affects which configs are fast, so that older
    timings stop counting."""
    operator: str
    """The `op` of the kernels that it takes."""
    targets: tuple[str, ...]
    """The kinds of target that it serves: cpu, cuda or opencl."""
    space: Callable[[Any, Any], Space]
    """Gives the knobs for a workload on a target. It may not import TVM."""
    lower: Callable[[Any, Any, Config], Lowered]
    """Turns a config for a kernel on a target into code. It runs in a worker."""
    declines: Callable[[Any, Any], list[Problem]] = declines_none
    """Gives the reasons why it can't take a workload on a target, if there are any."""
    in_models: bool = False
    """Whether it also lowers every kernel that its operator's pattern yields from a model."""
    packing_pins: Callable[[Any, Any, Config], Mapping[str, Any]] = no_pins
    """Gives, for a config of a kernel whose sizes vary, the pins under which any other config takes
    the second argument in the same layout. One copy of a weight then serves every size."""


def family_of(families: Sequence[Family], kernel: Kernel, config: Config) -> Family:
    """Return the family that a kernel's config names, or its operator's only one."""
    own = [family for family in families if family.operator == kernel.op]
    (family,) = own if len(own) == 1 else (each for each in own if each.name == config[FAMILY])
    return family


def lower(families: Sequence[Family], kernel: Kernel, target: Target, config: Config) -> Lowered:
    return family_of(families, kernel, config).lower(kernel, target, config)
