"""Choose where one config of a kernel gives way to the next, from their times at a few sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

_SWITCH = 0.02  # what another piece must save, as a share of one size's time. Less may be noise
_UNTIMED = 1.5  # a config's time over the best, at a size where it wasn't timed


def starts(races: Sequence[tuple[int, Mapping[str, float]]]) -> list[tuple[int, str]]:
    """Return the size from which each chosen config runs, given configs' times at some sizes.

    They minimise the sum of the times relative to each size's best, with a cost for each switch.
    A threshold lies at the geometric mean of the two sizes that it parts.
    """
    sizes = sorted({size for size, _ in races})
    configs = [*dict.fromkeys(config for _, times in races for config in times)]

    def cost(size: int, config: str) -> float:
        own = (times for each, times in races if each == size and config in times)
        return float(np.mean([t[config] / min(t.values()) for t in own] or _UNTIMED))

    # For each config, the cheapest choices for the sizes so far that end with it.
    paths: dict[str, tuple[float, list[str]]] = {config: (0, []) for config in configs}
    for size in sizes:
        total, path = min(paths.values(), key=lambda each: each[0])
        for config, staying in paths.items():
            before, chosen = min(staying, (total + _SWITCH, path), key=lambda each: each[0])
            paths[config] = before + cost(size, config), [*chosen, config]
    _, chosen = min(paths.values(), key=lambda each: each[0])
    switches = (n for n in range(1, len(sizes)) if chosen[n] != chosen[n - 1])
    return [
        (0, chosen[0]),
        *((math.isqrt(sizes[n - 1] * sizes[n]) + 1, chosen[n]) for n in switches),
    ]
