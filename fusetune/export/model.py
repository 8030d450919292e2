"""The weights and workspace that a model's library takes after its inputs and outputs."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import threading
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from fusetune.arrays import Argument, Array
from fusetune.errors import InputError
from fusetune.export.manifest import ModelEntry

_HUGE_PAGE_BYTES = 2 * 2**20


def on_huge_pages(nbytes: int) -> Array:
    """Allocate bytes, on huge pages if the system allows, which spare a stream its TLB misses.

    The tail that doesn't fill a huge page gets ordinary ones, so no memory is wasted.
    """
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(memory, np.uint8)
    start, length = -whole.ctypes.data % _HUGE_PAGE_BYTES, nbytes - nbytes % _HUGE_PAGE_BYTES
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and it may not
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory.madvise(mmap.MADV_HUGEPAGE, start, length)
    return whole[start : start + nbytes]


def read_weights(folder: Path, entry: ModelEntry) -> Array:
    """Read a model's weights, and verify their hash."""
    path = folder / entry.weights_file
    if path.is_file() and path.stat().st_size == entry.weights.nbytes:
        content = on_huge_pages(entry.weights.nbytes)
        with path.open("rb") as file:
            file.readinto(content.data)
        if hashlib.sha256(content.data).hexdigest() == entry.weights_sha256:
            return content
    raise InputError(f"{path} is missing or damaged. Copy the whole folder, or export again.")


class HostModelArrays:
    """A CPU model's weights, and a workspace for each calling thread."""

    def __init__(self, weights: Array | None, workspace: Argument) -> None:
        self._weights, self._workspace = tvm_ffi.from_dlpack(weights), workspace
        self._local = threading.local()

    def get(self) -> tuple[Any, Any]:
        try:
            return self._local.arrays
        except AttributeError:
            workspace = tvm_ffi.from_dlpack(on_huge_pages(self._workspace.nbytes))
            self._local.arrays = self._weights, workspace
            return self._local.arrays
