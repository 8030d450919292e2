import fcntl
import gc
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from fusetune.runners import workers
from fusetune.runners.workers import ForkServer
from tests.support import brief, driver
from tests.support.commands import Project, start_fork_server
from tests.support.gpus import REAL_GPU, Gpu

_PROCESSES = "tests.support.driver.processes"
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# As in a worker: with a driver present, TVM would compile the CUDA that it is only asked to write.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
# The tests start hundreds of processes, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# OpenBLAS's threads would spin for a while in each of those, on a core that another test needs.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make is there to stay, so the collector needn't go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _shared_folder(tmp_path_factory, name):
    """One for all of pytest's processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def shared_work(tmp_path_factory):
    """Imports are made once, and the same code is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILED_FOLDER", str(_shared_folder(tmp_path_factory, "compiled")))
        warmly = SimpleNamespace(Popen=start_fork_server, DEVNULL=subprocess.DEVNULL)
        patch.setattr(workers, "subprocess", warmly)
        yield


@pytest.fixture(scope="session")
def fork_server():
    with closing(ForkServer("tests.support.preloaded")) as started:
        yield started


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Built once for all of pytest's processes, which then share its translated kernels too."""
    folder = _shared_folder(tmp_path_factory, "stand-in")
    with (folder / "environment.json").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.seek(0, os.SEEK_END):
            json.dump(driver.build(folder), file)
        file.seek(0)
        return json.load(file)


@pytest.fixture(scope="session")
def on_stand_in(stand_in):
    """Calls a function of a test module in a new process, with these settings of the stand-in."""
    with mock.patch.dict(os.environ, stand_in):
        started = ForkServer(_PROCESSES)

    def call(function, *arguments, folder=started.scratch, **settings):
        named = function.__module__, function.__name__, arguments, folder, settings
        return started.call(f"{_PROCESSES}:run", *named, limit_s=240)

    with closing(started):
        yield call


@pytest.fixture(scope="session")
def only_wheels(stand_in, tmp_path_factory):
    """The environment of a machine with a driver and no toolkit, whether or not this has one."""
    decoys = tmp_path_factory.mktemp("decoys")  # the loader gives up at a file that is no library
    for name in ("libcudart.so.13", "libnvrtc-builtins.so.13.0"):
        (decoys / name).touch()
    return stand_in | {"LD_LIBRARY_PATH": f"{stand_in['STAND_IN_FOLDER']}/driver:{decoys}"}


@pytest.fixture
def gpu_project(tmp_path, stand_in):
    """The same folder as `project`, on a machine whose driver is the stand-in."""
    return Project(tmp_path, **stand_in)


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


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """One that has only numpy and pyarrow, and that times briefly unless FULL_TIMINGS is set."""
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name in ("numpy", "pyarrow"):
        (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    shutil.copy(brief.__file__, packages / "sitecustomize.py")
    return folder / "bin/python"
