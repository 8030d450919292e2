"""Models in narrow precisions: each kernel passes its own check, and the whole stays close."""

import os
import random

import numpy as np
import pytest

from fusetune.results.goal import metrics_of
from fusetune.spec.plan import read_plan
from fusetune.workloads.accuracy import WORST, Accuracy, relative_error
from fusetune.workloads.graph.precisions import precisions_of
from tests.passes.test_convolutions import job_of, random_network
from tests.support.graphs import Sketch, random_configs, random_sketch

EVERY = "precision: [bfloat16, int8, int8_weights, int4_weights, int4], max_error: 1"
FIRST, END = map(int, os.environ.get("NARROW_SEEDS", "0 2").split())
SEEDS = [pytest.param(n, marks=pytest.mark.slow if n > FIRST else ()) for n in range(FIRST, END)]


def measured(job, fork_server, configs):
    with job.runner(fork_server) as runner:
        candidates = [build.result() for build in [*map(runner.build, configs)]]
        rows = [*map(runner.measure, candidates)]
    assert not [(row.config, row.error) for row in rows if not row.ok]
    return [metrics_of(row)["error"] for row in rows]


def everywhere(job, precision):
    return {**job.space.default, **dict.fromkeys(precisions_of(job.space.default), precision)}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_pass_in_random_precisions(seed, tmp_path, fork_server):
    job = random_sketch(seed).job(tmp_path, fork_server, workload=EVERY)
    configs = random_configs(job, seed, 2)[2:]
    for config, error in zip(configs, measured(job, fork_server, configs), strict=True):
        assert error < (0.9 if "int4" in str(precisions_of(config)) else 0.15)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_pass_in_random_precisions(seed, tmp_path, fork_server):
    net, rng = random_network(seed), random.Random(seed)
    job = job_of(tmp_path, fork_server, net.input, net.body, net.weights, ", max_error: 1")
    mixed = {**job.space.default, **precisions_of(job.space.draw(rng))}
    mixed["layout.activations"] = rng.choice(["channels_last", "as_written"])
    assert max(measured(job, fork_server, [everywhere(job, "int8"), mixed])) < 0.15


def with_outliers():
    """A few input channels are 200 times the others, and matter no more."""
    s, sizes = Sketch(), np.where(np.arange(64) % 16, 1, 200)
    x = s.multiply(s.input("x", 24, 64), s.constant(sizes))
    return s.gives(s.matmul(x, s.multiply(s.weight("w", 64, 40), s.constant(1 / sizes[:, None]))))


def test_each_precision_has_its_own_error_in_spite_of_outliers(tmp_path, fork_server):
    job = with_outliers().job(tmp_path, fork_server, workload=EVERY)
    ranges = {"float32": (0, 0), "bfloat16": (1e-3, 4e-3), "int8": (3e-3, 0.015)}
    errors = measured(job, fork_server, [everywhere(job, each) for each in ranges])
    assert all(low <= e <= high for e, (low, high) in zip(errors, ranges.values(), strict=True))


def test_a_residual_network_stays_in_int8_between_its_convolutions(tmp_path, fork_server):
    body = "r0 = Conv(x, stem)  v0 = Relu(r0)\n" + "".join(
        f"a{n} = Conv<pads = [1, 1, 1, 1]>(v{n}, w{n}, b{n})  r{n + 1} = Add(a{n}, v{n})"
        f"  v{n + 1} = Relu(r{n + 1})\n"
        for n in range(2)
    )
    weights = {"stem": (16, 3, 1, 1), "head": (4, 16, 1, 1), "b0": (16,), "b1": (16,)}
    weights |= dict.fromkeys(("w0", "w1"), (16, 16, 3, 3))
    body += "y = Conv(v2, head)"
    job = job_of(tmp_path, fork_server, (1, 3, 9, 9), body, weights, ", max_error: 1")
    config = everywhere(job, "int8")
    steps = job.decisions.program(config).steps
    assert [step.kernel.op for step in steps] == ["rows", *["conv2d"] * 4]
    assert [step.kernel.arguments[-1].dtype for step in steps] == [*["uint8"] * 4, "float32"]
    assert 0 < measured(job, fork_server, [config])[0] < 0.04


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_a_loose_limit_hides_no_wrong_kernel(precision, tmp_path, fork_server):
    s = Sketch()
    sketch = s.gives(s.gelu(s.matmul(s.input("x", 8, 128), s.weight("w", 128, 64))))
    job = sketch.job(tmp_path, fork_server, workload=EVERY)
    with job.runner(fork_server) as runner:
        candidate = runner.build(everywhere(job, precision)).result()
        file = candidate.outcome.path.with_name("weights.bin")
        weights = np.fromfile(file, "uint8")
        weights[1001] ^= 0x80  # one of the 8,192 packed weights
        file.unlink()
        weights.tofile(file)
        row = runner.measure(candidate)
    assert row.status == "wrong" and "in the kernel for w.gelu" in row.error


def test_a_spec_with_no_limit_has_no_such_decision_and_another_name(tmp_path, fork_server):
    sketch = with_outliers()
    plain, loose, tight = (
        read_plan(sketch.write(tmp_path, workload=keys), fork_server=fork_server).jobs[0]
        for keys in ("", EVERY, "precision: BF16, max_error: 0.1%")
    )
    assert not precisions_of(plain.space.default)
    assert plain.identity.workload != loose.identity.workload == tight.identity.workload
    assert tight.space.knobs[-1].choices == ("float32", "bfloat16")
    assert tight.setup.workload.accuracy.max_error == 0.001


def test_a_stored_narrow_row_is_never_taken_for_a_float32_one(tmp_path, fork_server):
    loose, exact = (
        read_plan(with_outliers().write(tmp_path, workload=keys), fork_server=fork_server).jobs[0]
        for keys in (EVERY, "precision: float32, max_error: 1")
    )
    assert exact.space.adopt(loose.space.default) in exact.space
    assert exact.space.adopt(everywhere(loose, "int8")) not in exact.space


def test_the_error_is_relative_and_leaves_out_what_is_masked():
    expected = np.array([3, 4, -np.inf, -3e38])
    assert relative_error(np.array([3, 4.5, -np.inf, -3e38]), expected) == pytest.approx(0.1)
    assert relative_error(np.array([3, np.nan, -np.inf, -3e38]), expected) == WORST
    assert relative_error(np.array([3, 4, 0, -3e38]), expected) == WORST
    assert relative_error(np.zeros(2), np.zeros(2)) == 0
    assert relative_error(np.array([3, 4.5, -1e9]), np.array([3, 4, -1e9])) == pytest.approx(0.1)
    assert relative_error(np.array([990, 991, 992, 999]), np.array([990, 991, 992, 998])) == 0.25


def test_a_third_of_the_samples_is_held_out():
    splits = [Accuracy.over(count, 0.1, False) for count in (1, 2, 3, 9)]
    assert [(each.tuning, each.held_out) for each in splits] == [(1, 0), (1, 1), (2, 1), (6, 3)]
    assert splits[2].metrics([[1, 0], [2, 0], [0, 3]]) == {
        "error": 2,
        "held_out_error": 3,
        "max_error": 0.1,
        "worst_output": 1,
    }
