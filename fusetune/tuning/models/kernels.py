"""The kernels that a model's time goes to, as tasks that share one budget."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.compute as pc

from fusetune.errors import InputError
from fusetune.results.related import has_near_workload
from fusetune.runners.workers import ForkServer, WorkerError
from fusetune.spaces.space import Config
from fusetune.tuning.models.job import ModelJob
from fusetune.tuning.session import Session
from fusetune.tuning.tasks import Task
from fusetune.workloads.workload import Kernel, Workload

# Each kernel's trials, unless the spec sets them: from scratch, and with a near shape as a prior.
_TRIALS, _TRIALS_WITH_PRIOR = 28, 10
_UNLIKELY = 0.25  # the weight of a matmul that only other decisions than the current ones make
WORTH_TUNING = 0.005  # the least share of a model's time for which any other kernel is searched
_CASE_LIMIT_S = 600


class KernelTasks:
    """Makes and keeps a task for each kernel of a model that is worth tuning."""

    def __init__(self, job: ModelJob, session: Session, fork_server: ForkServer) -> None:
        self._job, self._session, self._fork_server = job, session, fork_server
        self._tasks: dict[Kernel, Task | None] = {}
        self._stored_names = set(pc.unique(session.stored["workload"]).to_pylist())

    def resume(self, config: Config) -> None:
        """Give the job the stored trials of a config's kernels, so that it builds their best."""
        for kernel in dict.fromkeys(self._job.decisions.program(config).tunable()):
            if self._job.decisions.at_its_point(kernel).name in self._stored_names:
                self._task(kernel)

    def worth_tuning(
        self, config: Config, times_ms: Mapping[Kernel, float], deadline: float, others: bool
    ) -> list[Task]:
        """Return the tasks for a config whose kernels take these times, the most urgent first.

        With `others`, the matmuls that other likely decisions make follow them, for as long as
        there is time to find them. Each is taken to run at the speed of the config's own. A config
        that failed has no times. Then every kernel is a task, so that its own check finds the one
        whose first guess is at fault.
        """
        job, total_ms = self._job, sum(times_ms.values()) or 1.0
        calls: dict[Kernel, float] = {**Counter(job.decisions.program(config).tunable())}
        shares = {kernel: times_ms.get(kernel, 0) / total_ms for kernel in calls}
        own, present = [kernel for kernel in calls if kernel.always_tuned], set(calls)
        flops = sum(self._workload(kernel).flops * calls[kernel] for kernel in own)
        share_per_flop = (sum(shares[kernel] for kernel in own) or 1) / (flops or 1)
        variants = [job.space.snap(job.decisions.as_tvm_would(config))]
        variants += job.decisions.other_combinings(job.space, config)
        for variant in variants if others else ():
            if time.monotonic() > deadline:
                break
            self.resume(variant)
            for kernel, count in Counter(job.decisions.program(variant).main_kernels()).items():
                calls.setdefault(kernel, count * _UNLIKELY)
                shares.setdefault(
                    kernel, calls[kernel] * self._workload(kernel).flops * share_per_flop
                )

        def urgency(kernel: Kernel) -> tuple[bool, bool, float]:
            is_neglected = shares[kernel] >= 2 * WORTH_TUNING and not job.trials_of(kernel)
            return kernel in present, is_neglected, shares[kernel]

        tasks = []
        for kernel in sorted(shares, key=urgency, reverse=True):
            is_worth_it = kernel.always_tuned or shares[kernel] >= WORTH_TUNING or not times_ms
            if is_worth_it and (task := self._task(kernel)):
                task.calls, task.share = calls[kernel], shares[kernel]
                tasks.append(task)
        return tasks

    def _workload(self, kernel: Kernel) -> Workload:
        return self._job.kernel_job(kernel).setup.workload

    def _task(self, kernel: Kernel) -> Task | None:
        """Return the kernel's task, or None if it has nothing to search."""
        if kernel not in self._tasks:
            job = self._job.kernel_job(kernel)
            self._tasks[kernel] = None
            if kernel.always_tuned or job.space.size > 1:
                task = self._tasks[kernel] = job.task(self._session, self._fork_server)
                self._job.histories[kernel] = task.history
                if not kernel.always_tuned:
                    task.can_check = lambda: self._has_cases(job.setup.workload)
        return self._tasks[kernel]

    def _has_cases(self, workload: Workload) -> bool:
        """Return whether random inputs suit a kernel. It may need the model's own."""
        with contextlib.suppress(InputError, WorkerError):
            self._fork_server.call_method(workload.try_case, limit_s=_CASE_LIMIT_S)
            return True
        return False


def default_trials(tasks: Sequence[Task], stored: Any, transfer: bool) -> int:
    """Return the trials for all the kernels together, when the spec sets no budget."""
    own = [task.identity.workload for task in tasks]

    def trials(task: Task) -> int:
        has_prior = transfer and has_near_workload(stored, task.identity, own)
        most = _TRIALS_WITH_PRIOR if has_prior else _TRIALS
        return min(most, math.isqrt(task.history.space.size) + 1)

    return sum(map(trials, tasks))


def surplus_trials(job: ModelJob, tasks: Sequence[Task], stored: Any, budget: float) -> int:
    """Count the trials that other runs gave each kernel beyond its even share of the budget.

    The caller adds them to the budget, so that they take no trials from the other kernels.
    """
    own_runs = set(
        stored.filter(pc.field("workload") == job.identity.workload)["run_id"].to_pylist()
    )
    foreign = (sum(row.run_id not in own_runs for row in task.history.trials) for task in tasks)
    return sum(int(max(0, count - budget / len(tasks))) for count in foreign)
