"""A job whose one library takes a range of sizes.

Its workload, space and trials are those of its first point. `stages.py` then extends the winner.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from fusetune.analysis.sizes import RANGES, WINNER, range_row, sizes_summary
from fusetune.errors import CandidateError, FusetuneError
from fusetune.results.history import History
from fusetune.results.record import Measurement
from fusetune.runners.protocol import Candidate, KernelRunner
from fusetune.runners.workers import ForkServer
from fusetune.sizes import Point
from fusetune.spaces.space import Config, config_json, parse_config
from fusetune.tuning.job import Job
from fusetune.workloads.pieces import pieces_of
from fusetune.workloads.ranges import Ranges, spelt
from fusetune.workloads.workload import Kernel, Workload

Configs = Mapping[Kernel, Config]


@dataclass(frozen=True)
class RangedJob(Job):
    """What an operator's job and a model's have in common if their sizes vary."""

    _: KW_ONLY
    ranges: Ranges
    other_histories: list[History] = field(default_factory=list)  # of its kernels at other points

    def kernel_configs(self, config: Config) -> Configs:
        """Return the config of each kernel that may have several, each for some of its sizes."""
        raise NotImplementedError

    def with_configs(self, config: Config, configs: Configs) -> Config:
        """Return the whole config with these in place of its kernels' own."""
        raise NotImplementedError

    def job_at(self, kernel: Kernel, point: Point, first: Config) -> Job | None:
        """Return the job that tunes a kernel at a point, or None if it would have no config.

        Its configs pack the kernel's weight as the config `first` does.
        """
        raise NotImplementedError

    def workloads_at(self, points: Sequence[Point], fork_server: ForkServer) -> Iterator[Workload]:
        """Yield the whole workload at each point. One may be unusable once the next is taken."""
        raise NotImplementedError

    def race(
        self, runner: KernelRunner, candidates: Sequence[Candidate], seconds: float
    ) -> list[Mapping[Kernel, float]]:
        """Check and time the candidates together. Return their kernels' times, or none if wrong."""
        raise NotImplementedError

    def runners_at(
        self, points: Sequence[Point], fork_server: ForkServer
    ) -> Iterator[tuple[Point, KernelRunner]]:
        """Yield each point with a runner that measures this job's libraries there."""
        for point, workload in zip(points, self.workloads_at(points, fork_server), strict=True):
            there = replace(self, setup=replace(self.setup, workload=workload))
            with there.runner(fork_server) as runner:
                yield point, runner

    def points_to_check(self, config: Config) -> list[Point]:
        thresholds = {
            (kernel.deciding_size, piece.least): None
            for kernel, own in self.kernel_configs(config).items()
            for piece in pieces_of(own)[1:]
        }
        return self.ranges.checked(thresholds)

    def failure_at(
        self, points: Sequence[Point], candidate: Candidate, fork_server: ForkServer
    ) -> CandidateError | None:
        """Check a library at these points, and return its first failure, which names the point."""
        for point, runner in self.runners_at(points, fork_server):
            for failure in runner.check(candidate):
                return CandidateError(failure.status, f"at {spelt(point)}, {failure.message}")
        return None

    def check_elsewhere(self, candidate: Candidate, fork_server: ForkServer) -> None:
        points = self.points_to_check(candidate.config)
        if failure := self.failure_at(points, candidate, fork_server):
            raise FusetuneError(
                f"The winner for {self.exported_name} fails ({failure.status}: {failure.message}). "
                "Nothing was exported."
            )

    def about(self, winner: Measurement) -> dict[str, Any]:
        """Return what says, in a stored row, which ranges and which winner it is about."""
        return {RANGES: str(self.ranges), WINNER: winner.program}

    def winner(self, history: History) -> Measurement | None:
        """Return the winner with the configs for its other sizes, if those have been chosen."""
        winner = super().winner(history)
        if winner and (row := range_row(history.rows, winner, str(self.ranges))):
            config = config_json(parse_config(row.config)["config"])
            return replace(winner, config=config, program=row.program)
        return winner

    def inner_histories(self) -> list[History]:
        return [*super().inner_histories(), *self.other_histories]

    def explain(self, history: History, winner: Measurement) -> dict[str, Any]:
        found = sizes_summary(history.rows, winner, str(self.ranges))
        return super().explain(history, winner) | {"sizes": found or {RANGES: str(self.ranges)}}

    def describe(self, config: Config) -> dict[str, Any]:
        return super().describe(config) | {RANGES: str(self.ranges)}
