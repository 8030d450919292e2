"""The interface between an operator and the rest of fusetune.

The search, the runners and the commands know a workload only through these classes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from fusetune.arrays import Argument, Array, Bounds
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.native import ALIGNMENT_BYTES
from fusetune.devices.target import Target
from fusetune.errors import Problem
from fusetune.sizes import Point, at
from fusetune.workloads.accuracy import Accuracy
from fusetune.workloads.keys import Key

CASE_FILES = ("0.npz", "1.npz")  # the first for the search, the second for all confirmations
Case = tuple[list[Array], list[Array]]
"""A workload's inputs in their own types, and the right outputs in float64 or int64."""


class Kernel:
    """A computation that a family can lower: a workload, or one of a model's kernels.

    A subclass is a frozen dataclass, since it is compared, hashed and sent to workers. It defines
    each attribute that is declared under `TYPE_CHECKING` below, as a field or a `cached_property`.
    """

    op: ClassVar[str]
    """The operator, as a spec's `op` and a family's `operator` name it."""
    function: ClassVar[str]
    """The name of the kernel's function in a library."""
    always_tuned: ClassVar[bool] = True
    """If false, a model tunes it only if it takes enough time, and builds it with no config."""

    if TYPE_CHECKING:

        @property
        def arguments(self) -> tuple[Argument, ...]:
            """The function's arrays, in order."""

        @property
        def name(self) -> str:
            """Its identity in stored results, if it is tuned. Changing it orphans them."""

    @property
    def tuned_as(self) -> Kernel | None:
        """The kernel that is tuned to find this kernel's config within a model, if any."""
        return None

    @property
    def sizes(self) -> tuple[int | str, ...]:
        """The sizes that a model's report shows. If empty, the report shows the result's shape."""
        return ()

    def lowered_as(self, target: Target) -> Kernel:
        """Return this kernel of a model in the form that the target's families take."""
        return self

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        """Return whether its families can lower it with those of its sizes that vary left open."""
        return False

    def at_sizes(self, point: Point) -> Self:
        """Return the kernel of fixed sizes that this one is at a point of its ranges."""
        return at(self, point)

    @property
    def deciding_size(self) -> int:
        """The size whose thresholds say which config runs, if its sizes vary."""
        return self.arguments[-1].size

    def bounds(self, inputs: Sequence[Array]) -> Bounds | None:
        """Return what a model's kernel may write for these flat inputs, by its own arithmetic.

        A narrowed model's kernels are each checked so, since its outputs have a loose limit.
        """
        return None


class Workload(Kernel):
    """A computation at fixed sizes that can be tuned, checked, timed and exported.

    An operator must give `op`, `function`, `keys`, `name`, `slug`, `inputs`, `outputs`, `case` and
    `allowed_error`. The rest have defaults.
    """

    keys: ClassVar[Mapping[str, Key]] = {}
    """The keys of a spec's `workload` section, other than `op`."""

    if TYPE_CHECKING:

        @property
        def slug(self) -> str:
            """The name of its folder in an export of several workloads."""

        @property
        def inputs(self) -> tuple[Argument, ...]:
            """The arrays that it reads."""

        @property
        def outputs(self) -> tuple[Argument, ...]:
            """The arrays that it writes."""

    point: tuple[tuple[str, int], ...] = ()
    """The values of the named sizes, if it is a model whose library takes others too."""

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def tuned_as(self) -> Workload:
        return self

    # Construction and validation.

    @classmethod
    def from_spec(cls, values: Mapping[str, Any], target: Target) -> Self:
        """Make the workload from one value for each of `keys`."""
        return cls(**values)

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        """Return the workload that has this `name`, or None. Analysis reads sizes from it."""
        return None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Make the workload from its dataclass's fields, as a bundle stores them."""
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})

    def to_spec(self) -> dict[str, Any] | None:
        """Return the value of each of `keys` that makes this workload, or None if no spec can.

        Each field is the key of its name. The parts of any other fields are the other keys, in
        order, as an image's size is its height and width.
        """
        own = {each.name: getattr(self, each.name) for each in dataclasses.fields(cast(Any, self))}
        others = (value for name, value in own.items() if name not in self.keys)
        parts = [part for each in others for part in (each if type(each) is tuple else [each])]
        missing = [name for name in self.keys if name not in own]
        if len(parts) != len(missing):
            return None
        values = own | dict(zip(missing, parts, strict=True))
        return {name: values[name] for name in self.keys}

    def problems(self, target: Target) -> list[Problem]:
        """Return the reasons why no family could build it for this target, each with its key."""
        return []

    # Correctness.

    def case(self, seed: int) -> Case:
        """Draw inputs, and compute the right outputs for them. Runs in a worker."""
        raise NotImplementedError

    def try_case(self) -> None:
        """Raise if `case` does, and return nothing, so that no arrays leave the worker."""
        self.case(0)

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        """Return the (absolute, relative) error that a correct kernel may have in this output."""
        raise NotImplementedError

    @property
    def accuracy(self) -> Accuracy | None:
        """The limit on its error, if its kernels may compute in narrower types than it does."""
        return None

    def sample_case(self, number: int) -> Case:
        """Return one of the cases that `accuracy` counts. Runs in a worker."""
        raise NotImplementedError

    @property
    def checking_bytes(self) -> int:
        """The host memory that a check needs: two copies of each array, and one in float64."""
        return sum(2 * each.nbytes + 8 * each.size for each in self.arguments)

    # Timing.

    @property
    def flops(self) -> int:
        """The count of floating-point operations, or 0.

        It gives GFLOP/s and the default time limit.
        """
        return 0

    @property
    def has_constant_b(self) -> bool:
        """Whether its second input is a weight, which may be packed once.

        A large model reads it from memory on each run.
        """
        return False

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        """Return the vendor's implementation on the device's buffers, if any. Runs in a worker."""
        return None

    def why_no_baseline(self, target: Target, is_remote: bool) -> str:
        """Return the message for a run that found no baseline, or "" if none is expected."""
        return ""

    # Exports and bundles.

    def alignment_bytes(self, target: Target) -> int:
        """Return the alignment that its kernels assume of their arrays. The default is TVM's."""
        return ALIGNMENT_BYTES

    def is_packed_as_source(self, target: Target) -> bool:
        """Return whether all its families give CUDA source, which a host can build without TVM."""
        return False

    def usage(self) -> str:
        """Return a line of Python that calls its export, with {kernel} in the export's place."""
        inputs, bind = [each.name for each in self.inputs], ""
        if self.has_constant_b:
            weight = inputs.pop(1)
            bind = f".bind({weight}={weight})"
        outputs = ", ".join(each.name for each in self.outputs)
        return f"{outputs} = {{kernel}}{bind}({', '.join(inputs)})"

    def exported_limits(self) -> tuple[Any, ...]:
        """Return the ranges that an export checks its index inputs against."""
        return ()

    def unchecked_caveat(self) -> str:
        """Return what may have changed since tuning, for an export that can't be checked again."""
        return ""

    # Measurement on another machine.

    draws_own_cases: ClassVar[bool] = True
    """Whether `case` works on any machine. If not, its cases are stored here and sent there."""

    def store_cases(self, folder: Path) -> None:
        """Write the cases that another machine will need. Runs in a worker."""
        raise NotImplementedError

    @property
    def case_files(self) -> tuple[str, ...]:
        """The names of the files that `store_cases` writes."""
        return CASE_FILES

    def baseline_files(self) -> list[Path]:
        """Return the files that its baseline reads. Runs in a worker."""
        return []

    def as_sent(self) -> Self:
        """Return the workload to send to another machine, less what only this one can use."""
        return self

    def as_received(self, cases: Path, baseline_files: Path) -> Self:
        """Return the workload with its paths set to where the receiving machine holds its files."""
        return self
