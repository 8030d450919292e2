"""A formula's terms and its operands' addresses, in CUDA C++."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping

from fusetune.devices.cuda.ranges import MOST_COUNT, c_size
from fusetune.devices.cuda.source import C_TYPES, common_source, source_beside
from fusetune.sizes import is_varying, most
from fusetune.workloads.graph.formula import Term
from fusetune.workloads.graph.layout import Runs
from fusetune.workloads.graph.nodes import BYTES

TYPES = C_TYPES | {
    "float64": "double",
    "int64": "long long",
    "int16": "short",
    "uint32": "unsigned",
    "bool": "unsigned char",
}
SPELLINGS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "isnan": "isnan({})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "where": "{} != 0 ? {} : {}",
    **{op: f"{op}f({{}})" for op in ("sqrt", "log", "exp", "erf", "tanh")},
    **{op: f"{op}({{}})" for op in ("gelu", "silu", "half_power")},
    **{f"round_to_{t}": f"round_to<{C_TYPES[t]}>({{}})" for t in ("float16", "bfloat16")},
    "exp_nonpositive": "expf({})",
    "sigmoid": "1 / (1 + expf(-{}))",
    "abs": "fabsf({})",
    "maximum": "larger({}, {})",
    "minimum": "-larger(-{}, -{})",
    "round_even": "rintf({})",
    # Floats near 1.5 × 2²³ are whole numbers. Two additions are quicker than one conversion.
    "saturate": "fminf(fmaxf({}, {}), {}) + 12582912.f - 12582912.f",
}


def formula_source(out_dtype: str = "") -> str:
    """Return the source that must come before any code that computes a formula, and stores it."""
    names = ("formula.cuh", "bytes.cuh") if out_dtype in BYTES else ("formula.cuh",)
    return "\n".join([common_source(), *(source_beside(__file__, name) for name in names)])


def expression(term: Term, spellings: Mapping[str, str] = SPELLINGS) -> str:
    """Return a constant or an operation as C++, in which term `n` is the variable `t<n>`."""
    if term.op == "constant":
        return constant(term.number)
    return spellings[term.op].format(*(f"t{each}" for each in term.arguments))


def constant(number: float) -> str:
    """Return a float as a C expression of its bits, which is exact and can be infinite."""
    (bits,) = struct.unpack("I", struct.pack("f", number))
    return f"__uint_as_float({bits:#x}u) /* {number:g} */"


def address(runs: Runs, index: str) -> str:
    """Return a C expression for the offset of `index`, a 64-bit number, along an axis."""
    inner, parts = math.prod(extent for extent, _ in runs), []
    # A division by a 64-bit variable calls a subroutine, where one of 32 bits takes a few steps.
    narrows = any(is_varying(extent) for extent, _ in runs[1:]) and most(inner) <= MOST_COUNT
    index = f"(unsigned){index}" if narrows else index
    for place, (extent, stride) in enumerate(runs):
        inner //= extent
        if stride != 0:
            part = index if inner == 1 else f"{index} / {c_size(inner)}"
            part = f"{part} % {c_size(extent)}" if place else part
            part = f"(Size)({part})" if narrows else part
            parts.append(part if stride == 1 else f"{part} * {c_size(stride)}")
    return f"({' + '.join(parts) or 0})"
