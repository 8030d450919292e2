import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fusetune.devices import host
from tests.support.commands import SMALL, alive, wait_until

NEW_PROCESS = """
import multiprocessing, os, sys
import numpy as np, fusetune
cpus = os.sched_getaffinity(0)
kernel = fusetune.load("out")
a, b = np.random.rand(96, 64).astype("f4"), np.random.rand(64, 128).astype("f4")
def check():
    np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-5)
check()
assert os.sched_getaffinity(0) == cpus
assert "libtvm_compiler" not in open("/proc/self/maps").read()
assert not {"tvm", "pandas", "optuna"} & set(sys.modules)
child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
child.start()
child.join(30)
assert child.exitcode == 0
import tvm
print(tvm.get_global_func("runtime.NumThreads")())
c = tvm.runtime.empty((96, 128))
tvm.runtime.load_module("out/kernel.so")["gemm"](a, b, c)
assert np.array_equal(c.numpy(), kernel(a, b))
"""


@pytest.mark.skipif(host.usable_threads() < 2, reason="needs two processors")
def test_run_export_and_load_in_a_new_process(project):
    project.write(
        "workload: {op: gemm, m: 96, n: 128, k: 64}\ntarget: {threads: 2}\n"
        "space: {split: [1, 1, 2]}\nsearch: {trials: 4}"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        "tune run spec.yaml"
        in project.tune("export", "spec.yaml", "--out", "out", status=1, **hidden)[1]
    )
    out, err = project.finish(project.start("run", "spec.yaml", **hidden))
    assert "no NVIDIA GPU is visible" in err
    assert "trial 4/4" in err
    for expected in ("float32->float32", "winner", " ± ", "GFLOP/s", "× numpy"):
        assert expected in out
    assert len(project.results()) == 4
    assert project.results()[["propose_ms", "measure_ms"]].notna().all(axis=None)
    assert out.split("config")[1].split()[1] in project.tune("best")[0]
    project.tune(*out.split("report: tune ")[1].splitlines()[0].split())
    page = (project.folder / "report.html").read_text()
    assert "tune run spec.yaml" in page and "T.prim_func" in page
    project.tune(*out.split("next: tune ")[1].split(), **hidden)
    _, err = project.tune("check", "spec.yaml", "--emit", "out/spec", status=2)
    assert "holds an export" in err
    assert project.python(NEW_PROCESS.replace('"out', '"out/spec')).strip() == "2"
    assert not list(project.scratch.iterdir())


def test_help_and_import_load_nothing_heavy(project):
    code = """
import sys, fusetune
from fusetune.cli import app
app(["--help"], standalone_mode=False)
assert not {"tvm", "tvm_ffi", "pandas", "optuna", "numpy"} & set(sys.modules)
import fusetune.tuning.tasks, fusetune.search.sampler, fusetune.cli.run, fusetune.cli.export
fusetune.load_results(".")
assert not {"tvm", "tvm_ffi"} & set(sys.modules)
"""
    assert "doctor" in project.python(code)


def test_bad_input_exits_2(project):
    project.write("workload: {op: gemm, m: 64, n: 64, k: 64}\ntarget: cuda\nsearch: {trials: 0}")
    out, err = project.tune("run", "spec.yaml", status=2, CUDA_VISIBLE_DEVICES="")
    assert not out
    assert "spec.yaml:2: the target is cuda, but no NVIDIA GPU" in err
    assert "spec.yaml:3: search.trials" in err
    assert "No such file" in project.tune("run", "absent.yaml", status=2)[1]
    project.write(SMALL)
    assert "no C compiler" in project.tune("run", "spec.yaml", status=2, PATH="", CC="")[1]
    assert not (project.folder / "results").exists()


def test_when_all_fail_it_exits_1_with_counts_and_the_commonest_cause(project):
    project.write(
        SMALL + "space: {family: faulty, fault: [corner, overrun, segfault], passes: [1, 2]}"
    )
    out, err = project.tune("run", "spec.yaml", status=1)
    assert "4 wrong, 2 crash" in out
    assert "commonest cause, 4 of 6, is wrong" in err
    assert len((out + err).splitlines()) < 16
    assert project.results().error.notna().sum() == 6


def test_ctrl_c_keeps_what_was_measured_and_prints_the_best(project):
    project.write(SMALL + "search: {trials: 5000}")
    run = project.start("run", "spec.yaml")
    project.wait_for_trials(3)
    family = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(signal.SIGINT)
    out, _ = project.finish(run, 130)
    assert "best so far" in out
    assert "next: tune run spec.yaml" in out
    assert len(project.results()) >= 3
    assert not alive(family)
    assert not list(project.scratch.iterdir())


@pytest.mark.parametrize(("cause", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_no_process_outlives_a_run_that_ends_in_a_hang(project, cause, status):
    project.write(SMALL + "space: {family: faulty, fault: build_hang}\nrunner: {build_timeout: 1h}")
    run = project.start("run", "spec.yaml")

    def family():
        return alive(psutil.Process(run.pid).children(recursive=True))

    wait_until(lambda: any(process.name() == "sleep" for process in family()))
    started = family()
    run.send_signal(cause)
    project.finish(run, status)
    wait_until(lambda: not alive(started) and not list(project.scratch.iterdir()), 20)


@pytest.mark.slow
def test_two_runs_on_one_folder_take_turns(project):
    project.write(SMALL + "search: {trials: 6}")
    project.tune("check", "spec.yaml")  # so that neither run waits for the imports
    with ThreadPoolExecutor(2) as pool:
        messages = "".join(pool.map(lambda _: project.tune("run", "spec.yaml")[1], range(2)))
    assert "resuming after 6 trials" in messages
    assert len(project.results()) == project.results().config.nunique() == 6


@pytest.mark.slow
def test_a_time_budget_alone_ends_a_run_over_several_shapes(project):
    project.write(SMALL.replace("m: 24", "m: [1, 24]") + "search: {time_budget: 4s}")
    summaries = project.json("run", "spec.yaml")
    assert [summary["workload"].split()[1] for summary in summaries] == ["m=1", "m=24"]
    assert all(summary["best"]["confirmed"] and summary["best"]["speedup"] for summary in summaries)


def test_doctor_tries_what_it_reports(project):
    findings = {
        line[:15].strip(): line[16:]
        for line in project.tune("doctor", CUDA_VISIBLE_DEVICES="")[0].splitlines()
    }
    assert findings["run on the CPU"].startswith("yes")
    assert findings["CPU extensions"].startswith("yes" if host.host_cpu().extensions else "no")
    assert findings["build for CUDA"] == "yes  with nvrtc"
    assert findings["run on a GPU"].startswith("no ")


@pytest.mark.slow
def test_shapes_share_a_budget_and_a_new_one_starts_from_its_neighbours_best(project):
    spec = SMALL + "space: {family: faulty, fault: none, passes: [2, 8, 64, 512]}\n"
    project.write(spec.replace("m: 24", "m: [24, 200]") + "search: {total_trials: 8}")
    assert [each["trials"] for each in project.json("run", "spec.yaml")] == [4, 4]
    project.write(spec.replace("m: 24", "m: 28") + "search: {trials: 4, patience: 1}")
    project.tune("run", "spec.yaml")
    tried = [json.loads(config)["passes"] for config in project.results().config[8:]]
    assert tried == [2, 8]
