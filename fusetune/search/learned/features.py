"""Describe a config in numbers that carry over from one shape and device to another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from fusetune.devices.target import CpuTarget, Target, target_named
from fusetune.operators.registry import families_for, workload_named
from fusetune.results.record import CUSTOM, GRAPH
from fusetune.results.related import sizes_in, without_sizes
from fusetune.spaces.family import FAMILY
from fusetune.spaces.knob import is_number
from fusetune.spaces.space import Config, Space
from fusetune.workloads.workload import Workload

Features = dict[str, float]


class Subject:
    """One workload on one device, as stored results name them.

    `known` is a target that is at hand. A name doesn't tell a device's caches or size, so those are
    taken from it if it is the same model.
    """

    def __init__(
        self, workload: str, device: str, timing: str, family: str, known: Target | None = None
    ) -> None:
        self.workload, self.device, self.timing = workload, device, timing
        target = target_named(device)
        if known and target and (known.kind, known.model) == (target.kind, target.model):
            if isinstance(known, CpuTarget) and isinstance(target, CpuTarget):
                known = replace(known, threads=target.threads, isa=target.isa)
            target = known
        self._operator = (
            workload_named(workload) if target and family not in (CUSTOM, GRAPH) else None
        )
        self._target, self._spaces = target, dict[str, Space | None]()
        self.kind = family if family in (CUSTOM, GRAPH) else workload.partition(" ")[0]
        """Subjects of one kind share their trees: an operator on a kind of target, for example."""
        if target and family not in (CUSTOM, GRAPH):
            self.kind += f" on {target.kind}"

    @property
    def families(self) -> list[str]:
        """The names of the families that take it, if it is a built-in operator."""
        workload, target = self._operator, self._target
        if not (workload and target):
            return []
        every = families_for(workload.op, target.kind)
        return [family.name for family in every if not family.declines(workload, target)]

    def describe(self, config: Config) -> tuple[Features, float] | None:
        """Return a config's features, and the time in ms that the trees' prediction multiplies.

        That time is the family's analytic estimate, if it has one. The result is None for a config
        that today's family can't build.
        """
        if not self._operator:
            return {**self._context, **dict(_numbers(config))}, 1.0
        space = self._space(self._operator, config.get(FAMILY))
        if not space or (adopted := space.adopt(config)) is None or not space.valid(adopted):
            return None
        estimate_ms = space.estimate_ms(adopted) if space.estimate_ms else self._work
        features = {**self._context, **dict(_numbers(adopted)), **space.features(adopted)}
        features[f"family={config[FAMILY]}"] = 1.0
        features["estimate_per_work"] = estimate_ms / self._work
        return (features, estimate_ms) if 0 < estimate_ms < math.inf else None

    @cached_property
    def _work(self) -> float:
        """A rough time in ms, which makes different sizes comparable."""
        assert self._operator
        return self._operator.flops / 1e8 + sum(a.nbytes for a in self._operator.arguments) / 1e7

    @cached_property
    def _context(self) -> Features:
        """The features that all of this subject's configs share."""
        model = self._target.model if self._target else self.device
        context = {f"device={model}": 1.0, f"timing={self.timing}": 1.0}
        if not self._operator:
            sizes = {f"size {n}": size for n, size in enumerate(sizes_in(self.workload))}
            return context | sizes | {f"workload={without_sizes(self.workload)}": 1.0}
        assert is_dataclass(self._operator)
        own = {each.name: getattr(self._operator, each.name) for each in fields(self._operator)}
        context |= {f"workload {name}": number for name, number in _numbers(own)}
        return context | {"work": self._work, "target threads": getattr(self._target, "threads", 0)}

    def _space(self, workload: Workload, name: Any) -> Space | None:
        assert self._target
        if name not in self._spaces:
            self._spaces[name] = None
            for family in families_for(workload.op, self._target.kind):
                if family.name == name and not family.declines(workload, self._target):
                    self._spaces[name] = family.space(workload, self._target)
        return self._spaces[name]


def _numbers(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield a column for each number or each part of a tuple, and a 1 for each word."""
    for name, value in values.items():
        if isinstance(value, tuple):
            yield from _numbers({f"{name}[{place}]": part for place, part in enumerate(value)})
        elif isinstance(value, bool) or is_number(value):
            yield name, float(value)
        elif not isinstance(value, dict):
            yield f"{name}={value}", 1.0
