"""A model that has max_error, whose stored rows span several limits."""

import random

import pytest

import fusetune as ft
from fusetune.analysis.rows import Rows
from fusetune.analysis.selection import Selection
from fusetune.analysis.winners import workload_summaries
from fusetune.results.goal import Goal
from fusetune.results.history import History
from fusetune.results.record import Identity
from fusetune.results.store import read_measurements
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Space
from fusetune.workloads.graph.precisions import PRECISIONS
from tests.support.stores import CPU, MODEL, narrowed, store_model

MIXED, BYTES = ("int8", "bfloat16"), ("int8", "int8")
KNOWN = {("float32",) * 2: (4.0, 0), MIXED: (2.0, 0.01), BYTES: (1.0, 0.04)}


def run(folder, limit, finalists):
    trials = [narrowed(config, *KNOWN[config], limit) for config in KNOWN]
    confirmed = [narrowed(config, *KNOWN[config], limit, "confirm") for config in finalists]
    return store_model(folder, trials + confirmed)


def test_the_latest_limit_names_the_winner(tmp_path, tune):
    loose = run(tmp_path, 0.05, KNOWN)
    assert ft.best(tmp_path).time_ms == 1
    run(tmp_path, 0.02, [MIXED])
    assert ft.best(tmp_path).time_ms == 2
    (best,) = (each["best"] for each in tune.json("best", tmp_path, "--run", loose))
    assert (best["time_ms"], best["error"], best["max_error"]) == (2, 0.01, 0.02)
    assert "error 0.01 (held out: not measured), within max_error 0.02" in tune("best", tmp_path)
    assert tune.json("compare", tmp_path)[0]["verdict"] == "same"
    run(tmp_path / "old", 0.05, KNOWN)
    assert tune.json("compare", tmp_path / "old", tmp_path)[0]["verdict"] == "same"
    tune("dump", tmp_path, "--out", tmp_path / "all.csv")
    assert (tmp_path / "all.csv").read_text().count("out_of_bounds") == 1


def test_a_measure_functions_own_max_error_is_no_limit(tmp_path):
    space = ft.Space({"n": [1]})
    ft.tune(space, lambda _: {"time_ms": 1, "error": 2, "max_error": 1}, results=tmp_path, name="f")
    assert ft.best(tmp_path).time_ms == 1


@pytest.mark.parametrize("held_out", [False, True])
def test_random_stores_have_the_winners_that_a_history_names(tmp_path, held_out):
    rng, limits, choices = random.Random(0), {}, [(each,) for each in PRECISIONS["cpu"]]
    space = Space((Knob("precision.group0", PRECISIONS["cpu"], "float32"),))
    for name in (f"{MODEL} {n}" for n in range(10, 22)):
        errors = {c: (rng.random(), rng.random() if held_out else None) for c in choices}
        for _ in range(rng.randint(1, 3)):
            limit = limits[name] = rng.random()
            roles = ["search"] * 3 + ["confirm"] * rng.randint(0, 2)
            rows = [
                narrowed(
                    config, rng.uniform(1, 2), errors[config][0], limit, role, errors[config][1]
                )
                for role, config in zip(roles, rng.sample(choices, 5), strict=False)
            ]
            store_model(tmp_path, rows, name)
    found = workload_summaries(Rows(tmp_path), Selection())
    assert {each.winner and each.confirmed for each in found} == {None, True, False}
    for summary, (name, limit) in zip(found, limits.items(), strict=True):
        goal = Goal(bounds=dict.fromkeys(("error", "held_out_error")[: 1 + held_out], (0, limit)))
        rows = read_measurements(tmp_path, Identity(name, CPU, "warm", "0.27", {"graph": 1}))
        winner = (history := History(space, rows, goal)).winner()
        assert not winner or summary.failures == history.failures()
        assert (winner and winner.measurement_id) == (
            summary.winner and summary.winner.measurement_id
        )
