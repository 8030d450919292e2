"""Results folders with made-up times, written by the real store, and `tune` run in this process."""

import json
from contextlib import closing

from fusetune.cli import app
from fusetune.results.goal import Goal
from fusetune.results.record import Identity, Measurement
from fusetune.results.store import Store
from fusetune.spaces.space import config_json

CPU, GPU = "cpu Zen avx2 threads=2", "cuda NVIDIA H100 sm_90"
MODEL = "graph toy"


def gemm(m=64, n=64, k=64, rest="float32->float32"):
    return f"gemm m={m} n={n} k={k} {rest}"


def row(tile, time_ms, role="search", family="cpu", spread=0.01, **more):
    config = config_json({"family": family, "tile": tile})
    timed = {"time_ms": time_ms, "spread_ms": spread * time_ms, "samples": 20} if time_ms else {}
    failed = {} if time_ms else {"status": "wrong", "error": "off by 1"}
    return Measurement(config, role, program=f"{family}{tile}", **(timed | failed | more))


def baseline(time_ms):
    return Measurement('{"library":"numpy"}', "baseline", time_ms=time_ms, spread_ms=0, samples=20)


def confirmed(time_ms, tile=1, **more):
    return [row(tile, 0.9 * time_ms, **more), row(tile, time_ms, "confirm", **more), baseline(3.0)]


def store(
    folder, rows, workload=None, device=CPU, timing="warm", version=1, families=("cpu", "mma")
):
    """One run. Gives its id."""
    folder.mkdir(exist_ok=True)
    versions = dict.fromkeys(families, version)
    with closing(Store(folder)) as run:
        run.add(Identity(workload or gemm(), device, timing, "0.27", versions), rows)
    return run.run_id


def narrowed(precisions, time_ms, error, limit, role="search", held_out=None):
    """A row of a model that has max_error. A probe takes a knob and its value."""
    config = {f"precision.group{n}": each for n, each in enumerate(precisions)} | {"kernels": {}}
    config = dict(zip(("knob", "value"), precisions, strict=True)) if role == "probe" else config
    errors = {"error": error} | ({} if held_out is None else {"held_out_error": held_out})
    metrics = json.dumps({"time_ms": time_ms, **errors, "max_error": limit})
    timed = {"spread_ms": 0.01 * time_ms, "samples": 20, "metrics": metrics}
    stored = Measurement(config_json(config), role, program="+".join(precisions), **timed)
    return Goal(bounds=dict.fromkeys(errors, (0, limit))).judged(stored)


def store_model(folder, rows, workload=MODEL):
    return store(folder, rows, workload, families=["graph"])


class Tune:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words, status=0):
        assert (app([*map(str, words)], standalone_mode=False) or 0) == status
        return self._capsys.readouterr().out

    def json(self, *words, status=0):
        return json.loads(self(*words, "--json", status=status))["workloads"]
