"""Random small graphs, under random decisions and kernels, against numpy."""

import os

import pytest

from fusetune.devices import host
from tests.support.graphs import failures, random_configs, random_sketch

SEEDS = range(*map(int, os.environ.get("GRAPH_SEEDS", "0 3").split()))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (1 <= n < 3)) for n in SEEDS]
)
def test_every_decision_keeps_the_answer(tmp_path, fork_server, seed):
    threads = min(1 + seed % 2, host.usable_threads())
    job = random_sketch(seed).job(
        tmp_path, fork_server, target=f"{{kind: cpu, threads: {threads}}}"
    )
    assert not failures(job, fork_server, random_configs(job, seed, 2))
