"""One measurement, and the parquet row that holds it."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum

from fusetune.errors import CandidateError, Status, encodable

CUSTOM = "custom"  # the family of every row from a user's own space
GRAPH = "graph"  # the family of every row of a whole model
CALLER = "caller"  # the timing mode of a user's own `measure` function
IN_GRAPH = "-graph"  # the suffix of a timing mode that replays a CUDA graph
IDENTITY_COLUMNS = ("workload", "device", "timing", "tvm_version")
RUN_START = "%Y%m%dT%H%M%S"  # the format of the UTC time that begins a run_id


class Role(StrEnum):
    """The purpose for which a row was stored."""

    SEARCH = "search"
    CONFIRM = "confirm"
    BASELINE = "baseline"
    RETRY = "retry"  # withdraws a failure, so that its config is measured again
    # Only models have these.
    RIVAL = "rival"
    PROBE = "probe"
    DECISION = "decision"
    KERNEL = "kernel"
    # Only workloads whose sizes vary have these.
    RANGE = "range"  # the winner, with a config for each piece of the range
    SIZE = "size"  # its time at one size


@dataclass(frozen=True)
class Identity:
    """The workload, device, timing mode and code versions that a measurement belongs to.

    Rows that differ in these are never ranked together.
    """

    workload: str
    device: str
    timing: str
    tvm_version: str
    family_versions: Mapping[str, int]
    tolerance: float | None = None  # of a model's check

    def __post_init__(self) -> None:
        for column in IDENTITY_COLUMNS:
            object.__setattr__(self, column, encodable(getattr(self, column)))


@dataclass(frozen=True)
class Measurement:
    """A time, or a failure with its message. docs/results.md describes each field."""

    config: str
    role: str = Role.SEARCH
    status: str = Status.OK
    time_ms: float | None = None
    spread_ms: float | None = None
    samples: int = 0
    error: str | None = None
    program: str | None = None
    yardstick: str | None = None
    relative_time: float | None = None
    build_ms: float | None = None
    propose_ms: float | None = None
    measure_ms: float | None = None
    predicted_ms: float | None = None
    tolerance: float | None = None
    contention: float | None = None
    traceback: str | None = None
    retracts: str | None = None
    metrics: str | None = None
    run_id: str = ""
    measurement_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def ok(self) -> bool:
        return self.status == Status.OK

    def failed_with(self, error: CandidateError) -> Measurement:
        return replace(
            self, status=error.status, error=error.message, traceback=error.frames or None
        )
