"""From a spec and this machine to jobs, or to every reason why there can be none."""

from __future__ import annotations

import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusetune import host
from fusetune.errors import suggest
from fusetune.job import Job
from fusetune.runners.protocol import Limits, Setup
from fusetune.runners.reference import checking_bytes
from fusetune.spaces.family import Family
from fusetune.spaces.registry import FAMILIES, families_for
from fusetune.spaces.union import FAMILY, family_space
from fusetune.spec.document import Document, read_document
from fusetune.spec.sections import (
    RunnerSection,
    SearchSection,
    WorkloadSection,
    read_section,
)
from fusetune.spec.targets import read_target
from fusetune.target import CudaTarget, Target
from fusetune.workload import OUT_DTYPES, Gemm

_KEYS = ("workload", "target", "search", "space", "runner", "results")
DEFAULT_TRIALS = 64
_LARGEST_GPU_BYTES = 512e9  # more than any has, for when there is no device to ask
_MAX_SHAPES = 256
# The default limit on one call: this much, and the time that a very slow kernel would take.
_TIMEOUT_S, _SLOW_FLOPS = 10, {"cpu": 2e9, "cuda": 2e11}


@dataclass(frozen=True)
class Plan:
    jobs: tuple[Job, ...]
    trials: float  # for each job; infinite when only time is budgeted
    seconds: float  # for all jobs together
    seed: int
    results: Path
    why_target: str

    @property
    def target(self) -> Target:
        return self.jobs[0].setup.target


def read_plan(
    path: Path,
    *,
    needs_device: bool = True,
    kind: str | None = None,
    arch: str | None = None,
    trials: int | None = None,
    results: Path | None = None,
) -> Plan:
    """`kind`, `arch`, `trials` and `results` override the spec's."""
    document = read_document(path)
    for key in document.data:
        if key not in _KEYS:
            document.report([str(key)], f"a spec has no key '{key}'. {suggest(str(key), _KEYS)}")
    workload = None
    if document.data.get("workload") is None:
        document.report([], "workload is missing. Add workload: {op: gemm, m: 64, n: 64, k: 64}.")
    else:
        workload = read_section(document, "workload", WorkloadSection)
    search = read_section(document, "search", SearchSection)
    runner = read_section(document, "runner", RunnerSection) or RunnerSection()
    folder = document.data.get("results", "results")
    if not isinstance(folder, str) or not folder or "\0" in folder:
        document.report(["results"], f"results can't be {folder!r}. Give a folder's path.")

    target, why_target = read_target(document, kind, arch, needs_device)
    families, pins = _families(document, target)
    jobs = []
    if workload and target and families:
        gemms = _gemms(document, workload, target)
        jobs = [
            _job(document, gemm, target, families, pins, runner, len(gemms) > 1) for gemm in gemms
        ]
    document.raise_errors()

    assert search
    return Plan(
        jobs=tuple(filter(None, jobs)),
        trials=trials or search.trials or (math.inf if search.time_budget else DEFAULT_TRIALS),
        seconds=search.time_budget or math.inf,
        seed=search.seed,
        results=results or path.parent / os.path.expanduser(folder),  # noqa: PTH111 (never raises)
        why_target=why_target,
    )


def _families(document: Document, target: Target | None) -> tuple[list[Family], dict[str, Any]]:
    """Those that the spec allows, and its other pins."""
    given = document.data.get("space") or {}
    if not isinstance(given, dict):
        document.report(["space"], f"space can't be {given!r}. Give it knobs and their values.")
        given = {}
    pins = {str(key): value for key, value in given.items()}
    fitting = [f.name for f in (families_for(target.kind) if target else FAMILIES.values())]
    named = pins.pop(FAMILY, fitting)
    names = [str(name) for name in (named if isinstance(named, list) and named else [named])]
    for name in (name for name in names if name not in fitting):
        message = f"there is no family '{name}'. {suggest(name, FAMILIES)}"
        if name in FAMILIES:
            message = f"family {name} needs target: {FAMILIES[name].target_kind}. "
            message += f"Set that, or use family: {' or '.join(fitting)}."
        document.report(["space", FAMILY], message)
    return [FAMILIES[name] for name in fitting if name in names and {*names} <= {*fitting}], pins


def _gemms(document: Document, section: WorkloadSection, target: Target) -> list[Gemm]:
    if (count := len(section.m) * len(section.n) * len(section.k)) > _MAX_SHAPES:
        message = f"m, n and k combine into {count} shapes. Keep it to {_MAX_SHAPES}."
        document.report(["workload"], message)
        return []
    dtype = section.dtype or ("float16" if target.kind == "cuda" else "float32")
    settings = section.model_dump(exclude={"op", "m", "n", "k"})
    settings.update(dtype=dtype, out_dtype=section.out_dtype or OUT_DTYPES[dtype][0])
    return [
        Gemm(*sizes, **settings) for sizes in itertools.product(section.m, section.n, section.k)
    ]


def _job(
    document: Document,
    gemm: Gemm,
    target: Target,
    families: list[Family],
    pins: dict[str, Any],
    runner: RunnerSection,
    several: bool,
) -> Job | None:
    shortfall = _memory_shortfall(gemm, target)
    if shortfall:
        document.report(["workload"], f"{gemm.name} {shortfall}. Make m, n, k or batch smaller.")
    for problem in (problems := gemm.problems()):
        document.report(["workload", problem.key], problem.message)
    if shortfall or problems:
        return None
    space, problems = family_space(families, gemm, target, pins)
    for problem in problems:
        document.report(["space", problem.key], problem.message + f" (In {gemm.name}.)" * several)
    # A GPU's L2 would hold a mid-sized GEMM whole, as it seldom does between a model's layers.
    cache = runner.cache or ("cold" if target.kind == "cuda" else "warm")
    timeout = runner.timeout or _TIMEOUT_S + round(gemm.flops / _SLOW_FLOPS[target.kind])
    return Job(
        Setup(gemm, target, cache),
        families_for(target.kind),
        space,
        Limits(runner.build_timeout, timeout),
    )


def _memory_shortfall(gemm: Gemm, target: Target) -> str:
    needs = [("memory", checking_bytes(gemm), host.available_memory_bytes())]
    if isinstance(target, CudaTarget):
        if not target.present:
            total = sum(each.nbytes for each in (*gemm.inputs, gemm.output))
            return f"needs {total / 1e9:,.0f} GB, which no GPU has" * (total > _LARGEST_GPU_BYTES)
        # The inputs and their copies, the output, and what it should be in float64.
        arrays = (
            2 * sum(each.nbytes for each in gemm.inputs) + gemm.output.nbytes + 8 * gemm.output.size
        )
        needs.append(("GPU memory", arrays, target.memory_bytes))
    for what, needed, there in needs:
        if needed > there:
            return (
                f"needs {needed / 1e9:,.1f} GB of {what} to check, and there is {there / 1e9:.1f}"
            )
    return ""
