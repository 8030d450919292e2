"""Choose what one export holds for each of several instruction sets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache

from fusetune.api.winners import best_ranked, stored_winner, winner_if_any
from fusetune.devices import host
from fusetune.devices.library import Library
from fusetune.devices.target import VECTOR_UNITS, CpuTarget, is_within
from fusetune.errors import InputError, say
from fusetune.export.instruction_sets import InstructionSet
from fusetune.results.record import Measurement
from fusetune.runners.builder import Builder
from fusetune.runners.workers import ForkServer
from fusetune.spec.plan import Plan
from fusetune.spec.stored import stored_devices
from fusetune.tuning.export import Winners
from fusetune.tuning.job import Job
from fusetune.tuning.models.job import ModelJob


def parse_isas(given: str | Sequence[str], option: str) -> list[InstructionSet]:
    """Read a list of instruction sets, or one with commas, and return them best first."""
    words = given.split(",") if isinstance(given, str) else given
    if not (found := dict.fromkeys(InstructionSet.parse(each, option) for each in words)):
        raise InputError(f"{option} names no instruction set. Give one, such as avx2.")
    return sorted(found, key=lambda each: each.rank)


def _timed_count(winners: Winners) -> int:
    return sum(row.time_ms is not None for _, row in winners)


class Chooser:
    """Finds winners for other targets than a plan's own. `read` gives the plan for a target."""

    def __init__(
        self,
        plan: Plan,
        read: Callable[[CpuTarget], Plan],
        fork_server: ForkServer,
        predicted: bool,
    ) -> None:
        if not isinstance(target := plan.target, CpuTarget):
            raise InputError(f"Instruction sets are for a CPU, and the target is {target.name}.")
        self._plan, self._fork_server = plan, fork_server
        self._plan_for = cache(lambda each: plan if each == target else read(each))
        self._stored = [] if predicted else stored_devices(plan.results)
        self._predicted, self._is_remote = predicted, bool(plan.jobs[0].remote)
        # The spec may ask for less than the processor has.
        is_here = not self._is_remote and target.model == host.host_cpu().model
        self._device = (
            replace(host.host_cpu(target.threads), cross=target.cross) if is_here else target
        )

    def choose(self, isas: Sequence[InstructionSet], remedy: str) -> dict[str, Winners]:
        """Return the winners by the instruction set that they turn out to need, best first."""
        for isa in isas:
            self._require_possible(isa)
        stored = {isa: self._stored_winners(isa) for isa in isas}
        for number, job in enumerate(() if self._predicted else self._plan.jobs):
            if not any(each[number] for each in stored.values()):
                stored_winner(job, self._plan, remedy)
        chosen: dict[InstructionSet, Winners] = {}
        for isa, found in stored.items():
            winners = [each or self._prediction(isa, n) for n, each in enumerate(found)]
            used = {name for each in winners for name in self._extensions_in(*each)}
            needed = InstructionSet(isa.level, tuple(sorted(used)))
            if unused := [name for name in isa.extensions if name not in used]:
                say(f"{isa}: no kernel uses {' or '.join(unused)}, so this is {needed}")
            chosen[needed] = max(chosen.get(needed, winners), winners, key=_timed_count)
        return {str(isa): chosen[isa] for isa in sorted(chosen, key=lambda each: each.rank)}

    def _require_possible(self, isa: InstructionSet) -> None:
        device = self._device
        if (machine := VECTOR_UNITS[isa.level].machine) != device.unit.machine:
            raise InputError(
                f"{isa} is for {machine}, and the target is {device.unit.machine}. "
                "One export can't hold both."
            )
        if self._is_remote and (
            not is_within(isa.level, device.isa)
            or device.at_level(isa.level).why_not_with(isa.extensions)
        ):
            raise InputError(f"{isa} is more than the spec's target, {device.name}, can check.")

    def _target(self, isa: InstructionSet) -> CpuTarget:
        return self._device.at_level(isa.level).with_extensions(isa.extensions)

    def _stored_winners(self, isa: InstructionSet) -> list[tuple[Job, Measurement] | None]:
        """Return each job's winner at this level, if it has one that needs no more than `isa`."""
        found: list[tuple[Job, Measurement] | None] = [None] * len(self._plan.jobs)
        for target in (self._target(isa), self._device.at_level(isa.level)):
            if all(found) or target.name not in self._stored:
                continue
            plan = self._plan_for(target)
            for number, job in enumerate(plan.jobs):
                if found[number] or not (row := winner_if_any(job, plan)):
                    continue
                if more := sorted({*self._extensions_in(job, row)} - {*isa.extensions}):
                    uses = " and ".join(more)
                    say(f"{isa}: the winner for {job.exported_name} won't do, since it uses {uses}")
                else:
                    found[number] = job, row
        return found

    def _prediction(self, isa: InstructionSet, number: int) -> tuple[Job, Measurement]:
        """Return the cost model's choice for a job. A model keeps its winner's decisions."""
        plan, own = self._plan_for(self._target(isa)), self._plan.jobs[number]
        job = ranked = plan.jobs[number]
        if isinstance(job, ModelJob) and self._stored and (row := winner_if_any(own, self._plan)):
            decided = own.built_as(row)
            knobs = tuple(
                replace(k, default=decided[k.name]) if decided.get(k.name) in k.choices else k
                for k in job.space.knobs
            )
            ranked = replace(job, space=replace(job.space, knobs=knobs))
        return job, best_ranked(ranked, plan, self._fork_server)

    def _extensions_in(self, job: Job, row: Measurement) -> tuple[str, ...]:
        """Return the extensions that a row's program uses, which only building it tells."""
        assert isinstance(job.setup.target, CpuTarget)
        if not job.setup.target.extensions:
            return ()
        builder = Builder(self._fork_server, job.recipe(), job.limits.build_s, width=1)
        with closing(builder):
            built = builder.submit(job.built_as(row)).result().outcome
        return built.extensions if isinstance(built, Library) else ()
