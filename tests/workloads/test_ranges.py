import random

import numpy as np
import pytest

from fusetune.sizes import Symbol, at
from fusetune.tuning.models.probing import times_in_steps
from fusetune.tuning.ranges.thresholds import starts
from fusetune.workloads.pieces import joined, pieces_of
from fusetune.workloads.ranges import Ranges


def random_ranges(rng):
    typical = {}
    for name in "abc"[: rng.randint(1, 3)]:
        least = rng.choice([0, 1, 1, 5, 90])
        symbol = Symbol(name, least, least + rng.choice([1, 3, 40, 5000]))
        typical[symbol] = tuple(rng.sample(range(least, symbol.most + 1), rng.randint(0, 2)))
    return Ranges(typical)


@pytest.mark.parametrize("seed", range(3))
def test_every_point_is_in_range_and_the_checks_hold_the_ends_and_thresholds(seed):
    rng = random.Random(seed)
    for ranges in (random_ranges(rng) for _ in range(40)):
        first, *_, last = [*ranges.typical] * 2
        size = first.size * last.size + last.size
        threshold = rng.randint(at(size, ranges.first), at(size, ranges.corners[0]))
        checked = ranges.checked([(size, threshold)])
        for point in (*checked, *ranges.timed, *ranges.anchors([size]), ranges.first):
            assert not any(each.complaint(point[each.name]) for each in ranges.typical), point
        for each in ranges.typical:
            assert {each.least, each.most, max(1, each.least)} <= {p[each.name] for p in checked}
        reached = [at(size, point) >= threshold for point in checked]
        assert any(reached) and (not all(reached) or threshold <= at(size, ranges.corners[-1]))


def test_a_range_is_checked_at_primes_and_on_both_sides_of_a_threshold():
    length = Symbol("length", 1, 256)
    checked = Ranges({length: (16, 64)}).checked([(3 * length.size, 100)])
    assert sorted(point["length"] for point in checked) == [1, 19, 33, 34, 251, 256]


def test_a_config_takes_over_where_it_is_clearly_faster_and_noise_makes_no_piece():
    races = [
        (1, {"small": 1.0, "large": 1.6}),
        (4, {"small": 2.0, "large": 2.3}),
        (16, {"small": 9.0, "large": 6.0}),
        (64, {"large": 20.2, "other": 20.0}),
        (256, {"large": 80.0, "other": 90.0}),
    ]
    assert starts(races) == [(0, "small"), (9, "large")]
    pieces = pieces_of(joined([(size, {"name": name}) for size, name in starts(races)]))
    assert [(each.least, each.config["name"]) for each in pieces] == [(0, "small"), (9, "large")]
    assert pieces[0].most == 8


def test_a_slow_round_changes_no_models_share_of_the_time():
    drift = np.array([[1.0], [3.0], [1.0]])
    profiles = [drift * [1, 9, 1], drift * [2, 1, 2]]
    assert times_in_steps(profiles, [True, False, True]) == pytest.approx([8 / 3, 16 / 3])
