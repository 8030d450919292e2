"""Tune a model: one trial, its precisions, kernels and decisions. Then confirm and explain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fusetune.errors import CandidateError, Status, say
from fusetune.results.goal import TIME, metrics_of
from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.runners.protocol import KernelRunner
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget, NoProposals, confirm, search
from fusetune.spaces.space import Config, config_json
from fusetune.tuning.models import explaining
from fusetune.tuning.models.errors import described
from fusetune.tuning.models.job import ModelJob, stored_kernels
from fusetune.tuning.models.kernels import KernelTasks, default_trials, surplus_trials
from fusetune.tuning.models.pacing import Pace
from fusetune.tuning.models.precision import MIXES, PrecisionSearch
from fusetune.tuning.models.probing import Prober
from fusetune.tuning.models.ranking import decision_search
from fusetune.tuning.session import Session, Watch
from fusetune.tuning.tasks import Task, tune
from fusetune.workloads.accuracy import ERROR
from fusetune.workloads.graph.precisions import in_float32, is_narrowed, precisions_of

_MODEL_TRIALS = 10  # the whole model's trials, if the spec sets no number
_MODEL_SHARE = 1 / 8  # the whole model's share, if the spec sets one
_FINALISTS, _RANKS = 3, 4  # of the model's trials, and of each kernel's within the model
# The share of the time that is left for searching which each stage may take.
_KERNELS_SHARE, _PROBES_SHARE, _SEARCH_SHARE = 0.55, 0.45, 0.25
_WORTH_KEEPING = 1.001  # a change is kept only if undoing it multiplies the time by this much


def tune_model(
    job: ModelJob,
    task: Task,
    session: Session,
    fork_server: ForkServer,
    budget: Budget,
    watch: Watch,
) -> None:
    """Run each stage of tuning a model, and record what it measures.

    `budget.trials`, or `more_trials`, counts the kernels' trials and the whole model's together.
    """
    history = task.history
    with job.runner(fork_server) as runner:
        stages = _Stages(job, task, session, fork_server, runner, budget, watch)
        stages.first_trial()
        if not history.winner() and any(row.status == Status.WRONG for row in history.trials):
            job.decisions.blame_importer(fork_server)
        stages.search_precisions()
        stages.tune_kernels()
        stages.search_decisions()
        if not history.winner():
            return
        if budget.deadline < math.inf:
            stages.tune_winners_kernels()
        stages.confirm()
        stages.check_in_float32()
        stages.explain()


class _Stages:
    def __init__(
        self,
        job: ModelJob,
        task: Task,
        session: Session,
        fork_server: ForkServer,
        runner: KernelRunner,
        budget: Budget,
        watch: Watch,
    ) -> None:
        self._job, self._task, self._history, self._session = job, task, task.history, session
        self._runner, self._budget, self._watch = runner, budget, watch
        self._kernels = KernelTasks(job, session, fork_server)
        self._pace = Pace(budget.deadline, job.decisions.outline.weight_bytes)
        self._prober = Prober(job, runner, task.history, self._record, self._pace)
        self._more = session.settings.more_trials
        has_kernels = bool(job.decisions.program(job.space.default).tunable())
        self._precisions = PrecisionSearch(job, runner, task.history, self._record, self._try)
        self._own_trials, self._kernel_trials = _split_trials(
            job, self._more or budget.trials, has_kernels, self._precisions.first_trials
        )
        if self._kernel_trials == math.inf:  # each limit on the error gets trials of its own
            self._own_trials += sum(not job.has_todays_limit(r) for r in task.history.trials)
        if self._more:
            self._history.ask_for_more(self._own_trials)
            self._budget = replace(budget, patience=math.inf)

    def _record(self, rows: Sequence[Measurement]) -> None:
        history, store = self._history, self._session.store
        assert store
        judged = (history.goal.judged(_demote_if_ruled_out(history, row)) for row in rows)
        history.add(store.add(self._job.identity, [*judged]))

    def _try(self, config: Config) -> None:
        """Measure one config as a trial."""
        history = self._history
        self._kernels.resume(config)
        trials, later, history.waiting = len(history.trials), history.waiting, [config]
        search(self._runner, history, self._record, Budget(trials + 1), NoProposals())
        history.waiting = later
        for row in history.trials[trials:]:
            say(f"trial: {_outcome(row)}")

    def first_trial(self) -> None:
        """Check and time the starting decisions with guessed kernels, so that they export."""
        self._kernels.resume(self._job.space.default)
        history, pace = self._history, self._pace
        is_first = not (history.eligible() or history.waiting)
        if is_first or self._budget.deadline < math.inf:
            say("building: the model, with the best guess at each kernel")
            candidate = self._runner.build(self._job.space.default).result()
            pace.first_build_s = candidate.build_ms / 1e3
        if is_first:
            with pace.timing_a_candidate():
                row = self._runner.measure(candidate)
            self._record([row])
            say(f"first trial: {_outcome(history.trials[-1])}")
        if winner := history.winner():
            pace.run_s = (winner.time_ms or 0) / 1e3

    def search_precisions(self) -> None:
        """Choose each group's precision. The later stages keep to that choice."""
        job, history, limits = self._job, self._history, Budget(self._own_trials)
        if not self._precisions.first_trials:
            return
        if history.trials and not all(row.status == Status.WRONG for row in history.trials):
            self._precisions.run(self._pace, lambda: limits.trials_left(history) > 0)
        if best := history.configs(history.ranked()[:1]):
            self._job = job.in_precisions(best[0])
            self._kernels.resume(self._job.space.default)

    def tune_kernels(self) -> None:
        """Tune the kernels that take the time, and the matmuls that other decisions would make."""
        if self._pace.is_out_of_time:
            return
        job, session, start = self._job, self._session, self._job.space.default
        say("profiling: where the model's time goes")
        with self._pace.timing_a_candidate():
            times_ms = self._prober.kernel_times_ms(start)
        deadline = self._pace.after(_KERNELS_SHARE)
        tasks = self._kernels.worth_tuning(start, times_ms, self._pace.after(0.1), others=True)
        if self._more:
            self._kernel_trials += sum(
                len(t.history.trials) + len(t.history.waiting) for t in tasks
            )
        else:
            if self._budget.trials == self._budget.deadline == math.inf:
                transfer = session.settings.search.transfer
                self._kernel_trials = default_trials(tasks, session.stored, transfer)
            tasks = tasks[: int(min(len(tasks), self._kernel_trials))]
            self._kernel_trials += surplus_trials(job, tasks, session.stored, self._kernel_trials)
        self._tune(tasks, deadline)

    def tune_winners_kernels(self) -> None:
        """Spend what is left of a time budget on the kernels that the best decisions yield."""
        if self._pace.is_out_of_time or self._kernel_trials_left() <= 0:
            return
        say("profiling: where the best decisions' time goes")
        config = self._finalists(self._history)[0]
        times_ms = self._prober.kernel_times_ms(config)
        deadline = self._pace.after(1)
        self._tune(self._kernels.worth_tuning(config, times_ms, deadline, others=False), deadline)

    def _kernel_trials_left(self) -> float:
        return self._kernel_trials - sum(len(each.trials) for each in self._job.histories.values())

    def _tune(self, tasks: Sequence[Task], deadline: float) -> None:
        if not tasks:
            return
        trials = self._kernel_trials_left() + sum(len(task.history.trials) for task in tasks)
        limits = Budget(deadline=deadline, patience=self._budget.patience, cutoff=deadline)
        with self._watch(tasks, replace(limits, deadline=self._budget.deadline), trials) as watcher:
            tune(tasks, self._session.store, limits, watcher, trials, confirms=False)

    def search_decisions(self) -> None:
        """Probe each doubtful decision alone, and then time their best combinations."""
        job, task, history = self._job, self._task, self._history
        limits = Budget(self._own_trials, self._pace.after(1), self._budget.patience)
        if (limits.trials_left(history) <= 0 or self._pace.is_out_of_time) and history.eligible():
            return
        # The others are compared with the start, so it is timed again if its kernels changed.
        start = job.space.default
        is_timed = config_json(job.with_kernels(start)) in {row.config for row in history.trials}
        if not is_timed and start not in history.waiting:
            history.waiting.append(start)
        say("probing: each doubtful decision, within the model")
        changes = job.decisions.doubtful(job.space, job.space.default) if limits.trials > 1 else ()
        probed = self._prober.ratios(job.space.default, changes, self._pace.after(_PROBES_SHARE))
        ratios = {change: ratio.value for change, ratio in probed.items()}
        options = self._session.settings.search
        task.start_proposer = partial(decision_search, job, history, ratios, options)
        limits = replace(limits, deadline=self._pace.after(_SEARCH_SHARE))
        with self._watch([task], self._budget, self._own_trials) as watcher:
            watcher.starting(task)

            def watched(rows: Sequence[Measurement]) -> None:
                self._record(rows)
                watcher.searching(task)

            search(self._runner, history, watched, limits, task.proposer)

    def confirm(self) -> None:
        """Pick each kernel's config within the model, and time the finalists and baseline."""
        history, pace = self._history, self._pace
        say("confirming: the best kernels and decisions, afresh")
        winner, best = history.winner(), self._finalists(history)[0]
        if winner and (ranks := min(_RANKS, pace.ranks_to_pick_from())) > 1:
            self._prober.pick_kernels(best, stored_kernels(winner), ranks, pace.pick_s)
        most = pace.finalists()

        def chosen(history: History) -> list[Config]:
            earlier = map(history.whole_config, history.earlier_winners())
            # Other kernels may round past the limit, so the best trial also takes part as it was.
            as_tried = [*map(history.whole_config, history.ranked()[:1])]
            return [*earlier, *self._finalists(history)[:most], *filter(is_narrowed, as_tried)]

        confirm(self._runner, history, self._record, pace.confirm_s, chosen)

    def check_in_float32(self) -> None:
        """Check a narrowed winner's decisions and other kernels, as the model in float32 has them.

        Only that model is held to a tight tolerance. If it fails, so does the winner.
        """
        job, history = self._job, self._history
        while (winner := history.winner()) and is_narrowed(config := job.built_as(winner)):
            candidate = self._runner.build(in_float32(config)).result()
            if candidate.program in {row.program for row in history.sound(history.rows)}:
                return
            if (row := self._runner.measure(candidate)).status != Status.WRONG:
                return
            failure = CandidateError(Status.WRONG, f"in float32, {row.error}")
            failed = Measurement(winner.config, Role.CONFIRM, program=winner.program)
            self._record([failed.failed_with(failure)])

    def _finalists(self, history: History) -> list[Config]:
        """Return the configs to confirm, the most needed first.

        They are the best few trials, the last winner and the first trial, with two rivals to
        compare them with: TVM's default, and the best with no combining.
        """
        job, start = self._job, self._job.space.default

        def pruned(config: Config) -> Config:
            """Undo the changes that probes find useless. Whole runs are too noisy to show that."""
            kept = {**start, **precisions_of(config)}
            reverts = [(knob, value) for knob, value in kept.items() if config[knob] != value]
            ratios = self._prober.ratios(config, reverts, self._pace.after(1))
            useless = ((k, v) for k, v in reverts if ratios.get((k, v), (1,))[0] < _WORTH_KEEPING)
            return {**config, **dict(useless)}

        rows = filter(None, [*history.ranked()[:_FINALISTS], history.winner(), *history.trials[:1]])
        best, *others = map(pruned, history.configs(rows))
        distinct: dict[object, Config] = {}
        rivals = job.decisions.as_tvm_would(best), job.decisions.uncombined(best)
        for config in (best, *rivals, *others):
            distinct.setdefault(job.space.signature(config), config)
        return [*distinct.values()]

    def explain(self) -> None:
        """Store the rivals' times, each kernel's, and what each decision is worth."""
        job, store, winner = self._job, self._session.store, self._history.winner()
        if not (store and winner and winner.run_id == store.run_id):
            return
        say("explaining: what each decision and kernel is worth")
        config, pace = job.built_as(winner), self._pace
        self._record(explaining.rival_rows(job, self._history, winner))
        if (times_ms := self._prober.step_times_ms(config, pace.profile_s)) is not None:
            self._record(explaining.kernel_rows(job, config, times_ms))
        self._record(explaining.decision_rows(job, config, self._prober, pace.last_end))


def _demote_if_ruled_out(history: History, row: Measurement) -> Measurement:
    """Return the row, with the role of a rival if it is a finalist that the pins rule out.

    The role is stored because a report has no space to check the pins against.
    """
    ruled_out = row.role == Role.CONFIRM and not history.may_win(row)
    return replace(row, role=Role.RIVAL) if ruled_out else row


def _outcome(row: Measurement) -> str:
    """Describe a trial by its time and any error, or else by its status."""
    numbers = metrics_of(row)
    if TIME not in numbers:
        return row.status
    error = f", error {described(numbers)}" if numbers.get(ERROR) else ""
    return f"{numbers[TIME]:.4g} ms{error}{'' if row.ok else ', beyond the limit'}"


def _split_trials(
    job: ModelJob, trials: float, has_kernels: bool, precisions: int
) -> tuple[int, float]:
    """Split the trial budget between the whole model and its kernels.

    Each narrow precision gets a trial of the whole model first, since it may gain the most.
    """
    for_precisions = precisions + MIXES if precisions else 0
    if trials == math.inf:
        return _MODEL_TRIALS + for_precisions, math.inf
    own = max(min(3, math.ceil(trials / 2)), round(trials * (_MODEL_SHARE if has_kernels else 1)))
    own = max(own, min(int(trials), 1 + precisions), min(int(trials) // 2, 1 + for_precisions))
    own = min(own, job.space.size)
    return own, trials - own
