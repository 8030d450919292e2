"""The workload of a TIR function that has no schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from fusetune.arrays import Argument, Array
from fusetune.devices.interface import Tolerance
from fusetune.devices.target import Target
from fusetune.workloads.cases import read_case, scaled_tolerance, usual_tolerance
from fusetune.workloads.workload import CASE_FILES, Case, Workload

VARYING = 4099
"""Stands for the length of a loop that is known only at run time. It is a prime, and longer than
any tile, so such a loop is either left whole or taken one step at a time."""


@dataclass(frozen=True)
class Nest:
    """The loops of a function's main block, which is its largest reduction or else its last block.

    Loops of one step are left out. One whose length varies counts as `VARYING`.
    """

    spatial: tuple[int, ...]
    reduced: tuple[int, ...]
    producer_steps: int
    """The work of the elementwise blocks that it reads."""
    shared_along: tuple[int, ...]
    """The spatial axes that an operand doesn't vary along, though it does along the last."""
    sums_along_memory: bool
    """Whether its innermost reduction walks the last axis of every operand that it varies in."""
    can_split_sum: bool


@dataclass(frozen=True)
class Tir(Workload):
    """A PrimFunc, whose right answers are its own with no schedule.

    `nest` is None if the schedule primitives can't rearrange it, as with a scatter.
    """

    op: ClassVar[str] = "tir"
    function: ClassVar[str] = "kernel"
    draws_own_cases: ClassVar[bool] = False  # its reference needs TVM's compiler

    slug: str
    digest: str
    arguments: tuple[Argument, ...] = field()
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    nest: Nest | None
    source: str = field(repr=False)  # the function, as JSON
    tolerance: float | None = None
    keeps_nan: bool = False  # whether max and min give NaN as numpy's do, which a model needs
    stored_cases: str = ""  # a folder that keeps its cases once they are computed

    @cached_property
    def name(self) -> str:
        return " ".join([self.op, self.slug, self.digest, *map(str, self.arguments)])

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        keys = "arguments", "inputs", "outputs"
        arrays = {key: tuple(map(Argument.from_json, fields[key])) for key in keys}
        given: dict[str, Any] = {**fields, **arrays, "nest": None}  # its kernels are already built
        return cls(**given)

    def case(self, seed: int) -> Case:
        seed = min(seed, len(CASE_FILES) - 1)
        path = Path(self.stored_cases, CASE_FILES[seed])
        if self.stored_cases and path.exists():
            return read_case(self.stored_cases, seed, len(self.inputs))
        from fusetune.operators.tir.reference import draw_case

        inputs, expected = draw_case(self, seed)
        if self.stored_cases:
            np.savez(partial := path.with_stem("partial"), *inputs, *expected)
            partial.replace(path)
        return inputs, expected

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        return scaled_tolerance(self.tolerance or usual_tolerance(self.arguments), output, expected)

    def store_cases(self, folder: Path) -> None:
        for seed, name in enumerate(CASE_FILES):
            inputs, expected = self.case(seed)
            np.savez(folder / name, *inputs, *expected)

    def as_received(self, cases: Path, baseline_files: Path) -> Self:
        return replace(self, stored_cases=str(cases))
