"""Models in narrow precisions on a GPU: where their conversions go, and that their kernels pass."""

from contextlib import closing
from unittest import mock

import pytest

from fusetune.runners.workers import ForkServer
from fusetune.spec.plan import read_plan
from fusetune.workloads.graph.precisions import precisions_of
from tests.passes.test_narrowing import measured
from tests.support.graphs import Sketch


def transformer_layer():
    s = Sketch()

    def norm(x, name):
        return s.layer_norm(x, s.weight(f"{name}_scale", 32), s.weight(f"{name}_shift", 32))

    def heads(name, order):
        projected = s.add(s.matmul(x, s.weight(name, 32, 32)), s.weight(f"{name}_bias", 32))
        return s.permute(s.reshape(projected, (1, 9, 2, 16)), order)

    x = norm(s.input("x", 1, 9, 32), "first")
    q, k, v = heads("q", (0, 2, 1, 3)), heads("k", (0, 2, 3, 1)), heads("v", (0, 2, 1, 3))
    weights = s.softmax(s.matmul(s.multiply(q, s.constant(0.25)), k), -1)
    mixed = s.reshape(s.permute(s.matmul(weights, v), (0, 2, 1, 3)), (1, 9, 32))
    return s.gives(s.add(s.matmul(mixed, s.weight("out", 32, 32)), x))


def job_of(folder, fork_server, **options):
    spec = transformer_layer().write(folder, workload="max_error: 1", target="cuda")
    return read_plan(spec, fork_server=fork_server, **options).jobs[0]


def narrowest(job, *wanted):
    """Everything combined, and each group in the first of these precisions that it has."""
    outline = job.decisions.outline
    config = job.space.default | {b.knob: b.spell(b.offered[-1]) for b in outline.branches}
    for knob in precisions_of(config):
        config[knob] = next(each for each in wanted if each in outline.groups.choices[knob])
    return config


def kernels(job, config):
    steps = job.decisions.program(config).steps
    return [f"{step.kernel.op} {step.kernel.arguments[-1].dtype}" for step in steps]


def test_a_conversion_takes_no_kernel_unless_it_finds_a_scale(tmp_path, fork_server):
    job = job_of(tmp_path, fork_server, needs_device=False, arch="sm_90")
    halves, by_row = narrowest(job, "float16"), ["rows float32", "rows int8"]
    expected = ["rows float16", "gemm float16", "attention float16", "gemm float32"]
    assert kernels(job, halves) == expected
    assert kernels(job, narrowest(job, "int8", "bfloat16")) == [
        *("rows float32", *by_row, "gemm bfloat16"),
        *("attention bfloat16", *by_row, "gemm float32"),
    ]
    apart = halves | dict.fromkeys(job.decisions.clusters, False)
    assert "attention float16" not in kernels(job, apart)


def error_in_int8(folder):
    """Runs on the stand-in, which looks for each cubin's source in the working folder."""
    with mock.patch("tempfile.tempdir", str(folder)), closing(ForkServer()) as fork_server:
        job = job_of(folder, fork_server)
        return measured(job, fork_server, [narrowest(job, "int8", "bfloat16")])[0]


@pytest.mark.slow
def test_each_kernel_passes_its_check_and_the_whole_stays_close(tmp_path, on_stand_in):
    assert 1e-3 < on_stand_in(error_in_int8, tmp_path, folder=tmp_path) < 0.04
