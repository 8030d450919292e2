"""Build on a Dask cluster. If the cluster fails, build here, so that no config is blamed for it."""

from __future__ import annotations

import atexit
import hashlib
import logging
import pickle
import threading
import time
import uuid
import warnings
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from fusetune.devices import host
from fusetune.devices.library import Library
from fusetune.devices.target import Target
from fusetune.errors import PACKAGE, CandidateError, FusetuneError, InputError, install_hint
from fusetune.runners.builder import Builder, local_width
from fusetune.runners.protocol import Recipe
from fusetune.runners.rpc.addresses import Address, parse_address
from fusetune.runners.rpc.wire import SILENCE_S
from fusetune.runners.workers import ForkServer
from fusetune.spaces.space import Config

_CONNECT_S, _STEP_S = 5, 1
_MOST_AT_ONCE = 64
_CODE_SUFFIXES = (".py", ".c", ".h", ".cu", ".cuh", ".cl")

Built = tuple[Library | CandidateError, dict[str, bytes]]


class Farm(Builder):
    """A builder that sends its builds to Dask workers."""

    def __init__(
        self,
        scheduler: Address,
        target: Target,
        fork_server: ForkServer,
        recipe: Recipe,
        limit_s: float,
    ) -> None:
        self._client, self._scheduler = _client(scheduler), scheduler
        self._needs = _toolchain(any_machine=bool(target.cross) or target.kind == "opencl")
        self._local_slots = threading.Semaphore(local_width(target))
        self._abandoned = False
        workers = self._dask_workers()
        self.elsewhere = bool(workers) and not any(each.is_loopback for each in workers)
        width = min(sum(workers.values()), _MOST_AT_ONCE) or local_width(target)
        super().__init__(fork_server, recipe, limit_s, width)

    def wait_until_idle(self) -> None:
        if not self.elsewhere:
            super().wait_until_idle()

    def _dask_workers(self) -> dict[Address, int]:
        """Return each Dask worker's thread count, or nothing once the scheduler has failed."""
        if not self._abandoned:
            try:
                found = self._client.sync(self._client.scheduler.ncores, callback_timeout=SILENCE_S)
                return {parse_address(address): threads for address, threads in found.items()}
            except Exception:  # a scheduler that is gone shows in many ways
                self._abandoned = True
        return {}

    def _outcome(self, config: Config, folder: Path, sources: bool) -> Library | CandidateError:
        try:
            outcome, files = self._build_on_dask(config, sources)
        except Exception as error:
            cause = str(error).rstrip(".") or type(error).__name__
            warnings.warn(f"Building here, not at {self._scheduler}: {cause}.", stacklevel=1)
            self.elsewhere = False
            with self._local_slots:
                return super()._outcome(config, folder, sources)
        for name, content in files.items():
            (folder / Path(name).name).write_bytes(content)
        if isinstance(outcome, Library):
            return replace(outcome, path=folder / outcome.path.name)
        return outcome

    def _build_on_dask(self, config: Config, sources: bool) -> Built:
        """Build one config on the cluster. If its worker dies, Dask gives the task to another."""
        no_workers = FusetuneError("no Dask worker is there, or the scheduler doesn't answer")
        if not self._dask_workers():
            raise no_workers
        order = pickle.dumps((self.recipe, self._limit_s))
        task = self._client.submit(
            build_for, self._needs, order, dict(config), sources, key=f"build-{uuid.uuid4().hex}"
        )
        deadline = time.monotonic() + 2 * self._limit_s + SILENCE_S
        try:
            while time.monotonic() < deadline:
                try:
                    return task.result(_STEP_S)
                except TimeoutError:
                    if not self._dask_workers():
                        raise no_workers from None
            raise FusetuneError("a Dask worker doesn't answer")
        finally:
            task.release()


@cache
def _client(scheduler: Address) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError(f"runner.dask needs Dask. {install_hint('dask')}") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return distributed.Client(f"tcp://{scheduler}", timeout=_CONNECT_S, set_as_default=False)
    except OSError:
        raise FusetuneError(
            f"No Dask scheduler answers at {scheduler}. Start one, or remove runner.dask."
        ) from None


def _toolchain(any_machine: bool) -> dict[str, str]:
    """Return the versions that a Dask worker must match, and the processor unless `any_machine`."""
    versions = {name: metadata.version(name) for name in ("fusetune", "apache-tvm")}
    versions["fusetune"] += f"+{_code_digest()}"
    return versions if any_machine else {**versions, "processor": host.machine()}


@cache
def _code_digest() -> str:
    """Hash the package's source. Two checkouts of one version may build different kernels."""
    package, digest = PACKAGE, hashlib.sha256()
    for file in sorted(path for path in package.rglob("*") if path.suffix in _CODE_SUFFIXES):
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()[:12]


_dask_thread_state = threading.local()


def build_for(needs: dict[str, str], order: bytes, config: Config, sources: bool) -> Built:
    """Build a config in a Dask worker, and return the outcome and its files.

    `order` is the pickled recipe and time limit. The build runs in a child process, so the Dask
    worker outlives its crashes and hangs.
    """
    for name, found in _toolchain(any_machine=False).items():
        if needs.get(name, found) != found:
            raise FusetuneError(f"a Dask worker's {name} is {found}, and this run's {needs[name]}")
    state = vars(_dask_thread_state)
    if "fork server" not in state:
        state["fork server"] = ForkServer()
        atexit.register(state["fork server"].close)
    if state.get("order") != order:
        if "builder" in state:
            state["builder"].close()
        recipe, limit_s = pickle.loads(order)
        state.update(order=order, builder=Builder(state["fork server"], recipe, limit_s, width=1))
    candidate = state["builder"].submit(config, sources).result()
    if not isinstance(outcome := candidate.outcome, Library):
        return outcome, {}
    files = filter(Path.is_file, outcome.path.parent.iterdir())
    return outcome, {file.name: file.read_bytes() for file in files}
