"""A kernel for a GPU as plain data: CUDA source, and the launches that make up one call."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from fusetune.arrays import ITEM_BYTES, Argument

WORKSPACE = "workspace"


@dataclass(frozen=True)
class TensorMap:
    """An array as TMA addresses it, in the 128-byte swizzle. Sizes go innermost first."""

    array: str
    dtype: str
    sizes: tuple[int, int, int]
    box: tuple[int, int, int]

    @property
    def strides_bytes(self) -> tuple[int, int]:
        row = self.sizes[0] * ITEM_BYTES[self.dtype]
        return row, row * self.sizes[1]


# As cuTensorMapEncodeTiled numbers them: no interleave, the 128-byte swizzle, L2 fetches of 256
# bytes, and zeros beyond the edges.
TENSOR_MAP_OPTIONS = (0, 3, 3, 0)


def usable_multiprocessors(count: int, cluster: int) -> int:
    """Return how many of `count` multiprocessors can be filled with clusters of this size.

    A cluster lies within one group of multiprocessors, and a group divides evenly into pairs but
    not into fours.
    """
    return count if cluster <= 2 else count * 11 // 12


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel. Each argument is an array's name, a tensor map, or a size.

    Sizes may vary, here and in the grid and the maps. A launch whose grid is empty is skipped.
    """

    kernel: str
    arguments: tuple[str | TensorMap | int, ...]
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int = 0
    # A persistent kernel walks over its tiles with no more blocks than can run at once: this many
    # on each multiprocessor, in whole clusters.
    resident_blocks: int = 0
    cluster: int = 1

    def grid_on(self, multiprocessors: Any, least: Any = min, most: Any = max) -> tuple[Any, int]:
        """Return the grid to launch on a GPU with this many multiprocessors.

        The count may be an expression in TVM's IR, if `least` and `most` are the IR's min and max.
        """
        if not self.resident_blocks:
            return self.grid
        usable = usable_multiprocessors(multiprocessors, self.cluster)
        clusters = most(1, self.resident_blocks * usable // self.cluster)
        return least(self.grid[0], clusters * self.cluster), 1


@dataclass(frozen=True)
class DeviceProgram:
    """CUDA source, with the launches and the workspace that make up one call."""

    source: str
    launches: tuple[Launch, ...]
    workspace: Argument | None = None

    @property
    def digest(self) -> str:
        """A hash of the program.

        It is the same whichever compiler builds it, so a bundle's rows and a run's agree.
        """
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> DeviceProgram:
        def restore(fields: dict[str, Any]) -> Any:
            fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
            kinds: dict[str, Any] = {"source": cls, "kernel": Launch, "box": TensorMap}
            return next((kinds[key] for key in kinds if key in fields), Argument)(**fields)

        return json.loads(text, object_hook=restore)
