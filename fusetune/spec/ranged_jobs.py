"""Make the jobs of workloads whose sizes vary, and of their kernels at further points."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, cast

from fusetune.devices.target import Target
from fusetune.sizes import Point
from fusetune.spaces.family import FAMILY, Family, family_of
from fusetune.spaces.space import Config
from fusetune.spaces.union import family_space
from fusetune.spec.jobs import make_job
from fusetune.spec.sections import RunnerSection
from fusetune.tuning.job import Job
from fusetune.tuning.ranges.operator import RangedOperatorJob
from fusetune.workloads.ranges import Ranges
from fusetune.workloads.workload import Kernel, Workload


def job_sharing_weight(
    kernel: Kernel,
    point: Point,
    first: Config,
    families: tuple[Family, ...],
    target: Target,
    pins: Mapping[str, Any],
    runner: RunnerSection,
) -> Job | None:
    """Make a kernel's job at a point, over the configs that pack its weight as `first` does.

    They also obey the spec's `pins`. Return None if there are no such configs.
    """
    packing = family_of(families, kernel, first).packing_pins(kernel, target, first)
    both = {name: first[name] for name in packing.keys() & pins.keys() if name in first}
    every = {**packing, **pins, **both}
    named = every.pop(FAMILY, [each.name for each in families])
    allowed = [
        each for each in families if each.name in (named if isinstance(named, list) else [named])
    ]
    workload = cast(Workload, kernel.at_sizes(point))
    with warnings.catch_warnings(action="ignore"):  # of the families that these pins leave out
        space, problems = family_space(allowed, workload, target, every)
    return None if problems else make_job(workload, target, families, space, runner)


def ranged_operator_job(
    fixed: Job, workload: Workload, ranges: Ranges, pins: Mapping[str, Any], runner: RunnerSection
) -> Job:
    """Extend the job of an operator's first point to its ranges."""
    searched = {FAMILY: [*fixed.space.knobs[0].choices]}

    def fixed_job(point: Point, first: Config) -> Job | None:
        where = fixed.families, fixed.setup.target
        return job_sharing_weight(workload, point, first, *where, {**pins, **searched}, runner)

    # The library of all the sizes mostly links, so it is built here and not on Dask.
    same = {each.name: getattr(fixed, each.name) for each in fields(fixed)}
    largest = make_job(
        workload.at_sizes(ranges.corners[0]), fixed.setup.target, (), fixed.space, runner
    )
    same |= {"farm": None, "limits": largest.limits}
    return RangedOperatorJob(
        **same, ranges=ranges, workload=workload, fixed=fixed, fixed_job=fixed_job
    )
