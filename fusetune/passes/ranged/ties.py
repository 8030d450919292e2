"""Find the sizes that a model names apart, though one follows from the others.

A decoder's mask has an axis of its own name, and nothing in the file says that it is as long as
the cache and the new tokens together. That shows only where an operator needs the two to agree.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from fusetune.passes.needs import Refusal, Unmet
from fusetune.sizes import Size, Symbol, evaluate, exact_quotient, least, most, symbols_of
from fusetune.workloads.graph.outline import Source

T = TypeVar("T")


def with_ties(
    source: Source, named: Callable[[Source], Mapping[str, int]], convert: Callable[[Source], T]
) -> T:
    """Return `convert(source)`, after adding to its sizes each tie that the model needs.

    `named` gives the value of every size that the model names, in the order of its inputs.
    """
    for _ in named(source):
        try:
            return convert(source)
        except Refusal as refusal:
            source = _tied(source, named(source), convert, refusal)
    return convert(source)


def _tied(
    source: Source, sizes: Mapping[str, int], convert: Callable[[Source], object], refusal: Refusal
) -> Source:
    """Return the source with one more tie, or else raise the refusal."""
    if not isinstance(cause := refusal.cause, Unmet):
        raise refusal
    # A size that the spec leaves out has lost its name. So import again with a symbol for each.
    loose = {
        Symbol(f"loose{place}", least(size), most(size)): name
        for place, (name, size) in enumerate(sizes.items())
        if name not in source.sizes and size != 1
    }
    if loose:
        try:
            convert(replace(source, sizes={**sizes, **{n: s.size for s, n in loose.items()}}))
        except Refusal as other:
            if other.where == refusal.where and isinstance(other.cause, Unmet):
                cause = other.cause
    free = {s: n for n, size in sizes.items() for s in symbols_of(size) if size == s.size} | loose
    present = symbols_of(cause.large - cause.small)
    # An inequality is a tie only between sizes of inputs. A table's fixed length is none.
    candidates = [each for each in (*reversed(loose), *reversed(free)) if each in present]
    for symbol in candidates:
        if (value := _solved(cause, symbol)) is None:
            continue

        def filled(each: Symbol, symbol: Symbol = symbol, value: int = value) -> int:
            if each == symbol:
                return evaluate(value, filled)
            return sizes[loose[each]] if each in loose else each.size

        tied = {name: evaluate(size, filled) for name, size in source.sizes.items()}
        inputs = {n: tuple(evaluate(e, filled) for e in s) for n, s in source.inputs.items()}
        return replace(source, sizes=tied | {free[symbol]: filled(symbol)}, inputs=inputs)
    raise refusal


def _solved(cause: Unmet, symbol: Symbol) -> int | None:
    """Return the value of other sizes that a symbol must have for the two sides to be equal.

    A constant won't do, nor a difference, since no axis is as long as that at every size.
    """
    difference = cause.large - cause.small
    rest = evaluate(difference, lambda each: 0 if each == symbol else each.size)
    factor = exact_quotient(difference - rest, symbol.size)
    if factor is None or symbol in symbols_of(factor):
        return None
    value = exact_quotient(-rest, factor)
    if not isinstance(value, Size) or least(value) < 0:
        return None
    return value if all(count > 0 for factors, count in value.terms if factors) else None
