"""The cases and the tolerances that several workloads share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fusetune.arrays import EPSILON, Argument, Array, narrow
from fusetune.devices.interface import Tolerance
from fusetune.workloads.workload import CASE_FILES, Case

_MASKED = 1e30  # an output beyond this stands for infinity, and is not typical
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def read_case(folder: str, seed: int, input_count: int) -> Case:
    """Load a stored case from `folder`. Every seed above 0 gives the second case."""
    return read_case_file(Path(folder, CASE_FILES[min(seed, len(CASE_FILES) - 1)]), input_count)


def read_case_file(file: Path, input_count: int) -> Case:
    with np.load(file) as stored:
        arrays = [*stored.values()]
    return arrays[:input_count], arrays[input_count:]


def usual_tolerance(arguments: Sequence[Argument]) -> float:
    """Return the default relative tolerance: that of the least precise type among the arguments."""
    return max(_TOLERANCES.get(each.dtype, 0.0) for each in arguments)


def scaled_tolerance(relative: float, output: Argument, expected: Array) -> Tolerance:
    """Return an (absolute, relative) tolerance that is scaled to the expected output.

    An element near zero is allowed the error of a typical one. Integers must be exact.
    """
    if "float" not in output.dtype:
        return 0.0, 0.0
    return relative * typical(expected), relative


def typical(values: Array) -> float:
    """Return the root mean square of the values, counting masked ones as zero."""
    ordinary = np.where(np.abs(values) < _MASKED, values, 0)
    return math.sqrt(np.square(ordinary, dtype=np.float64).sum() / max(ordinary.size, 1))


def draw_factors(rng: np.random.Generator, argument: Argument, scale: float = 1) -> Array:
    """Draw floats of either sign with none near zero, so that a sum's every missing term shows."""
    values = rng.random(argument.shape, np.float32)
    values -= 0.5
    values += np.copysign(np.float32(0.5), values)
    values *= scale
    return narrow(values, argument.dtype)


def sum_error(length: int, tensor_cores: bool) -> float:
    """Return the absolute error allowed in a float32 sum of `length` terms that comes to about 1.

    Rounding errors add up as a random walk. Tensor cores truncate, so theirs grow linearly.
    """
    roundings = 16 + 4 * math.sqrt(length) + (length / 4 if tensor_cores else 0)
    return roundings * EPSILON["float32"]
