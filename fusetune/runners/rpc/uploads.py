"""The upload cache, which sends `tune serve` the files that a call needs."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fusetune.devices.library import Library, ModelParts
from fusetune.runners.measurer import PREPARE_LIMIT_S
from fusetune.runners.protocol import Candidate, Setup
from fusetune.runners.workers import ForkServer
from fusetune.workloads.workload import Workload

CASES_FOLDER, BASELINE_FOLDER = "cases", "baseline"
_PART_BYTES = 2**20  # small enough to arrive over a slow network within the silence limit
_MOST_KEPT, _MOST_KEPT_BYTES = 32, 2**30


class UploadCache:
    """Uploads each file once, and removes the least recently used from the server."""

    def __init__(self, fork_server: ForkServer, ask: Callable[..., Any]) -> None:
        self._fork_server, self._ask = fork_server, ask
        self._kept: dict[PurePosixPath, int] = {}  # sizes, least recently used first
        self._unsent_baseline: Workload | None = None  # set until its baseline's files are sent

    def pack_setup(self, setup: Setup) -> Setup:
        """Return the setup to send. Upload its cases, unless the server can draw them itself."""
        workload = setup.workload
        if not workload.draws_own_cases:
            cases, self._unsent_baseline = self._stored_cases(workload), workload
            for name in workload.case_files:
                self._send(cases / name, PurePosixPath(CASES_FOLDER, name))
        return replace(setup, workload=workload.as_sent())

    def pack(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Upload what a call needs, and return its arguments with the server's file names."""
        if method == "compare" and self._unsent_baseline:  # the only use of the baseline
            for file in self._in_a_worker(self._unsent_baseline.baseline_files):
                self._send(file, PurePosixPath(BASELINE_FOLDER, file.name))
            self._unsent_baseline = None
        needed: set[PurePosixPath] = set()
        packed = [self._packed(each, needed) for each in arguments]
        for name in [each for each in self._kept if each not in needed]:
            if len(self._kept) > _MOST_KEPT or sum(self._kept.values()) > _MOST_KEPT_BYTES:
                self._ask("remove", name)
                del self._kept[name]
        return packed

    def _packed(self, value: Any, needed: set[PurePosixPath]) -> Any:
        """Upload the files of any candidates in `value`, and add their names to `needed`."""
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
        """Upload a file in parts, and return its size."""
        with path.open("rb") as file:
            while part := file.read(_PART_BYTES):
                self._ask("append", name, part)
            return file.tell()

    def _stored_cases(self, workload: Workload) -> Path:
        """Return the local folder of the workload's cases, writing them on first use."""
        folder = self._fork_server.scratch / f"cases-{hash(workload)}"
        if not folder.exists():
            (own := folder.with_name(uuid.uuid4().hex)).mkdir()
            self._in_a_worker(workload.store_cases, own)
            if not folder.exists():  # or another connection got there first
                own.rename(folder)
        return folder

    def _in_a_worker(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._fork_server.call_method(method, *arguments, limit_s=PREPARE_LIMIT_S)
