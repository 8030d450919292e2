"""The workload of a user's template."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from fusetune.arrays import Argument, Array, narrow, numpy_dtype, widen
from fusetune.devices.cpu import Cpu, Returning, as_array
from fusetune.devices.interface import Baseline, Buffer, Device, Tolerance
from fusetune.devices.target import CpuTarget, Target
from fusetune.errors import InputError, with_origin
from fusetune.workloads import shipping
from fusetune.workloads.cases import read_case, scaled_tolerance, usual_tolerance
from fusetune.workloads.workload import CASE_FILES, Case, Workload


@dataclass(frozen=True)
class Custom(Workload):
    """A user's template as a workload. An argument that it updates is both input and output."""

    op: ClassVar[str] = "custom"
    function: ClassVar[str] = "kernel"
    draws_own_cases: ClassVar[bool] = False  # its reference is the user's Python

    slug: str
    arguments: tuple[Argument, ...] = field()
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    tolerance: float | None
    version: int  # changes with the user's code
    code: bytes = field(repr=False)  # its Functions, pickled
    stored_cases: str = ""  # a folder of inputs and expected outputs, used in place of `code`

    @cached_property
    def name(self) -> str:
        return " ".join([self.slug, *map(str, self.arguments)])

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        keys = "arguments", "inputs", "outputs"
        arrays = {key: tuple(map(Argument.from_json, fields[key])) for key in keys}
        return cls(**{**fields, **arrays, "code": b""})

    def case(self, seed: int) -> Case:
        if self.stored_cases:
            return read_case(self.stored_cases, seed, len(self.inputs))
        functions, rng = shipping.unpack(self.code), np.random.default_rng(seed)
        if functions.inputs:
            given = _call_for_arrays("inputs", functions.inputs, [rng], self.inputs)
        else:
            given = [_random(each, rng) for each in self.inputs]
        inputs = [
            np.array(narrow(array, each.dtype), order="C")
            for array, each in zip(given, self.inputs, strict=True)
        ]
        wide = [
            np.array(widen(array, "float64") if "float" in each.dtype else array)
            for array, each in zip(inputs, self.inputs, strict=True)
        ]
        expected = _call_for_arrays("reference", functions.reference, wide, self.outputs)
        for array, each in zip(expected, self.outputs, strict=True):
            if "float" in each.dtype and not _fits(array, each.dtype):
                raise InputError(
                    f"On random inputs, the reference's {each.name} holds NaN or is too large for "
                    f"{each.dtype}. Give the template `inputs` that suit it."
                )
        return inputs, [
            np.array(array, "float64" if "float" in each.dtype else "int64", order="C")
            for array, each in zip(expected, self.outputs, strict=True)
        ]

    def allowed_error(
        self, output: Argument, expected: Array, target: Target, is_baseline: bool
    ) -> Tolerance:
        usual = usual_tolerance(self.arguments)
        return scaled_tolerance(
            usual if self.tolerance is None else self.tolerance, output, expected
        )

    def baseline(
        self, target: Target, device: Device, buffers: Mapping[str, Buffer]
    ) -> Baseline | None:
        function = shipping.unpack(self.code).baseline if self.code else None
        if function and isinstance(target, CpuTarget) and isinstance(device, Cpu):
            return _user_baseline(self, function, target.threads, buffers)
        return None

    def store_cases(self, folder: Path) -> None:
        for seed, name in enumerate(CASE_FILES):
            inputs, expected = self.case(seed)
            np.savez(folder / name, *inputs, *expected)

    def as_sent(self) -> Self:
        """Drop the user's code, so that a server needs none of the packages that it imports."""
        return replace(self, code=b"")

    def as_received(self, cases: Path, baseline_files: Path) -> Self:
        return replace(self, stored_cases=str(cases))


def _user_baseline(
    workload: Custom, function: Callable[..., Any], threads: int, buffers: Mapping[str, Buffer]
) -> Baseline:
    """Return the user's own function as the baseline, limited to the target's threads."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    inputs = [as_array(buffers[e.name]).view(numpy_dtype(e.dtype)) for e in workload.inputs]
    call = Returning(partial(function, *inputs), [buffers[each.name] for each in workload.outputs])
    name = getattr(function, "__name__", "")
    return Baseline({"library": name if name.isidentifier() else "baseline"}, call)


def _fits(array: Array, dtype: str) -> bool:
    """Return whether every value is within the range of `dtype`, and none is NaN.

    Infinity is allowed, as in a mask. A kernel must then give it exactly.
    """
    largest = float(np.finfo("float32" if dtype == "bfloat16" else dtype).max)
    return bool(((np.abs(array) <= largest) | np.isinf(array)).all())


def _random(argument: Argument, rng: np.random.Generator) -> Array:
    """Draw a random input. Refuse an integer type that may hold indices."""
    if "float" in argument.dtype:
        return np.asarray(rng.standard_normal(argument.shape))
    if argument.dtype not in ("int8", "uint8"):
        raise InputError(
            f"{argument.name} is {argument.dtype} and may hold indices, so random values won't do. "
            "Give the template `inputs`."
        )
    return np.asarray(rng.integers(256, size=argument.shape)).astype(numpy_dtype(argument.dtype))


def _call_for_arrays(
    role: str, function: Callable[..., Any], given: Sequence[Any], wanted: Sequence[Argument]
) -> list[Array]:
    """Call one of the user's functions, and check its arrays against the `wanted` arguments."""
    try:
        result = function(*given)
        arrays = [*map(np.asarray, result if isinstance(result, tuple | list) else [result])]
    except Exception as error:
        raise InputError(f"The template's {role} raised {with_origin(error)}") from None
    if [a.shape for a in arrays] != [each.shape for each in wanted] or any(
        array.dtype.kind in "OUSc" for array in arrays
    ):
        got = ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
        needed = ", ".join(f"{each.name} {each.shape}" for each in wanted)
        raise InputError(f"The template's {role} must return {needed}, and it returned {got}.")
    return [a.astype("float32") if a.dtype.name == "bfloat16" else a for a in arrays]
