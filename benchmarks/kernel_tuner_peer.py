"""Kernel Tuner's strategies on a recorded table, through its own simulation runner."""

from __future__ import annotations

import contextlib
import io
import random
import warnings
from typing import Any

import numpy as np
from kernel_tuner import util
from kernel_tuner.interface import Options, strategy_map
from kernel_tuner.runners.simulation import SimulationRunner
from kernel_tuner.searchspace import Searchspace

_RESTARTS = 20


class _Noting(SimulationRunner):
    """Keeps the time of each distinct config, in order. As for us, a repeat is free."""

    def __init__(self) -> None:
        super().__init__(None, Options(kernel_name="table"), Options(quiet=True), 1, [])
        self.times_ms: dict[tuple[int, ...], float] = {}

    def run(self, configs: Any, options: Any) -> Any:
        results = super().run(configs, options)
        for config, result in zip(configs, results, strict=True):
            if result:
                failed = "__error__" in result
                self.times_ms.setdefault(tuple(config), np.nan if failed else result["time"])
        return results


class KernelTuner:
    """`tune_kernel` would build the space again for each seed, which takes most of its time."""

    def __init__(self, table: Any) -> None:
        names = [name for name in table if name not in ("time_ms", "status")]
        rows = dict(zip(map(tuple, table[names].to_numpy().tolist()), table.time_ms, strict=True))
        self._knobs = {name: sorted(table[name].unique().tolist()) for name in names}
        self._cache = {}
        for row, time_ms in rows.items():
            failure = {"__error__": util.RuntimeFailedConfig()} if np.isnan(time_ms) else {}
            entry = {**dict(zip(names, row, strict=True)), "time": time_ms, **failure}
            self._cache[",".join(map(str, row))] = entry

        def listed(**config: int) -> bool:
            return tuple(config[name] for name in names) in rows

        self._listed = listed
        with contextlib.redirect_stdout(io.StringIO()):
            self._space = Searchspace(self._knobs, [listed], 10**9, framework="bruteforce")
        assert self._space.size == len(rows)

    def times_ms(self, strategy: str, trials: int, seed: int) -> list[float]:
        random.seed(seed)
        np.random.seed(seed)
        runner = _Noting()
        options = Options(
            tune_params=self._knobs,
            restrictions=[self._listed],
            restrictions_unmodified=[self._listed],
            objective=["time"],
            objective_higher_is_better=[False],
            strategy_options=Options(max_fevals=trials),
            max_fevals=trials,
            budget=util.TuningBudget(None, trials),
            cache=self._cache,
            cachefile=None,
            metrics=None,
            verbose=False,
            seed=seed,
        )
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            for _ in range(_RESTARTS):  # some strategies end early, and would waste their budget
                if not options.budget.is_done():
                    strategy_map[strategy].tune(self._space, runner, options)
        return list(runner.times_ms.values())[:trials]
