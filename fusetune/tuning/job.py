"""One workload on one device, with everything needed to tune it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from fusetune import formatting
from fusetune.arrays import Argument
from fusetune.export.manifest import titled
from fusetune.results.goal import Goal
from fusetune.results.history import History
from fusetune.results.record import CUSTOM, Identity, Measurement
from fusetune.runners.builder import Builder, local_width
from fusetune.runners.local import LocalRunner
from fusetune.runners.protocol import Candidate, KernelRunner, Limits, Recipe, Setup
from fusetune.runners.rpc.addresses import Address, Remote
from fusetune.runners.rpc.farm import Farm
from fusetune.runners.rpc.pool import DevicePool
from fusetune.runners.rpc.runner import RemoteRunner
from fusetune.runners.workers import ForkServer
from fusetune.search.loop import Budget
from fusetune.search.resuming import SearchOptions
from fusetune.spaces.family import FAMILY, Family
from fusetune.spaces.space import Config, Space, parse_config
from fusetune.tuning.session import Session, Watch
from fusetune.tuning.tasks import Task

if TYPE_CHECKING:
    from fusetune.tuning.predicting import Ranking


@dataclass(frozen=True)
class Job:
    """A workload on a device, with its space, its time limits and where it is built and run."""

    setup: Setup
    families: tuple[Family, ...]  # every family of the operator on this target, searched or not
    space: Space
    limits: Limits
    example: Config | None = None  # a config that builds, for a space that has no guess
    remote: Remote | None = None
    farm: Address | None = None  # the Dask scheduler that builds the candidates, if any
    names: tuple[str, ...] = ()  # of the spec's entries that ask for this workload
    entries: tuple[int, ...] = ()  # their places, if the spec has a list of operators

    @property
    def identity(self) -> Identity:
        versions = {family.name: family.version for family in self.families}
        return Identity(
            workload=self.setup.workload.name,
            device=self.setup.target.name,
            timing=self.setup.timing,
            tvm_version=metadata.version("apache-tvm"),
            family_versions=versions,
        )

    @property
    def goal(self) -> Goal | None:
        """The least time within the limit on the workload's error, if it has one."""
        accuracy = self.setup.workload.accuracy
        return Goal(bounds=accuracy.bounds) if accuracy else None

    @property
    def title(self) -> str:
        """The workload's name, after any names that the spec gives it."""
        return titled(self.names, self.exported_name)

    @property
    def exported_name(self) -> str:
        return self.setup.workload.name

    @property
    def signature(self) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
        """The inputs and the outputs that its library takes."""
        return self.setup.workload.inputs, self.setup.workload.outputs

    def check_elsewhere(self, candidate: Candidate, fork_server: ForkServer) -> None:
        """Raise if a built candidate is wrong at other sizes than those that it is timed at."""

    def family(self, config: Config) -> str:
        """Return the name of the family that builds this config."""
        return self.families[0].name if len(self.families) == 1 else config[FAMILY]

    def built_as(self, row: Measurement) -> Config:
        """Return the config that builds a row's program again."""
        config = self.space.adopt(parse_config(row.config))
        assert config is not None
        return config

    @property
    def site(self) -> str:
        """A name for where the job is timed. Runs at one site would spoil each other's timings."""
        return self.setup.target.kind + (f" at {self.remote}" if self.remote else "")

    def recipe(self) -> Recipe:
        """Return what a worker needs to build this job's configs."""
        arguments = (self.families, self.setup.workload, self.setup.target)
        return Recipe("fusetune.runners.build:build", arguments)

    def runner(self, fork_server: ForkServer) -> closing[KernelRunner]:
        """Start a runner, local or remote. Use it in a `with`, which closes it."""
        target = self.setup.target
        if self.farm:
            builder: Builder = Farm(
                self.farm, target, fork_server, self.recipe(), self.limits.build_s
            )
        else:
            builder = Builder(fork_server, self.recipe(), self.limits.build_s, local_width(target))
        if self.remote:
            pool = DevicePool(fork_server, self.remote, self.setup, self.limits.run_s)
            return closing(RemoteRunner(builder, pool))
        return closing(LocalRunner(fork_server, builder, self.setup, self.limits.run_s))

    def task(self, session: Session, fork_server: ForkServer, calls: float = 0) -> Task:
        """Return this job's task in the session, resumed from its stored trials."""
        open_runner = partial(self.runner, fork_server)
        task = session.task(
            self.space, self.identity, open_runner, calls, self.setup.target, self.goal
        )
        task.entries = self.entries
        return task

    # A model's job overrides each of these.

    def tune(
        self,
        tasks: Sequence[Task],
        session: Session,
        fork_server: ForkServer,
        budget: Budget,
        watch: Watch,
        total_trials: float,
    ) -> None:
        """Tune the tasks of this job and of the others of its spec, which share one budget."""
        session.tune(tasks, budget, watch, total_trials)

    def predict(self, stored: Any, options: SearchOptions) -> Ranking:
        """Rank its configs by what `stored`, a table of results, teaches. Nothing is measured."""
        from fusetune.tuning.predicting import rank  # which loads XGBoost

        return rank(self.space, self.identity, self.setup.target, stored, options)

    def winner(self, history: History) -> Measurement | None:
        """Return the stored row to export."""
        return history.winner()

    def beyond_limit(self, history: History) -> str:
        """Return what to say if trials are right but have too great an error, or else nothing."""
        return ""

    def inner_histories(self) -> list[History]:
        """Return the histories of other workloads whose trials count as this job's."""
        return []

    def knobs_by_family(self) -> dict[str, dict[str, Any]]:
        """Return each family's knobs and their choices, as `tune check` lists them."""
        if self.families[0].name == CUSTOM:
            return {CUSTOM: {knob.name: knob.choices for knob in self.space.knobs}}
        return {
            family: {
                knob.name: knob.choices
                for knob in self.space.knobs
                if (FAMILY, (family,)) in knob.when
            }
            for family in self.space.knobs[0].choices
        }

    def label(self, config: Config) -> str:
        """Return the text that names a config in a message."""
        return formatting.as_pins(config)

    def describe(self, config: Config) -> dict[str, Any]:
        """Return the extra fields that `tune check` reports about the config that it built."""
        return {}

    def explain(self, history: History, winner: Measurement) -> dict[str, Any]:
        """Return the extra fields of the workload summary: here, each family's best trial."""
        found: dict[str, dict[str, Any]] = {}
        for row in history.ranked():
            family = self.family(config := self.built_as(row))
            best = {"family": family, "time_ms": history.steady_ms(row), "config": config}
            found.setdefault(family, best)
        return {"families": [*found.values()]}
