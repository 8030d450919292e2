"""The family's knobs, rules, features and first guesses."""

from fusetune.errors import Problem
from fusetune.spaces.family import FAMILY, Family, no_knobs

CPU_GROUPED = Family(
    "cpu_grouped",
    1,
    "gemm",
    ("cpu",),
    no_knobs,
    NotImplemented,
    lambda gemm, target: [
        Problem(FAMILY, "family cpu_grouped takes only weights that are quantised in groups.")
    ],
    in_models=True,
)
