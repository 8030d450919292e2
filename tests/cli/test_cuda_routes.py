"""Each way to a GPU, from the command to an export that a new process calls.

Each route runs on a few architectures, and each architecture on a few routes. With GPU_ROUTES=all,
every route runs on all of them.
"""

import json
import os
from contextlib import closing

import numpy as np
import pytest

import fusetune as ft
from tests.support.commands import ROOT, Project
from tests.support.driver import calls
from tests.support.driver.framework import Array, on, read
from tests.support.servers import Servers
from tests.support.templates import CALL, SPEC, write_spec

GEMM = "workload: {op: gemm, m: 16, n: 32, k: 64}\n"
FAMILIES = {
    75: {"simt"},
    80: {"mma", "mma_schedule", "simt"},
    89: {"mma", "mma_schedule", "simt"},
    90: {"wgmma", "mma", "mma_schedule", "simt"},
    100: {"mma", "mma_schedule", "simt"},
    120: {"mma", "mma_schedule", "simt"},
}


def on_archs(quick, *slow):
    every = FAMILIES if os.environ.get("GPU_ROUTES") == "all" else filter(None, (quick, *slow))
    cases = [pytest.param(n, marks=[pytest.mark.slow] * (n != quick), id=f"sm_{n}") for n in every]
    return pytest.mark.parametrize("arch", cases)


@pytest.fixture
def gpu(tmp_path, stand_in, arch):
    return Project(tmp_path, **stand_in, STAND_IN_CAPABILITY=str(arch))


@pytest.fixture
def laptop(tmp_path):
    """The same folder, on a machine with no GPU."""
    return Project(tmp_path, CUDA_VISIBLE_DEVICES="")


@pytest.fixture
def call(on_stand_in, tmp_path, arch):
    return lambda program: on_stand_in(program, folder=tmp_path, CAPABILITY=arch)


def matmul_is_right():
    a, b = np.random.rand(16, 64).astype("f2"), np.random.rand(64, 32).astype("f2")
    return np.allclose(ft.load("out")(a, b), a.astype(float) @ b, rtol=1e-5)


def exports_with_no_gpu(laptop):
    _, err = laptop.tune("export", "spec.yaml", "--out", "out")
    assert "(not here)" in err
    assert "the same program that passed its check" in err
    return err


@on_archs(90, 75)
@pytest.mark.slow
def test_a_local_run(gpu, laptop, call, arch):
    gpu.write(GEMM)
    (summary,) = gpu.json("run", "spec.yaml", "--trials", str(len(FAMILIES[arch])))
    assert summary["device"] == f"cuda Stand-in (not a GPU) sm_{arch}"
    assert (summary["timing"], summary["failures"]) == ("cold-graph", {})
    assert {each["family"] for each in summary["families"]} == FAMILIES[arch]
    assert (summary["baseline"]["library"], summary["baseline"]["error"]) == ("cuBLASLt", None)
    exports_with_no_gpu(laptop)
    assert call(matmul_is_right)


@on_archs(None, 120)
def test_a_server(gpu, laptop, call, arch, stand_in):
    with closing(Servers(laptop.scratch)) as servers:
        builds = {"STAND_IN_BUILDS": str(laptop.scratch), "STAND_IN_CAPABILITY": str(arch)}
        port = servers.ours(**stand_in, **builds).address.port
        laptop.write(f"{GEMM}runner: {{port: {port}}}")
        (summary,) = laptop.json("run", "spec.yaml", "--trials", "1")
        assert (summary["timing"], summary["failures"]) == ("cold-graph", {})
        assert summary["baseline"]["error"] is None
        assert "not run again" not in laptop.tune("export", "spec.yaml", "--out", "out")[1]
    exports_with_no_gpu(laptop)
    assert call(matmul_is_right)


@on_archs(None, 100)
def test_a_bundle(gpu, laptop, call, arch):
    laptop.write(GEMM)
    count = str(len(FAMILIES[arch]))
    laptop.tune("bundle", "pack", "spec.yaml", "--arch", f"sm_{arch}", "--candidates", count)
    assert "× cuBLASLt" in gpu.finish(gpu.start(program=("spec.pyz",)))[0]
    laptop.tune("bundle", "import", "spec-results")
    trials = laptop.results()
    assert (set(trials.family), set(trials.status)) == (FAMILIES[arch], {"ok"})
    assert set(trials.timing) == {"cold-graph"}
    exports_with_no_gpu(laptop)
    assert call(matmul_is_right)


def template_is_right():
    exec(CALL, {})
    x, y = np.random.randn(2, 1001).astype("float32")
    with on(calls.start() or calls.new_stream()):
        updated, signs = ft.load("out")(Array(x), on_gpu := Array(y))
        assert updated is on_gpu
        assert np.array_equal(read(signs), x > 0)
        return np.allclose(read(updated), y + 3 * x, atol=1e-5)


@on_archs(None, 89)
def test_a_template(gpu, call, arch):
    write_spec(gpu, "cuda")
    gpu.write(SPEC.replace("[none, wrong]", "[none, wrong], width: 96"))
    # As a file that imports PyTorch and asks about the GPU does.
    source = gpu.folder / "kernels/axpy.py"
    source.write_text(f"{source.read_text()}\nassert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0")
    (summary,) = gpu.json("run", "spec.yaml")
    assert (summary["trials"], summary["failures"]) == (2, {"wrong": 1})
    gpu.tune("export", "spec.yaml", "--out", "out")
    assert call(template_is_right)


def model_is_one_graph_and_can_be_captured():
    model, rng = ft.load("out"), np.random.default_rng(0)
    launches = calls.count("launches outside a graph")
    (y,) = model(np.ones((1, 16, 64), "f4"))
    assert np.isfinite(y).all() and y.std() > 0 and (y == y[:, :1]).all()
    first, second = rng.standard_normal((2, 1, 16, 64), "f4")
    (expected,) = model(second)
    with on(stream := calls.start() or calls.new_stream()):
        x, waits = Array(first), calls.count("synchronisations")
        (earlier,) = model(x)
        x.set(second)
        (later,) = model(x)
        assert (calls.count("synchronisations"), calls.count("cuGraphLaunch")) == (waits, 4)
        assert calls.count("cuGraphInstantiateWithFlags") == 2  # one for each stream
        assert np.array_equal(read(later), expected)
        assert not np.array_equal(read(earlier), expected)
        calls.capture(stream)
        (captured,) = model(x)
        graph = calls.end_capture(stream)
        x.set(first)
        calls.cu("GraphLaunch", graph, stream)
        assert np.array_equal(read(captured), read(earlier))
    assert calls.count("launches outside a graph") == launches
    os.environ["STAND_IN_FAIL"] = "cuGraphInstantiateWithFlags 901 1"  # as if a thread spoilt it
    (unreplayed,) = model(x, stream=calls.new_stream())
    return np.array_equal(unreplayed.numpy(), earlier.numpy())


@on_archs(None, 80)
def test_a_model(gpu, laptop, call, arch):
    example = (ROOT / "examples/attention.py").read_text()
    gpu.script("attention.py", example.replace("WIDTH, HEADS = 128, 4", "WIDTH, HEADS = 64, 2"))
    workload = {"op": "graph", "relax": "attention.py:build", "params": "attention.npz"}
    workload |= {"sizes": {"length": 16}, "dtype": "float16"}
    space = {"combine.attention": "all", "fuse.*": True} | ({"family": "mma"} if arch > 75 else {})
    gpu.write(json.dumps({"workload": workload, "space": space, "search": {"trials": 1}}))
    (summary,) = gpu.json("run", "spec.yaml")
    assert (summary["timing"], summary["best"]["confirmed"]) == ("warm-graph", True)
    assert summary["kernels"] and not summary["failures"]
    # Which must not change, or stored models would be orphaned.
    assert set(gpu.results("confirm").family_version) == {1003}
    assert "if they have changed, test it" in exports_with_no_gpu(laptop)
    assert call(model_is_one_graph_and_can_be_captured)
