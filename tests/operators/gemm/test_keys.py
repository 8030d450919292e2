"""The epilogue's steps and a transposed A: in specs, names, baselines, models and exports."""

import json
import random
from dataclasses import asdict, replace

import numpy as np
import pytest
from ruamel.yaml import YAML

import fusetune as ft
from fusetune.devices.cuda.driver import find_gpu
from fusetune.errors import InputError
from fusetune.operators.gemm.fused import FusedGemm
from fusetune.operators.gemm.workload import Gemm
from fusetune.runners import harness
from fusetune.runners.protocol import Setup
from fusetune.spec.document import read_document
from fusetune.spec.plan import read_plan
from fusetune.workloads.graph.kernels import digest_of
from tests.operators.gemm.draws import any_gemm
from tests.support.graphs import Sketch


def test_a_name_or_a_bundle_gives_the_workload_back():
    rng = random.Random(0)
    for _ in range(300):
        gemm = any_gemm(rng, 3, 5, 7)
        assert Gemm.from_name(gemm.name) == Gemm.from_json(asdict(gemm)) == gemm
    gemm = Gemm(3, 5, 7, a_transposed=True, epilogue=("scale", "gelu_tanh"), scale=1e-5)
    assert gemm.name == "gemm m=3 n=5 k=7 float32->float32 a_transposed scale(1e-05)+gelu_tanh"


@pytest.mark.parametrize(
    "keys",
    [
        "dtype: uint8, epilogue: [row_scale, scale, column_scale], scale: 0.5, out_dtype: int8",
        "dtype: int8, out_dtype: float32",
        "compute_dtype: bfloat16",
        "compute_dtype: int8, epilogue: column_scale",
        "b_dtype: int4, compute_dtype: int8, group_size: 64, b_zero_points: true",
    ],
)
def test_a_narrow_form_comes_back_from_its_name_and_its_keys(keys):
    def read(workload):
        spec = read_document({"workload": {"op": "gemm", **workload}, "target": "cpu"})
        return read_plan(spec, needs_device=False).jobs[0].setup.workload

    gemm = read(YAML(typ="safe").load(f"{{m: 3, n: 5, k: 70, {keys}}}"))
    assert Gemm.from_name(gemm.name) == Gemm.from_json(asdict(gemm)) == gemm
    assert read(json.loads(json.dumps(gemm.to_spec()))) == gemm


def test_a_kernel_keeps_the_digest_that_stored_probes_know_it_by():
    gemm = Gemm(8, 8, 8, epilogue=("bias", "gelu"))
    assert digest_of(FusedGemm.plain(gemm)) == "83f9533d5379a130"
    assert digest_of(FusedGemm.plain(replace(gemm, a_transposed=True))) != "83f9533d5379a130"


def planned(folder, *keys):
    lines = ("op: gemm", "m: 8", "n: 8", "k: 8", *keys)
    (folder / "s.yaml").write_text("target: cpu\nworkload:\n" + "".join(f"  {x}\n" for x in lines))
    (job,) = read_plan(folder / "s.yaml", needs_device=False).jobs
    return job.setup.workload


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["epilogue: scale"], ":7: .*needs a number"),
        (["epilogue: bias", "scale: 2"], ":8: .*no step uses it"),
        *(
            (["epilogue: scale", f"scale: {value}"], ":8: .*either sign")
            for value in ("0", ".nan", "1e30", "true", "[2]")
        ),
        (["dtype: int8", "epilogue: [residual, gate]"], ":8: .*Remove gate"),
        (["dtype: bfloat16", "compute_dtype: int8"], ":8: .*Use dtype: float32"),
        (["epilogue: column_scale"], ":7: .*for 8-bit inputs"),
        (["dtype: half", "out_dtype: half", "epilogue: scale", "scale: 1e5"], ":10: .*overflows"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, *keys)


def test_a_scale_of_one_is_no_step(tmp_path):
    assert planned(tmp_path, "epilogue: scale+relu", "scale: 1") == Gemm(
        8, 8, 8, epilogue=("relu",)
    )


def baseline(gemm):
    harness.prepare(Setup(gemm, find_gpu(), "warm"))
    description = harness.use("load", None)
    harness.use("check", None)
    return description["epilogue"]


HALF = Gemm(9, 14, 20, 2, "float16", "float16", a_transposed=True, scale=-0.3)
BYTES = replace(HALF, dtype="int8", out_dtype="int32", scale=1.0)
PARTLY = "fused, and partly in a second kernel"


@pytest.mark.parametrize(
    ("gemm", "steps", "way"),
    [
        (HALF, "scale bias residual gelu_tanh", "fused"),
        (HALF, "residual scale relu", "fused"),
        (HALF, "bias scale silu gate residual", PARTLY),
        (BYTES, "residual bias", PARTLY),
    ],
)
@pytest.mark.slow
def test_cublaslt_fuses_what_it_can_and_is_right(on_stand_in, gemm, steps, way):
    assert on_stand_in(baseline, replace(gemm, epilogue=tuple(steps.split()))) == way


def gated_layer(dtype):
    s = Sketch(dtype=dtype)
    x, gate, residual = s.input("x", 24, 40), s.input("gate", 40, 16), s.input("residual", 40, 16)
    y = s.add(s.matmul(s.permute(x), s.weight("w", 24, 16)), s.weight("bias", 16))
    return s.gives(s.add(residual, s.multiply(s.silu(s.multiply(y, s.constant(0.5))), gate)))


@pytest.mark.slow
def test_a_model_fuses_a_transpose_a_gate_and_a_residual(gpu_project):
    gated_layer("float32").write(gpu_project.folder, "space: {'fuse.*': true}", target="cuda")
    (summary,) = gpu_project.json("run", "spec.yaml", "--trials", "1")
    assert summary["best"]["confirmed"]
    assert not summary["failures"]
    (kernel,) = summary["kernels"]
    assert "a_transposed" in str(kernel)


@pytest.mark.slow
def test_an_export_takes_the_residual_and_the_gate(project):
    keys = "a_transposed: true, b_constant: true, epilogue: [scale, gate, residual], scale: 1e-1"
    project.write(f"workload: {{op: gemm, m: 9, n: 20, k: 33, {keys}}}\ntarget: cpu")
    (summary,) = project.json("run", "spec.yaml", "--trials", "1")
    assert (summary["baseline"]["library"], summary["baseline"]["error"]) == ("numpy", None)
    project.tune("export", "spec.yaml", "--out", "out")
    rng = np.random.default_rng(0)
    a, b, residual, gate = (rng.random(s, "f4") for s in ((33, 9), (33, 20), (9, 20), (9, 20)))
    c = ft.load(project.folder / "out").bind(b=b)(a, residual, gate)
    np.testing.assert_allclose(c, 0.1 * a.T @ b * gate + residual, rtol=1e-5)


@pytest.mark.slow
def test_a_quantised_gemm_is_tuned_beside_numpy_found_and_exported(project):
    keys = "compute_dtype: int8, epilogue: [column_scale, bias]"
    project.write(f"workload: {{op: gemm, m: 9, n: 20, k: 33, {keys}}}\ntarget: cpu")
    (summary,) = project.json("run", "spec.yaml", "--trials", "1")
    assert (summary["baseline"]["library"], summary["baseline"]["error"]) == ("numpy", None)
    assert ft.best(project.folder / "results", m=9, n=20, k=33, epilogue="column_scale+bias").exact
    with pytest.raises(InputError, match="No float32 GEMM"):
        ft.best(project.folder / "results", m=9, n=20, k=33, dtype="float32")
    project.tune("export", "spec.yaml", "--out", "out")
    (a, b, scales, bias), (expected,) = Gemm.from_name(summary["workload"]).case(3)
    c = ft.load(project.folder / "out").bind(b=b)(a, scales, bias)
    np.testing.assert_allclose(c, expected, atol=1e-5)
