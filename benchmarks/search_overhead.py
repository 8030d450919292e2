"""The search's own time for a trial, in a constrained space of 10¹² configs."""

from __future__ import annotations

import argparse
import math
import random
import time

import numpy as np

import fusetune as ft

WINDOW = 48  # trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at", type=int, nargs="+", default=[200, 1000, 2000, 5000])
    counts = parser.parse_args().at
    rng, moments = random.Random(0), []

    def measure(config: dict[str, int]) -> float | None:
        moments.append(time.perf_counter())
        if config["k2"] * config["k3"] > 48:
            return None
        misses = (math.log(value / (1 + place % 7)) for place, value in enumerate(config.values()))
        return (1 + sum(miss**2 for miss in misses)) * rng.lognormvariate(0, 0.05)

    knobs = {f"k{place}": range(1, 11) for place in range(12)}
    ft.tune(ft.Space(knobs, lambda c: c["k0"] * c["k1"] <= 64), measure, trials=max(counts))
    for count in counts:
        print(f"at {count} trials: {np.diff(moments[:count])[-WINDOW:].mean() * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
