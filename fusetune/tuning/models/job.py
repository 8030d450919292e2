"""One model on one device, with the kernels that it is made of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from fusetune.analysis.summary import explain
from fusetune.passes.decisions import Decisions
from fusetune.results.goal import metrics_of
from fusetune.results.history import History
from fusetune.results.record import GRAPH, Identity, Measurement, Role
from fusetune.runners.protocol import Recipe
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.search.resuming import SearchOptions
from fusetune.spaces.space import Config, parse_config
from fusetune.tuning.job import Job
from fusetune.tuning.models.errors import nearest_miss, precision_summary
from fusetune.tuning.session import Session, Watch
from fusetune.tuning.tasks import Task
from fusetune.workloads.accuracy import MAX_ERROR
from fusetune.workloads.graph.precisions import is_narrowed, precisions_of
from fusetune.workloads.workload import Kernel

if TYPE_CHECKING:
    from fusetune.tuning.predicting import Ranking

# The key of a stored config that holds each kernel's own config, by the kernel's name.
KERNELS = "kernels"
# By target. Add 1000 when a change to a model's generated code changes which configs are fast.
_VERSIONS = {"cpu": 1001, "cuda": 1003}
_AT_ONCE = 2  # few candidates are built at once, since each holds a copy of the weights


@dataclass(frozen=True)
class ModelJob(Job):
    """A job whose space is a model's decisions. Its kernels are tuned as jobs of their own."""

    _: KW_ONLY
    decisions: Decisions
    kernel_job: Callable[[Kernel], Job]
    pinned: Collection[Kernel] = ()  # the kernels that have pins of their own
    histories: dict[Kernel, History] = field(default_factory=dict)  # of the kernels being tuned
    picks: dict[Kernel, Config] = field(default_factory=dict)  # each kernel's best in the model

    @property
    def identity(self) -> Identity:
        # A family's first version adds nothing, so that registering one orphans no stored row.
        raised = sum(family.version - 1 for family in self.families)
        version = _VERSIONS[self.setup.target.kind] + raised
        tolerance = self.decisions.model.tolerance
        return replace(super().identity, family_versions={GRAPH: version}, tolerance=tolerance)

    def family(self, config: Config) -> str:
        return GRAPH

    def built_as(self, row: Measurement) -> Config:
        return {**super().built_as(row), KERNELS: stored_kernels(row)}

    def in_precisions(self, config: Config) -> ModelJob:
        """Return this job with its precisions pinned to a config's. They share their kernels."""
        pins = precisions_of(config)
        knobs = tuple(
            replace(k, choices=(pins[k.name],), default=pins[k.name]) if k.name in pins else k
            for k in self.space.knobs
        )
        return replace(self, space=replace(self.space, knobs=knobs))

    def has_todays_limit(self, row: Measurement) -> bool:
        """Return whether a row was measured under the spec's `max_error`, or under none."""
        accuracy, limit = self.decisions.model.accuracy, metrics_of(row).get(MAX_ERROR)
        return not accuracy or limit in (None, accuracy.max_error)

    def winner(self, history: History) -> Measurement | None:
        """Return the confirmed winner, unless a change of the limit favours other precisions."""
        winner, best = history.winner(), next(iter(history.ranked()), None)
        if not (winner and best) or self.has_todays_limit(winner):
            return winner
        confirmed = history.sound(r for r in history.rows[::-1] if r.role == Role.CONFIRM)
        wanted = precisions_of(self.built_as(best))
        rows = (row for row in (winner, *confirmed) if history.may_win(row))
        return next((row for row in rows if precisions_of(self.built_as(row)) == wanted), best)

    def beyond_limit(self, history: History) -> str:
        if not (miss := nearest_miss(self.decisions.model, history)):
            return ""
        remedy = ", or pin fewer precisions" if is_narrowed(self.space.default) else ""
        return f"{miss}, which is beyond the limit. Raise workload.max_error{remedy}."

    def ranked(self, kernel: Kernel) -> list[Config]:
        """Return a kernel's configs, the most promising first. If untimed, it has one guess."""
        history, space = self.histories.get(kernel), self.kernel_job(kernel).space
        timed = history.configs(history.ranked()) if history else []
        failed = [history.config(row) for row in history.trials] if history else []
        guesses = [each for each in space.starts if space.valid(each) and each not in failed]
        return timed or guesses[:1] or [space.default]

    def configured(self, config: Config) -> list[Kernel]:
        """Return a config's distinct kernels, less those that are built by their own defaults."""
        return [
            kernel
            for kernel in dict.fromkeys(self.decisions.program(config).tunable())
            if kernel.always_tuned or kernel in self.pinned or self.trials_of(kernel)
        ]

    def trials_of(self, kernel: Kernel | None) -> int:
        return len(self.histories[kernel].trials) if kernel in self.histories else 0

    def with_kernels(self, config: Config, picks: Mapping[str, Config] | None = None) -> Config:
        """Return the config with one for each of its kernels: as given, or else the best known.

        A config that has its kernels already is a stored one, and gains only those it can't lack.
        """
        given = picks or config.get(KERNELS, {})
        is_stored = KERNELS in config and not picks
        kernels = {
            each.name: given.get(each.name) or self.picks.get(each) or self.ranked(each)[0]
            for each in self.configured(config)
            if each.always_tuned or not is_stored
        }
        present = {each.name for each in self.decisions.program(config).tunable()}
        return {**config, KERNELS: {k: v for k, v in given.items() if k in present} | kernels}

    def recipe(self) -> Recipe:
        """Return a recipe that adds the best known kernels to the search's decisions."""
        arguments = (self.families, self.setup.workload, self.decisions.outline, self.setup.target)
        return Recipe("fusetune.tuning.models.build:build", arguments, self.with_kernels, _AT_ONCE)

    def tune(
        self,
        tasks: Sequence[Task],
        session: Session,
        fork_server: ForkServer,
        budget: Budget,
        watch: Watch,
        total_trials: float,
    ) -> None:
        from fusetune.tuning.models.stages import tune_model  # avoids an import cycle

        (task,) = tasks
        whole = replace(budget, trials=min(budget.trials, total_trials))
        tune_model(self, task, session, fork_server, whole, watch)

    def predict(self, stored: Any, options: SearchOptions) -> Ranking:
        """Give one config: the starting decisions, with each main kernel's best-ranked config."""
        from fusetune.tuning.predicting import Ranking  # which loads XGBoost

        start = self.space.default
        main = dict.fromkeys(self.decisions.program(start).main_kernels())
        ranked = {each.name: self.kernel_job(each).predict(stored, options) for each in main}
        kernels = {name: each.configs[0][0] for name, each in ranked.items() if each.configs}
        bases = [f"for kernels {each.basis}" for each in ranked.values()]
        basis = ", and ".join(["the starting decisions", *bases[:1]])
        return Ranking([(self.with_kernels(start, kernels), None)], basis)

    def inner_histories(self) -> list[History]:
        return [*self.histories.values()]

    def knobs_by_family(self) -> dict[str, dict[str, Any]]:
        return {GRAPH: {knob.name: knob.choices for knob in self.space.knobs}}

    def label(self, config: Config) -> str:
        return "The model"

    def describe(self, config: Config) -> dict[str, Any]:
        program = self.decisions.program(config)
        calls = Counter(map(program.label, program.steps))
        names = dict(
            zip(
                map(program.label, program.steps[::-1]),
                self.decisions.step_names(config)[::-1],
                strict=True,
            )
        )
        return {
            "inputs": [*map(str, self.signature[0])],
            "outputs": [*map(str, self.signature[1])],
            "tvm_default": self.decisions.tvm_default,
            "kernels": [{"kernel": k, "calls": n, "name": names[k]} for k, n in calls.items()],
            "products": {each.name: config[KERNELS][each.name] for each in program.main_kernels()},
        }

    def explain(self, history: History, winner: Measurement) -> dict[str, Any]:
        found = explain(history.rows, winner)
        if self.decisions.model.accuracy:
            found["precision"] = precision_summary(self.decisions.model, history, winner)
        return found


def stored_kernels(row: Measurement) -> dict[str, Config]:
    """Return the config of each kernel that a model's row was built with, by name."""
    return dict(parse_config(row.config).get(KERNELS, {}))
