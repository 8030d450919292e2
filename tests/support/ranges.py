"""Build a kernel whose sizes vary, and check it at one size as a run would."""

from dataclasses import replace

from fusetune.operators.registry import families_for
from fusetune.runners.harness import Harness
from fusetune.runners.protocol import Setup
from fusetune.spaces.union import family_space
from fusetune.tuning.models.build import build as build_model
from fusetune.tuning.ranges.build import build


def space_at(workload, target, point, pins=None):
    families = families_for(workload.op, target.kind)
    return family_space(families, workload.at_sizes(point), target, pins or {})[0]


def built(workload, target, config, folder):
    (own := folder / f"library-{len([*folder.iterdir()])}").mkdir()
    families = families_for(workload.op, target.kind)
    return build(families, workload, target, config, own, False)


def check_at(library, workload, target, point):
    """Raises CandidateError if it is wrong, changes an input, or writes past an output's end."""
    harness = Harness(Setup(workload.at_sizes(point), target, "warm"))
    harness.load(library)
    harness.check(library)


def check_model(job, points, folder, choices=None):
    """Build a ranged model's first config, check it at these points, and return its program."""
    config = job.with_kernels(job.space.default | (choices or {}))
    library = build_model(*job.recipe().arguments, config, folder, True)
    for model in job.decisions.models_at(points):
        harness = Harness(replace(job.setup, workload=model))
        harness.load(library)
        harness.check(library)
    return job.decisions.program(config)
