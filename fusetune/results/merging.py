"""Bring measurements from elsewhere into a results folder, and its files into one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from fusetune.errors import FusetuneError, InputError
from fusetune.results import notes
from fusetune.results.files import UNFINISHED, write_whole
from fusetune.results.parts import (
    SCHEMA,
    DamagedPart,
    joined,
    list_parts,
    read_each,
    read_part,
    read_parts,
    write_part,
)

_ABANDONED_AFTER_S = 3600


@dataclass(frozen=True)
class Merged:
    added: Any  # an Arrow table
    already_there: int
    damaged: list[str]  # a message for each file that was skipped


def merge(sources: Sequence[Path], folder: Path) -> Merged:
    """Add, in one part, the readable rows of these folders and files that `folder` lacks."""
    tables, damaged = [], []
    for source in sources:
        paths = list_parts(source) if source.is_dir() else [source]
        if not source.exists() or not paths or source.suffix == ".pyz":
            raise InputError(
                f"{source} holds no results. Give a folder that a run or a bundle wrote."
            )
        for path in paths:
            try:
                tables.append(read_part(path))
            except DamagedPart as error:
                damaged.append(str(error))
            except InputError as error:
                raise InputError(f"{error} Nothing was added.") from None
    offered = joined(tables)
    stored = read_parts(folder)["measurement_id"]  # whole, so that a damaged part's rows come again
    added = offered.filter(pc.invert(pc.is_in(offered["measurement_id"], stored)))
    try:
        for source in sources:
            _copy_notes(source, folder)
        if len(added):
            folder.mkdir(parents=True, exist_ok=True)
            write_part(folder, added)
    except OSError as error:
        raise FusetuneError(
            f"Can't write to {folder}: {error.strerror}. Nothing was added."
        ) from None
    return Merged(added, len(offered) - len(added), damaged)


def _copy_notes(source: Path, folder: Path) -> None:
    for path in source.glob(f"{notes.FOLDER}/*{notes.SUFFIX}"):
        if not (copy := folder / notes.FOLDER / path.name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_whole(copy, path.read_bytes())


def compact(folder: Path) -> tuple[int, int]:
    """Replace the parts with one, in today's format. Gives how many there were, and their rows.

    The new part is whole before any old one goes, and readers drop doubles. So a kill, a run or
    another compaction at any moment loses nothing.
    """
    tables = {path: table for path, table in read_each(folder).items() if _adds_nothing(path)}
    rows = joined([*tables.values()])
    try:
        if len(rows):
            written = write_part(folder, rows)
            with contextlib.suppress(FileNotFoundError):  # another compaction has taken it up
                if pq.read_metadata(written).num_rows != len(rows):
                    raise FusetuneError(f"{written} came back short, so no file was removed.")
        for path in tables:
            path.unlink(missing_ok=True)
        for path in folder.glob(UNFINISHED):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()
    except OSError as error:
        raise FusetuneError(
            f"Can't write to {folder}: {error.strerror}. No measurement was lost."
        ) from None
    return len(tables), len(rows)


def _adds_nothing(path: Path) -> bool:
    """A file to which a user has added columns stays, or they would be lost."""
    try:
        return set(pq.read_schema(path).names) <= set(SCHEMA.names)
    except FileNotFoundError:
        return False
