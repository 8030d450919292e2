"""Extend a job's winner from its first point to its whole range.

Its kernels are tuned at a few more points, and each point picks among its best. Those configs then
race at many points, which gives each its share of the sizes. The result is checked at sizes that
were never timed, and timed over the range.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fusetune.errors import CandidateError, FusetuneError, say
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import Candidate, KernelRunner
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.sizes import Point, at
from fusetune.spaces.family import FAMILY
from fusetune.spaces.space import Config, config_json, parse_config
from fusetune.tuning.job import Job
from fusetune.tuning.ranges import thresholds
from fusetune.tuning.ranges.job import Configs, RangedJob
from fusetune.tuning.session import Session, Watch
from fusetune.tuning.tasks import Task, tune
from fusetune.workloads.pieces import joined, pieces_of
from fusetune.workloads.ranges import distance, spelt
from fusetune.workloads.workload import Kernel

FIRST_SHARE = 0.45  # of a budget, for the first point
# The share of the time that is left which each stage may take.
_TUNING_SHARE, _PICKING_SHARE, _RACING_SHARE = 0.3, 0.4, 0.55
_FINALISTS = 4  # of each kernel at each further point
_TRIALS = 10  # for each kernel at each further point, if the spec sets no budget
_RIVALS = 2  # the nearest points' configs that race at a size, beside the first point's
_POINT_S = 1.0  # the longest timing at one size
_Finalists = Mapping[Kernel, Sequence[Config]]


def extend(
    job: RangedJob,
    task: Task,
    session: Session,
    fork_server: ForkServer,
    budget: Budget,
    watch: Watch,
    total_trials: float,
) -> None:
    """Run the stages, and record them. `budget.trials` is for each kernel at each point."""
    if not (winner := task.history.winner()):
        return
    with job.runner(fork_server) as runner:
        stages = _Stages(job, task, winner, session, fork_server, runner, budget, watch)
        stages.pick(stages.tune_elsewhere(total_trials))
        candidate = stages.checked(stages.race())
        stages.time(candidate)


class _Stages:
    def __init__(
        self,
        job: RangedJob,
        task: Task,
        winner: Measurement,
        session: Session,
        fork_server: ForkServer,
        builder: KernelRunner,
        budget: Budget,
        watch: Watch,
    ) -> None:
        self._job, self._task, self._winner, self._session = job, task, winner, session
        self._fork_server, self._builder = fork_server, builder
        self._budget, self._watch = budget, watch
        self._config = job.built_as(winner)
        self._first = job.kernel_configs(self._config)
        self._sizes = [*dict.fromkeys(kernel.deciding_size for kernel in self._first)]
        self._tuned: list[tuple[Point, Configs]] = []  # beyond the first point

    def _left_s(self) -> float:
        return self._budget.deadline - time.monotonic()

    def _record(self, row: Measurement, **about: object) -> None:
        history, store, family = self._task.history, self._session.store, self._config.get(FAMILY)
        about = {**self._job.about(self._winner), **({FAMILY: family} if family else {}), **about}
        rows = [replace(row, config=config_json(about))]
        history.add(store.add(self._job.identity, rows) if store else rows)

    def tune_elsewhere(self, total_trials: float) -> Sequence[tuple[Point, _Finalists]]:
        """Tune each kernel at a few more points, among the configs that share its packed weight."""
        job, anchors, found = self._job, self._job.ranges.anchors(self._sizes), []
        end = time.monotonic() + _TUNING_SHARE * self._left_s()
        for place, point in enumerate(anchors):
            jobs = {kernel: job.job_at(kernel, point, own) for kernel, own in self._first.items()}
            tasks = {k: j.task(self._session, self._fork_server, 1) for k, j in jobs.items() if j}
            seconds = (end - time.monotonic()) / (len(anchors) - place)
            self._tune([*tasks.values()], seconds, total_trials / len(anchors))
            job.other_histories.extend(task.history for task in tasks.values())
            best = {k: _finalists(j, tasks[k]) if j else [self._first[k]] for k, j in jobs.items()}
            found.append((point, best))
        return found

    def _tune(self, tasks: Sequence[Task], seconds: float, total_trials: float) -> None:
        """Search some kernels at one point. Stored trials count only if they obey the pins."""
        each = min(self._budget.trials, total_trials / max(1, len(tasks)))
        each = _TRIALS if each == seconds == math.inf else each
        if more := self._session.settings.more_trials:
            each = min((len(task.history.eligible()) for task in tasks), default=0) + more
        for place, task in enumerate(tasks):
            start, history = time.monotonic(), task.history
            if seconds <= 0 or each < len(history.eligible()) + 1:
                continue
            trials = each + len(history.trials) - len(history.eligible())
            deadline = start + seconds / (len(tasks) - place)
            limit = trials if trials == math.inf else int(trials)
            budget = Budget(limit, deadline, self._budget.patience, cutoff=deadline)
            with self._watch(
                [task], replace(budget, deadline=self._budget.deadline), limit
            ) as watcher:
                tune([task], self._session.store, budget, watcher, confirms=False)
            seconds -= time.monotonic() - start

    def pick(self, found: Sequence[tuple[Point, _Finalists]]) -> None:
        """Time each point's finalists together, as far as there is time to build them.

        A trial times a kernel alone. Within a model, where its inputs come from another thread's
        cache and its weights from memory, the order is often different.
        """
        end = time.monotonic() + _PICKING_SHARE * self._left_s()
        build_s = max(0.1, *((row.build_ms or 0) / 1e3 for row in self._task.history.rows))
        for point, finalists in found:
            count = max(map(len, finalists.values()), default=1)
            count = int(max(1, min(count, (end - time.monotonic()) / build_s)))
            rivals = [{k: own[n % len(own)] for k, own in finalists.items()} for n in range(count)]
            self._tuned.append((point, self._fastest(point, rivals) if count > 1 else rivals[0]))

    def _build(self, rivals: Iterable[Configs]) -> list[Candidate]:
        builds = [self._builder.build(self._job.with_configs(self._config, own)) for own in rivals]
        return [each.result() for each in builds]

    def _fastest(self, point: Point, rivals: Sequence[Configs]) -> Configs:
        """Return each kernel's fastest config at a point, or the first rival's if all fail."""
        built = {n: each for n, each in enumerate(self._build(rivals)) if each.program}
        timed: dict[int, Mapping[Kernel, float]] = {}
        for _, runner in self._job.runners_at([point] if built else [], self._fork_server):
            times = self._job.race(runner, [*built.values()], _timing_s(self._left_s()))
            timed = {n: ms for n, ms in zip(built, times, strict=True) if ms}
        return {k: rivals[min(timed, key=lambda n: timed[n][k], default=0)][k] for k in self._first}

    def race(self) -> Config:
        """Time the points' configs against each other over the range, and share out the sizes."""
        job = self._job
        if all(configs == self._first for _, configs in self._tuned):
            return self._config
        say("racing: each size's configs, to see where one gives way to the next")
        end = time.monotonic() + _RACING_SHARE * self._left_s()
        every = [(job.ranges.first, self._first), *self._tuned]
        built = self._build(own for _, own in every)
        # The points that were tuned go first, and then those that no kernel's sizes repeat.
        points = [*(point for point, _ in every), *job.ranges.timed]
        points = [*{at(tuple(self._sizes), each): each for each in points[::-1]}.values()][::-1]
        points.sort(key=lambda point: all(point != each for each, _ in every))
        races: dict[Kernel, list[tuple[int, Mapping[str, float]]]] = {k: [] for k in self._first}
        for place, (point, runner) in enumerate(job.runners_at(points, self._fork_server)):
            seconds = (end - time.monotonic()) / (len(points) - place)
            if seconds <= 0 and place >= len(every):
                break
            near = sorted(
                range(len(every)), key=lambda n: distance(self._sizes, every[n][0], point)
            )
            rivals = [n for n in dict.fromkeys([0, *near[:_RIVALS]]) if built[n].program]
            timed = job.race(runner, [built[n] for n in rivals], _timing_s(seconds))
            for kernel, own in races.items():
                pairs = zip(rivals, timed, strict=True)
                if times := {config_json(every[n][1][kernel]): ms[kernel] for n, ms in pairs if ms}:
                    own.append((at(kernel.deciding_size, point), times))
        chosen = {
            kernel: joined([(size, parse_config(text)) for size, text in thresholds.starts(own)])
            for kernel, own in races.items()
            if own
        }
        return job.with_configs(self._config, {**self._first, **chosen})

    def checked(self, config: Config) -> Candidate:
        """Check a config at the ends, primes and thresholds, and store it.

        If it fails, the first point's kernels serve every size, and if they fail the run does.
        """
        job = self._job
        points = job.points_to_check(config)
        say(f"checking: {len(points)} sizes, with the ends, primes and each threshold")
        candidate = self._builder.build(config).result()
        failure = candidate.outcome if isinstance(candidate.outcome, CandidateError) else None
        failure = failure or job.failure_at(points, candidate, self._fork_server)
        row = Measurement("", Role.RANGE, program=candidate.program, build_ms=candidate.build_ms)
        if not failure:
            pieces = [
                {"kernel": kernel.name, "size": str(kernel.deciding_size), "from": starts}
                for kernel, own in job.kernel_configs(config).items()
                if (starts := [piece.least for piece in pieces_of(own)[1:]])
            ]
            self._record(row, config=config, checked=points, thresholds=pieces)
            return candidate
        self._record(row.failed_with(failure), config=config)
        if config != self._config:
            candidate = self.checked(self._config)
            say(f"warning: one kernel will serve every size, since several fail: {failure.message}")
            return candidate
        remedy = "Run the same command to confirm another, or narrow the range."
        if re.match(r"at [^,]*=0\b", failure.message):
            remedy = "The model may mean nothing at a size of 0, as a mean does: give it min: 1."
        raise FusetuneError(
            f"The winner for {job.title} fails within its range ({failure.status}: "
            f"{failure.message}). {remedy}"
        )

    def time(self, candidate: Candidate) -> None:
        """Time the result beside the baseline along each size, for as long as there is time."""
        say("timing: the winner over its range")
        ranges = self._job.ranges
        points = _coarse_first(ranges.timed)
        for place, (point, runner) in enumerate(self._job.runners_at(points, self._fork_server)):
            if self._left_s() <= 0 and place:
                break
            rows = runner.compare([candidate], _timing_s(self._left_s() / (len(points) - place)))
            ours = next(row for row in rows if row.role == Role.CONFIRM)
            theirs = next((row for row in rows if row.role == Role.BASELINE and row.ok), None)
            along = [each.name for each in ranges.typical if point in ranges.along(each)]
            about: dict[str, object] = {"point": point, "along": along}
            if theirs:
                about |= {
                    "library": parse_config(theirs.config)["library"],
                    "baseline_ms": theirs.time_ms,
                }
            self._record(replace(ours, role=Role.SIZE), **about)
            if not ours.ok:
                raise FusetuneError(
                    f"The winner for {self._job.title} fails at {spelt(point)} "
                    f"({ours.status}: {ours.error}). Run the same command to confirm another."
                )


def _finalists(job: Job, task: Task) -> list[Config]:
    """Return a kernel's fastest config, its first guess, and then the next fastest."""
    ranked = task.history.configs(task.history.ranked()[:_FINALISTS])
    configs = [*ranked[:1], job.space.default, *ranked[1:]]
    return [*{config_json(each): each for each in configs}.values()][:_FINALISTS]


def _timing_s(seconds: float) -> float:
    """Return how long to time at one size. Its loading and checks take about as long again."""
    return max(0, min(_POINT_S, seconds / 3))


def _coarse_first(points: Sequence[Point]) -> list[Point]:
    """Order the points so that those which there is time for are spread over the range."""
    order = sorted(range(len(points)), key=lambda n: f"{n:08b}"[::-1])
    return [points[n] for n in order]
