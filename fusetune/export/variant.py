"""One of a loaded export's kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fusetune.arrays import Argument
from fusetune.export.manifest import Entry
from fusetune.export.shapes import ShapeRules, Shapes


@dataclass(frozen=True)
class Variant:
    """The loaded kernel for one workload, with the inputs that `Kernel.bind` has fixed.

    `last_arguments` returns the arrays that a model takes after its outputs.
    """

    entry: Entry
    function: Any
    pack_b: Any
    last_arguments: Callable[[], tuple[Any, ...]] = tuple
    bound: Mapping[str, Any] = field(default_factory=dict)
    bound_shapes: Shapes = field(default_factory=dict)  # as they were given, before any packing
    replays: dict[Any, Any] = field(default_factory=dict)  # a CUDA model's graphs, by stream

    @cached_property
    def unbound(self) -> tuple[Argument, ...]:
        """The inputs that a call must give."""
        return tuple(each for each in self.entry.inputs if each.name not in self.bound)

    @cached_property
    def _rules(self) -> ShapeRules:
        return ShapeRules(self.entry)

    def point_of(self, shapes: Shapes) -> dict[str, int]:
        """Return the named sizes that the bound inputs and these fix, or raise Misfit."""
        return self._rules.point_of({**self.bound_shapes, **shapes})

    def taking(self, shapes: Shapes) -> Variant:
        """Return it with the sizes that these inputs fix filled in, or raise Misfit."""
        point = self.point_of(shapes)
        return replace(self, entry=self.entry.at(point)) if point else self
