"""Sizes that vary, in CUDA C++. A kernel takes the named sizes as its first parameters.

The kernel puts them into a `Sizes` that it calls `sizes`, and hands that to whatever needs one. A
size that varies is an expression of `sizes`. If none does, the struct is empty, and every size is a
constant.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from fusetune.devices.cuda.program import TensorMap
from fusetune.errors import CandidateError, Status
from fusetune.sizes import Size, Symbol, at, c_expression, is_varying, least, most, symbols_of

T = TypeVar("T")
MOST_COUNT = 2**31 - 1  # of the blocks in a grid, and of whatever a kernel counts in 32 bits


def at_largest(value: T) -> T:
    """Return a workload or a size at the top of its ranges."""
    return at(value, {each.name: each.most for each in symbols_of(value)})


def sure_factor(size: int) -> int:
    """Return a number that divides a size throughout its range. For a fixed size it is the size."""
    return math.gcd(*(count for _, count in size.terms)) if isinstance(size, Size) else size


def steps_over(size: int, step: int) -> int:
    """Divide and round up, in the form that gives a varying size its tightest bounds."""
    return (size + step - 1) // step


def require_countable(what: str, size: int) -> None:
    """Refuse a size that grows past 32 bits within its range."""
    if is_varying(size) and most(size) > MOST_COUNT:
        message = f"{what} can reach {most(size)} in this range, and CUDA's limit is {MOST_COUNT}"
        raise CandidateError(Status.BUILD_ERROR, message)


def c_size(size: int) -> str:
    """Return a size in C++. One that varies has 32 bits if they are enough, and otherwise 64."""
    if not is_varying(size):
        return f"{size:d}"
    wide = f"({c_expression(size, '(Size)sizes.of_')})"
    return f"(unsigned){wide}" if least(size) >= 0 and most(size) <= MOST_COUNT else wide


def with_sizes(
    symbols: Sequence[Symbol], *arrays: str | TensorMap
) -> tuple[str | TensorMap | int, ...]:
    """Return a launch's arguments: those for `SIZE_PARAMETERS`, and then the arrays."""
    sizes: list[str | TensorMap | int] = [each.size for each in symbols]
    return (*sizes, *arrays)


def sizes_source(symbols: Sequence[Symbol]) -> str:
    """Return C++ that defines `Sizes`, a kernel's `SIZE_PARAMETERS`, and `SIZES` from them."""
    for each in symbols:
        require_countable(f"the values of {each}", each.size)
    return f"""struct Sizes {{ {"".join(f"unsigned of_{each}; " for each in symbols)}}};
#define SIZE_PARAMETERS {"".join(f"long long size_{each}, " for each in symbols)}
#define SIZES Sizes{{{", ".join(f"(unsigned)size_{each}" for each in symbols)}}}"""


def extents_source(extents: Mapping[str, int]) -> str:
    """Return C++ that names each extent, and the constant NAME_FACTOR that always divides it."""
    lines = []
    for name, size in extents.items():
        require_countable(f"the kernel's {name}", size)
        lines.append(f"constexpr unsigned {name}_FACTOR = {sure_factor(size)};")
        lines.append(
            f"#define {name} ({c_size(size)})"
            if is_varying(size)
            else f"constexpr unsigned {name} = {size};"
        )
    return "\n".join(lines)
