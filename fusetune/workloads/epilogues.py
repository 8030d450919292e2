"""The steps that a spec may apply to a sum of products: as text, in numpy and as a formula."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from fusetune.arrays import Array
from fusetune.parsing import choose
from fusetune.workloads.activations import gate
from fusetune.workloads.graph.formula import MAPS, Formula, Operand, Term, Value
from fusetune.workloads.graph.nodes import BYTES
from fusetune.workloads.keys import Read, one_or_list

# The steps that read an array, which has the step's name.
WITH_OPERAND = {
    **dict.fromkeys(("bias", "residual"), "add"),
    **dict.fromkeys(("gate", "row_scale", "column_scale"), "multiply"),
}

_FORMULAS: dict[str, Callable[[Value], Value]] = {
    **{name: MAPS[name] for name in ("relu", "gelu", "gelu_tanh", "silu")},
    "relu6": lambda x: MAPS["clip"](x, 0, 6),
    "hardswish": lambda x: x * MAPS["clip"](x * (1 / 6) + 0.5, 0, 1),
}


def parse_steps(known: Sequence[str], value: object) -> tuple[str, ...]:
    """Parse an epilogue's steps from a list, or from text such as "bias+relu"."""
    listed = value if isinstance(value, list | tuple) else re.findall(r"[^\s,+]+", str(value))
    steps = tuple(choose(step, known) for step in listed if str(step).lower() != "none")
    if len(set(steps)) < len(steps):
        raise ValueError("names a step twice. Give each once.")
    return steps


def steps_of(*known: str) -> Read:
    """Return the annotation for an epilogue that is made of the `known` steps."""
    return Read(partial(parse_steps, known), **one_or_list({"enum": [*known]}))


def apply(steps: Sequence[str], x: Array, operands: Mapping[str, Array], scale: float = 1) -> Array:
    """Apply the steps to `x` in place, in numpy."""
    for name in steps:
        if name in WITH_OPERAND:
            getattr(np, WITH_OPERAND[name])(x, operands[name], out=x)
        elif name == "relu":
            np.maximum(x, 0, out=x)
        elif name == "relu6":
            np.clip(x, 0, 6, out=x)
        elif name == "hardswish":
            x *= np.clip(x / 6 + 0.5, 0, 1)
        elif name == "gelu_tanh":
            x *= 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
        else:
            x *= scale if name == "scale" else gate(name, x)
    return x


def formula(
    steps: Sequence[str], operands: Mapping[str, Operand], scale: float = 1, out_dtype: str = ""
) -> Formula:
    """Return the steps as a formula of the term "product", saturated if the output is 8-bit.

    Its operands are those that the steps read, in the order that `operands` has them.
    """
    read = [name for name in operands if name in steps]
    terms: dict[Term, int] = {}
    value = Value(terms, Term("product"))
    for name in steps:
        if name in WITH_OPERAND:
            value = value.apply(
                WITH_OPERAND[name], Value(terms, Term("load", (), read.index(name)))
            )
        else:
            value = value * scale if name == "scale" else _FORMULAS[name](value)
    if out_dtype in BYTES:
        MAPS["saturate"](value, *BYTES[out_dtype])
    return Formula(tuple(terms), tuple(operands[name] for name in read))
