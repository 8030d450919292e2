"""Put a device program through the runner's own check, on the emulator or on a real GPU."""

import itertools
import os
from dataclasses import replace
from unittest import mock

import pytest

from fusetune.devices.cuda.compiler import compile_cubin
from fusetune.devices.cuda.driver import find_gpu
from fusetune.devices.library import Library
from fusetune.devices.opencl.discovery import find_opencl
from fusetune.devices.target import CudaTarget
from fusetune.errors import CandidateError, InputError
from fusetune.runners.protocol import Limits, Setup
from fusetune.runners.workers import ForkServer, Worker, WorkerError
from fusetune.spaces.union import family_space
from fusetune.tuning.job import Job

_CHECKING = "tests.support.checking"
REAL_GPU = find_gpu()
H100 = CudaTarget.from_arch("sm_90a")


class Gpu:
    def __init__(self, stand_in=None):
        # With few multiprocessors, a persistent block takes several tiles even of a small shape.
        self.target = replace(H100 if stand_in else REAL_GPU, multiprocessors=2)
        self._emulated = bool(stand_in)
        # Arrays then end within 16 bytes of an unreadable page.
        settings = {"STAND_IN_TAKES_SOURCE": "1", "STAND_IN_ALIGNMENT": "16"}
        with mock.patch.dict(os.environ, {**stand_in, **settings} if stand_in else {}):
            self._fork_server = ForkServer(_CHECKING)
        self._worker, self._names = Worker(self._fork_server), itertools.count()

    def close(self):
        self._fork_server.close()

    def failure(self, gemm, program, rounds_early=False):
        """What is wrong with the program, or None. The emulator runs it in both of its orders."""
        folder = self._fork_server.scratch / str(next(self._names))
        folder.mkdir()
        (folder / "kernel.json").write_text(program.to_json())
        if self._emulated:
            (folder / "kernel.cubin").write_text(program.source)
        else:
            compile_cubin(program.source, self.target.build_arch, folder)
        kernel = Library(folder / "kernel.cubin", program.digest, None)
        setup = Setup(gemm, self.target, "warm")
        try:
            self._worker.call(f"{_CHECKING}:check_twice", setup, kernel, rounds_early, limit_s=120)
        except (CandidateError, WorkerError) as error:
            return str(error)
        return None


def gpu_job(family, gemm, arch="sm_90", **pins):
    """For a GPU that isn't here."""
    target = CudaTarget.from_arch(arch)
    space, problems = family_space([family], gemm, target, pins)
    assert not problems
    return Job(Setup(gemm, target, "cold", graphs=True), (family,), space, Limits(120, 60))


def opencl_or_skip():
    try:
        return find_opencl()
    except InputError as error:
        pytest.skip(str(error))
