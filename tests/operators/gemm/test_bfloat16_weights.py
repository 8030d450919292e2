"""Float32 weights that bfloat16 holds exactly are stored in it, and lose nothing."""

import random

import numpy as np
import pytest

import fusetune
from fusetune.arrays import narrow, widen
from fusetune.devices import host
from fusetune.operators.gemm.workload import Gemm
from fusetune.sizes import Symbol
from tests.support import onnx_models, ranges
from tests.support.cases import random_config


@pytest.mark.parametrize("transposed", [False, True])
def test_a_random_config_is_right_at_any_row_count(tmp_path, transposed):
    keys = {"b_transposed": transposed, "b_constant": True, "b_dtype": "bfloat16"}
    gemm, target = (
        Gemm(Symbol("m", 1, 9).size, 37, 53, epilogue=("bias",), **keys),
        host.host_cpu(1),
    )
    config = random_config(random.Random(transposed), ranges.space_at(gemm, target, {"m": 3}))
    library = ranges.built(gemm, target, config, tmp_path)
    assert library.packed_b.dtype == "bfloat16"
    for m in (1, 7):
        ranges.check_at(library, gemm, target, {"m": m})


@pytest.mark.slow
def test_a_model_halves_only_the_weight_in_which_every_value_fits(project):
    rng = np.random.default_rng(0)
    fitting, other = widen(narrow(rng.standard_normal((2, 256, 256)), "bfloat16"), "float32")
    other[-1, -1] = 1 + 2**-20
    signature = "(float[1, 256] x, float[1, 256] z) => (float[1, 256] a, float[1, 256] b)"
    body, weights = "a = MatMul(x, v) b = MatMul(z, w)", {"v": fitting, "w": other}
    onnx_models.write(project.folder / "two.onnx", signature, body, weights)
    project.write("workload: {op: graph, onnx: two.onnx}\ntarget: cpu")
    project.tune("export", "spec.yaml", "--predicted", "--out", "out")
    assert (project.folder / "out/weights.bin").stat().st_size < 1.7 * fitting.nbytes
    last = np.eye(256, dtype="float32")[-1:]
    a, b = fusetune.load(project.folder / "out")(last, last)
    assert np.array_equal(a, fitting[-1:]) and np.array_equal(b, other[-1:])
