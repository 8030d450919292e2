"""Read a kernel's named sizes off the shapes of a caller's arrays."""

from __future__ import annotations

from collections.abc import Mapping

from fusetune.export.manifest import Entry
from fusetune.sizes import Point, at, is_varying, least, most, symbols_of

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of some of a kernel's inputs, by name."""


class Misfit(Exception):
    """Raised if a kernel doesn't take these shapes. It has a message if a named size is why."""


class ShapeRules:
    """The shapes that one kernel takes."""

    def __init__(self, entry: Entry) -> None:
        self._wanted = {each.name: each.shape for each in entry.inputs}
        symbols = {each.size: each for each in entry.sizes}
        self._named_axes = {
            name: [(axis, symbols[size]) for axis, size in enumerate(shape) if size in symbols]
            for name, shape in self._wanted.items()
        }

    def point_of(self, shapes: Shapes) -> dict[str, int]:
        """Return the named sizes that these inputs fix, or raise Misfit."""
        for name, shape in shapes.items():
            wanted = self._wanted[name]
            if shape != wanted and not _is_alike(shape, wanted):
                raise Misfit
        point: dict[str, int] = {}
        sources: dict[str, str] = {}
        for name, shape in shapes.items():
            for axis, symbol in self._named_axes[name]:
                if complaint := symbol.complaint(shape[axis]):
                    raise Misfit(f"{name} is {shape}, so {complaint}")
                point.setdefault(symbol.name, shape[axis])
                sources.setdefault(symbol.name, name)
        filled: dict[int, int] = {}
        for name, shape in shapes.items():
            for axis, size in enumerate(self._wanted[name]):
                if not is_varying(size):
                    continue
                if (value := filled.get(size)) is None:
                    value = filled[size] = at(size, point)
                if not least(value) <= shape[axis] <= most(value):
                    rule = _rule(size, value, point, sources)
                    raise Misfit(f"{name} is {shape}, and its axis {axis} must be {rule}.")
        return point


def _is_alike(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Return whether a shape has the wanted rank, and the wanted length on each fixed axis."""
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(is_varying(w) or n == w for n, w in pairs)


def _rule(size: int, value: int, point: Point, sources: Mapping[str, str]) -> str:
    """Say what an axis must be, and which inputs make it so."""
    allowed = f"from {least(value)} to {most(value)}" if is_varying(value) else str(value)
    reasons = [
        f"{sources[each.name]} has {each} = {point[each.name]}"
        for each in symbols_of(size)
        if each.name in point
    ]
    return f"{size}, which is {allowed}" + (f", since {' and '.join(reasons)}" if reasons else "")
