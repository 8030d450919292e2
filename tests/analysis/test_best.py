import random
import shutil
from dataclasses import replace

import pytest

import fusetune as ft
from fusetune.analysis.rows import Rows
from fusetune.analysis.selection import Selection
from fusetune.analysis.winners import workload_summaries
from fusetune.results.history import History
from fusetune.results.record import Identity
from fusetune.results.store import read_measurements
from fusetune.search.loop import finalists_of
from fusetune.spaces.space import Space
from tests.support.commands import ROOT
from tests.support.stores import CPU, GPU, baseline, confirmed, gemm, row, store


def test_each_shape_device_and_timing_has_its_own_winner(tmp_path, tune):
    store(tmp_path, confirmed(2.0, tile=1), gemm(m=1280))
    store(tmp_path, confirmed(1.5, tile=2), gemm(m=128))
    store(tmp_path, confirmed(4.0, tile=3), gemm(m=128), timing="cold")
    store(tmp_path, confirmed(0.1, tile=4, family="mma"), gemm(m=128), GPU)
    found = tune.json("best", tmp_path)
    assert [each["best"]["config"]["tile"] for each in found] == [2, 3, 1, 4]
    assert (found[0]["best"]["speedup"], found[0]["baseline"]["library"]) == (2, "numpy")
    assert found[0]["best"]["gflops"] == pytest.approx(2 * 128 * 64 * 64 / 1.5e6)
    assert len(tune.json("best", tmp_path, "--workload", "M=128 k=64")) == 3
    assert [e["device"] for e in tune.json("best", tmp_path, "--device", "h100")] == [GPU]
    assert "1.5 ms ± 0.5%  2.00× numpy" in tune("best", tmp_path)
    with pytest.raises(ValueError, match=r"(?s)No device matches 'a100'.*H100"):
        tune("best", tmp_path, "--device", "a100")


def test_a_family_keeps_its_baseline_and_a_run_stands_alone(tmp_path, tune):
    first = store(tmp_path, [*confirmed(1.0), row(2, 2.0, "confirm", "mma")])
    store(tmp_path, confirmed(1.2))
    (mma,) = tune.json("best", tmp_path, "--family", "mma")
    assert (mma["best"]["time_ms"], mma["best"]["speedup"]) == (2.0, 1.5)
    assert [e["best"]["time_ms"] for e in tune.json("best", tmp_path, "--by-run")] == [1.0, 1.2]
    assert tune.json("best", tmp_path, "--run", first[-6:])[0]["run_id"] == first
    assert tune.json("best", tmp_path)[0]["best"]["time_ms"] == 1.2


def test_a_narrower_run_leaves_the_winner_and_new_code_does_not(tmp_path):
    store(tmp_path, confirmed(1.0, tile=1))
    store(tmp_path, confirmed(5.0, tile=2))
    assert ft.best(tmp_path).config["tile"] == 1
    store(tmp_path, confirmed(7.0, tile=3), version=2)
    assert ft.best(tmp_path).config["tile"] == 3


def test_a_program_that_ever_failed_never_wins(tmp_path, tune):
    store(tmp_path, [*confirmed(1.0, tile=1), row(2, 4.0)])
    store(tmp_path, confirmed(1.0, tile=1), gemm(m=8))
    store(tmp_path, [row(1, None, "confirm")])
    store(tmp_path, [row(1, None), row(2, None)], gemm(m=9))
    other, none, fallen = tune.json("best", tmp_path)
    assert other["best"]["confirmed"]
    assert (none["best"], none["failures"]) == (None, {"wrong": 2})
    assert (fallen["best"]["config"]["tile"], fallen["best"]["confirmed"]) == (2, False)
    assert "none correct" in tune("best", tmp_path)


def test_random_stores_have_the_winners_that_their_runs_named(tmp_path):
    rng, names = random.Random(0), [gemm(m=m) for m in range(1, 25)]

    def history_of(name):
        identity = Identity(name, CPU, "warm", "0.27", {"cpu": 1})
        return History(Space(()), read_measurements(tmp_path, identity))

    for name in names:
        history, tiles = History(Space(())), iter(range(100))
        for _ in range(rng.randint(1, 3)):
            rows = []
            for _ in range(rng.randint(1, 5)):
                yardstick = next((r.program for r in history.trials if r.ok), None)
                beside = {"yardstick": yardstick, "relative_time": rng.uniform(0.3, 2)}
                time_ms = rng.uniform(1, 2) if rng.random() < 0.8 else None
                rows.append(row(next(tiles), time_ms, **beside if yardstick and time_ms else {}))
                history.add(rows[-1:])
            if history.ranked() and rng.random() < 0.5:
                for each in finalists_of(history):
                    fresh = row(0, rng.uniform(1, 2), "confirm")
                    rows.append(replace(fresh, config=each.config, program=each.program))
                rows.append(baseline(rng.uniform(1, 2)))
            run_id = store(tmp_path, rows, name)
            history.add(replace(each, run_id=run_id) for each in rows if each.role != "search")
    for part in [*tmp_path.glob("*.parquet")][::3]:
        shutil.copy(part, part.with_stem(f"{part.stem}-again"))
    found = workload_summaries(Rows(tmp_path), Selection())
    assert {each.confirmed for each in found} == {True, False}
    for name, summary in zip(names, found, strict=True):
        winner = (history := history_of(name)).winner()
        assert (summary.trials, summary.failures) == (len(history.trials), history.failures())
        assert (winner and winner.measurement_id) == (
            summary.winner and summary.winner.measurement_id
        )
        if summary.confirmed:
            assert summary.baseline.time_ms == history.baseline(winner.run_id).time_ms


def test_a_lookup_gives_the_shape_or_else_the_nearest_marked_as_such(tmp_path):
    store(tmp_path, confirmed(1.0, tile=[4, 2]), gemm(m=128))
    store(tmp_path, confirmed(2.0, tile=2), gemm(m=1024))
    store(tmp_path, confirmed(2.0, tile=3), gemm(m=128, rest="float32->float32 b_constant bias"))
    store(tmp_path, confirmed(2.0, tile=4), "softmax x=float32[8,128]")
    exact = ft.best(tmp_path, m=128, n=64, k=64)
    assert (exact.exact, exact.config, exact.speedup) == (
        True,
        {"family": "cpu", "tile": (4, 2)},
        3,
    )
    near = ft.best(tmp_path, m=700, n=64, k=64, dtype="fp32")
    assert (near.exact, near.workload) == (False, gemm(m=1024))
    assert (
        ft.best(tmp_path, m=128, n=64, k=64, b_constant=True, epilogue="bias").config["tile"] == 3
    )
    assert not ft.best(tmp_path, m=128, n=64, k=64, batch=2).exact
    assert ft.best(tmp_path, workload="softmax").exact
    assert not ft.best(tmp_path, workload="softmax x=float32[8,100]").exact

    store(tmp_path, confirmed(0.1, tile=5), gemm(m=8, rest="float16->float32"), GPU)
    assert ft.best(tmp_path, m=128, n=64, k=64, device="h100").config["tile"] == 5
    for keys, message in [
        ({"m": 128, "n": 64, "k": 64}, "Give device="),
        ({"m": 128, "n": 64, "k": 64, "dtype": "int8"}, "No int8 GEMM"),
        ({"m": 128, "n": 64}, "m, n and k together"),
        ({"workload": "gemm", "device": "cpu"}, "several workloads"),
        ({"workload": "conv"}, "No workload matches 'conv'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ft.best(tmp_path, **keys)


def test_names_cannot_command_the_terminal(tmp_path, tune):
    hostile = "[red]\x1b[2J\x9b\r\n\u202eé"
    for time_ms in (1.0, 1.0):
        store(tmp_path / "a", confirmed(time_ms, tile=hostile), hostile, hostile)
    shown = tune("best", tmp_path / "a") + tune("compare", tmp_path / "a")
    shown += tune("merge", tmp_path / "a", "--results", tmp_path / "b")
    assert shown.replace("\n", "").isprintable()
    assert r"[red]\x1b[2J\x9b\r\n\u202eé" in shown
    assert tune.json("best", tmp_path / "a")[0]["workload"] == hostile


@pytest.mark.parametrize("sample", ["results-1", "results-2"])
def test_analysis_reads_every_format_and_never_loads_tvm(project, sample):
    shutil.copytree(ROOT / "tests/samples" / sample, project.folder / "results")
    (project.folder / "results/part-torn.parquet").write_bytes(b"PAR1")
    commands = ["best", "report", "dump --out a.csv", "compare results results", "compact"]
    code = f"""
import sys, fusetune
from fusetune.cli import app
for command in {commands}:
    assert not app(command.split(), standalone_mode=False)
assert fusetune.best(m=5, n=12, k=8, b_constant=True, epilogue=["bias", "relu"]).exact
assert not [name for name in sys.modules if name.startswith("tvm")]
"""
    out, err = project.finish(project.start(program=("-c", code)))
    assert "× numpy" in out
    assert "part-torn.parquet" in err
    assert (project.folder / "results/part-torn.parquet").exists()
    has_source = "kernel.tir" in (project.folder / "report.html").read_text()
    assert has_source == (sample != "results-1")


def test_best_tells_gemms_apart_by_a_transposed_a_and_by_their_scale(tmp_path):
    for tile, rest in enumerate(["scale(0.5)", "scale(2.0)", "a_transposed scale(2.0)"]):
        store(tmp_path, confirmed(1.0, tile=tile), gemm(rest=f"float32->float32 {rest}"))
    keys = {"m": 64, "n": 64, "k": 64, "epilogue": "scale", "scale": 2}
    found = [ft.best(tmp_path, **keys, a_transposed=each) for each in (False, True)]
    assert [(each.config["tile"], each.exact) for each in found] == [(1, True), (2, True)]
