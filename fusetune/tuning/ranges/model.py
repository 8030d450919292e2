"""The job of a model whose sizes vary."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from fusetune.arrays import Argument
from fusetune.errors import CandidateError
from fusetune.runners.protocol import Candidate, KernelRunner
from fusetune.runners.workers import ForkServer
from fusetune.sizes import Point, at, is_varying
from fusetune.spaces.space import Config
from fusetune.tuning.job import Job
from fusetune.tuning.models.job import KERNELS, ModelJob
from fusetune.tuning.models.probing import times_in_steps
from fusetune.tuning.ranges.job import Configs, RangedJob
from fusetune.workloads.workload import Kernel, Workload

_BATCH_BYTES = 2**28  # of the inputs and outputs of the points whose cases are on disk at once


@dataclass(frozen=True)
class RangedModelJob(RangedJob, ModelJob):
    """One set of decisions and one copy of the weights serve every size."""

    _: KW_ONLY
    kernel_job_at: Callable[[Kernel, Point, Config], Job | None]

    @property
    def signature(self) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
        model = self.decisions.model
        return model.ranged[: len(model.inputs)], model.ranged[len(model.inputs) :]

    @property
    def exported_name(self) -> str:
        return replace(self.decisions.model, inputs=self.signature[0], point=()).name

    def kernel_configs(self, config: Config) -> Configs:
        main = self.decisions.program(config).main_kernels()
        return {each: config[KERNELS][each.name] for each in main if is_varying(each.deciding_size)}

    def with_configs(self, config: Config, configs: Configs) -> Config:
        return {**config, KERNELS: config[KERNELS] | {k.name: own for k, own in configs.items()}}

    def job_at(self, kernel: Kernel, point: Point, first: Config) -> Job | None:
        return self.kernel_job_at(kernel, point, first)

    def workloads_at(self, points: Sequence[Point], fork_server: ForkServer) -> Iterator[Workload]:
        waiting = [*points]
        while waiting:
            sizes = [sum(e.nbytes for e in at(self.decisions.model.ranged, p)) for p in waiting]
            count = max(1, int(np.searchsorted(np.cumsum(sizes), _BATCH_BYTES)))
            for model in self.decisions.models_at(waiting[:count]):
                yield model
                if model.stored_cases != self.decisions.model.stored_cases:
                    shutil.rmtree(model.stored_cases, ignore_errors=True)
            del waiting[:count]

    def race(
        self, runner: KernelRunner, candidates: Sequence[Candidate], seconds: float
    ) -> list[Mapping[Kernel, float]]:
        config = candidates[0].config
        tuned = [step.kernel.tuned_as for step in self.decisions.program(config).steps]
        profiles = runner.profile(candidates, seconds)
        timed = {n: ms for n, ms in enumerate(profiles) if not isinstance(ms, CandidateError)}
        found: list[dict[Kernel, float]] = [{} for _ in candidates]
        for kernel in self.kernel_configs(config) if timed else ():
            steps = [each == kernel for each in tuned]
            for n, time_ms in zip(timed, times_in_steps([*timed.values()], steps), strict=True):
                found[n][kernel] = float(time_ms)
        return [*found]
