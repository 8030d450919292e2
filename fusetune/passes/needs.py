"""What an operator needs of the sizes throughout their ranges. Nothing here loads TVM."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable

from fusetune.errors import InputError
from fusetune.sizes import (
    Size,
    Symbol,
    Undecided,
    at,
    evaluate,
    exact_quotient,
    is_varying,
    least,
    most,
    symbols_of,
)
from fusetune.workloads.graph.layout import Shape

DATA_DECIDE = "the data decide the size of its result"


class Unmet(Undecided):
    """Raised if `small` must be at most `large`, or must equal it, and at some sizes isn't."""

    def __init__(self, small: int, large: int, must_equal: bool = False) -> None:
        super().__init__(f"it needs {small} to {'equal' if must_equal else 'be at most'} {large}")
        self.small, self.large, self.must_equal = small, large, must_equal

    def solved_for(self, symbol: Symbol) -> int | None:
        """Return the value that makes the two sides equal, as a sum or product of other sizes."""
        difference = self.large - self.small
        rest = evaluate(difference, lambda each: 0 if each == symbol else each.size)
        factor = exact_quotient(difference - rest, symbol.size)
        if factor is None or symbol in symbols_of(factor):
            return None
        value = exact_quotient(-rest, factor)
        if not isinstance(value, Size) or least(value) < 0:
            return None
        return value if all(count > 0 for factors, count in value.terms if factors) else None

    def remedy(self) -> str:
        """Return what to change in the spec, or "" if nothing simple will do."""
        for symbol in symbols_of((self.small, self.large)) if self.must_equal else ():
            if (value := self.solved_for(symbol)) is not None:
                return f"Write sizes: {{{symbol}: {value}}}."
        listed = [f"{each} is from {each.least} to {each.most}" for each in self._narrower_ranges()]
        return f"That holds if {', or if '.join(listed)}." if listed else ""

    def _narrower_ranges(self) -> list[Symbol]:
        """Return each range that would meet the need if it alone were narrowed so."""
        slack, found = self.large - self.small, []
        for symbol in () if self.must_equal else symbols_of(slack):
            values = range(symbol.least, symbol.most + 1)

            def holds(value: int, name: str = symbol.name) -> bool:
                return least(at(slack, {name: value})) >= 0

            if holds(symbol.least):
                count = bisect.bisect(values, False, key=lambda value: not holds(value))
                found.append(Symbol(symbol.name, symbol.least, values[count - 1]))
            elif holds(symbol.most):
                first = values[bisect.bisect(values, False, key=holds)]
                found.append(Symbol(symbol.name, first, symbol.most))
        return found


def require_at_most(small: int, large: int) -> None:
    if least(large - small) < 0:
        raise Unmet(small, large)


def require_equal(first: int, second: int) -> None:
    if first != second:
        raise Unmet(first, second, must_equal=True)


class Refusal(InputError):
    """Raised if an operator doesn't do the same throughout the ranges."""

    def __init__(self, where: object, cause: Undecided, remedy: str = "") -> None:
        self.where, self.cause = where, cause
        remedy = remedy or (cause.remedy() if isinstance(cause, Unmet) else "")
        remedy = remedy or "Fix that size, or tune the part of the model before it."
        super().__init__(f"The ranges in workload.sizes don't suit {where}: {cause}. {remedy}")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, (str(self),)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """Return the shape that these broadcast to. A size that varies is never taken for 1."""
    result = []
    for sizes in itertools.zip_longest(*(each[::-1] for each in shapes), fillvalue=1):
        first, *others = [each for each in sizes if each != 1] or [1]
        for each in others:
            require_equal(first, each)
        result.append(first)
    return tuple(result[::-1])


def picked(length: int, start: int, end: int, step: int) -> tuple[int, int]:
    """Return the first index that a Python slice picks from an axis, and how many it picks."""
    if not any(map(is_varying, (length, start, end))):
        indices = range(length)[start:end:step]
        return indices.start, len(indices)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(index: int) -> int:
        if most(index) < 0:
            index += length
        else:
            require_at_most(0, index)
        if most(index - low) <= 0 or least(index - high) >= 0:
            return low if most(index - low) <= 0 else high
        require_at_most(low, index)
        require_at_most(index, high)
        return index

    start, end = clamped(start), clamped(end)
    span = end - start if step > 0 else start - end
    if most(span) <= 0:
        return 0, 0
    require_at_most(0, count := (span + abs(step) - 1) // abs(step))
    return start, count
