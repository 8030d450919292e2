"""The tiled GEMM and users' schedules on a real OpenCL device: PoCL in CI."""

import random
from dataclasses import replace

import numpy as np
import pytest

import fusetune as ft
from fusetune.operators.gemm.tiled.space import TILED
from fusetune.operators.gemm.workload import Gemm
from fusetune.runners.protocol import Setup
from fusetune.spaces.union import family_space
from fusetune.tuning.job import Job
from tests.support import templates
from tests.support.gpus import opencl_or_skip
from tests.support.jobs import LIMITS
from tests.support.servers import Servers


@pytest.mark.parametrize(
    "gemm",
    [
        Gemm(37, 48, 29, batch=2, epilogue=("bias", "gelu")),
        Gemm(1, 35, 70, dtype="float16", out_dtype="float16", epilogue=("silu", "bias")),
        Gemm(21, 3, 9, dtype="bfloat16", out_dtype="bfloat16", b_transposed=True),
        Gemm(17, 19, 33, dtype="int8", out_dtype="int32", epilogue=("bias", "relu")),
        Gemm(
            23,
            18,
            37,
            2,
            a_transposed=True,
            epilogue=("gate", "scale", "gelu_tanh", "residual"),
            scale=-2.5,
        ),
    ],
    ids=lambda gemm: gemm.name,
)
def test_a_random_config_passes_in_every_type(fork_server, gemm):
    target, rng = opencl_or_skip(), random.Random(gemm.m)
    space, _ = family_space([TILED], gemm, target, {"depth": [1, 4]})
    config = next(filter(space.valid, iter(lambda: space.draw(rng), None)))
    with Job(Setup(gemm, target, "warm"), (TILED,), space, LIMITS).runner(fork_server) as runner:
        assert runner.measure(runner.build(config).result()).error is None


def test_the_first_guess_is_valid_on_any_device():
    rng, usual = random.Random(0), opencl_or_skip()
    for _ in range(200):
        gemm = Gemm(*(rng.choice([1, 7, 64, 4096]) for _ in range(3)))
        limits = {"max_threads": rng.choice([16, 256, 4096]), "shared_bytes": 32 * 1024}
        space = TILED.space(gemm, replace(usual, is_cpu=rng.random() < 0.5, **limits))
        assert space.default in space


@pytest.mark.slow
def test_a_template_runs_through_a_server_and_is_exported(project, tmp_path):
    device = opencl_or_skip().name
    templates.write_spec(project, "opencl")
    with Servers(tmp_path) as servers:
        runner = f"runner: {{kind: rpc, port: {servers.ours().address.port}}}"
        project.write(templates.SPEC.replace("wrong]", "wrong], width: 32") + runner)
        (summary,) = project.json("run", "spec.yaml")
        project.tune("export", "spec.yaml", "--out", "out")
    assert (summary["device"], summary["failures"]) == (device, {"wrong": 1})
    project.python(templates.CALL)


@pytest.mark.slow
def test_a_schedule_of_two_kernels_and_a_temporary(tmp_path):
    opencl_or_skip()

    def schedule(config):
        import tvm
        from tvm import te

        x = te.placeholder((999,), "float32", name="x")
        t = te.compute(x.shape, lambda i: x[i] + 1, name="t")
        a = te.compute(x.shape, lambda i: t[998 - i] * x[i], name="a")  # sorted before x by TVM
        sch = tvm.s_tir.Schedule(te.create_prim_func([x, a]))
        for block in "ta":
            outer, inner = sch.split(sch.get_loops(block)[0], [None, config["block"]])
            sch.bind(outer, "blockIdx.x")
            sch.bind(inner, "threadIdx.y")
        return sch

    def reference(x):
        return (x + 1)[::-1] * x

    template = ft.Template("two", ft.Space({"block": [32]}), schedule, reference, target="opencl")
    ft.tune(template).export(tmp_path)
    x = np.random.default_rng(0).standard_normal(999, "float32")
    np.testing.assert_allclose(ft.load(tmp_path)(x), reference(x), rtol=1e-6)
