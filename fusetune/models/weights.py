"""A model's constants in one file, each as its kernel reads it. Runs in a worker."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import numpy as np

from fusetune.graph.arena import ALIGNMENT_BYTES
from fusetune.graph.kernels import Place, digest_of
from fusetune.graph.nodes import Node
from fusetune.spaces.cpu.tiling import Tiling
from fusetune.workload import ITEM_BYTES, Argument, numpy_dtype, round_up

_SPARE_FILES = 2  # that no candidate holds, kept for the next one


class Weights:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], tuple[int, Node, Place, Tiling | None]] = {}
        self._size = 0

    @property
    def argument(self) -> Argument:
        return Argument("weights", (max(self._size, ALIGNMENT_BYTES),), "uint8")

    @property
    def digest(self) -> str:
        return digest_of(list(self._entries))

    def add(self, node: Node, place: Place, tiling: Tiling | None) -> int:
        """Gives the offset in bytes. With a tiling that packs, the constant is its B."""
        packed = tiling and tiling.packed_b
        key: tuple[object, ...] = (Path(node.file).name,)
        if tiling and packed:
            key += (tiling.gemm, packed.shape, place.offset)
        if key not in self._entries:
            self._entries[key] = self._size, node, place, tiling if packed else None
            self._size += round_up((packed or node.argument).nbytes, ALIGNMENT_BYTES)
        return self._entries[key][0] + (0 if packed else place.offset * ITEM_BYTES[node.dtype])

    def write(self, path: Path, cache: Path) -> None:
        """Candidates that differ only in their fusion share one file."""
        shared = cache / f"weights-{self.digest}"
        with contextlib.suppress(OSError):
            os.link(shared, path)
            return
        with path.open("wb") as file:
            for offset, node, place, tiling in self._entries.values():
                values = np.fromfile(node.file, numpy_dtype(node.dtype))
                file.seek(offset)
                (tiling.pack(values[place.offset :]) if tiling else values).tofile(file)
            file.truncate(self.argument.nbytes)
        with contextlib.suppress(OSError):  # other workers link and remove these too
            unheld = [each for each in cache.glob("weights-*") if each.stat().st_nlink == 1]
            for stale in sorted(unheld, key=lambda each: each.stat().st_ctime)[:-_SPARE_FILES]:
                stale.unlink()
            os.link(path, shared)
