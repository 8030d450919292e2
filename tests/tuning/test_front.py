import itertools
import random

import pytest

from fusetune.tuning.models.front import Option, pareto_front


@pytest.mark.parametrize("seed", range(5))
def test_the_front_holds_the_fastest_mix_within_any_error(seed):
    rng = random.Random(seed)
    options = {
        knob: [Option("wide", 1, 0), *(Option(p, rng.random() * 1.2, rng.random()) for p in "ab")]
        for knob in "pqrstu"
    }
    front = pareto_front(options)
    mixes = [
        (sum(each.squared_error for each in mix), sum(each.time_ms for each in mix))
        for mix in itertools.product(*options.values())
    ]
    for limit in (0, 0.3, 1, 2, 9):
        found = min(point.time_ms for point in front if point.squared_error <= limit)
        assert found == pytest.approx(min(ms for error, ms in mixes if error <= limit), abs=0.06)
    assert front[0].precisions == ("wide",) * 6
