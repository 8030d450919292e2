"""Find the sizes that a model names apart, though one follows from the others.

A decoder's mask has an axis of its own name, and nothing in the file says that it is as long as
the cache and the new tokens together. That shows only where an operator needs the two to agree.
A number has no name to tie. So each size that only the sample fixes is first imported as a
*stand-in*: a symbol with that one value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from fusetune.errors import InputError
from fusetune.passes.needs import Refusal, Unmet
from fusetune.sizes import Symbol, bounds, evaluate, is_varying, symbols_of
from fusetune.workloads.graph.outline import Source

T = TypeVar("T")


def with_ties(source: Source, named: Mapping[str, int], convert: Callable[[Source], T]) -> T:
    """Return `convert(source)`, after adding to its sizes each tie that the model needs.

    `named` has the value of every size that the model names, in the order of its inputs.
    """
    if not symbols_of([*named.values(), *source.inputs.values()]):
        return convert(source)
    trial, left_out = _Trial(source, named), [name for name in named if name not in source.sizes]
    trial.add_stand_ins(name for name in left_out if not is_varying(named[name]))
    # A name such as "past + 1" is believed until it fails, since exporters get some wrong.
    formulas = [name for name in left_out if is_varying(named[name])]
    while True:
        try:
            result = convert(trial.source)
            if not trial.stand_ins:
                return result
            trial.restore(trial.stand_ins)
        except InputError as error:
            cause = error.cause if isinstance(error, Refusal) else None
            if isinstance(cause, Unmet) and trial.meet(cause):
                continue
            if formulas and isinstance(cause, Unmet):
                trial.add_stand_ins(formulas)
                formulas = []
            elif trial.stand_ins:
                trial.restore(trial.stand_ins)
            else:
                raise _with_remedy(error, source.sizes) from None


class _Trial:
    """A source with the ties that are known so far, and the stand-ins that are left."""

    def __init__(self, source: Source, named: Mapping[str, int]) -> None:
        self.source, self._named = source, named
        self.stand_ins: dict[Symbol, int] = {}  # with the sizes that they stand for

    def add_stand_ins(self, names: Iterable[str]) -> None:
        for name in names:
            size, place = self._named[name], [*self._named].index(name)
            self.stand_ins[symbol := Symbol(f"_stand_in{place}", *bounds(size))] = size
            self.source = replace(self.source, sizes={**self.source.sizes, name: symbol.size})

    def restore(self, stand_ins: Iterable[Symbol]) -> None:
        for each in [*stand_ins]:
            self._substitute(each, self.stand_ins[each])

    def meet(self, need: Unmet) -> bool:
        """Tie a size, or else give up the stand-ins that are in the way. Return whether it did."""
        present = symbols_of((need.small, need.large))
        ranged = [each for size in self._named.values() for each in symbols_of(size)]
        for symbol in (*reversed(self.stand_ins), *reversed(dict.fromkeys(ranged))):
            value = need.solved_for(symbol) if symbol in present else None
            if value is not None and (symbol in self.stand_ins or self._stays_ranged(value)):
                self._substitute(symbol, value)
                return True
        self.restore(in_the_way := [each for each in present if each in self.stand_ins])
        return bool(in_the_way)

    def _stays_ranged(self, size: int) -> bool:
        return is_varying(evaluate(size, lambda each: self.stand_ins.get(each, each.size)))

    def _substitute(self, symbol: Symbol, value: int) -> None:
        def filled(size: int) -> int:
            return evaluate(size, lambda each: value if each == symbol else each.size)

        self.stand_ins = {s: filled(size) for s, size in self.stand_ins.items() if s != symbol}
        self._named = {name: filled(size) for name, size in self._named.items()}
        sizes = {name: filled(size) for name, size in self.source.sizes.items()}
        inputs = {name: tuple(map(filled, shape)) for name, shape in self.source.inputs.items()}
        self.source = replace(self.source, sizes=sizes, inputs=inputs)


def _with_remedy(error: InputError, sizes: Mapping[str, int]) -> InputError:
    """Say what to write, if the spec itself gives a number to a size that must follow others."""
    if isinstance(error, Refusal) and isinstance(need := error.cause, Unmet) and need.must_equal:
        for fixed, wanted in ((need.small, need.large), (need.large, need.small)):
            for name in (name for name in sizes if sizes[name] == fixed and not is_varying(fixed)):
                return Refusal(error.where, need, f"Write sizes: {{{name}: {wanted}}}.")
    return error
