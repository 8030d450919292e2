"""The `Runner` interface that the search calls, and the values that pass through it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from fusetune.arrays import Array
from fusetune.devices.library import Library
from fusetune.devices.target import Target
from fusetune.errors import CandidateError
from fusetune.results.record import IN_GRAPH, Measurement
from fusetune.spaces.space import Config, config_json
from fusetune.workloads.workload import Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """What is measured, on which target, and how.

    `seed` decides the inputs. `cache` is warm, cold or streamed. Streamed is warm except for the
    second argument, a weight, which comes from memory. With `graphs`, an NVIDIA GPU is timed by
    replaying a CUDA graph, and not launch by launch.
    """

    workload: Workload
    target: Target
    cache: str
    seed: int = 0
    graphs: bool = False

    @property
    def timing(self) -> str:
        """The timing mode's name in stored results."""
        return self.cache + IN_GRAPH if self.graphs else self.cache


@dataclass(frozen=True)
class Limits:
    """The time limits on one build and on one call of the harness."""

    build_s: float
    run_s: float


@dataclass(frozen=True)
class Recipe:
    """How to build a config.

    A worker calls `function`, given as "module:function", with (*arguments, config, folder,
    sources).
    """

    function: str
    arguments: tuple[Any, ...]
    complete: Callable[[Config], Config] = dict  # adds the values that the search doesn't choose
    most_at_once: int = 1024  # the most candidates to hold built at one time


def config_digest(config: Config) -> str:
    return hashlib.sha256(config_json(config).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Candidate:
    """A config and the outcome of building it, which is None if there is nothing to build."""

    config: Config
    outcome: Library | CandidateError | None
    build_ms: float

    @property
    def program(self) -> str | None:
        """The digest that identifies what would run, or None if the build failed."""
        if self.outcome is None:
            return config_digest(self.config)
        return self.outcome.digest if isinstance(self.outcome, Library) else None


def finished(result: T) -> Future[T]:
    """Return a future that already holds `result`."""
    future: Future[T] = Future()
    future.set_result(result)
    return future


class Runner(Protocol):
    """Builds, checks and times candidates for the search."""

    @property
    def batch_size(self) -> int:
        """How many configs the search should propose at a time."""

    @property
    def build_ahead(self) -> int:
        """How many builds should be under way while a candidate is measured."""

    @property
    def slots(self) -> int:
        """How many candidates it takes to keep its devices busy."""

    def build(self, config: Config) -> Future[Candidate]: ...

    def submit(
        self, candidate: Candidate, reference: Candidate | None, best: Measurement | None
    ) -> Future[Measurement | None]:
        """Check a candidate, then time it interleaved with the `reference` trial's candidate.

        The closer it is to `best`, the longer it is timed. The result is None if every device that
        it was given to was lost.
        """

    def compare(self, finalists: Sequence[Candidate], seconds: float) -> list[Measurement]:
        """Check the finalists on new inputs, then time them and the baseline interleaved."""


class KernelRunner(Runner, Protocol):
    """A runner whose candidates are compiled libraries."""

    @property
    def builders(self) -> int:
        """How many builds can run in parallel."""

    def build(self, config: Config, sources: bool = False) -> Future[Candidate]: ...

    def measure(self, candidate: Candidate) -> Measurement: ...

    def check(self, candidate: Candidate) -> list[CandidateError]:
        """Check a candidate without timing it, and return its failure if it has one."""

    def profile(self, models: Sequence[Candidate], seconds: float) -> list[Array | CandidateError]:
        """Check the models, then time their steps interleaved.

        Each model gets its failure, or its times in ms with a row for each round.
        """

    def close(self) -> None: ...
