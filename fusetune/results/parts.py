"""The files of a results folder: immutable parquet parts with one versioned schema."""

from __future__ import annotations

import os
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fusetune.errors import InputError

FORMAT_VERSION = 1
_VERSION_KEY = b"fusetune.results"

SCHEMA = pa.schema(
    [
        ("run_id", pa.string()),
        ("workload", pa.string()),
        ("device", pa.string()),
        ("config", pa.string()),
        ("role", pa.string()),
        ("status", pa.string()),
        ("time_ms", pa.float64()),
        ("error", pa.string()),
        ("spread_ms", pa.float64()),
        ("samples", pa.int64()),
        ("timing", pa.string()),
        ("tvm_version", pa.string()),
        ("family", pa.string()),
        ("family_version", pa.int64()),
        ("program", pa.string()),
        ("yardstick", pa.string()),
        ("relative_time", pa.float64()),
        ("build_ms", pa.float64()),
        ("measurement_id", pa.string()),
        ("created_at", pa.timestamp("us", tz="UTC")),
    ],
    metadata={_VERSION_KEY: str(FORMAT_VERSION).encode()},
)


class DamagedPart(InputError):
    """A file that can't be read as results."""


def write_part(folder: Path, rows: Sequence[Mapping[str, Any]]) -> Path:
    """Write under a hidden name, sync, rename: a kill leaves the whole part or none."""
    encoded = pa.BufferOutputStream()
    table = pa.Table.from_pylist(list(rows), SCHEMA)
    pq.write_table(table, encoded, compression="zstd", write_page_checksum=True)
    path = folder / f"part-{rows[0]['run_id']}-{uuid.uuid4().hex[:12]}.parquet"
    hidden = path.with_name(f".{path.stem}.tmp")
    try:
        with hidden.open("wb") as file:
            file.write(encoded.getvalue())
            file.flush()
            os.fsync(file.fileno())
        hidden.rename(path)
    finally:
        hidden.unlink(missing_ok=True)
    directory = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    return path


def list_parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!._]*.parquet"))


def read_parts(folder: Path) -> Any:
    """Every measurement once, oldest first, as an Arrow table."""
    tables: dict[Path, Any] = {}
    # A run merges its parts as it ends. Listing again finds the part that replaced those we missed.
    while fresh := sorted(set(list_parts(folder)) - set(tables)):
        tables.update((path, _read_or_skip(path)) for path in fresh)
    table = pa.concat_tables([SCHEMA.empty_table(), *tables.values()])
    first = table.append_column("row", pa.array(range(len(table)), pa.int64()))
    first = first.group_by("measurement_id", use_threads=False).aggregate([("row", "min")])
    return table.take(first["row_min"]).sort_by("created_at")


def _read_or_skip(path: Path) -> Any:
    try:
        return read_part(path)
    except DamagedPart as error:
        if path.exists():
            warnings.warn(str(error), stacklevel=2)
        return SCHEMA.empty_table()


def read_part(path: Path) -> Any:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = int((file.schema_arrow.metadata or {})[_VERSION_KEY])
            if version <= FORMAT_VERSION:
                return file.read(SCHEMA.names, use_threads=False).cast(SCHEMA)
    except (OSError, KeyError, ValueError, pa.ArrowException) as error:
        cause = "fusetune didn't write it" if isinstance(error, KeyError) else error
        raise DamagedPart(f"Skipped {path}, which can't be read as results: {cause}") from None
    raise InputError(
        f"{path} is in results format {version}, and this fusetune reads up to {FORMAT_VERSION}. "
        "Upgrade fusetune."
    )


def load_results(folder: str | os.PathLike[str] = "results") -> Any:
    """A pandas DataFrame with one row for each measurement in `folder`, oldest first."""
    if not Path(folder).is_dir():
        raise InputError(
            f"{folder} is not a folder. Give the one that `tune run` stored results in."
        )
    return read_parts(Path(folder)).to_pandas()
