"""A GEMM's random inputs, its reference result in numpy, and its tolerance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fusetune.arrays import EPSILON, Array, widen
from fusetune.operators.gemm import quantising
from fusetune.workloads import epilogues
from fusetune.workloads.cases import draw_factors, sum_error
from fusetune.workloads.graph.nodes import BYTES

if TYPE_CHECKING:
    from fusetune.operators.gemm.workload import Gemm

# GELU's tanh form is within 5e-4 of its erf form, and the GPU's tanh adds 2.5e-4 of |x|.
_TANH_GELU_ERROR = 2e-3
_SMALLEST_FLOAT16 = 2.0**-24


def random_inputs(gemm: Gemm, seed: int) -> list[Array]:
    """Draw inputs that expose a wrong kernel.

    No float is near zero, so every missing term shows. B is scaled so that sums are near 1, where
    gelu is nonlinear.
    """
    rng = np.random.default_rng(seed)
    inputs = []
    for argument in gemm.inputs:
        if not (gemm.is_plain or gemm.widens_b):
            inputs.append(quantising.random_input(gemm, argument, rng))
        elif gemm.dtype == "int8":
            inputs.append(rng.integers(-128, 128, argument.shape, np.dtype(argument.dtype)))
        else:
            inputs.append(
                draw_factors(rng, argument, 1 / math.sqrt(gemm.k) if argument.name == "b" else 1)
            )
    return inputs


def compute(gemm: Gemm, inputs: Sequence[Array], dtype: str) -> Array:
    """Compute the GEMM and its epilogue in numpy, in `dtype` throughout."""
    a, b = factors(gemm, *inputs[:2])
    a, b = quantising.factors(gemm, a, b, groups_of(gemm, inputs), dtype)
    return finish(gemm, a @ b, inputs)


def groups_of(gemm: Gemm, inputs: Sequence[Array]) -> Sequence[Array]:
    """Return the inputs that hold the scales of b's groups, and any zero points."""
    return inputs[2 : 2 + len(gemm.group_inputs)]


def finish(gemm: Gemm, product: Array, inputs: Sequence[Array]) -> Array:
    """Apply the epilogue in place. An 8-bit result is brought within its range, and not rounded."""
    named = zip(gemm.inputs, inputs, strict=True)
    operands = {
        x.name: widen(each, product.dtype.name) for x, each in named if x.name in gemm.epilogue
    }
    c = epilogues.apply(gemm.epilogue, product, operands, gemm.scale)
    return c.clip(*BYTES[gemm.out_dtype], out=c) if gemm.out_dtype in BYTES else c


def factors(gemm: Gemm, a: Array, b: Array) -> tuple[Array, Array]:
    """Return views of A as m × k and of B as k × n, whichever way they are stored."""
    a = a.swapaxes(-1, -2) if gemm.a_transposed else a
    return a, b.swapaxes(-1, -2) if gemm.b_transposed else b


def tolerance(gemm: Gemm, tensor_cores: bool, rounds_early: bool = False) -> tuple[float, float]:
    """Return the (absolute, relative) error allowed on `random_inputs`. Integers must be exact.

    `rounds_early` is for cuBLASLt, which rounds to the output's type before an epilogue or the sum
    of a split K, and whose GELU is the tanh form.
    """
    if gemm.out_dtype == "int32":
        return 0.0, 0.0
    epsilon = EPSILON[gemm.out_dtype]
    gelu_error = _TANH_GELU_ERROR if {"gelu", "gelu_tanh"} & set(gemm.epilogue) else 0
    error = sum_error(gemm.k, tensor_cores) + (4 * epsilon + gelu_error if rounds_early else 0)
    if "scale" not in gemm.epilogue:
        return error, epsilon
    # Errors shrink with a small scale, unless a later step brings in larger numbers of its own.
    later = set(gemm.epilogue[gemm.epilogue.index("scale") + 1 :])
    size = abs(gemm.scale) if later <= {"gate", "relu"} else max(1, abs(gemm.scale))
    return error * size + (_SMALLEST_FLOAT16 if gemm.out_dtype == "float16" else 0), epsilon
