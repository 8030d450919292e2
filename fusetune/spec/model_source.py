"""Read the `workload` section of `op: graph`: the model's files and settings."""

from __future__ import annotations

import glob
import os
from dataclasses import replace
from pathlib import Path

from fusetune.devices.requirements import require_onnx, require_torch
from fusetune.devices.target import Target
from fusetune.errors import InputError
from fusetune.spec.document import Document
from fusetune.spec.sections import GraphSection, read_section
from fusetune.spec.sizes import resolved, shapes_from
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.graph.precisions import PRECISIONS, USUAL_PRECISIONS

_MOST_SAMPLES = 1000


def read_source(document: Document) -> Source | None:
    """Return the model's files and settings, or record an error and return None."""
    section = read_section(document, "workload", GraphSection)
    if not section:
        return None
    folder = document.folder
    if sum(map(bool, (section.onnx, section.relax, section.torch))) != 1:
        ways = "onnx: model.onnx, torch: model.py:build or relax: model.py:build"
        document.report(["workload"], f"a graph needs one model. Give {ways}.")
        return None
    if section.function and not section.relax:
        document.report(["workload", "function"], "function is only for relax:. Remove it.")
        return None
    try:
        if section.onnx:
            require_onnx()
        if section.torch:
            require_torch()
    except InputError as error:
        document.report(["workload", "onnx" if section.onnx else "torch"], str(error))
        return None
    settings = section.model_dump(exclude={"op", "torch"})
    for key in (key for key in ("onnx", "params") if settings[key]):
        settings[key] = _path(folder, settings[key])
    key = "sizes"
    try:
        sizes, ranges = resolved(section.sizes)
        key = "inputs"
        settings |= {"sizes": sizes, key: shapes_from(section.inputs, sizes), "ranges": ranges}
    except ValueError as error:
        document.report(["workload", key], f"workload.{key} {error}")
        return None
    settings["point"] = ranges.first if ranges else {}
    samples = [file for name in section.sample for file in _matching(folder, name)]
    if len(samples) > _MOST_SAMPLES:
        message = f"sample names {len(samples)} files, and every trial runs on them all. "
        document.report(["workload", "sample"], f"{message}Give at most {_MOST_SAMPLES}.")
        return None
    settings |= {"sample": next(iter(samples), None), "more_samples": tuple(samples[1:])}
    if section.precision and section.max_error is None:
        message = "precision needs a limit on the error. Add one, such as max_error: 0.02."
        document.report(["workload", "precision"], message)
    elif section.max_error is not None and section.dtype not in (None, "float32"):
        message = "dtype narrows every matmul, and max_error has the search choose. Remove one."
        document.report(["workload", "dtype"], message)
    return Source(folder, **settings)


def _path(folder: Path, name: str) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111 (never raises)


def _matching(folder: Path, name: str) -> list[Path]:
    """Return a folder's .npz files, those that a name with * or ? matches, or else its one path."""
    if os.path.isdir(path := _path(folder, name)):  # noqa: PTH112 (never raises)
        return sorted(path.glob("*.npz")) or [path]
    if os.path.lexists(path):
        return [path]
    found = glob.glob(os.path.expanduser(name), root_dir=folder)  # noqa: PTH111, PTH207
    return [folder / each for each in sorted(found)] or [path]


def with_precisions(document: Document, source: Source, target: Target) -> Source:
    """Return the source with the precisions to search, and record any that the target lacks."""
    known = PRECISIONS[target.kind]
    for name in (name for name in source.precision if name not in known):
        message = f"target: {target.kind} has no {name} kernels to search. Use {', '.join(known)}."
        document.report(["workload", "precision"], message)
    if source.max_error is None or source.precision:
        return source
    return replace(source, precision=tuple(name for name in USUAL_PRECISIONS if name in known))
