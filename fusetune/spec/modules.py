"""Read `torch:` in a spec, or a module that was given in Python, as an ONNX model."""

from __future__ import annotations

import contextlib
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fusetune.errors import InputError, suggest, with_origin
from fusetune.runners.workers import ForkServer
from fusetune.spec.document import Document, read_document
from fusetune.spec.sections import SECTIONS, GraphSection
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.user_files import load_name

_NOT_FOR_MODULES = ("op", "onnx", "relax", "torch", "function", "kind")
# The section of each key that may be given beside a module. The others are a spec's top level.
_HOMES = {
    **dict.fromkeys(GraphSection.model_fields, "workload"),
    **{key: name for name in ("target", "search") for key in SECTIONS[name].model_fields},
}
KEYS = (*(key for key in _HOMES if key not in _NOT_FOR_MODULES), "space", "runner")


@dataclass
class ModuleDocument(Document):
    """A spec whose module was given in Python. Its `torch` key holds only the module's name."""

    build: Callable[[], Any] = tuple  # a function, which a copy of the document shares


def module_document(module: Any, inputs: Any, keys: Mapping[str, Any]) -> ModuleDocument:
    """Make the spec for a module, from keys that each go in the section that has them."""
    name = type(getattr(module, "_orig_mod", module)).__name__
    data: dict[str, Any] = {"workload": {"op": "graph", "torch": name}}
    for key, value in keys.items():
        if key not in KEYS:
            raise InputError(f"There is no setting '{key}' for a module. {suggest(key, KEYS)}")
        (data.setdefault(_HOMES[key], {}) if key in _HOMES else data)[key] = value
    read = read_document(data)
    given = (module,) if inputs is None else (module, inputs)
    return ModuleDocument(None, read.data, read.text, read.lines, read.errors, lambda: given)


def with_module(
    document: Document, source: Source | None, fork_server: ForkServer
) -> Source | None:
    """Return the source with its module exported, if it has one. Or record an error."""
    if not source or source.onnx or source.relax:
        return source
    if document.errors:  # they are reported before the seconds that PyTorch takes
        return None
    from fusetune.passes.from_torch.examples import read_example
    from fusetune.passes.from_torch.exporting import export_module

    name = str(document.data["workload"]["torch"])
    if isinstance(document, ModuleDocument):
        build = document.build
    else:
        build, name = partial(_built, name, document.folder), Path(name.rpartition(":")[0]).stem
    slug = re.sub(r"\W+", "_", name)
    path = Path(tempfile.mkdtemp(dir=fork_server.scratch), f"{slug}.onnx")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            return export_module(read_example(build()), source, path, fork_server)
    except InputError as error:
        own = re.match(r"workload\.(\w+)", str(error))
        message = str(error) if own else f"workload.torch: {error}"
        document.report(["workload", own[1] if own else "torch"], message)
        return None


def _built(reference: str, folder: Path) -> Any:
    try:
        given = load_name(reference, folder, "model.py:build")
    except InputError as error:
        raise InputError(f"workload.torch {error}") from None
    if not callable(given) or hasattr(given, "forward"):
        return given
    try:
        return given()
    except (Exception, SystemExit) as error:
        raise InputError(f"{reference} raised {with_origin(error)}") from None
