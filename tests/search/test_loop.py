"""The whole search on real builds and a real store."""

from dataclasses import replace

import pytest

from fusetune.errors import Status
from fusetune.operators.gemm.workload import Gemm
from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.results.store import open_store, read_measurements
from fusetune.runners import measurer
from fusetune.search.loop import Budget
from fusetune.search.resuming import start_search
from fusetune.spaces.space import config_json, parse_config
from fusetune.tuning import tasks
from tests.support.jobs import Unwatched, job_for


@pytest.fixture
def tune(fork_server, tmp_path, monkeypatch):
    monkeypatch.setattr(measurer, "CONFIRM_ROUNDS", 5)
    monkeypatch.setattr(tasks, "CONFIRM_S", 0.3)

    def run(job, trials, deadline=float("inf"), planted=()):
        with open_store(tmp_path, "cpu", print) as store:
            store.add(job.identity, planted)
            history = History(job.space, read_measurements(tmp_path, job.identity))
            task = tasks.Task(
                job.identity,
                history,
                lambda: start_search(history),
                lambda: job.runner(fork_server),
            )
            tasks.tune([task], store, Budget(trials, deadline), Unwatched())
        assert read_measurements(tmp_path, job.identity) == history.rows
        return history

    return run


def passes(row):
    return parse_config(row.config)["passes"]


def test_six_configs_and_a_budget_of_a_hundred(tune):
    history = tune(job_for(fault="none"), 100)
    assert sorted(map(passes, history.trials)) == [1, 2, 4, 8, 16, 32]
    assert passes(history.winner()) == 1
    assert history.winner().role == Role.CONFIRM
    assert history.baseline(history.winner().run_id).ok


def test_a_budget_of_one_then_a_larger_one_resumes(tune):
    job = job_for(fault="none")
    assert [passes(row) for row in tune(job, 1).trials] == [8]
    assert len(tune(job, 1).trials) == 1
    trials = tune(job, 4).trials
    assert len({row.config for row in trials}) == len(trials) == 4
    assert {row.yardstick for row in trials[1:]} == {trials[0].program}


def test_a_spent_clock_still_gives_one_trial(tune):
    history = tune(job_for(fault="none"), 100, deadline=0)
    assert len(history.trials) == 1
    assert history.winner().ok


def test_the_fastest_candidate_never_wins_if_it_is_wrong(tune):
    history = tune(job_for(fault=["none", "everywhere"], passes=[1, 32]), 100)
    assert history.failures() == {"wrong": 2}
    assert parse_config(history.winner().config)["fault"] == "none"


def test_configs_with_one_program_are_measured_once(tune):
    job = job_for(fault="none", passes=[1, 32], cosmetic=[1, 2, 3])
    assert sorted(map(passes, tune(job, 100).trials)) == [1, 32]
    assert len(tune(job, 100).trials) == 2


def test_a_lucky_sample_does_not_survive_confirmation(tune):
    lucky = Measurement(
        config_json({"family": "faulty", "fault": "none", "passes": 32}),
        time_ms=1e-9,
        program="lucky",
    )
    history = tune(job_for(fault="none", passes=[1, 32]), 100, planted=[lucky])
    assert len(history.trials) == 2  # it lacks a knob, and still counts as measured
    assert passes(history.winner()) == 1
    assert history.winner().time_ms > 1e-4


def test_a_finalist_that_fails_its_second_check_is_ruled_out(tune, fork_server):
    job = job_for(fault=["none", "corner"], passes=1)
    config = {**job.space.default, "fault": "corner"}
    with job.runner(fork_server) as runner:
        program = runner.build(config).result().program
    slipped = Measurement(config_json(config), time_ms=1e-9, program=program)
    history = tune(job, 2, planted=[slipped])
    assert [row.role for row in history.rows if row.status == Status.WRONG] == [Role.CONFIRM]
    assert [parse_config(row.config)["fault"] for row in history.ranked()] == ["none"]


def test_edited_choices_keep_old_rows_and_measure_only_new_configs(tune):
    tune(job_for(fault="none", passes=[1, 2]), 2)
    history = tune(job_for(fault="none", passes=[2, 50]), 100)
    assert sorted(map(passes, history.trials)) == [1, 2, 50]
    assert passes(history.winner()) == 2
    # The budget is spent, yet a newly pinned config must be measured to have a winner at all.
    assert passes(tune(job_for(fault="none", passes=7), 3).winner()) == 7


@pytest.mark.slow
def test_each_shape_cache_mode_and_code_version_has_its_own_rows(tune):
    job = job_for(fault="none", passes=1)
    others = [
        job_for(gemm=Gemm(24, 21, 32), fault="none", passes=1),
        job_for(cache="cold", fault="none", passes=1),
        replace(job, families=(replace(job.families[0], version=2),)),
    ]
    for each in [job, *others]:
        history = tune(each, 1)
        assert [row.run_id for row in history.trials] == [history.winner().run_id]
