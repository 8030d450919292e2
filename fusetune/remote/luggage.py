"""The files that `tune serve` needs for a call. Each is sent once, and the oldest are removed."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fusetune.runners.cases import STORED_CASES
from fusetune.runners.protocol import Candidate, Library, ModelParts, Setup
from fusetune.runners.station import PREPARE_LIMIT_S
from fusetune.runners.workers import Nursery
from fusetune.workload import Custom, Model

CASES_FOLDER, ONNX_FOLDER = "cases", "onnx"
_PART_BYTES = 2**20  # small enough to arrive over a slow line before it counts as silent
_MOST_KEPT, _MOST_KEPT_BYTES = 32, 2**30


class Luggage:
    def __init__(self, nursery: Nursery, ask: Callable[..., Any]) -> None:
        self._nursery, self._ask = nursery, ask
        self._kept: dict[PurePosixPath, int] = {}  # with their sizes, the last used last
        self._onnx: Path | None = None  # until it is sent

    def pack_setup(self, setup: Setup) -> Setup:
        """A user's code stays here, so a server needs none of the packages that it imports."""
        workload = setup.workload
        if isinstance(workload, Custom):
            cases, workload = self._stored_cases(workload), replace(workload, code=b"")
        elif isinstance(workload, Model):
            cases = Path(workload.stored_cases)
            self._onnx = Path(workload.onnx) if workload.onnx else None
            workload = replace(workload, onnx=self._onnx.name if self._onnx else "")
        else:
            return setup  # whose inputs the server draws from the seed
        for name in (f"{seed}.npz" for seed in range(STORED_CASES)):
            self._send(cases / name, PurePosixPath(CASES_FOLDER, name))
        return replace(setup, workload=workload)

    def pack(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        if method == "compare" and self._onnx:  # the only use of the baseline
            for name in self._in_a_worker("fusetune.remote.luggage:onnx_files", self._onnx):
                self._send(self._onnx.parent / name, PurePosixPath(ONNX_FOLDER, name))
            self._onnx = None
        needed: set[PurePosixPath] = set()
        packed = [self._packed(each, needed) for each in arguments]
        for name in [each for each in self._kept if each not in needed]:
            if len(self._kept) > _MOST_KEPT or sum(self._kept.values()) > _MOST_KEPT_BYTES:
                self._ask("remove", name)
                del self._kept[name]
        return packed

    def _packed(self, value: Any, needed: set[PurePosixPath]) -> Any:
        if isinstance(value, list | tuple):
            return [self._packed(each, needed) for each in value]
        if not isinstance(value, Candidate) or not isinstance(kernel := value.outcome, Library):
            return value
        folder = PurePosixPath(kernel.model.weights_digest if kernel.model else "kernels")
        library: Any = folder / f"{kernel.digest}{kernel.path.suffix}"
        files = {library: kernel.path}
        if kernel.model:
            files[folder / ModelParts.FILE_NAME] = kernel.path.with_name(ModelParts.FILE_NAME)
        for name, path in files.items():
            self._kept[name] = self._kept.pop(name, 0) or self._send(path, name)
        needed.update(files)
        return replace(value, outcome=replace(kernel, path=library))

    def _send(self, path: Path, name: PurePosixPath) -> int:
        with path.open("rb") as file:
            while part := file.read(_PART_BYTES):
                self._ask("append", name, part)
            return file.tell()

    def _stored_cases(self, workload: Custom) -> Path:
        folder = self._nursery.scratch / f"cases-{workload.slug}-{workload.version}"
        if not folder.exists():
            (own := folder.with_name(uuid.uuid4().hex)).mkdir()
            self._in_a_worker("fusetune.runners.cases:store_cases", workload, own)
            if not folder.exists():  # or another link got there first
                own.rename(folder)
        return folder

    def _in_a_worker(self, function: str, *arguments: Any) -> Any:
        return self._nursery.call(function, *arguments, limit_s=PREPARE_LIMIT_S)


def onnx_files(path: Path) -> set[str]:
    """The model's, and its external weights'. Runs in a worker."""
    import onnx

    tensors = onnx.load(path, load_external_data=False).graph.initializer
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {path.name, *(entry.value for entry in entries if entry.key == "location")}
