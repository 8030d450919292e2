import os
import signal
from contextlib import closing

import pytest

from fusetune.runners.workers import Nursery
from tests.support import emulator
from tests.support.commands import Project
from tests.support.gpus import REAL_GPU, Gpu

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# As in a worker: with a driver present, TVM would compile the CUDA that it is only asked to write.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
# The tests start hundreds of processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def nursery():
    with closing(Nursery()) as started:
        yield started


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return emulator.build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu_project(tmp_path, stand_in):
    """The same folder as `project`, on a machine whose driver is the stand-in."""
    project = Project(tmp_path, **stand_in)
    project.environment.pop("CUDA_VISIBLE_DEVICES", None)
    return project


@pytest.fixture(scope="module")
def emulated(stand_in):
    with closing(Gpu(stand_in)) as gpu:
        yield gpu


@pytest.fixture(scope="module", params=["emulated", *["real"] * bool(REAL_GPU)])
def gpu(request):
    """The emulator, and this machine's GPU too if it has one."""
    if request.param == "emulated":
        yield request.getfixturevalue("emulated")
    else:
        with closing(Gpu()) as real:
            yield real
