"""Keep a model's weights in files, so that no pass holds more than one of them in memory."""

from __future__ import annotations

import hashlib
import math
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusetune.arrays import Array, numpy_dtype
from fusetune.workloads.graph.layout import Shape


@dataclass(frozen=True)
class Stored:
    """An array whose bytes are the whole of a file."""

    file: Path
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def read(self) -> Array:
        return np.fromfile(self.file, numpy_dtype(self.dtype)).reshape(self.shape)


def store(array: Array, folder: Path, name: str = "") -> Stored:
    """Write an array into `folder`, by default under a hash of its content."""
    content = np.ascontiguousarray(array).reshape(-1).view("uint8")
    file = folder / (name or hashlib.sha256(content.data).hexdigest()[:24])
    if not file.exists():
        content.tofile(partial := folder / uuid.uuid4().hex)  # other workers may want it too
        partial.replace(file)
    return Stored(file, array.shape, array.dtype.name)
