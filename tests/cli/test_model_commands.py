"""Whole models through the real command, and their exports in a new process."""

import re
import shutil
import signal

import numpy as np
import pytest

from tests.support import onnx_models
from tests.support.commands import ROOT

ENCODER = "workload: {op: graph, onnx: encoder.onnx, sample: tokens.npz}\ntarget: cpu\n"
NEW_PROCESS = """
import numpy as np, onnxruntime, pytest, fusetune
from concurrent.futures import ThreadPoolExecutor
from tests.support.onnx_models import tokens
model, session = fusetune.load("out"), onnxruntime.InferenceSession("encoder.onnx")
with ThreadPoolExecutor(3) as pool:
    for seed, (y,) in enumerate(pool.map(lambda seed: model(**tokens(seed)), range(9))):
        np.testing.assert_allclose(y, session.run(None, tokens(seed))[0], atol=1e-4)
with pytest.raises(ValueError, match="ids"):
    model(**tokens(0) | {"ids": np.full((1, 12), 10**9)})
assert "libtvm_compiler" not in open("/proc/self/maps").read()
open("out/weights.bin", "r+b").write(b"damage")
with pytest.raises(ValueError, match="weights.bin is missing or damaged"):
    fusetune.load("out")
"""


@pytest.fixture
def encoder(project):
    onnx_models.write_encoder(project.folder / "encoder.onnx")
    np.savez(project.folder / "tokens.npz", **onnx_models.tokens(0))
    project.write(ENCODER)
    return project


def copy_example(project, name):
    for file in ROOT.glob(f"examples/{name}.*"):
        shutil.copy(file, project.folder)


@pytest.mark.slow
def test_an_onnx_model_is_interrupted_resumed_explained_and_exported(encoder):
    encoder.write(ENCODER + "search: {trials: 9}\nspace: {fuse.*: true}")
    process = encoder.start("run", "spec.yaml")
    encoder.wait_for_trials(2)
    process.send_signal(signal.SIGINT)
    assert "can be exported: tune export" in encoder.finish(process, 130)[1]
    (summary,) = encoder.json("run", "spec.yaml")
    trials = encoder.results()
    assert summary["trials"] == len(trials) <= 9
    assert not trials.duplicated(["workload", "program"]).any()
    assert (summary["baseline"]["library"], summary["baseline"]["error"]) == ("onnxruntime", None)
    assert {each["against"] for each in summary["rivals"]} == {
        "no combining",
        "TVM's default passes",
    }
    assert summary["decisions"][0]["knob"] == "combine.layer.N.self"
    assert all(each["speedup"] > 0 for each in summary["decisions"] + summary["rivals"])
    calls = {each["kernel"]: each["calls"] for each in summary["kernels"]}
    assert calls["matmul+divide+add+softmax 2×12×12×8"] == 2
    assert encoder.json("best", "--workload", "graph")[0]["best"] == summary["best"]
    encoder.tune("report")
    page = (encoder.folder / "report.html").read_text()
    assert all(each in page for each in ("combine.layer.N.self", "divide+add+softmax", "model.c"))
    assert "A block that runs 2 times" in page
    encoder.tune("export", "spec.yaml", "--out", "out")
    encoder.python(NEW_PROCESS)


@pytest.mark.slow
def test_the_two_matmuls_example_reuses_a_tuned_product(project):
    copy_example(project, "two_matmuls")
    out, _ = project.tune("run", "two_matmuls.yaml", "--target", "cpu", "--trials", "6")
    assert "combine.x" in out and "no combining" in out and "× matmul" in out
    before = project.results()
    project.write("workload: {op: gemm, m: 1, n: 128, k: 64}\ntarget: cpu\nsearch: {trials: 1}")
    (report,) = project.json("check", "spec.yaml")
    assert report["workload"] in set(before.workload)
    project.tune("export", "spec.yaml", "--out", "out")  # with no run of its own


@pytest.mark.slow
def test_a_cnns_kernels_are_searched_and_blamed_if_it_loses(project):
    onnx_models.write_cnn(project.folder / "cnn.onnx")
    workload = "workload: {op: graph, onnx: cnn.onnx, inputs: {x: [2, 3, 48, 48]}, unbound: first}"
    slow = "{kernel.x.conv2d: {tile_0: 1, tile_1: 1, tile_2: 1, tile_3: 1, producers: inline}}"
    # On a busy machine, any kernel with a second thread may wait for it, and so take the blame.
    target = "target: {kind: cpu, threads: 1}"
    project.write(f"{workload}\n{target}\nsearch: {{trials: 6}}\nspace: {slow}")
    out, _ = project.tune("run", "spec.yaml")
    assert "failed: none" in out and "× onnxruntime" in out
    assert "tir conv2d" in " ".join(project.results().workload)
    assert "onnxruntime wins" in out.splitlines()[1] and "of it is in conv2d" in out


def test_an_interrupt_before_the_first_trial_says_that_there_is_no_model(encoder):
    process = encoder.start("run", "spec.yaml")
    assert process.stderr.readline().startswith("importing")
    process.send_signal(signal.SIGINT)
    assert "no model to export" in encoder.finish(process, 130)[1]


def test_a_model_with_nothing_to_decide_is_tuned(project):
    signature, body = "(float[2, 8] x) => (float[2, 8] y)", "y = Softmax(x)"
    onnx_models.write(project.folder / "one.onnx", signature, body, {})
    project.write("workload: {op: graph, onnx: one.onnx}\ntarget: cpu\nsearch: {time_budget: 1s}")
    (summary,) = project.json("run", "spec.yaml")
    assert summary["best"]["confirmed"] and summary["decisions"] == []


def test_a_bad_model_exits_2_and_writes_nothing(encoder):
    (encoder.folder / "encoder.onnx").write_bytes(b"version https://git-lfs")
    _, err = encoder.tune("run", "spec.yaml", status=2)
    assert err.splitlines()[1].startswith("spec.yaml:1: ") and "Git LFS" in err
    assert not (encoder.folder / "results").exists()


def test_a_float16_model_builds_for_tensor_cores_with_no_gpu(encoder):
    encoder.write(ENCODER.replace("}", ", dtype: float16}"))
    words = ("--target", "cuda", "--arch", "sm_80", "--emit", "built")
    (report,) = encoder.json("check", "spec.yaml", *words)
    assert {config["family"] for config in report["products"].values()} == {"mma", "flash"}
    sources = [*encoder.folder.glob("built/kernels/gemm_*.cu")]
    fused = (encoder.folder / "built/model.relax.py").read_text()
    assert re.search(r"def fused_2x12x12x8_matmul\w+softmax", fused)
    assert all(f"kernels/{each.stem}" in fused for each in sources)
    assert sources and all("mma.sync" in each.read_text() for each in sources)


@pytest.mark.slow
def test_top_k_and_a_scatter_build_for_a_gpu(project):
    body = """two = Constant<value = int64[1] {2}>()  best, places = TopK(x, two)
    y = ScatterElements<axis = 1>(x, places, best)"""
    onnx_models.write(project.folder / "one.onnx", "(float[3, 8] x) => (float[3, 8] y)", body)
    project.write("workload: {op: graph, onnx: one.onnx}")
    (report,) = project.json("check", "spec.yaml", "--target", "cuda", "--arch", "sm_80")
    assert report["kernels"][0]["name"].startswith("x.topk")
