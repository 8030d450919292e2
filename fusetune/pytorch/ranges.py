"""Read the ranges of a run's sizes from dynamo's symbols, and from the option `max_sizes`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusetune.pytorch.observing import Node
from fusetune.pytorch.options import Options
from fusetune.sizes import Symbol

_NO_BOUND = 2**31 - 2  # dynamo's bounds from here on come from the width of an index


@dataclass(frozen=True)
class Ranges:
    """The named sizes among a run's inputs, each of which is given by its place."""

    axes: dict[tuple[int, int], Symbol]  # by an input and its axis
    numbers: dict[int, tuple[int, int]]  # the inputs that are the length of such an axis

    def hold(self, inputs: Sequence[Any]) -> bool:
        return all(s.least <= inputs[n].shape[a] <= s.most for (n, a), s in self.axes.items())


def bounded_symbols(graph: Any, options: Options) -> dict[Any, tuple[int, int]]:
    """Return the least and the most of each of dynamo's sizes that has both."""
    found: dict[Any, tuple[int, int]] = {}
    for node in graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("example_value"), "shape", ())):
            if (symbol := _symbolic(size)) is not None and symbol.is_Symbol:
                known = size.node.shape_env.var_to_range[symbol]
                most = min(known.upper, options.most_along(axis) or _NO_BOUND)
                if known.lower < most < _NO_BOUND:
                    found.setdefault(symbol, (max(int(known.lower), 1), int(most)))
    return found


def varies(inputs: Sequence[Node]) -> bool:
    """Return whether dynamo lets any of these tensors' sizes differ between calls."""
    shapes = (getattr(node.meta.get("example_value"), "shape", ()) for node in inputs)
    return any(_symbolic(size) is not None for shape in shapes for size in shape)


def find_ranges(inputs: Sequence[Node], bounds: dict[Any, tuple[int, int]]) -> Ranges | None:
    """Return the ranges of the bounded sizes, or None if one is part of a larger expression."""
    values = [node.meta.get("example_value") for node in inputs]
    axes, firsts = dict[tuple[int, int], Symbol](), dict[Any, tuple[int, int]]()
    for place, value in enumerate(values):
        for axis, size in enumerate(getattr(value, "shape", ())):
            if (symbol := _symbolic(size)) in bounds:
                first = firsts.setdefault(symbol, (place, axis))
                axes[place, axis] = Symbol(f"input{first[0]}_axis{first[1]}", *bounds[symbol])
            elif symbol is not None and symbol.free_symbols & bounds.keys():
                return None
    numbers = {}
    for place, symbol in enumerate(map(_symbolic, values)):
        if symbol in firsts:
            numbers[place] = firsts[symbol]
        elif symbol is not None and symbol.free_symbols & firsts.keys():
            return None
    return Ranges(axes, numbers) if axes else None


def _symbolic(size: Any) -> Any:
    is_open = isinstance(size, torch.SymInt | torch.SymFloat) and size.node.expr.free_symbols
    return size.node.expr if is_open else None
