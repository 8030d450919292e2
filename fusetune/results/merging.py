"""Bring measurements from elsewhere into a results folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetune.errors import FusetuneError, InputError
from fusetune.results.parts import DamagedPart, list_parts, read_part, read_parts, write_part


@dataclass(frozen=True)
class Merged:
    added: list[dict[str, Any]]
    already_there: int
    damaged: list[str]  # a message for each file that was skipped


def merge(sources: Sequence[Path], folder: Path) -> Merged:
    """Add, all or none, the rows of these folders and files that `folder` lacks."""
    offered: dict[str, dict[str, Any]] = {}
    damaged = []
    for source in sources:
        paths = list_parts(source) if source.is_dir() else [source]
        if not source.exists() or not paths or source.suffix == ".pyz":
            raise InputError(f"{source} holds no results. Give the folder that the bundle wrote.")
        for path in paths:
            try:
                offered.update((row["measurement_id"], row) for row in read_part(path).to_pylist())
            except DamagedPart as error:
                damaged.append(str(error))
    stored = set(read_parts(folder)["measurement_id"].to_pylist())
    added = [row for name, row in offered.items() if name not in stored]
    try:
        if added:
            folder.mkdir(parents=True, exist_ok=True)
            write_part(folder, added)
    except OSError as error:
        raise FusetuneError(
            f"Can't write to {folder}: {error.strerror}. Nothing was imported."
        ) from None
    return Merged(added, len(offered) - len(added), damaged)
