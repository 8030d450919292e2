"""Run the real `tune` command in a folder of its own."""

import atexit
import functools
import json
import os
import subprocess
import sys
import time
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil

import fusetune
from fusetune.runners.workers import ForkServer, Worker

ROOT = Path(__file__).parents[2]
SMALL = "workload: {op: gemm, m: 24, n: 40, k: 32}\ntarget: {kind: cpu, threads: 1}\n"


_LIBRARIES = "LD_LIBRARY_PATH"  # which a process reads only as it starts


@functools.cache
def _warm(libraries):
    with mock.patch.dict(os.environ, {_LIBRARIES: libraries}):
        started = ForkServer("tests.support.warm")
    atexit.register(started.close)
    return started


def start_fork_server(command, pass_fds, env, stdout, **options):
    """In place of subprocess.Popen: the usual fork server starts as a fork of the warm process."""
    if "fusetune.runners.build" not in command:
        return subprocess.Popen(command, pass_fds=pass_fds, env=env, stdout=stdout, **options)
    worker, (control,) = Worker(_warm(env.get(_LIBRARIES, ""))), pass_fds
    arguments = command[command.index(str(control)) + 1 :]
    worker.call("tests.support.warm:order", arguments, Path.cwd(), env, stdout.name, limit_s=240)
    connection = worker.start()
    connection.send(("tests.support.warm:serve", None))
    send_handle(connection, control, None)

    def wait():
        connection.poll(240)  # it never answers, but closes as the process ends
        worker.close()

    return SimpleNamespace(kill=worker.close, wait=wait)


def _checked(wanted, status, out, err):
    assert status == wanted, out + err
    assert "Traceback" not in err, err
    return out, err


class Project:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.scratch = folder / "scratch"
        self.scratch.mkdir(exist_ok=True)
        self.environment = {**os.environ, "TMPDIR": str(self.scratch), "PYTHONPATH": str(ROOT)}
        self.environment |= environment
        self.environment.pop("UV_RUN_RECURSION_DEPTH", None)

    def write(self, spec):
        (self.folder / "spec.yaml").write_text(spec)

    def start(
        self,
        *words,
        python=sys.executable,
        program=("-m", "tests.support.tune"),
        output=subprocess.PIPE,
        **environment,
    ):
        return subprocess.Popen(
            [python, *program, *words],
            cwd=self.folder,
            env=self.environment | environment,
            stdout=output,
            stderr=output,
            text=True,
        )

    def finish(self, process, status=0):
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.kill()
        return _checked(status, process.returncode, out, err)

    def _in_a_fork(self, program, words, status, environment):
        environment = self.environment | environment
        call = "tests.support.warm:run", program, words, self.folder, environment
        return _checked(status, *_warm(environment.get(_LIBRARIES, "")).call(*call, limit_s=240))

    def tune(self, *words, status=0, **environment):
        return self._in_a_fork("tune", words, status, environment)

    def script(self, name, code=None, **environment):
        """Run a Python file as `tune` is run: with the imports made, and with brief timings."""
        if code:
            (self.folder / name).write_text(code)
        return self._in_a_fork("python", [name], 0, environment)

    def json(self, *words, **options):
        return json.loads(self.tune(*words, "--json", **options)[0])["workloads"]

    def python(self, code, **environment):
        return self.finish(self.start(program=("-c", code), **environment))[0]

    def results(self, role="search"):
        frame = fusetune.load_results(self.folder / "results")
        return frame[frame.role == role]

    def wait_for_trials(self, count):
        wait_until(lambda: len(list(self.folder.glob("results/part-*"))) >= count)


def wait_until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(processes):
    def living(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(living, processes))
