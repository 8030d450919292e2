"""Random inputs, the float64 answer, and how far from it a correct kernel may be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fusetune.workload import Array, Gemm, numpy_dtype

_CHUNK = 1 << 16  # elements compared at a time, so that the temporaries stay in cache


def random_inputs(gemm: Gemm, seed: int) -> list[Array]:
    """No float is near zero, so every missing term shows. Sums are near 1, where gelu bends."""
    rng = np.random.default_rng(seed)
    inputs = []
    for argument in gemm.inputs:
        dtype = numpy_dtype(argument.dtype)
        if gemm.dtype == "int8":
            inputs.append(rng.integers(-128, 128, argument.shape, dtype))
            continue
        values = rng.random(argument.shape, np.float32)
        values -= 0.5
        values += np.copysign(np.float32(0.5), values)
        if argument.name == "b":
            values *= 1 / math.sqrt(gemm.k)
        inputs.append(values.astype(dtype, copy=False))
    return inputs


def compute(gemm: Gemm, inputs: Sequence[Array], dtype: str, out: Array | None = None) -> Array:
    """The workload in numpy, in `dtype` throughout."""
    a, b, *bias = (each.astype(dtype, copy=False) for each in inputs)
    c = np.matmul(a, b.swapaxes(-1, -2) if gemm.b_transposed else b, out=out)
    for name in gemm.epilogue:
        if name == "bias":
            c += bias[0]
        elif name == "relu":
            np.maximum(c, 0, out=c)
        else:
            from scipy import special

            c *= special.ndtr(c) if name == "gelu" else special.expit(c)
    return c


def tolerance(gemm: Gemm, tensor_cores: bool) -> tuple[float, float]:
    """(absolute, relative) bounds for `random_inputs`. Integers must be exact."""
    if gemm.dtype == "int8":
        return 0.0, 0.0
    # Rounding errors add up as a random walk. Tensor cores truncate, so theirs add up in a line.
    roundings = 16 + 4 * math.sqrt(gemm.k) + tensor_cores * gemm.k / 4
    absolute = roundings * float(np.finfo(np.float32).eps)
    return absolute, float(ml_dtypes.finfo(numpy_dtype(gemm.out_dtype)).eps)


def mismatch(actual: Array, expected: Array, absolute: float, relative: float) -> str | None:
    """What is wrong with `actual`, or None."""
    flat, wanted = actual.reshape(-1), expected.reshape(-1)
    count, first = 0, 0
    for start in range(0, flat.size, _CHUNK):
        got, right = flat[start : start + _CHUNK], wanted[start : start + _CHUNK]
        if got.dtype.kind == "i":
            close = got == right.astype(np.int64).astype(got.dtype)  # int32 sums wrap round
        else:
            with np.errstate(invalid="ignore"):
                close = np.abs(got.astype(np.float64) - right) <= absolute + relative * np.abs(
                    right
                )
        if not close.all():
            first = first if count else start + int(np.argmin(close))
            count += close.size - int(close.sum())
    if not count:
        return None
    place = ", ".join(map(str, np.unravel_index(first, actual.shape)))
    return (
        f"{count} of {flat.size} outputs are wrong: "
        f"c[{place}] is {float(flat[first]):.7g}, not {wanted[first]:.7g}"
    )


def checking_bytes(gemm: Gemm) -> int:
    """Host memory at the peak: two copies of each array, one in float64, and a packed B."""
    arrays = (*gemm.inputs, gemm.output)
    return sum(2 * each.nbytes + 8 * each.size for each in arrays) + 4 * gemm.inputs[1].size
