"""Run `tune` or a script in a fork of a process that has made the imports, which are most of a run.

It is still a process of its own, with its own fork server and workers. Tests of signals, and of
what is loaded, start it cold.
"""

import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

from fusetune.devices.linker import find_toolchain
from fusetune.runners import fork_server, workers
from fusetune.search.learned import predictor
from fusetune.tuning.standalone import objects
from tests.support import preloaded, tune  # noqa: F401
from tests.support.remembering import remember

remember(predictor, "shipped_trees")
remember(objects, "runtime_object")
for _name in (
    "cli.run",
    "search.sampler",
    "tuning.models.stages",
    "results.frames",
    "analysis.report.page",
    "api.tune_space",
):
    importlib.import_module(f"fusetune.{_name}")
for _target in ("cpu", "cuda"):
    predictor.shipped_trees(f"gemm on {_target}")
    objects.runtime_object(find_toolchain(None), _target)  # of an export's C library


def _become(environment, out, err):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)


def _forked_popen(command, pass_fds, env, stdout, stderr, **_):
    """In place of subprocess.Popen."""

    def serve():
        os.setsid()
        _become(env, stdout, stderr)
        (kept,) = pass_fds
        os.closerange(3, kept)
        os.closerange(kept + 1, 1024)
        fork_server.main(command[command.index(str(kept)) :])

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    return SimpleNamespace(kill=process.kill, wait=process.join)


_ordered = []


def order(*settings):
    """Runs in a worker, before `serve`."""
    _ordered[:] = settings


def serve(control):
    """Turns a worker into a fork server, as `order` has described it."""
    arguments, folder, environment, log = _ordered
    os.chdir(folder)
    sys.path[:] = environment["PYTHONPATH"].split(os.pathsep)
    with Path(log).open("ab") as output:
        _become(environment, output, output)
    fork_server.main([str(control.detach()), *arguments])


def _tune(words):
    sys.argv = ["tune", *words]
    tune.main()


def _python(words):
    sys.argv = [*words]
    sys.path.insert(0, str(Path.cwd()))
    tune.time_briefly()
    runpy.run_path(words[0], run_name="__main__")


def run(program, words, folder, environment):
    """Runs `tune` or `python` in a worker. Gives the exit status, stdout and stderr."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        os.chdir(folder)
        _become(environment, out, err)
        workers.subprocess = SimpleNamespace(Popen=_forked_popen, DEVNULL=None)
        status = 0
        try:
            {"tune": _tune, "python": _python}[program](words)
        except SystemExit as ending:
            status = ending.code
        except Exception:
            status = 1
            traceback.print_exc()
        sys.stdout.flush()
        for file in (out, err):
            file.seek(0)
        return status, out.read(), err.read()
