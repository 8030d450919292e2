import numpy as np
import pytest

from fusetune.arrays import mismatch
from fusetune.operators.gemm import reference
from fusetune.operators.gemm.workload import Gemm
from fusetune.runners.timing import summarise, take_turns


@pytest.mark.parametrize("k", [1, 64, 4096, 32768])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_tolerance_passes_the_worst_summing_order_and_catches_one_lost_term(dtype, k):
    gemm = Gemm(8, 8, k, dtype=dtype)
    a, b = reference.random_inputs(gemm, 0)
    expected = reference.compute(gemm, [a, b], "float64")
    terms = a.astype(np.float32)[:, :, None] * b.astype(np.float32)
    c = np.cumsum(terms, axis=1)[:, -1]
    assert mismatch(c, expected, *reference.tolerance(gemm, False)) is None
    c[7, 7] -= terms[7, -1, 7]
    for tensor_cores in (False, True):
        message = mismatch(c, expected, *reference.tolerance(gemm, tensor_cores))
        assert message.startswith("1 of 64 outputs are wrong: c[7, 7]")


def test_the_reference_is_the_textbook_one():
    inputs = [np.array([[1.0, 2.0]]), np.array([[1.0, -1.0], [0.5, 0.0]]), np.array([0.0, 0.5])]
    gemm = Gemm(1, 2, 2, b_transposed=True, epilogue=("bias", "gelu"))
    np.testing.assert_allclose(
        reference.compute(gemm, inputs, "float64"), [[-0.158655, 0.841345]], 1e-5
    )


def test_the_reference_applies_the_steps_in_order():
    a, b, residual, gate = [[1.0], [2.0]], [[1.0], [0.5]], [[-3.0]], [[4.0]]
    steps = ("scale", "gate", "residual", "gelu_tanh")
    gemm = Gemm(1, 1, 2, a_transposed=True, epilogue=steps, scale=0.5)
    c = reference.compute(gemm, [*map(np.array, (a, b, residual, gate))], "float64")
    np.testing.assert_allclose(c, [[0.841192]], 1e-6)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_tolerance_follows_the_scale(scale):
    gemm = Gemm(8, 8, 64, epilogue=("scale",), scale=scale)
    inputs, tolerance = reference.random_inputs(gemm, 0), reference.tolerance(gemm, True)
    expected, c = (reference.compute(gemm, inputs, dtype) for dtype in ("float64", "float32"))
    assert mismatch(c, expected, *tolerance) is None
    assert mismatch(c * 1.001, expected, *tolerance)


def test_drift_does_not_decide_between_close_kernels():
    # The machine slows by half in the middle of the middle round, after the slower kernel's turn.
    times = np.array([[1.0, 1.02]] * 5 + [[1.5, 1.02]] + [[1.5, 1.53]] * 5)
    assert np.median(times[:, 0]) > np.median(times[:, 1])
    faster, slower = summarise(times)
    assert slower.time_ms / faster.time_ms == pytest.approx(1.02)


def test_kernels_take_turns_there_and_back():
    order = []
    times = take_turns([lambda n=n: order.append(n) or n for n in (1, 2, 3)], 60, 1)
    assert order[:7] == [1, 2, 3, 3, 2, 1, 1]
    assert (times == [1, 2, 3]).all()
