"""A built kernel, as a device loads it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fusetune.arrays import Argument


@dataclass(frozen=True)
class ModelParts:
    """What a model's library has beyond a single kernel's.

    Its function takes `weights` and `workspace` last, and calls `steps` kernels.

    A narrowed model has `checks`, a pickle of `runners.steps.StepCheck`s. Its file of weights then
    goes on beyond `weights`, with those that the checks need unpacked.
    """

    FILE_NAME: ClassVar[str] = "weights.bin"  # beside the library

    weights: Argument
    workspace: Argument
    weights_digest: str
    steps: int
    checks: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Library:
    """A built kernel. Equal digests mean the same program."""

    path: Path
    digest: str
    packed_b: Argument | None
    function: str = ""  # a bare cubin has none: its launches are listed beside it
    model: ModelParts | None = None
    extensions: tuple[str, ...] = ()  # of the CPU's instruction set, which its code needs

    @property
    def bare(self) -> bool:
        """Whether it is a cubin alone, with no TVM library around it."""
        return self.path.suffix == ".cubin"
