"""Seeded random functions, lengths and configs, through the runner's own check."""

import os
import random
from contextlib import closing
from unittest import mock

import pytest

from fusetune.devices import host
from fusetune.operators.elementwise.family import ELEMENTWISE
from fusetune.operators.elementwise.workload import BINARY, UNARY, Elementwise
from fusetune.runners.protocol import Setup
from fusetune.runners.workers import ForkServer
from fusetune.spaces.union import family_space
from fusetune.tuning.job import Job
from tests.support.gpus import H100, opencl_or_skip
from tests.support.jobs import LIMITS

LENGTHS = (1, 3, 64, 1001, 4096, 70_001)


def failures(fork_server, target, functions, dtypes, baseline=False):
    rng = random.Random(0)
    for fn in functions:
        work = Elementwise(fn, rng.choice(LENGTHS), rng.choice(dtypes))
        space, _ = family_space([ELEMENTWISE], work, target, {})
        config = space.draw(rng)
        job = Job(Setup(work, target, "warm"), (ELEMENTWISE,), space, LIMITS)
        with job.runner(fork_server) as runner:
            rows = runner.compare([runner.build(config).result()], seconds=0.001)
        assert len(rows) == 1 + baseline
        yield from ((work, config, row.role, row.error) for row in rows if not row.ok)


@pytest.mark.slow
def test_on_the_cpu_beside_numpy(fork_server):
    every, dtypes = (*BINARY, *UNARY), ["float32", "float16"]
    assert not [*failures(fork_server, host.host_cpu(), every, dtypes, baseline=True)]


@pytest.mark.slow
def test_on_opencl(fork_server):
    assert not [*failures(fork_server, opencl_or_skip(), ["add", "gelu", "sigmoid"], ["float32"])]


def test_on_the_emulated_gpu(stand_in):
    with mock.patch.dict(os.environ, stand_in), closing(ForkServer()) as fork_server:
        assert not [*failures(fork_server, H100, ["maximum", "silu"], ["float32"])]


@pytest.mark.parametrize("fn", ["divide", "gelu"])
def test_float16_builds_for_cuda(fork_server, fn):
    work = Elementwise(fn, 2**31 - 4, "float16")
    space, _ = family_space([ELEMENTWISE], work, H100, {})
    with Job(Setup(work, H100, "cold"), (ELEMENTWISE,), space, LIMITS).runner(
        fork_server
    ) as runner:
        candidate = runner.build(space.default).result()
        source = candidate.outcome.path.with_suffix(".cu").read_text()
    assert "blockIdx.x" in source
    assert "threadIdx.x" in source
