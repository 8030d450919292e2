"""Exports under many threads, signals, limits and damage."""

import json
import pickle
import shutil

import numpy as np
import pytest

import fusetune as ft
from fusetune.devices import host
from fusetune.operators.gemm.cpu.space import CPU
from fusetune.operators.gemm.workload import Gemm
from fusetune.results.record import Measurement
from fusetune.runners.protocol import Setup
from fusetune.spaces.space import config_json
from fusetune.spaces.union import family_space
from fusetune.tuning.export import export
from fusetune.tuning.job import Job
from tests.support.commands import SMALL
from tests.support.jobs import LIMITS

SQUARE = Gemm(64, 64, 64)
MANY_CALLERS = """
import os, threading, numpy as np, fusetune as ft
kernel, a, counts = ft.load("out"), np.ones((64, 64), "f4"), []
def call():
    if (kernel(a, a) == 64).all() and (kernel(a=a, b=a) == 64).all():
        counts.append(len(os.listdir("/proc/self/task")))
for _ in range(20):
    (thread := threading.Thread(target=call)).start()
    thread.join()
assert len(counts) == 20 and max(counts) <= counts[0] + 2, counts
threading.Timer(0.2, lambda: print(kernel(a, a)[0, 0])).start()  # once the main thread has ended
"""
SWALLOWED = """
import signal, time
from fusetune.cli import interrupts
class Finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
interrupts.listen()
try:
    Finaliser()
    time.sleep(60)
except KeyboardInterrupt:
    interrupts.ignore_further()
    print("stopped")
"""
LIMITED = """
import resource, sys
from fusetune import cli
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
cli.main()
"""


def write(fork_server, folder, gemm=SQUARE, threads=1, **pins):
    target = host.host_cpu(threads)
    job = Job(
        Setup(gemm, target, "warm"), (CPU,), family_space([CPU], gemm, target, pins)[0], LIMITS
    )
    export([(job, Measurement(config_json(job.space.default), time_ms=1.0))], fork_server, folder)
    return folder


@pytest.fixture(scope="module")
def square(fork_server, tmp_path_factory):
    return write(fork_server, tmp_path_factory.mktemp("square"))


@pytest.mark.skipif(host.usable_threads() < 2, reason="needs two processors")
def test_short_lived_threads_share_one_pool(project, fork_server):
    write(fork_server, project.folder / "out", threads=2, split=[1, 1, 2])
    assert project.python(MANY_CALLERS) == "64.0\n"


def test_out_may_not_overlap_a_bound_input(square):
    a, b = np.ones((2, 64, 64), "float32")
    bound = ft.load(square).bind(a=a)
    for call in (lambda: bound(b, out=a), lambda: bound(b=b, out=a[::-1])):
        with pytest.raises(ValueError, match="out overlaps a"):
            call()


def test_an_old_dlpack_producer_can_be_written_to_and_a_read_only_one_cannot(square):
    class Old:
        def __init__(self, array):
            self.array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    class New(Old):
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    a, c = np.ones((2, 64, 64), "float32")
    ft.load(square)(a, a, out=Old(c))
    assert (c == 64).all()
    c.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ft.load(square)(a, a, out=New(c))


def test_a_kernel_shows_its_signature_and_pickles(square, fork_server, tmp_path):
    kernel = ft.load(shutil.copytree(square, tmp_path / "out")).bind(b=np.eye(64, dtype="float32"))
    assert [*map(str, kernel.inputs + kernel.outputs)] == ["a=float32[64,64]", "c=float32[64,64]"]
    assert kernel.config["family"] == kernel.variants[0].config["family"] == "cpu"
    a, pickled = np.random.default_rng(0).random((64, 64), "float32"), pickle.dumps(kernel)
    np.testing.assert_array_equal(pickle.loads(pickled)(a), a)
    (tmp_path / "out/.export-abandons").mkdir()
    write(fork_server, tmp_path / "out", Gemm(8, 8, 8))
    assert not [*tmp_path.glob("out/.export-*")]
    with pytest.raises(ValueError, match="exported again since"):
        pickle.loads(pickled)


def test_any_field_of_the_wrong_type_is_named_as_damage(square, tmp_path):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list) and key != "config":
                yield from places(value[key])

    path = shutil.copytree(square, tmp_path / "out") / "manifest.json"
    content = json.loads(path.read_text())
    for holder, key in [*places(content)]:
        right = holder[key]
        holder[key] = 7 if isinstance(right, str) else "seven"
        path.write_text(json.dumps(content))
        with pytest.raises(ValueError, match="is damaged"):
            ft.load(path.parent)
        holder[key] = right


def test_a_signal_that_a_finaliser_swallows_comes_again(project):
    assert project.python(SWALLOWED) == "stopped\n"


@pytest.mark.slow
def test_an_export_says_what_it_replaces_and_a_limit_on_files_is_no_bad_input(project, square):
    shutil.copytree(square, project.folder / "out")
    project.write(SMALL + "search: {trials: 1}")
    project.tune("run", "spec.yaml")
    out, _ = project.tune("export", "spec.yaml", "--out", "out")
    assert f"exported 1 workload to out\nreplaced: {SQUARE.name}" in out
    for words in (["dump", "--out", "all.csv"], ["run", "spec.yaml"]):
        limited = project.start(*words, program=("-B", "-c", LIMITED))
        assert "ulimit -f" in project.finish(limited, status=1)[1]
