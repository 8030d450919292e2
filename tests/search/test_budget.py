"""Where a budget goes: among repeats under noise, and among several searches."""

import statistics
import time
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

import fusetune as ft
from fusetune.results.history import History
from fusetune.runners.function import FunctionRunner
from fusetune.runners.timing import race, take_turns
from fusetune.search.loop import Budget
from fusetune.search.sampler import Sampler
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Space
from fusetune.tuning.tasks import Task, tune
from tests.support.jobs import Unwatched
from tests.support.surfaces import KNOBS, SIZES, Noisy, bowl


@pytest.mark.slow
def test_under_noise_slow_configs_get_two_samples_and_the_true_best_is_reported_honestly():
    found, reported = [], []
    for seed in range(5):
        run = ft.tune(
            ft.Space(KNOBS), measure := Noisy(bowl, seed), trials=50, repeats=9, seed=seed
        )
        late = run.trials[20:]
        assert statistics.mean(t.samples for t in late if bowl(t.config) > 1.7) < 2.5
        assert len(measure.calls) < 50 * 6 + 8 * 18
        assert run.best.samples == 18
        found.append(bowl(run.best.config))
        reported.append(run.best.time_ms / found[-1])
    assert statistics.median(found) == 1
    assert max(found) <= 1.1
    # The mean of five has a deviation of 0.6%, and the outliers all lie above.
    assert 0.98 < statistics.mean(reported) < 1.03


def test_a_timing_is_as_long_as_the_race_is_close_and_an_outlier_does_not_end_it():
    def rounds(*samples):
        times = iter([*samples, *[samples[-1]] * 100])
        return len(take_turns([lambda: next(times)], 0.5, 4, lambda times: race(times[:, 0])))

    assert [rounds(ratio) for ratio in (3, 1.3, 1.07, 1.04, 1.0)] == [2, 2, 4, 20, 40]
    assert rounds(1.0, 3.0, 3.0, 1.0) == rounds(9.0, 1.0) == 40


def test_patience_ends_a_search_that_has_stopped_improving_even_under_noise():
    exact = ft.tune(ft.Space(KNOBS), bowl, trials=500, patience=20)
    assert exact.best.time_ms == 1
    assert len(exact.trials) == exact.trials.index(exact.best) + 21
    noisy = ft.tune(ft.Space(KNOBS), Noisy(bowl, 0), trials=500, patience=20, repeats=5)
    assert len(noisy.trials) < 120
    assert bowl(noisy.best.config) <= 1.1


def shared(measures, budget, total=np.inf, space=None, entries=()):
    space = space or Space(tuple(Knob(name, SIZES, 1) for name in KNOBS), blind=True)
    tasks = [
        Task(
            None,
            History(space),
            lambda: Sampler(space, 0),
            lambda m=m: nullcontext(FunctionRunner(m, 1)),
        )
        for m in measures
    ]
    for task, places in zip(tasks, entries, strict=False):
        task.entries = places
    tune(tasks, None, budget, Unwatched(), total, confirms=False)
    return [len(task.history.trials) for task in tasks]


def rugged(config):
    return bowl(config) * (1 + hash(tuple(config.values())) % 7)


def flat(config):
    return 1 + bowl(config) / 1000


def test_shared_trials_go_to_the_search_with_most_to_gain():
    counts = shared([flat, rugged, lambda _: None], Budget(), total=100)
    assert sum(counts) == 100
    assert counts[1] > 1.5 * counts[0] >= 18
    assert shared([flat, rugged], Budget(trials=30), total=100) == [30, 30]
    assert shared([flat] * 3, Budget(), total=7) == [2, 2, 3]


def test_in_a_list_of_operators_trials_go_where_most_time_can_be_saved():
    measures = [lambda config: rugged(config) / 1000, rugged]
    assert shared(measures, Budget(), total=48, entries=[(0,), (1,)]) == [12, 36]
    assert min(shared(measures, Budget(), total=64, entries=[(0,), (0,)])) > 12


def test_shared_time_reaches_every_search_and_small_spaces_end():
    assert shared([flat] * 3, Budget(deadline=0)) == [1, 1, 1]
    small = Space((Knob("w", SIZES, 1), Knob("x", (1, 2, 3), 1)), blind=True)
    counts = shared([lambda c: c["w"]] * 2, Budget(deadline=time.monotonic() + 600), space=small)
    assert Counter(counts) == {24: 2}
