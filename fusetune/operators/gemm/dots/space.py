"""The family's knobs, rules, features and first guesses."""

from fusetune.errors import Problem
from fusetune.spaces.family import FAMILY, Family, no_knobs

CPU_DOT = Family(
    "cpu_dot",
    1,
    "gemm",
    ("cpu",),
    no_knobs,
    NotImplemented,
    lambda gemm, target: [
        Problem(FAMILY, "family cpu_dot takes only bfloat16 and 8-bit GEMMs with no groups.")
    ],
    in_models=True,
)
