"""The jobs of `op: elementwise`: one for each length."""

from __future__ import annotations

from fusetune.job import Job
from fusetune.spaces.elementwise.space import ELEMENTWISE, lacks_type
from fusetune.spaces.knob import show
from fusetune.spaces.union import FAMILY, family_space
from fusetune.spec.document import Document
from fusetune.spec.jobs import make_job, memory_shortfall, read_pins
from fusetune.spec.sections import ElementwiseSection, RunnerSection
from fusetune.target import Target
from fusetune.words import usual_name
from fusetune.workload import Elementwise


def elementwise_jobs(
    document: Document,
    section: ElementwiseSection | None,
    target: Target | None,
    runner: RunnerSection,
) -> list[Job]:
    """Whatever is wrong is noted in the document."""
    pins = read_pins(document)
    if usual_name(show(pins.pop(FAMILY, ELEMENTWISE.name))).strip("[]") != ELEMENTWISE.name:
        document.report(["space", FAMILY], "op: elementwise has one family. Remove family.")
    if not (section and target):
        return []
    jobs = []
    for work in (Elementwise(section.fn, n, section.dtype) for n in section.n):
        if shortfall := memory_shortfall(work, target, runner):
            document.report(["workload", "n"], f"{work.name} {shortfall}. Make n smaller.")
        if lacks_type(work, target):
            message = f"{target.model} has no float16 arithmetic (cl_khr_fp16). Use float32."
            document.report(["workload", "dtype"], message)
        space, problems = family_space([ELEMENTWISE], work, target, pins)
        for problem in problems:
            document.report(["space", problem.key], problem.message)
        jobs.append(make_job(work, target, (ELEMENTWISE,), space, runner))
    return jobs
