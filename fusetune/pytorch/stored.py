"""The exports that a results folder keeps, in `torch/GRAPH/WEIGHTS/`, each named by a digest."""

from __future__ import annotations

import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from fusetune.devices import host
from fusetune.errors import InputError, unwritable
from fusetune.export.loading import load
from fusetune.export.manifest import FILE_NAME

_FORMAT = 1
_REFUSAL = "refused.txt"


@cache
def _builder(device: str) -> tuple[str, ...]:
    name = torch.cuda.get_device_name() if device == "cuda" else host.host_cpu(1).name
    return name, torch.__version__, version("fusetune"), str(_FORMAT)


class StoredGraph:
    """The folder of one graph, at some sizes and options, on this kind of device."""

    def __init__(self, results: Path, device: str, description: object) -> None:
        text = repr((_builder(device), description))
        self._folder = results / "torch" / hashlib.sha256(text.encode()).hexdigest()[:16]

    def find(self, weights: str) -> Any:
        """Load the export for these weights, or return None if it is missing or damaged."""
        with suppress(InputError):
            return load(self._folder / weights)
        return None

    def make(self, weights: str, build: Callable[[Path, bool], None]) -> Any:
        """Build an export and load it. `build` gets its folder, and whether the graph is tuned.

        A refusal is kept too, so that the next process doesn't wait for the same answer.
        """
        refusal = self._folder / _REFUSAL
        with self._locked():
            if (built_meanwhile := self.find(weights)) is not None:
                return built_meanwhile
            if refusal.exists():
                raise InputError(f"{refusal.read_text()} To try again, delete {refusal}.")
            is_tuned = any(self._folder.glob(f"*/{FILE_NAME}"))
            try:
                build(self._folder / weights, is_tuned)
            except InputError as error:
                if not is_tuned:
                    refusal.write_text(str(error))
                raise
        return load(self._folder / weights)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Make processes that start together take turns, so that only the first one tunes."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = (self._folder / "lock").open("a")
        except OSError as error:
            raise unwritable(self._folder, error, "Give another folder as results.") from None
        with lock:
            with suppress(OSError):  # clusters' file systems often have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
