"""The CUDA path through a stand-in driver, and on a real GPU where there is one."""

import shutil

import pytest

from fusetune.cuda.driver import find_gpu
from tests.support.commands import ROOT

NEW_PROCESS = """
import numpy as np, fusetune
from fusetune.export import tensors
kernel = fusetune.load("out")
a, b = np.random.rand(32, 64).astype("f2"), np.random.rand(64, 48).astype("f2")
c = kernel(a, b)
np.testing.assert_allclose(c, a.astype(float) @ b, rtol=1e-5)
on_gpu = tensors.gpu_empty(a.shape, "float16")
tensors.upload(a, on_gpu)
result, again = kernel.bind(b=b)(on_gpu), np.empty_like(c)
assert result.__dlpack_device__() == (2, 0)
tensors.download(result, again)
assert np.array_equal(c, again)
assert "libtvm_compiler" not in open("/proc/self/maps").read()
assert "nvrtc" not in open("/proc/self/maps").read()
"""
SPEC = "workload: {op: gemm, m: 32, n: 48, k: 64}\ntarget: auto\nsearch: {trials: 4}"


def test_auto_tunes_on_the_gpu_survives_a_poisoned_context_and_exports(gpu_project):
    gpu_project.write(SPEC + "\nspace: {family: wgmma}")
    (gpu_project.folder / "poison-the-next-launch").touch()
    (summary,) = gpu_project.json("run", "spec.yaml")
    assert summary["workload"].endswith("float16->float32")
    assert (summary["device"], summary["timing"]) == ("cuda Stand-in (not a GPU) sm_90", "cold")
    assert list(gpu_project.results().status) == ["run_error", "ok", "ok", "ok"]
    assert (summary["baseline"]["library"], summary["baseline"]["error"]) == ("cuBLAS", None)
    gpu_project.tune("export", "spec.yaml", "--out", "out")
    gpu_project.python(NEW_PROCESS)
    refusal = "import fusetune\ntry: fusetune.load('out')\nexcept ValueError as e: print(e)"
    assert "sm_90 NVIDIA GPU, and this one is sm_80" in gpu_project.python(
        refusal, STAND_IN_CAPABILITY="80"
    )


@pytest.mark.parametrize(
    ("workload", "rest"),
    [
        (
            "dtype: int8, b_transposed: true",
            "space: {stages: 1, swizzle: false, raster: 1, split_k: 1, i_factors: [1, 1, 2, 1, 1], "
            "j_factors: [3, 1, 1, 1, 1], shared_scope: shared.dyn}\nrunner: {cache: warm}",
        ),
        (
            "batch: 2, dtype: bfloat16, out_dtype: bfloat16, epilogue: [bias, gelu]",
            "space: {family: wgmma, split_k: 2, cluster: [2, 1]}",
        ),
        ("dtype: float32, epilogue: [silu]", "space: {split_k: 2}"),
    ],
)
def test_each_kind_of_library_runs_in_tvms_runtime_beside_cublas(gpu_project, workload, rest):
    gpu_project.write(SPEC.replace("k: 64", f"k: 128, {workload}") + f"\n{rest}")
    (summary,) = gpu_project.json("run", "spec.yaml", "--trials", "1")
    assert (summary["failures"], summary["baseline"]["error"]) == ({}, None)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"STAND_IN_INIT_ERROR": "803"}, "driver doesn't answer"),
        ({"STAND_IN_VERSION": "12040"}, "supports CUDA 12.4"),
        ({"STAND_IN_CAPABILITY": "70"}, "needs sm_75"),
    ],
)
def test_an_unusable_gpu_never_means_the_cpu(gpu_project, environment, message):
    gpu_project.write(SPEC)
    assert message in gpu_project.tune("run", "spec.yaml", status=2, **environment)[1]


def test_a_gpu_host_without_the_extra_is_told_what_to_install(gpu_project):
    gpu_project.write(SPEC)
    linker = shutil.which("cc")
    code = "import sys; sys.modules['nvidia'] = None; from fusetune.cli import main; main()"
    process = gpu_project.start(
        "run", "spec.yaml", program=("-c", code), PATH="", CC=linker, CUDA_HOME="absent"
    )
    assert "uv sync --extra cuda" in gpu_project.finish(process, 2)[1]


def test_check_builds_a_cubin_with_no_gpu_and_no_nvcc(project):
    tools = project.folder / "bin"
    tools.mkdir()
    for name in ("cc", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    project.write(
        (ROOT / "gemm.yaml")
        .read_text()
        .replace("target: auto", "target: {kind: cuda, arch: sm_90a}")
    )
    (report,) = project.json("check", "spec.yaml", "--emit", "emitted", PATH=str(tools))
    assert report["family"] == "wgmma"
    assert "wgmma.mma_async" in (project.folder / "emitted/kernel.cu").read_text()
    cubin = (project.folder / "emitted/kernel.cubin").read_bytes()
    assert cubin.startswith(b"\x7fELF")
    assert cubin in (project.folder / "emitted/kernel.so").read_bytes()


@pytest.mark.skipif(find_gpu() is None, reason="needs an NVIDIA GPU")
def test_on_a_real_gpu(project):
    project.write(SPEC)
    (summary,) = project.json("run", "spec.yaml", "--trials", "16")
    assert set(summary["failures"]) <= {"local_memory"}
    project.tune("export", "spec.yaml", "--out", "out")
    project.python(NEW_PROCESS)
