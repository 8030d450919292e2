"""Hold an exported ONNX file to its module's own outputs. Runs in a worker, without torch."""

from __future__ import annotations

import pickle
from pathlib import Path

import numpy as np

from fusetune.arrays import Array
from fusetune.errors import InputError
from fusetune.passes.importing import Imported
from fusetune.passes.references import find_reference


def require_agreement(model: Path, stored_cases: Path, tolerance: float) -> None:
    """Raise unless the reference that checks every trial gives the module's outputs."""
    cases = pickle.loads(stored_cases.read_bytes())
    reference, _ = find_reference(Imported(model.stem, None, {}, {}, onnx=model), cases[0][0])
    for inputs, expected in cases:
        try:
            pairs = zip(expected.items(), reference.run(inputs), strict=True)
            faults = [_fault(name, np.asarray(got), own, tolerance) for (name, own), got in pairs]
        except Exception as error:
            faults = [f"it fails in {reference.name} ({' '.join(str(error).split())[-300:]})"]
        if fault := next(filter(None, faults), ""):
            shapes = ", ".join(f"{name} {[*each.shape]}" for name, each in inputs.items())
            raise InputError(
                f"PyTorch's ONNX export differs from the module: on {shapes}, {fault}. "
                "The module may be random, or take another path at these sizes."
            )


def _fault(name: str, got: Array, expected: Array, tolerance: float) -> str:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{name} is {got.dtype}{[*got.shape]}, not {expected.dtype}{[*expected.shape]}"
    agrees = got == expected
    if "float" in expected.dtype.name:
        got, expected = got.astype("float64"), expected.astype("float64")
        usual = expected[np.abs(expected) < 1e30]  # without a mask's huge values
        scale = np.sqrt(np.mean(usual**2)) if usual.size else 0
        agrees = np.isclose(got, expected, tolerance, tolerance * scale, equal_nan=True)
    wrong = agrees.size - np.count_nonzero(agrees)
    return f"{wrong} of the {agrees.size} values of {name} differ" if wrong else ""
