"""Turn a spec into a plan of jobs for this machine, or report all of its errors at once."""

from __future__ import annotations

import copy
import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fusetune.devices.target import Target
from fusetune.errors import InputError, printable
from fusetune.runners.workers import ForkServer
from fusetune.search.resuming import SearchOptions
from fusetune.spec.document import Document, read_document
from fusetune.spec.entries import op_from_file, read_entries
from fusetune.spec.functions import function_jobs
from fusetune.spec.graphs import graph_jobs
from fusetune.spec.model_source import read_source
from fusetune.spec.modules import with_module
from fusetune.spec.operators import operator_jobs
from fusetune.spec.runners import read_runner, with_launch
from fusetune.spec.sections import (
    RunnerSection,
    SearchSection,
    TirSection,
    read_section,
    remedy_for,
)
from fusetune.spec.stored import device_to_export_for
from fusetune.spec.targets import Choice, read_target
from fusetune.spec.templates import read_template, template_jobs
from fusetune.tuning.job import Job
from fusetune.workloads.keys import parse_path

_KEYS = ("workload", "target", "search", "space", "runner", "results")
DEFAULT_TRIALS = 64


@dataclass(frozen=True)
class Plan:
    """A spec's jobs and search settings. A limit that doesn't apply is infinite."""

    jobs: tuple[Job, ...]
    trials: float  # for each job
    total_trials: float
    seconds: float  # for all jobs together
    patience: float
    search: SearchOptions
    results: Path
    why_target: str
    text: str  # the spec as it was written

    @property
    def target(self) -> Target:
        return self.jobs[0].setup.target

    @property
    def device_line(self) -> str:
        """The device's name, and why it was chosen if the spec left that open."""
        return printable(self.target.name + (f" ({self.why_target})" if self.why_target else ""))


def read_plan(
    spec: Path | Document,
    *,
    needs_device: bool = True,
    kind: str | None = None,
    arch: str | None = None,
    trials: int | None = None,
    results: Path | None = None,
    fork_server: ForkServer | None = None,
    exported: str | None = None,
    target: Target | None = None,
) -> Plan:
    """Read a spec into a plan, or raise an InputError that lists everything wrong with it.

    `kind`, `arch`, `trials`, `results` and `target` override the spec's. A model is read by the
    workers of `fork_server`, so its job is usable only while that is open.

    `exported` is None except for an export, where it holds words from the device's name, or is
    empty. A GPU that has stored results then needn't be present.
    """
    # Copy a given document, so that errors aren't added to the caller's.
    document = read_document(spec) if isinstance(spec, Path) else copy.deepcopy(spec)
    path = document.path
    for key in document.data:
        if key not in (*_KEYS, "$schema"):
            remedy = remedy_for(str(key), [*_KEYS])
            document.report([str(key)], f"a spec has no key '{key}'. {remedy}")
    search = read_section(document, "search", SearchSection)
    runner = read_runner(document)
    folder = "results"
    try:
        folder = folder if (given := document.data.get("results")) is None else parse_path(given)
    except ValueError as error:
        document.report(["results"], f"results {error}")
    stored = results or (path.parent if path else document.folder) / os.path.expanduser(folder)  # noqa: PTH111 (never raises)

    from_file = op_from_file(document.data.get("workload"))
    is_graph = from_file == "graph"
    if is_graph and not fork_server:
        raise InputError(
            f"{path}: a bundle can't hold a graph. Pack its kernels as a list of operators: "
            "`tune check` lists them, and the model reuses their results."
        )

    def choose(written_for: str | None = None) -> tuple[Choice, RunnerSection]:
        settle = None if exported is None else partial(device_to_export_for, stored, exported)
        found = (
            Choice(target)
            if target
            else read_target(
                document, runner, fork_server, kind, arch, needs_device, written_for, settle
            )
        )
        return found, with_launch(document, runner, found.target, found.stock, stored)

    if is_graph and fork_server:
        source = read_source(document)
        choice, runner = choose()
        source = with_module(document, source, fork_server)
        jobs = graph_jobs(document, source, choice, runner, fork_server)
    elif from_file == "custom":
        template = read_template(document)
        choice, runner = choose(written_for=template.target if template else None)
        jobs = template_jobs(document, template, choice.target, runner, fork_server)
    elif from_file == "tir":
        function = read_section(document, "workload", TirSection)
        choice, runner = choose()
        jobs = function_jobs(document, function, choice.target, runner, fork_server)
    else:
        entries = read_entries(document)
        choice, runner = choose()
        jobs = operator_jobs(document, entries, choice.target, runner)
    document.raise_errors()

    assert search
    limited = search.time_budget or search.total_trials or is_graph
    return Plan(
        jobs=tuple(jobs),
        trials=trials or search.trials or (math.inf if limited else DEFAULT_TRIALS),
        total_trials=search.total_trials or math.inf,
        seconds=search.time_budget or math.inf,
        patience=search.patience or math.inf,
        search=SearchOptions(search.seed, transfer=search.transfer, sampler=search.sampler),
        results=stored,
        why_target=choice.why,
        text=document.text,
    )


def names_a_model(document: Document) -> bool:
    return op_from_file(document.data.get("workload")) == "graph"
