"""The family's knobs, rules, features and first guesses."""

from fusetune.errors import Problem
from fusetune.spaces.family import FAMILY, Family, no_knobs

CONV_DOT = Family(
    "conv_dot",
    1,
    "conv2d",
    ("cpu",),
    no_knobs,
    NotImplemented,
    lambda conv, target: [Problem(FAMILY, "family conv_dot takes only narrow types.")],
    in_models=True,
)
