"""Make the job for `op: graph`, which tunes a whole model."""

from __future__ import annotations

import difflib
import fnmatch
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from fusetune.devices.target import CpuTarget, Target
from fusetune.errors import InputError, Problem
from fusetune.formatting import show
from fusetune.operators.registry import (
    ANY_MATMUL,
    FAMILIES,
    WORKLOADS,
    families_for,
    model_families,
    workload_named,
)
from fusetune.parsing import usual_key, usual_name
from fusetune.passes.decisions import Decisions
from fusetune.runners.protocol import Limits, Setup
from fusetune.runners.workers import ForkServer
from fusetune.sizes import Point, symbols_of
from fusetune.spaces.family import FAMILY, Family
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space
from fusetune.spaces.union import family_space
from fusetune.spec.document import Document
from fusetune.spec.jobs import make_job
from fusetune.spec.model_source import with_precisions
from fusetune.spec.operators import read_families
from fusetune.spec.ranged_jobs import job_sharing_weight
from fusetune.spec.runners import remote_of
from fusetune.spec.sections import RunnerSection
from fusetune.spec.targets import Choice
from fusetune.tuning.job import Job
from fusetune.tuning.models.job import KERNELS, ModelJob
from fusetune.tuning.ranges.model import RangedModelJob
from fusetune.workloads.graph.kernels import Fallback
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.graph.precisions import PRECISIONS
from fusetune.workloads.ranges import Ranges
from fusetune.workloads.workload import Kernel, Workload

# The prefixes of the pins on graph decisions.
_DECISIONS = ("combine", "layout", "fuse", "recompute", "precision", "*")
_KERNEL = "kernel."  # the prefix of a pin that holds one kernel's knobs
_RUN_LIMIT_S = 120
_BUILDS = 5  # a model's first build compiles every kernel, so it gets this many times the limit
_CACHE_SHARE_BYTES = 16 * 2**20  # the most last-level cache that weights can count on


def graph_jobs(
    document: Document,
    source: Source | None,
    choice: Choice,
    runner: RunnerSection,
    fork_server: ForkServer,
) -> list[Job]:
    """Return the model's one job, and record any errors in the document.

    The list is empty if an error prevents making the job.
    """
    if (target := choice.target) and target.kind == "opencl":
        document.report(["target"], "a graph has no OpenCL kernels. Use target: cpu or cuda.")
    families, pins = read_families(document, _tuned_operators(), target)
    for family in [] if any(each.in_models for each in families) else families:
        others = " or ".join(each.name for each in _in_models(target)) if target else "another"
        message = (
            f"a model's matmuls need epilogues, which family {family.name} lacks. Use {others}."
        )
        document.report(["space", FAMILY], message)
    families = [family for family in families if family.in_models]
    if source and target and target.kind in PRECISIONS:
        source = with_precisions(document, source, target)
    if not (source and target and families) or document.errors:
        return []
    own_pins = {name: pins.pop(name) for name in list(pins) if name.startswith(_DECISIONS)}
    named = {name: pins.pop(name) for name in list(pins) if name.startswith(_KERNEL)}
    try:
        decisions = Decisions(source, fork_server, target.kind == "cuda")
        apart = decisions.separating([name.removeprefix(_KERNEL) for name in named])
        space, problems = decisions.space({**apart, **own_pins})
        starting = decisions.program(space.default)
    except InputError as error:
        key = str(error).removeprefix("workload.").replace(":", " ").split()[0]
        document.report(["workload", key], str(error))
        return []
    for problem in problems:
        document.report(["space", problem.key], problem.message)
    by_name = {each.name: each for each in starting.main_kernels()}
    main_kernels = cast(list[Workload], [*map(decisions.at_its_point, by_name.values())])
    knobs_of = cache(lambda workload: _knobs(workload, target))

    def pins_for(workload: Workload) -> dict[str, Any]:
        """Return the pins, less those that are meant for the model's other kernels."""
        others = [k for each in (*main_kernels, ANY_MATMUL) if pins for k in knobs_of(each)]
        return {
            name: value
            for name, value in pins.items()
            if _fit(knobs_of(workload), name, value) >= _fit(others, name, value)
        }

    for workload in main_kernels if pins or len(families) == 1 else ():
        allowed = _allowed_families(families, workload, target)
        _, problems = family_space(allowed, workload, target, pins_for(workload))
        for problem in problems:
            document.report(["space", problem.key], f"{problem.message} (In {workload.name}.)")

    # Weights that outgrow the cache come from memory on every run, so they are tuned that way.
    streams = False
    if isinstance(target, CpuTarget) and runner.cache != "cold" and not choice.stock:
        room = min(_CACHE_SHARE_BYTES, max(target.l2_bytes, target.l3_bytes) // 2)
        streams = decisions.outline.weight_bytes > room

    kernel_pins = _kernel_pins(document, named, decisions, space.default)

    @cache
    def workload_of(kernel: Kernel) -> Workload:
        if not isinstance(kernel := decisions.at_its_point(kernel), Fallback):
            return cast(Workload, kernel)
        function = "fusetune.passes.fallback:as_workload"
        workload = fork_server.call(function, kernel, target, limit_s=_RUN_LIMIT_S)
        cases = Path(tempfile.mkdtemp(dir=decisions.model.stored_cases))
        return workload.as_received(cases, cases)

    def every_pin(kernel: Kernel) -> dict[str, Any]:
        shared = pins_for(workload_of(kernel)) if kernel.always_tuned else {}
        return shared | {
            k: v for own in kernel_pins.get(kernel, {}).values() for k, v in own.items()
        }

    for kernel, own in kernel_pins.items():
        workload, key = workload_of(kernel), [*own][-1]
        _, problems = _pinned_space(families, workload, target, every_pin(kernel))
        for problem in problems:
            document.report(["space", key], f"{problem.message} (In {key}.)")

    def as_in_the_model(job: Job) -> Job:
        streamed = replace(job, setup=replace(job.setup, cache="streamed"))
        return streamed if streams and job.setup.workload.has_constant_b else job

    @cache
    def kernel_job(kernel: Kernel) -> Job:
        pinned = every_pin(kernel)
        return as_in_the_model(_kernel_job(workload_of(kernel), target, families, pinned, runner))

    def kernel_job_at(kernel: Kernel, point: Point, first: Config) -> Job | None:
        own = kernel_job(kernel)
        pinned = every_pin(kernel) | {FAMILY: [*own.space.knobs[0].choices]}
        job = job_sharing_weight(kernel, point, first, own.families, target, pinned, runner)
        return job and as_in_the_model(job)

    by_name |= {each.name: each for each in kernel_pins}

    def admits(config: Config) -> bool:
        """Return whether the pins allow every kernel's config within a model's config."""
        stored = config.get(KERNELS, {})
        for name, values in stored.items():
            if kernel := by_name.get(name) or workload_named(name):
                offered = kernel_job(kernel).space
                if (adopted := offered.adopt(values)) is None or adopted not in offered:
                    return False
        return all(each.always_tuned or each.name in stored for each in kernel_pins)

    if pins or kernel_pins or len(families) < len(_in_models(target)):
        space = replace(space, admits=admits)
    setup = Setup(decisions.model, target, runner.cache or "warm", graphs=runner.launch == "graph")
    limits = Limits(_BUILDS * runner.build_timeout, runner.timeout or _RUN_LIMIT_S)
    every = model_families(target.kind)
    # Only the kernels are built on Dask. The model's own build needs the weights, and mostly links.
    make: Callable[..., ModelJob] = ModelJob
    if source.ranges and (free := symbols_of(decisions.model.ranged)):  # the import ties others
        ranges = Ranges({k: typical for k, typical in source.ranges.typical.items() if k in free})
        make = partial(RangedModelJob, ranges=ranges, kernel_job_at=kernel_job_at)
    job = make(
        setup,
        every,
        space,
        limits,
        decisions=decisions,
        kernel_job=kernel_job,
        pinned=frozenset(kernel_pins),
    )
    return [replace(job, remote=remote_of(runner))]


def _kernel_pins(
    document: Document, pins: Mapping[str, Any], decisions: Decisions, start: Config
) -> dict[Kernel, dict[str, Mapping[str, Any]]]:
    """Return the `kernel.NAME` pins that apply to each kernel of the starting config, by key."""
    steps, names = decisions.program(start).steps, decisions.step_names(start) if pins else []
    found: dict[Kernel, dict[str, Mapping[str, Any]]] = {}
    for key, knobs in pins.items():
        pattern = key.removeprefix(_KERNEL)
        named = (
            s for s, name in zip(steps, names, strict=True) if fnmatch.fnmatchcase(name, pattern)
        )
        kernels = [step.kernel.tuned_as for step in named if step.kernel.tuned_as]
        if not isinstance(knobs, dict) or not knobs:
            message = (
                f"{key} can't be {show(knobs)}. Give it knobs, as in kernel.NAME: {{unroll: 4}}."
            )
            document.report(["space", key], message)
        elif not kernels:
            near = difflib.get_close_matches(pattern, {*names}, 1, cutoff=0.85)
            hint = f"Did you mean '{near[0]}'?" if near else "`tune check` lists them."
            document.report(["space", key], f"'{pattern}' is not a kernel of this model. {hint}")
        else:
            for kernel in kernels:
                found.setdefault(kernel, {})[key] = {usual_key(str(k)): v for k, v in knobs.items()}
    return found


def _tuned_operators() -> set[str]:
    """Return the operators that a model's kernels are tuned as."""
    return {each.operator for each in FAMILIES.values() if each.in_models} & WORKLOADS.keys()


def _in_models(target: Target) -> list[Family]:
    """Return the families that a model's tuned kernels may use on this target."""
    return [each for each in model_families(target.kind) if each.operator in WORKLOADS]


def _knobs(workload: Workload, target: Target) -> list[Knob]:
    families = families_for(workload.op, target.kind)
    taking = (family for family in families if not family.declines(workload, target))
    return [knob for family in taking for knob in family.space(workload, target).knobs]


def _fit(knobs: Sequence[Knob], name: str, value: Any) -> tuple[bool, bool]:
    """Return whether a pin names one of the knobs, and whether that has the pin's words."""
    named = [knob for knob in knobs if knob.name == name]
    words = {usual_name(each) for each in (value if isinstance(value, list) else [value])}
    has_words = (not isinstance(k.default, str) or words <= {*k.choices} for k in named)
    return bool(named), any(has_words)


def _allowed_families(
    families: Sequence[Family], workload: Workload, target: Target
) -> list[Family]:
    """Return the families allowed for a workload. A `family` pin binds only its own operator."""
    named = [each for each in families if each.operator == workload.op]
    return named or [each for each in model_families(target.kind) if each.operator == workload.op]


def _pinned_space(
    families: Sequence[Family], workload: Workload, target: Target, pins: Mapping[str, Any]
) -> tuple[Space, list[Problem]]:
    """Return a kernel's space under the pins, which may name a family for it alone."""
    allowed, knobs = _allowed_families(families, workload, target), dict(pins)
    if FAMILY in knobs:
        every, name = _allowed_families([], workload, target), usual_name(knobs.pop(FAMILY))
        if not (allowed := [each for each in every if each.name == name]):
            others = " or ".join(each.name for each in every)
            return Space(()), [Problem(FAMILY, f"family can't be {show(name)}. Use {others}.")]
    return family_space(allowed, workload, target, knobs)


def _kernel_job(
    workload: Workload,
    target: Target,
    families: list[Family],
    pins: Mapping[str, Any],
    runner: RunnerSection,
) -> Job:
    """Make the job for one of a model's kernels.

    The pins were checked only against the starting config's kernels. If they don't suit this one
    they are dropped, and then, if need be, so is the choice of family.
    """
    space, problems = _pinned_space(families, workload, target, pins)
    if problems:
        space, problems = _pinned_space(families, workload, target, {})
    if problems:
        space, _ = _pinned_space([], workload, target, {})
    return make_job(workload, target, families_for(workload.op, target.kind), space, runner)
