"""A bundle's manifest, bundle.json. docs/bundles.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fusetune.arrays import Argument
from fusetune.devices.target import CpuTarget, CudaTarget
from fusetune.errors import InputError, too_new
from fusetune.operators.registry import FROM_FILES, WORKLOADS
from fusetune.runners.protocol import Limits, Setup
from fusetune.workloads.template import Custom
from fusetune.workloads.workload import Workload

FORMAT_VERSION = 3
FILE_NAME = "bundle.json"
KNOWN_FOLDER = "known"  # earlier measurements of the finalists, which are confirmed again
CASES_FOLDER = "cases"  # a template's inputs and answers
_VERSION_KEY = "fusetune_bundle"
_KIND_KEY = "op"
_WORKLOADS: dict[str, Any] = {Custom.op: Custom, **WORKLOADS, **FROM_FILES}


@dataclass(frozen=True)
class Packed:
    """A packed candidate: a library or a device program in `file`, or why its build failed."""

    file: str | None = None
    digest: str = ""
    packed_b: Argument | None = None
    status: str | None = None
    error: str = ""
    needs_headers: bool = False
    extensions: Sequence[str] = ()  # of the CPU's instruction set, which its code needs


@dataclass(frozen=True)
class Batch:
    """The candidates for one shape, in order, keyed by the canonical text of their configs.

    `forgone` names the extensions that they would have used, had the packing machine had them.
    """

    setup: Setup
    limits: Limits
    candidates: dict[str, Packed]
    forgone: Sequence[str] = ()


@dataclass(frozen=True)
class Contents:
    """Everything that bundle.json holds."""

    kind: str
    tvm_version: str
    family_versions: dict[str, int]
    seconds: float | None
    batches: tuple[Batch, ...]

    def write(self, root: Path) -> None:
        content: dict[str, Any] = {_VERSION_KEY: FORMAT_VERSION, **asdict(self)}
        for written, batch in zip(content["batches"], self.batches, strict=True):
            written["setup"]["workload"][_KIND_KEY] = batch.setup.workload.op
        (root / FILE_NAME).write_text(json.dumps(content, default=lambda _pickled_code: None))


def _kind_by_fields(given: dict[str, Any]) -> str:
    """Infer a workload's op from its fields, for older bundles that don't store the op."""
    kinds = (
        name
        for name, kind in _WORKLOADS.items()
        if given.keys() <= kind.__dataclass_fields__.keys()
    )
    return next(kinds, "")


def read_contents(root: Path) -> Contents:
    """Read a bundle's manifest.

    Every format up to ours is accepted, since an upgraded bundle keeps its own.
    """

    def packed(fields: dict[str, Any]) -> Packed:
        fields["packed_b"] = fields["packed_b"] and Argument.from_json(fields["packed_b"])
        return Packed(**fields)

    def workload(fields: dict[str, Any]) -> Workload:
        kind = _WORKLOADS.get(fields.pop(_KIND_KEY, None) or _kind_by_fields(fields))
        if kind is None:
            raise InputError(
                "This bundle holds a kind of workload that this fusetune doesn't have."
            )
        return kind.from_json(fields).as_received(root / CASES_FOLDER, root)

    def batch(fields: dict[str, Any]) -> Batch:
        setup = fields["setup"]
        # Format 1 stored the workload under "gemm".
        setup["workload"] = workload(setup.pop("gemm", None) or setup["workload"])
        setup["target"] = (CudaTarget if content["kind"] == "cuda" else CpuTarget)(
            **setup["target"]
        )
        candidates = {config: packed(each) for config, each in fields["candidates"].items()}
        return Batch(
            Setup(**setup), Limits(**fields["limits"]), candidates, fields.get("forgone", ())
        )

    content = json.loads((root / FILE_NAME).read_text())
    if (version := content.pop(_VERSION_KEY)) > FORMAT_VERSION:
        raise too_new("This bundle", "bundle", version, FORMAT_VERSION)
    return Contents(**content | {"batches": tuple(map(batch, content["batches"]))})
