"""A model's precisions through the real command. No test depends on which of them is faster."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import fusetune
from tests.support import onnx_models

BODY = "a = MatMul(x, up)  b = Relu(a)  y = MatMul(b, down)"


def inputs(seed):
    return np.random.default_rng(seed).standard_normal((16, 64), np.float32)


@pytest.fixture
def mlp(project):
    weights = {"up": (64, 96), "down": (96, 32)}
    onnx_models.write(project.folder / "mlp.onnx", "(float[16, 64] x) => (y)", BODY, weights)
    for seed in range(3):
        np.savez(project.folder / f"in{seed}.npz", x=inputs(seed))

    def write(keys, more=""):
        workload = f"workload: {{op: graph, onnx: mlp.onnx, {keys}}}"
        project.write(f"{workload}\ntarget: {{kind: cpu, threads: 1}}\n{more}")

    project.describe = write
    return project


@pytest.mark.slow
def test_a_changed_limit_picks_a_new_winner_from_the_old_rows(mlp):
    pins = "search: {trials: 2}\nspace: {precision.*: [bfloat16, int8]}"
    mlp.describe("sample: 'in*.npz', max_error: 0.1", pins)
    about = mlp.json("run", "spec.yaml")[0]["precision"]
    assert (about["tuning_samples"], about["held_out_samples"]) == (2, 1)
    assert 0 < about["held_out_error"] <= 0.1
    trials = mlp.results()
    low, high = sorted(json.loads(each)["error"] for each in trials.metrics)
    assert low < 0.005 < high

    mlp.describe("sample: [in0.npz, in1.npz, in2.npz], max_error: 0.005", pins)
    assert "max_error 0.005" in mlp.tune("export", "spec.yaml", "--out", "out")[0]
    (summary,) = mlp.json("run", "spec.yaml")
    assert {*summary["precision"]["groups"].values()} == {"bfloat16"}
    assert len(mlp.results()) == len(trials)
    assert mlp.json("best", "--workload", "graph")[0]["best"] == summary["best"]

    (expected,) = onnxruntime.InferenceSession(mlp.folder / "mlp.onnx").run(None, {"x": inputs(9)})
    (y,) = fusetune.load(mlp.folder / "out")(x=inputs(9))
    assert 1e-4 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 0.005


@pytest.mark.slow
def test_a_limit_that_nothing_meets_gives_float32_and_says_so(mlp):
    mlp.describe(
        "sample: in0.npz, precision: [float32, int8], max_error: 1e-9", "search: {trials: 2}"
    )
    out, _ = mlp.tune("run", "spec.yaml")
    assert "float32 throughout: nothing narrower met max_error 1e-09" in out


@pytest.mark.slow
def test_held_out_samples_choose_no_scale_and_can_rule_a_mix_out(mlp):
    pins = "search: {trials: 1}\nspace: {precision.*: int8}"
    np.savez(mlp.folder / "copy.npz", x=inputs(0))
    mlp.describe("sample: [in0.npz, copy.npz], max_error: 0.03", pins)
    assert "not confirmed: too few samples" in mlp.tune("run", "spec.yaml")[0]

    # Its large values take up the 8-bit range, and have no effect on the outputs.
    up = onnx.numpy_helper.to_array(onnx.load(mlp.folder / "mlp.onnx").graph.initializer[0])
    unlike = inputs(1) - 30 * np.linalg.lstsq(up.T, np.arange(96) < 40)[0].astype("float32")
    np.savez(mlp.folder / "unlike.npz", x=unlike)
    mlp.describe("sample: [in0.npz, unlike.npz], max_error: 0.015", pins)
    _, err = mlp.tune("run", "spec.yaml", status=1)
    assert "on held-out samples, which is beyond" in err and "Raise workload.max_error" in err
    alone, with_unlike = (json.loads(each)["error"] for each in mlp.results().metrics)
    assert alone == with_unlike


@pytest.mark.parametrize(
    ("keys", "more", "message"),
    [
        ("precision: [int8]", "", "precision needs a limit"),
        ("precision: [int3], max_error: 0.1", "", "can't be 'int3'"),
        ("precision: [float16], max_error: 0.1", "", "cpu has no float16 kernels"),
        ("max_error: 2", "", "such as 0.02 for 2%"),
        ("max_error: 0.1, dtype: bfloat16", "", "Remove one"),
        ("max_error: 0.1", "space: {precision.*: int4}", "use float32 or bfloat16 or int8"),
        ("sample: in0.npz", "space: {precision.*: int8}", "precision and max_error"),
        ("sample: [in0.npz, short.npz]", "", "x is [2, 64] in short.npz"),
        ("sample: [in0.npz, other.npz]", "", "other.npz holds z, and in0.npz holds x"),
        ("sample: zeros.npz, max_error: 0.1", "", "one value throughout"),
        ("dtype: int8", "", "Use precision and max_error"),
        ("sample: [in0.npz, 'none*.npz']", "", "No such file"),
    ],
)
def test_a_bad_spec_gets_its_cause(mlp, keys, more, message):
    np.savez(mlp.folder / "short.npz", x=inputs(0)[:2])
    np.savez(mlp.folder / "other.npz", z=inputs(0))
    np.savez(mlp.folder / "zeros.npz", x=0 * inputs(0))
    mlp.describe(keys, more)
    assert message in mlp.tune("check", "spec.yaml", status=2)[1]
