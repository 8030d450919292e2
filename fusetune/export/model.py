"""What a model's library takes beside its inputs and outputs."""

from __future__ import annotations

import hashlib
import threading
from pathlib import Path
from typing import Any

from fusetune import native
from fusetune.errors import InputError
from fusetune.export.arrays import Memory
from fusetune.export.manifest import ModelEntry
from fusetune.workload import numpy_dtype


class ModelArrays:
    """The weights, read once, and a workspace for each thread that calls."""

    def __init__(self, folder: Path, entry: ModelEntry, memory: Memory) -> None:
        path, weights = folder / entry.weights_file, entry.weights
        content = native.aligned_empty(weights.shape, numpy_dtype(weights.dtype))
        if path.is_file():
            with path.open("rb") as file:
                file.readinto(content.data)
        if hashlib.sha256(content.data).hexdigest() != entry.weights_sha256:
            raise InputError(
                f"{path} is missing or damaged. Copy the whole folder, or export again."
            )
        self._weights, self._workspace = memory.place(weights.name, content), entry.workspace
        self._memory, self._local = memory, threading.local()

    def __call__(self) -> tuple[Any, Any]:
        if not hasattr(self._local, "workspace"):
            self._local.workspace = self._memory.empty(self._workspace)
        return self._weights, self._local.workspace
