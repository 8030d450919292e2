"""What a bundle holds besides code. docs/bundles.md describes the format."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fusetune.runners.protocol import Limits, Setup
from fusetune.target import CpuTarget, CudaTarget
from fusetune.workload import Argument, Gemm

FORMAT_VERSION = 1
FILE_NAME = "bundle.json"
KNOWN_FOLDER = "known"  # earlier measurements of the configs that defend their places
_VERSION_KEY = "fusetune_bundle"


@dataclass(frozen=True)
class Packed:
    """A candidate: a CPU library or a device program in `file`, or why it couldn't be made."""

    file: str | None = None
    digest: str = ""
    packed_b: Argument | None = None
    status: str | None = None
    error: str = ""
    needs_headers: bool = False


@dataclass(frozen=True)
class Batch:
    """The candidates for one shape, in order, by the canonical text of their configs."""

    setup: Setup
    limits: Limits
    candidates: dict[str, Packed]


@dataclass(frozen=True)
class Contents:
    kind: str
    tvm_version: str
    family_versions: dict[str, int]
    seconds: float | None
    batches: tuple[Batch, ...]

    def write(self, root: Path) -> None:
        (root / FILE_NAME).write_text(json.dumps({_VERSION_KEY: FORMAT_VERSION, **asdict(self)}))


def read_contents(root: Path) -> Contents:
    """A bundle is only ever read by the code that it carries, so the version needs no check."""

    def packed(fields: dict[str, Any]) -> Packed:
        if b := fields["packed_b"]:
            fields["packed_b"] = Argument(b["name"], tuple(b["shape"]), b["dtype"])
        return Packed(**fields)

    def batch(fields: dict[str, Any]) -> Batch:
        setup, gemm = fields["setup"], fields["setup"]["gemm"]
        setup["gemm"] = Gemm(**gemm | {"epilogue": tuple(gemm["epilogue"])})
        setup["target"] = (CudaTarget if content["kind"] == "cuda" else CpuTarget)(
            **setup["target"]
        )
        candidates = {config: packed(each) for config, each in fields["candidates"].items()}
        return Batch(Setup(**setup), Limits(**fields["limits"]), candidates)

    content = json.loads((root / FILE_NAME).read_text())
    del content[_VERSION_KEY]
    return Contents(**content | {"batches": tuple(map(batch, content["batches"]))})
