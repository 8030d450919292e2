"""The narrow forms of a GEMM: their rules, and their exact arithmetic in numpy.

    dtype          b_dtype     compute_dtype  group_size  the product
    int8 or uint8  -           -              -           int32 sums, then a float32 epilogue
    float32        -           bfloat16       -           of a and b, both rounded to bfloat16
    float32        bfloat16    -              -           of a and b, in float32
    float32        int8        int8           -           of b and `by_row(a)`
    float32        int8, int4  -              16, 32, ... of a and (b - b_zero) * b_scale
    float32        int8, int4  int8           16, 32, ... of those weights and `by_group(a)`

An int4 b is given as int8 values from -8 to 7, and is packed two to a byte.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusetune.arrays import EPSILON, Argument, Array, narrow, round_up, widen
from fusetune.devices.interface import Tolerance
from fusetune.devices.target import Target
from fusetune.errors import Problem
from fusetune.sizes import bounds
from fusetune.workloads.cases import draw_factors, sum_error, typical
from fusetune.workloads.graph.nodes import BYTES

if TYPE_CHECKING:
    from fusetune.operators.gemm.workload import Gemm

OUT_DTYPES = ("int32", "float32", "float16", "bfloat16", *BYTES)  # of 8-bit inputs
WEIGHT_RANGES = {"int8": (-128, 127), "int4": (-8, 7)}
SCALE_STEPS = ("row_scale", "column_scale")
GROUP_STEP, USUAL_GROUP = 16, 32
LONGEST_SUM = 65_536  # of 8-bit products, which then can't overflow an int32
TINY = np.float32(1e-30)  # the least range that is quantised, so that its inverse is finite
_BYTE_SPREAD = 40  # the typical size of an 8-bit output in a check


def by_row(a: Array) -> Array:
    """Round each row of float32 values to 256 even steps, which span the row and include zero.

    A kernel must do these same float32 operations. A row that holds NaN or infinity gives NaN.
    """
    least, most = np.minimum(a.min(-1, keepdims=True), 0), np.maximum(a.max(-1, keepdims=True), 0)
    with np.errstate(all="ignore"):
        span = np.maximum(most - least, TINY)
        inverse, step = np.float32(255) / span, span / np.float32(255)
        zero = np.rint(-least * inverse)
        return (np.minimum(np.rint(a * inverse) + zero, 255) - zero) * step.astype(np.float64)


def by_group(a: Array, size: int) -> Array:
    """Round each run of `size` values along a row to the steps from -127 to 127 that span it."""
    length = a.shape[-1]
    padded = np.pad(a, [*[(0, 0)] * (a.ndim - 1), (0, round_up(length, size) - length)])
    groups = padded.reshape(*a.shape[:-1], -1, size)
    with np.errstate(all="ignore"):
        span = np.maximum(np.abs(groups).max(-1, keepdims=True), TINY)
        inverse, step = np.float32(127) / span, span / np.float32(127)
        rounded = np.rint(groups * inverse) * step.astype(np.float64)
    return rounded.reshape(padded.shape)[..., :length]


def factors(gemm: Gemm, a: Array, b: Array, groups: Sequence[Array], dtype: str) -> list[Array]:
    """Return the numbers that a kernel multiplies, from a as m × k and b as k × n."""
    return [a_factor(gemm, a, dtype), b_factor(gemm, b, groups, dtype)]


def a_factor(gemm: Gemm, a: Array, dtype: str) -> Array:
    if gemm.compute_dtype == "bfloat16":
        a = _as_bfloat16(a)
    elif gemm.compute_dtype:
        a = by_group(a, gemm.group_size) if gemm.group_size else by_row(a)
    return widen(a, dtype)


def b_factor(gemm: Gemm, b: Array, groups: Sequence[Array], dtype: str) -> Array:
    b = widen(_as_bfloat16(b) if gemm.compute_dtype == "bfloat16" else b, dtype)
    if groups:
        scale, *zero = (each.repeat(gemm.group_size, axis=0)[: gemm.k] for each in groups)
        b = (b - zero[0] if zero else b) * scale
    return b


def _as_bfloat16(x: Array) -> Array:
    return np.where(np.isnan(x), x, widen(narrow(x, "bfloat16"), "float32"))


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields for a spec's keys about narrow types, some of which imply others."""
    compute = "" if values["compute_dtype"] in (None, "float32") else values["compute_dtype"]
    compute = "" if compute == values["dtype"] else compute
    b_dtype = values["b_dtype"] or ("int8" if compute == "int8" else "")
    b_dtype = "" if b_dtype == "int8" and values["dtype"] in BYTES else b_dtype
    is_grouped = b_dtype in WEIGHT_RANGES and (b_dtype, compute, values["b_zero_points"]) != (
        "int8",
        "int8",
        False,
    )
    return {
        "compute_dtype": compute,
        "b_dtype": b_dtype,
        "group_size": values["group_size"] or (USUAL_GROUP if is_grouped else 0),
        "b_constant": values["b_constant"] or bool(b_dtype),
    }


def problems(gemm: Gemm, target: Target | None) -> list[Problem]:
    found = []
    mixed = "compute_dtype" if gemm.compute_dtype else "b_dtype" if gemm.b_dtype else ""
    if mixed and gemm.dtype != "float32":
        found.append(Problem(mixed, f"{mixed} is for a float32 a. Use dtype: float32."))
    if gemm.widens_b and (gemm.compute_dtype or gemm.group_size or gemm.b_zero_points):
        message = "b_dtype: bfloat16 is multiplied in float32, with no groups."
        return [Problem("b_dtype", f"{message} Remove the other keys for narrow types.")]
    if mixed and target and target.kind != "cpu":
        found.append(Problem(mixed, f"{mixed} is for the CPU. Use dtype, or target: cpu."))
    elif not gemm.is_plain and target and target.kind == "opencl" and gemm.dtype in BYTES:
        found.append(Problem("dtype", "OpenCL multiplies only int8 by int8, and gives int32."))
    if gemm.b_dtype and gemm.compute_dtype == "bfloat16":
        message = f"{gemm.b_dtype} weights are multiplied in float32 or int8, not in bfloat16."
        found.append(Problem("compute_dtype", message))
    if gemm.b_dtype and gemm.batch != 1:
        found.append(Problem("batch", "b_dtype takes no batch. Multiply m by it."))
    for key in ("group_size", "b_zero_points"):
        if getattr(gemm, key) and not gemm.b_dtype:
            found.append(
                Problem(key, f"{key} is for quantised weights. Add b_dtype: int4 or int8.")
            )
    if gemm.group_size % GROUP_STEP:
        found.append(Problem("group_size", f"group_size must be a multiple of {GROUP_STEP}."))
    is_integer = gemm.dtype in BYTES or gemm.compute_dtype == "int8"
    if is_integer and not gemm.is_plain and (gemm.group_size or bounds(gemm.k)[1]) > LONGEST_SUM:
        message = f"a sum of over {LONGEST_SUM} 8-bit products may overflow. Make k smaller."
        found.append(Problem("k", message))
    is_scaled = {*SCALE_STEPS, "scale"} & {*gemm.epilogue}
    if gemm.dtype in BYTES and gemm.out_dtype == "float16" and target and not is_scaled:
        message = "sums of 8-bit products overflow float16. Add column_scale to epilogue."
        found.append(Problem("out_dtype", message))
    if not (gemm.b_dtype or gemm.dtype in BYTES):
        for step in (step for step in gemm.epilogue if step in SCALE_STEPS):
            found.append(Problem("epilogue", f"{step} is for 8-bit inputs. Use gate or scale."))
    return found


def random_input(gemm: Gemm, argument: Argument, rng: np.random.Generator) -> Array:
    """Draw one input. The scales bring the sums to about 1, or to the range of an 8-bit output."""
    ranges = {**BYTES, "int32": BYTES["int8"]}
    b_range = WEIGHT_RANGES[gemm.b_dtype or "int8"]
    if argument.dtype in ranges:
        least, most = b_range if argument.name == "b" else ranges[argument.dtype]
        return rng.integers(least, most + 1, argument.shape, np.dtype(argument.dtype))
    if argument.name == "b_zero":
        return rng.integers(-2, 3, argument.shape).astype(np.float32)
    a_size = {"int8": 74, "uint8": 147}.get(gemm.dtype, 1)
    sum_size = math.sqrt(gemm.k) * a_size * (1 if argument.name == "b" else -0.58 * b_range[0])
    wanted = _BYTE_SPREAD if gemm.out_dtype in BYTES else 1
    scales = (
        name
        for name in ("b", "b_scale", *SCALE_STEPS)
        for each in gemm.inputs
        if each.name == name and each.dtype != "int8"
    )
    if argument.name == next(scales, None):
        return draw_factors(rng, argument, wanted / sum_size)
    return draw_factors(rng, argument, wanted if argument.name in ("bias", "residual") else 1)


def tolerance(gemm: Gemm, expected: Array) -> Tolerance:
    """Return the error allowed on `random_input`. An 8-bit output is expected before rounding."""
    error = 4 * sum_error(gemm.k, tensor_cores=False) * typical(expected)
    if gemm.out_dtype in BYTES:
        return 0.5 + max(error, 1e-3), 0
    return error + 2.0**-24, 4 * EPSILON[gemm.out_dtype]
