"""The workload of a whole model."""

from __future__ import annotations

import importlib.util
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from fusetune.arrays import Argument, Array
from fusetune.devices.cpu import Cpu
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.target import CpuTarget, Target
from fusetune.sizes import symbols_of
from fusetune.workloads.accuracy import Accuracy
from fusetune.workloads.cases import read_case, read_case_file, scaled_tolerance
from fusetune.workloads.onnx_baseline import onnxruntime_baseline
from fusetune.workloads.workload import CASE_FILES, Case, Workload

QUANTISED = "quantised"  # the fourth word in the name of a model whose own file is
_NAMES_SHOWN = 8
_BASELINE_ERROR = 0.1  # onnxruntime's optimiser adds roundings of its own to a quantised model


def sample_file(number: int) -> str:
    return f"sample-{number}.npz"


@dataclass(frozen=True)
class IndexLimit:
    """The range of values that an input may hold, because they index a table."""

    name: str
    least: int
    most: int

    def complaint(self, array: Array) -> str | None:
        """Return an error message if the array holds a value out of range, or else None."""
        if self.least <= array.min() and array.max() <= self.most:
            return None
        value = array.min() if array.min() < self.least else array.max()
        return f"{self.name} holds {value}, and must be from {self.least} to {self.most}."


@dataclass(frozen=True)
class Model(Workload):
    """A whole model as a workload. Its weights' values are no part of its identity.

    With a limit on its error they are, and so are its samples, since stored errors depend on both.
    """

    op: ClassVar[str] = "graph"
    function: ClassVar[str] = "model"
    draws_own_cases: ClassVar[bool] = False  # its cases are computed once, when it is imported

    slug: str
    digest: str  # a hash of its operators and shapes
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    tolerance: float
    limits: tuple[IndexLimit, ...]
    stored_cases: str  # a folder of inputs and expected outputs
    onnx: str  # a file for onnxruntime, or empty
    allowed: Accuracy | None = None
    is_quantised: bool = False  # by its own file, so that its error is the distance from that file
    # If its sizes vary, `inputs` and `outputs` are at `point`, and these are at any size.
    ranged: tuple[Argument, ...] = ()
    point: tuple[tuple[str, int], ...] = ()

    @property
    def signature(self) -> tuple[Argument, ...]:
        """The inputs and outputs that its library takes."""
        return self.ranged or self.arguments

    @cached_property
    def name(self) -> str:
        kind = [QUANTISED] if self.is_quantised else []
        shown = symbols_of(self.ranged[:3][: len(self.inputs)])
        hidden = [f"{k}={v}" for k, v in self.point if k not in (each.name for each in shown)]
        return " ".join(
            ["graph", self.slug, self.digest, *kind, *map(str, self.inputs[:3]), *hidden]
        )

    def case(self, seed: int) -> Case:
        return read_case(self.stored_cases, seed, len(self.inputs))

    @property
    def accuracy(self) -> Accuracy | None:
        return self.allowed

    def sample_case(self, number: int) -> Case:
        return read_case_file(Path(self.stored_cases, sample_file(number)), len(self.inputs))

    @property
    def case_files(self) -> tuple[str, ...]:
        return (*CASE_FILES, *map(sample_file, range(self.allowed.samples if self.allowed else 0)))

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        if self.is_quantised and self.allowed:  # only the baseline is judged element by element
            limit = max(self.allowed.max_error, _BASELINE_ERROR)
            return limit * float(np.linalg.norm(expected[np.abs(expected) < 1e30])), limit
        return scaled_tolerance(self.tolerance, output, expected)

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        can_run = self.onnx and isinstance(device, Cpu) and importlib.util.find_spec("onnxruntime")
        if can_run and isinstance(target, CpuTarget):
            inputs = {each.name: buffers[each.name] for each in self.inputs}
            outputs = [buffers[each.name] for each in self.outputs]
            return onnxruntime_baseline(self.onnx, target.threads, inputs, outputs)
        return None

    def usage(self) -> str:
        names = [each.name for each in self.inputs]
        shown = ", ".join(names if len(names) <= _NAMES_SHOWN else [*names[:_NAMES_SHOWN], "…"])
        return f"outputs = {{kernel}}(**inputs), with {shown}"

    def alignment_bytes(self, target: Target) -> int:
        return super().alignment_bytes(target) if target.kind == "cuda" else 1

    def exported_limits(self) -> tuple[IndexLimit, ...]:
        return self.limits

    def unchecked_caveat(self) -> str:
        return "That was with the weights of that time: if they have changed, test it."

    def store_cases(self, folder: Path) -> None:
        for name in self.case_files:
            shutil.copyfile(Path(self.stored_cases, name), folder / name)

    def baseline_files(self) -> list[Path]:
        """Return the ONNX file and the files of its external weights."""
        if not self.onnx:
            return []
        import onnx

        tensors = onnx.load(self.onnx, load_external_data=False).graph.initializer
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        external = sorted({entry.value for entry in entries if entry.key == "location"})
        return [Path(self.onnx), *map(Path(self.onnx).with_name, external)]

    def as_received(self, cases: Path, baseline_files: Path) -> Self:
        onnx = str(baseline_files / Path(self.onnx).name) if self.onnx else ""
        return replace(self, stored_cases=str(cases), onnx=onnx)
