"""Made-up timings with a known best, for tests of the search."""

import itertools
import math
import random

import pandas as pd

SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
KNOBS = dict.fromkeys("wxyz", SIZES)
BEST = {"w": 4, "x": 32, "y": 8, "z": 64}


def bowl(config, best=BEST):
    return 1 + sum(math.log2(config[name] / value) ** 2 for name, value in best.items()) / 10


def table(time_ms=bowl):
    configs = (dict(zip(KNOBS, row, strict=True)) for row in itertools.product(*KNOBS.values()))
    return pd.DataFrame({**config, "time_ms": time_ms(config)} for config in configs)


class Noisy:
    """5% noise, and one sample in twenty up to three times too slow."""

    def __init__(self, measure, seed):
        self._measure, self._rng, self.calls = measure, random.Random(seed), []

    def __call__(self, config):
        self.calls.append(config)
        outlier = self._rng.uniform(1.5, 3) if self._rng.random() < 0.05 else 1
        return self._measure(config) * self._rng.lognormvariate(0, 0.05) * outlier
