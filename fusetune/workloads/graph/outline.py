"""A spec's description of a model, and the graph decisions that the imported model offers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fusetune.workloads.graph.fusion import FusedGraph, Fuser
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.nodes import Graph
from fusetune.workloads.graph.patterns import Cluster
from fusetune.workloads.graph.precisions import Groups
from fusetune.workloads.ranges import Ranges

# The groups of two or more branches that are combined, as indices into a set of branches.
Partition = tuple[tuple[int, ...], ...]

NONE = "none"
RECOMPUTE = "recompute."
LAYOUT = "layout.activations"
CHANNELS_LAST, AS_WRITTEN = LAYOUTS = ("channels_last", "as_written")
_MOST_LISTED = 5  # the most branches for which every partition is offered; six have 203


@dataclass(frozen=True)
class Source:
    """A model's files and import options, as a spec gives them.

    Paths are absolute, except those in "file.py:name", which are relative to `folder`.
    """

    folder: Path
    onnx: Path | None = None
    relax: str | None = None
    function: str | None = None
    params: Path | None = None
    unbound: tuple[str, ...] = ()
    sample: Path | None = None
    more_samples: tuple[Path, ...] = ()
    inputs: Mapping[str, Shape] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)  # a `Size` for each that varies
    point: Mapping[str, int] = field(default_factory=dict)  # of those, where it is tuned first
    ranges: Ranges | None = None
    dtype: str | None = None
    tolerance: float | None = None
    combine_check: str | None = None
    share_layers: bool = True
    precision: tuple[str, ...] = ()
    max_error: float | None = None


@dataclass(frozen=True)
class Branches:
    """A set of matmuls that share an input, and so may be combined.

    `layers` names the matmuls in each layer that shares this decision.
    """

    knob: str
    labels: tuple[str, ...]
    layers: tuple[tuple[str, ...], ...]
    offered: tuple[Partition, ...]
    narrowed: bool = False  # whether the user's `combine_check` has filtered `offered`

    def spell(self, partition: Partition) -> str:
        """Write a partition as a knob's value, such as "q+k|v+gate", or "none"."""
        return "|".join("+".join(self.labels[n] for n in group) for group in partition) or NONE

    def parse(self, text: str) -> Partition | None:
        """Parse a knob's value as a partition, or return None for a wrong or repeated label.

        Any order and spacing is accepted, and so is "all".
        """
        if text.lower() in (NONE, "all"):
            return () if text.lower() == NONE else (tuple(range(len(self.labels))),)
        groups = [[label.strip() for label in group.split("+")] for group in text.split("|")]
        named = [label for group in groups for label in group]
        if len(set(named)) < len(named) or not set(named) <= set(self.labels):
            return None
        return tuple(sorted(tuple(sorted(map(self.labels.index, g))) for g in groups if g[1:]))


@dataclass(frozen=True)
class Aliases:
    """The decisions as they are named after weights alone. `values` gives each one's usual name."""

    branches: tuple[Branches, ...]
    fusion_knobs: Mapping[str, str]
    values: Mapping[str, str]


class Variant(NamedTuple):
    """The decisions for which the passes must run again."""

    groups: tuple[tuple[str, ...], ...] = ()  # the matmuls that are combined
    layout: str = CHANNELS_LAST  # of the values between convolutions


@dataclass(frozen=True)
class Outline:
    """The graph decisions that a model offers: which matmuls to combine, and which values to fuse.

    `fusion_knobs` maps each value to the knob that says whether it stays inside a kernel.
    """

    branches: tuple[Branches, ...]
    fusion_knobs: Mapping[str, str]
    weight_bytes: int
    aliases: Aliases
    origins: Mapping[str, str]  # the ONNX node that each value comes from
    recognised: frozenset[str]  # the fusion knobs that a recognised pattern may have changed
    has_convolutions: bool
    caveat: str = ""  # a warning about the reference that the model is checked against
    groups: Groups = field(default_factory=Groups)  # whose precision is a decision

    def variant(self, config: Mapping[str, Any]) -> Variant:
        groups = tuple(
            tuple(layer[place] for place in group)
            for each in self.branches
            for layer in each.layers
            for group in each.parse(config[each.knob]) or ()
        )
        return Variant(groups, config.get(LAYOUT, CHANNELS_LAST))

    def fused(self, graph: Graph, config: Mapping[str, Any]) -> set[str]:
        """Return the values that a config wants inside kernels.

        A value with no knob, such as one that combining makes, is always wanted.
        """
        return {name for name in graph.nodes if config.get(self.fusion_knobs.get(name, ""), True)}

    def program(self, fuser: Fuser, config: Mapping[str, Any]) -> FusedGraph:
        """Cut a graph into the kernels that a config asks for."""
        graph = fuser.graph
        clusters = (each for each in fuser.clusters if config.get(self.cluster_knob(each)))
        return fuser.program(self.fused(graph, config), self.recomputed(graph, config), clusters)

    def cluster_knob(self, cluster: Cluster) -> str:
        """Return the name of the knob that says whether a cluster is one kernel."""
        return f"fuse.{self.shared_name(cluster.anchor)}.{cluster.kind}"

    def recomputed(self, graph: Graph, config: Mapping[str, Any]) -> set[str]:
        """Return the values that a config wants computed again by each kernel that reads them."""
        return {name for name in graph.nodes if config.get(RECOMPUTE + self.shared_name(name))}

    def shared_name(self, value: str) -> str:
        """Return a value's name with N for the number of a shared layer."""
        return self.fusion_knobs.get(value, value).removeprefix("fuse.")

    @cached_property
    def aliased(self) -> Mapping[str, tuple[str, ...]]:
        """The knobs that each alias stands for."""
        found: dict[str, dict[str, None]] = {}
        for value, alias in self.aliases.fusion_knobs.items():
            found.setdefault(alias, {})[self.fusion_knobs[self.aliases.values[value]]] = None
        for old in self.aliases.branches:
            firsts = (self.aliases.values[layer[0]] for layer in old.layers)
            found[old.knob] = {self._places[n][0].knob: None for n in firsts if n in self._places}
        return {alias: tuple(knobs) for alias, knobs in found.items()}

    def respelt(self, knob: str, value: Any) -> Any:
        """Return a combining knob's value in its usual labels, if it is in an alias's."""
        own = next((each for each in self.branches if each.knob == knob), None)
        if own is None or not isinstance(value, str) or own.parse(value) is not None:
            return value
        for old in (each for each in self.aliases.branches if knob in self.aliased[each.knob]):
            if (partition := old.parse(value)) is not None:
                places = [self._places[self.aliases.values[name]][1] for name in old.layers[0]]
                groups = (tuple(sorted(places[n] for n in group)) for group in partition)
                return own.spell(tuple(sorted(groups)))
        return value

    @cached_property
    def _places(self) -> Mapping[str, tuple[Branches, int]]:
        """Each matmul's set, and its place in that."""
        layers = ((each, layer) for each in self.branches for layer in each.layers)
        return {name: (each, n) for each, layer in layers for n, name in enumerate(layer)}


def partitions(count: int) -> tuple[Partition, ...]:
    """Return the partitions to offer for `count` branches, the least combined first.

    A few branches get every partition. More get only those that combine equal runs of neighbours.
    """
    places = range(count)
    if count <= _MOST_LISTED:
        found = list(_every_partition(places))
    else:
        sizes = [size for size in range(1, count + 1) if count % size == 0 or size.bit_count() == 1]
        found = [[tuple(places[at : at + size]) for at in places[::size]] for size in sizes]
    combined = {tuple(sorted(group for group in groups if group[1:])) for groups in found}
    return tuple(sorted(combined, key=lambda groups: (sum(len(g) - 1 for g in groups), groups)))


def _every_partition(places: Sequence[int]) -> Iterator[list[tuple[int, ...]]]:
    if not places:
        yield []
    for size in range(len(places)):
        for others in itertools.combinations(places[1:], size):
            for rest in _every_partition([n for n in places[1:] if n not in others]):
                yield [(places[0], *others), *rest]
