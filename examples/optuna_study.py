"""Use the search in an Optuna study that you already have: only the sampler changes."""

import timeit

import numpy as np
import optuna

import fusetune as ft

points = np.random.default_rng(0).random((1024, 32))


def objective(trial):
    """The time to find each point's farthest neighbour, a block at a time."""
    rows = trial.suggest_int("rows", 8, 1024, log=True)
    dtype = trial.suggest_categorical("dtype", ["float32", "float64"])
    data = points.astype(dtype, order=trial.suggest_categorical("order", ["C", "F"]))
    squares = (data**2).sum(axis=1)

    def farthest():
        blocks = (data[top : top + rows] for top in range(0, len(data), rows))
        return np.concatenate([(squares - 2 * block @ data.T).argmax(axis=1) for block in blocks])

    return 1e3 * min(timeit.repeat(farthest, number=1, repeat=3))


study = optuna.create_study(sampler=ft.RankedSampler(seed=0))
study.optimize(objective, n_trials=30)
print(f"best {study.best_value:.3f} ms with {study.best_params}")
