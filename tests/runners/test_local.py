import os
import signal

import psutil
import pytest

from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.workload import Gemm
from fusetune.runners import builder
from fusetune.runners.protocol import Limits
from tests.support.commands import alive, wait_until
from tests.support.jobs import job_for


def measure(runner, fault, passes=1, yardstick=None):
    candidate = runner.build(
        {"family": "faulty", "fault": fault, "passes": passes, "cosmetic": 1}
    ).result()
    return runner.measure(candidate, yardstick)


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("corner", "wrong", "1 of 480 outputs are wrong: c[23, 19]"),
        ("everywhere", "wrong", "outputs are wrong"),
        ("no_output", "wrong", "480 of 480"),
        ("accumulate", "wrong", "480 of 480"),
        ("overrun", "wrong", "past the end"),
        ("clobber", "wrong", "changes its input a"),
        ("segfault", "crash", "SIGSEGV"),
        ("hang", "timeout", "runner.timeout"),
        ("build_error", "build_error", "planted build error"),
        ("build_segfault", "build_error", "SIGSEGV"),
    ],
)
def test_a_fault_costs_one_trial_and_the_next_is_normal(fork_server, fault, status, message):
    limits = Limits(build_s=60, run_s=1 if fault == "hang" else 30)
    with job_for(limits=limits).runner(fork_server) as runner:
        assert measure(runner, "none").ok
        failed = measure(runner, fault)
        assert (failed.status, failed.time_ms) == (status, None)
        assert message in failed.error
        assert measure(runner, "none").ok


@pytest.mark.slow
def test_a_hung_build_is_killed_with_its_children(fork_server):
    def sleepers():
        return [p for p in alive(psutil.Process().children(recursive=True)) if p.name() == "sleep"]

    with job_for(limits=Limits(build_s=3, run_s=30)).runner(fork_server) as runner:
        build = runner.build({"family": "faulty", "fault": "build_hang", "passes": 1})
        wait_until(sleepers)
        children = sleepers()
        failed = runner.measure(build.result())
        assert failed.status == "build_timeout"
        assert "runner.build_timeout" in failed.error
        wait_until(lambda: not alive(children), 10)


def test_a_worker_killed_from_outside_blames_no_config(fork_server):
    with job_for().runner(fork_server) as runner:
        assert measure(runner, "killed_once").ok
        for starter in psutil.Process().children():
            for worker in starter.children():
                os.kill(worker.pid, signal.SIGKILL)
        assert measure(runner, "none").ok


def test_a_broken_yardstick_is_not_the_candidates_fault(fork_server):
    with job_for().runner(fork_server) as runner:
        broken = runner.build({"family": "faulty", "fault": "segfault", "passes": 1}).result()
        row = measure(runner, "none", yardstick=broken)
        assert row.ok
        assert row.yardstick is None


@pytest.mark.slow
def test_nothing_builds_while_a_cpu_kernel_is_timed(fork_server):
    with job_for(limits=Limits(build_s=3, run_s=30)).runner(fork_server) as runner:
        candidate = runner.build({"family": "faulty", "fault": "none", "passes": 1}).result()
        slow_build = runner.build({"family": "faulty", "fault": "build_hang", "passes": 1})
        assert runner.measure(candidate).ok
        assert slow_build.done()


@pytest.mark.slow
def test_memory_and_files_stay_flat_as_builds_go_on(fork_server, monkeypatch):
    def workers():
        return alive(psutil.Process(fork_server._process.pid).children())

    def libraries():
        return set(fork_server.scratch.glob("*/kernel.so"))

    monkeypatch.setattr(builder, "_BUILDS_PER_WORKER", 5)
    monkeypatch.setattr(builder, "_MAX_BUILDERS", 2)
    fork_server.wait_until_started()
    other_workers, other_libraries = {*workers()}, libraries()  # which earlier tests may have left
    peaks, seen = [], set()
    with job_for().runner(fork_server) as runner:
        for start in range(1, 61, 4):
            builds = [
                runner.build({"family": "faulty", "fault": "none", "passes": n})
                for n in range(start, start + 4)
            ]
            assert all(build.result().program for build in builds)
            seen |= (own := {*workers()} - other_workers)
            peaks.append(sum(each.memory_full_info().uss for each in own) / 1e6)
        assert len(libraries() - other_libraries) <= 8
    assert len(seen) >= 10  # each is replaced, with whatever LLVM has leaked in it
    assert max(peaks[7:]) < max(peaks[:7]) + 30
    assert not alive(seen)


@pytest.mark.parametrize(
    "gemm",
    [
        Gemm(8, 24, 4096, dtype="float16", out_dtype="float16"),
        Gemm(8, 24, 4096, dtype="bfloat16", out_dtype="bfloat16", b_constant=True),
        Gemm(5, 7, 300, batch=2, dtype="int8", out_dtype="int32", epilogue=("bias", "relu")),
        Gemm(9, 33, 17, b_transposed=True, epilogue=("bias", "gelu")),
    ],
    ids=lambda gemm: gemm.name,
)
def test_correct_kernels_and_the_baseline_pass_in_every_type(fork_server, gemm):
    job = job_for(CPU, gemm)
    with job.runner(fork_server) as runner:
        rows = runner.compare([runner.build(job.space.default).result()], seconds=0.05)
    assert [(row.role, row.error) for row in rows] == [("confirm", None), ("baseline", None)]
    assert all(row.time_ms > 0 for row in rows)
