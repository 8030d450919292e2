"""Which stored rows a later run may trust, and what it says of them."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import fusetune as ft
from fusetune.analysis.summary import busy_warning
from fusetune.devices import host
from fusetune.results.history import History
from fusetune.results.record import Measurement
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Space
from tests.support.commands import SMALL
from tests.support.graphs import Sketch
from tests.support.stores import row

SPACE = ft.Space({"tile": [1, 2, 3, 4]})


def raising(error):
    def measure(config):
        raise error

    return measure


def tile_ms(config):
    return float(config["tile"])


def tuned(folder, measure, space=SPACE, **options):
    return ft.tune(space, measure, results=folder, name="mine", **options)


@pytest.mark.parametrize(
    "fault",
    [MemoryError(), OSError(28, os.strerror(28)), FileNotFoundError(2, os.strerror(2), "gcc")],
)
def test_a_fault_of_the_machine_is_retried_by_itself(tmp_path, fault):
    with pytest.warns(UserWarning, match="No config succeeded"):
        tuned(tmp_path, raising(fault))
    run = tuned(tmp_path, tile_ms, trials=2)
    assert [trial.status for trial in run.trials] == ["ok"] * 4
    assert ft.best(tmp_path, workload="mine").config == run.best.config == {"tile": 1}
    assert ft.Replay(tmp_path)({"tile": 3}) == 3


def test_other_failures_stand_until_a_retry_is_asked_for(tmp_path, capsys):
    with pytest.warns(UserWarning, match="retry_failed=True"):
        tuned(tmp_path, raising(ConnectionError("down \udcff")))
    shown = capsys.readouterr().err
    assert shown.count("Traceback") == 1 and "in measure" in shown and "2 configs have" in shown
    with pytest.warns(UserWarning, match="aren't tried again"):
        assert tuned(tmp_path, tile_ms).best is None
    assert "resuming mine after 4 trials" in capsys.readouterr().err
    tuner = ft.Tuner(SPACE, results=tmp_path, name="mine", retry_failed=True)
    tuner.tell(tuner.ask(), error="still down")
    assert len(tuned(tmp_path, tile_ms, retry_failed=True).trials) == 4
    assert tuned(tmp_path, raising(KeyError())).best.config == {"tile": 1}
    assert (ft.load_results(tmp_path).status != "ok").sum() == 5  # all are still on record
    assert len([*tmp_path.glob("_notes/run-*")]) == 5


def test_a_narrowed_space_says_that_it_was_not_searched(tmp_path, capsys):
    tuned(tmp_path, tile_ms, ft.Space({"tile": range(1, 9)}), trials=8)
    narrow = ft.Space({"tile": range(20, 40)})
    assert len(tuned(tmp_path, tile_ms, narrow, trials=8).trials) == 9
    assert "Only 1 config of this space" in capsys.readouterr().err
    assert len(tuned(tmp_path, tile_ms, narrow, more_trials=5).trials) == 14
    with pytest.raises(ValueError, match="doesn't go with more_trials"):
        tuned(tmp_path, tile_ms, trials=8, more_trials=5)


@pytest.mark.slow
def test_the_command_shows_a_repeated_cause_retries_and_adds_trials(project):
    project.write(SMALL + "space: {family: faulty, fault: [none, build_error], passes: [1, 2, 4]}")
    out, err = project.tune("run", "spec.yaml", "--trials", "5")
    assert "in _fail_to_build" in err and "build_error: RuntimeError: planted" in out
    assert "retry: tune run spec.yaml --trials 5 --retry-failed" in out
    failed = (project.results().status != "ok").sum()
    (summary,) = project.json("run", "spec.yaml", "--trials", "1", "--retry-failed")
    assert (summary["trials"], len(project.results())) == (5, 5 + failed)
    assert project.json("run", "spec.yaml", "--more", "1")[0]["trials"] == 6
    assert project.json("best")[0]["failures"] == {"build_error": 3}


def two_matmuls(project, workload="", more=""):
    s = Sketch()
    x = s.input("x", 3, 64)
    s.gives(*(s.tanh(s.matmul(x, s.weight(name, 64, 32))) for name in "ab"))
    s.write(project.folder, f"search: {{trials: 6}}\n{more}", workload)


@pytest.mark.slow
def test_a_models_row_counts_only_under_a_tolerance_that_it_met(project):
    for tolerance, status in (("1e-12", 1), ("1e-2", 0), ("1e-12", 1), ("1e-2", 0)):
        two_matmuls(project, f"tolerance: {tolerance}")
        project.tune("run", "spec.yaml", status=status)
        project.tune("export", "spec.yaml", "--out", "out", status=status)
    found = project.json("best")
    assert all(each["best"] for each in found)
    (model,) = (each["workload"] for each in found if each["family"] == "graph")
    assert {each["part_of"] for each in found} == {None, model}
    assert "part of model" in project.tune("best")[0]


@pytest.mark.slow
def test_a_pinned_run_of_a_model_hides_no_better_winner(project):
    two_matmuls(project)
    (first,) = project.json("run", "spec.yaml")
    two_matmuls(project, more="space: {method: packed, tile: [1, 1], unroll: 1, k_block: 1}")
    (pinned,) = project.json("run", "spec.yaml")
    assert {each["k_block"] for each in pinned["best"]["config"]["kernels"].values()} == {1}
    two_matmuls(project)
    project.tune("export", "spec.yaml", "--out", "out")
    fastest = min(first["best"], pinned["best"], key=lambda each: each["time_ms"])
    (offline,) = project.json("best", "--workload", "graph")
    assert offline["best"]["time_ms"] == fastest["time_ms"]
    exported = ft.load(project.folder / "out").config["kernels"]
    assert [each["k_block"] for each in exported.values()] == [
        each["k_block"] for each in fastest["config"]["kernels"].values()
    ]


def test_an_earlier_winner_stands_until_it_loses():
    space = Space((Knob("family", ("cpu",), "cpu"), Knob("tile", (1, 2, 3), 1)))
    history = History(
        space, [row(1, 1.0, "confirm", run_id="a"), row(2, 2.0, "confirm", run_id="b")]
    )
    assert history.winner().run_id == "a"
    history.add([row(1, 4.0, "confirm", run_id="c"), row(3, 3.0, "confirm", run_id="c")])
    assert [each.time_ms for each in history.earlier_winners()] == [2.0, 3.0]
    history.add([replace(row(2, None, "confirm"), program=None)])  # it no longer builds
    assert history.winner().time_ms == 3.0


def test_what_counts_as_a_busy_machine():
    def timed(time_ms, contention=None):
        return Measurement("{}", time_ms=time_ms, program="p", contention=contention)

    assert busy_warning(timed(9.0, 0.01), [timed(8.6, 0.0)]) is None
    assert "8.6 ms in the search, and 19 ms" in busy_warning(timed(19.0), [timed(8.6)])
    assert "waited for a processor for 45%" in busy_warning(timed(9.0, 0.45), [])
    assert "during 1 of 2 trials" in busy_warning(timed(9.0), [timed(9.0, 0.5), timed(9.0)])


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/proc/self/schedstat", os.R_OK), reason="needs Linux's figures")
def test_a_run_and_its_report_say_when_other_programs_took_the_processors(project):
    # A call must outlast a time slice, and Linux may share the processors by session.
    project.write(
        "workload: {op: gemm, m: 1024, n: 1024, k: 1024}\ntarget: {kind: cpu, threads: 1}"
    )
    project.tune("check", "spec.yaml")  # so that the others needn't spin through imports or builds
    spin = [sys.executable, "-c", "while True: pass"]
    others = [
        subprocess.Popen(spin, start_new_session=True) for _ in range(2 * len(host.allowed_cpus()))
    ]
    try:
        _, err = project.tune("run", "spec.yaml", "--trials", "1")
    finally:
        for process in others:
            process.kill()
            process.wait()
    assert "The machine was busy" in err
    project.tune("report")
    assert "The machine was busy" in (project.folder / "report.html").read_text()
