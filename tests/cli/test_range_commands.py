"""A range of sizes, from the spec to the loaded export."""

import json

import numpy as np
import pytest

import fusetune
from fusetune.workloads.onnx_baseline import onnx_session
from tests.support import onnx_models

TARGET = "target: {kind: cpu, threads: 1}\n"


@pytest.mark.slow
def test_a_gemm_takes_every_row_count_with_one_packed_weight(project):
    workload = "{op: gemm, m: {max: 24, typical: 12}, n: 40, k: 32, b_constant: true}"
    project.write(f"workload: {workload}\n{TARGET}search: {{trials: 2}}")
    (summary,) = project.json("run", "spec.yaml")
    sizes = summary["sizes"]
    assert sizes["ranges"] == "m from 1 to 24"
    assert {1, 19, 23, 24} <= {point["m"] for point in sizes["checked"]}
    assert {1, 12, 24} <= {each["sizes"]["m"] for each in sizes["times"] if each["speedup"]}
    assert "gemm m=1 " in " ".join(project.results().workload)

    assert "m=1..24" in project.tune("export", "spec.yaml", "--out", "out")[0]
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((25, 32), np.float32), rng.standard_normal((32, 40), np.float32)
    kernel = fusetune.load(project.folder / "out").bind(b=b)
    for m in range(1, 25):
        np.testing.assert_allclose(kernel(a[:m]), a[:m] @ b, atol=1e-4)
    with pytest.raises(ValueError, match="from 1 to 24"):
        kernel(a)

    project.tune("report", "results", "--out", "report.html")
    assert "How does the speed change with m?" in (project.folder / "report.html").read_text()
    assert "has a range" in project.tune("bundle", "pack", "spec.yaml", status=2)[1]


@pytest.mark.slow
def test_an_encoder_takes_every_batch_and_length_and_holds_its_weights_once(project):
    model = onnx_models.write_encoder(project.folder / "encoder.onnx")
    np.savez(project.folder / "sample.npz", **onnx_models.tokens(0))
    sizes = "{batch: {max: 2}, length: {max: 12, typical: 8}}"
    workload = f"{{op: graph, onnx: encoder.onnx, sample: sample.npz, sizes: {sizes}}}"
    pins = "space: {combine.*: none}"
    project.write(f"workload: {workload}\n{TARGET}search: {{trials: 2}}\n{pins}")
    out, _ = project.tune("run", "spec.yaml")
    assert "batch from 1 to 2, length from 1 to 12" in out and "× onnxruntime in the geo" in out

    project.tune("export", "spec.yaml", "--out", "out")
    kernel, session = fusetune.load(project.folder / "out"), onnx_session(str(model), 1)
    rng = np.random.default_rng(0)
    for shape in np.ndindex(2, 12):
        ids = rng.integers(onnx_models.VOCABULARY, size=np.add(shape, 1))
        inputs = {"ids": ids, "mask": (ids > 9).astype("int64")}
        np.testing.assert_allclose(kernel(**inputs)[0], session.run(None, inputs)[0], atol=1e-4)
    with pytest.raises(ValueError, match="from 1 to 12"):
        kernel(*[np.zeros((1, 13), "int64")] * 2)
    (entry,) = json.loads((project.folder / "out/manifest.json").read_text())["kernels"]
    matrices, vectors = 8, 10  # each of the second takes 256 bytes
    assert entry["model"]["weights"]["shape"][0] < 50 * 64 + (matrices + 1) * 1024 + vectors * 256
