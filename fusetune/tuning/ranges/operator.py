"""The job of a built-in operator whose sizes vary."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from fusetune.arrays import Argument
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import Candidate, KernelRunner, Recipe
from fusetune.runners.workers import ForkServer
from fusetune.sizes import Point
from fusetune.spaces.space import Config, parse_config
from fusetune.tuning.job import Job
from fusetune.tuning.ranges.job import Configs, RangedJob
from fusetune.tuning.session import Session
from fusetune.tuning.tasks import Task
from fusetune.workloads.pieces import PIECES, pieces_of
from fusetune.workloads.workload import Kernel, Workload


@dataclass(frozen=True)
class RangedOperatorJob(RangedJob):
    """Each point is tuned as the ordinary workload of that size, whose results any spec may use."""

    _: KW_ONLY
    workload: Workload  # with its sizes left open
    fixed: Job  # at the first point
    fixed_job: Callable[[Point, Config], Job | None]

    @property
    def signature(self) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
        return self.workload.inputs, self.workload.outputs

    @property
    def exported_name(self) -> str:
        name = self.workload.name
        for each in self.ranges.typical:
            name = re.sub(rf"(?<=[=x ,]){each}(?=[x ,]|$)", f"{each.least}..{each.most}", name)
        return name

    def family(self, config: Config) -> str:
        return super().family(pieces_of(config)[0].config)

    def built_as(self, row: Measurement) -> Config:
        config = parse_config(row.config)
        return config if PIECES in config else super().built_as(row)

    def recipe(self) -> Recipe:
        arguments = self.families, self.workload, self.setup.target
        return Recipe("fusetune.tuning.ranges.build:build", arguments)

    def task(self, session: Session, fork_server: ForkServer, calls: float = 0) -> Task:
        task = self.fixed.task(session, fork_server, calls)
        task.entries = self.entries
        return task

    def kernel_configs(self, config: Config) -> Configs:
        return {self.workload: config}

    def with_configs(self, config: Config, configs: Configs) -> Config:
        return configs[self.workload]

    def job_at(self, kernel: Kernel, point: Point, first: Config) -> Job | None:
        return self.fixed_job(point, first)

    def workloads_at(self, points: Sequence[Point], fork_server: ForkServer) -> Iterator[Workload]:
        return map(self.workload.at_sizes, points)

    def race(
        self, runner: KernelRunner, candidates: Sequence[Candidate], seconds: float
    ) -> list[Mapping[Kernel, float]]:
        rows = (row for row in runner.compare(candidates, seconds) if row.role == Role.CONFIRM)
        times_ms = {row.program: row.time_ms for row in rows if row.ok}
        found = (times_ms.get(each.program) for each in candidates)
        return [{self.workload: time_ms} if time_ms else {} for time_ms in found]
