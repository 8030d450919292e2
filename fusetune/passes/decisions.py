"""A model's decisions as knobs, and the program that each config yields."""

from __future__ import annotations

import contextlib
import fnmatch
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from fusetune.errors import PACKAGE, FusetuneError, InputError, Problem, suggest
from fusetune.formatting import show
from fusetune.operators.registry import patterns_for
from fusetune.parsing import same_but_for_case, switch
from fusetune.passes.narrowing.groups import find_groups, pinned_precisions
from fusetune.passes.narrowing.rules import narrowed
from fusetune.passes.step_names import step_names
from fusetune.runners.workers import ForkServer, WorkerError
from fusetune.sizes import Point, at
from fusetune.spaces.knob import Knob
from fusetune.spaces.space import Config, Space, config_json, parse_config
from fusetune.workloads.graph.fusion import FusedGraph, Fuser
from fusetune.workloads.graph.kernels import Step
from fusetune.workloads.graph.outline import (
    AS_WRITTEN,
    LAYOUT,
    LAYOUTS,
    NONE,
    RECOMPUTE,
    Branches,
    Outline,
    Source,
    Variant,
)
from fusetune.workloads.graph.patterns import Cluster
from fusetune.workloads.graph.precisions import (
    FLOAT32,
    PRECISION,
    SUMS,
    in_float32,
    is_product,
    precisions_of,
)
from fusetune.workloads.model import Model
from fusetune.workloads.workload import Kernel

_PASSES_LIMIT_S = 3600
_KEPT_PROGRAMS, _KEPT_NARROWINGS = 64, 16
_ALTERNATIVES = 4  # how many partitions of each set have their matmuls tuned


def _in_worker(fork_server: ForkServer, function: str, *arguments: Any) -> Any:
    """Call a function of `pipeline` in a worker, and tell our own bugs from TVM's failures."""
    try:
        name = f"fusetune.passes.pipeline:{function}"
        return fork_server.call(name, *arguments, limit_s=_PASSES_LIMIT_S)
    except WorkerError as error:
        if error.frames.rpartition('File "')[2].startswith(f"{PACKAGE}/"):
            raise FusetuneError(
                f"fusetune fails on this model, through a bug of its own:\n{error.frames}\n{error}"
            ) from None
        raise InputError(f"TVM's passes fail on this model: {str(error)[:600]}") from None


class Decisions:
    """The combining and fusion decisions that a model offers.

    The passes run in workers, once for each way of combining. Fusion is worked out in this process.
    """

    def __init__(self, source: Source, fork_server: ForkServer, on_gpu: bool) -> None:
        folder = Path(tempfile.mkdtemp(prefix="model-", dir=fork_server.scratch))
        prepared: tuple[Model, Outline] = _in_worker(fork_server, "prepare", source, folder, on_gpu)
        self.model, self.outline = prepared
        if self.outline.caveat:
            warnings.warn(self.outline.caveat, stacklevel=1)
        self._fusers: dict[Variant, Fuser] = {}
        self._graph_of = partial(_in_worker, fork_server, "graph_of", folder)
        self._models_at = partial(_in_worker, fork_server, "models_at", self.model)
        self._on_gpu, self._program = on_gpu, lru_cache(_KEPT_PROGRAMS)(self._fuse)
        self._narrow_fuser = lru_cache(_KEPT_NARROWINGS)(self._narrowed)
        if self.model.accuracy:
            groups = find_groups(self._fuser(Variant()), self.outline, source.precision, on_gpu)
            self.outline = replace(self.outline, groups=groups)

    def models_at(self, points: Sequence[Point]) -> list[Model]:
        """Return the model at other points of its ranges, each with cases of its own."""
        return self._models_at(points)

    def at_its_point(self, kernel: Kernel) -> Kernel:
        """Return one of the model's kernels at the sizes where the decisions are measured."""
        return kernel.at_sizes(dict(self.model.point)) if self.model.point else kernel

    def fixed(self, size: int) -> int:
        """Return a size's value at the point where the decisions are measured."""
        return at(size, dict(self.model.point))

    def _narrowed(self, variant: Variant, precisions: str) -> Fuser:
        fuser, on_gpu = self._fuser(variant), self._on_gpu
        graph = narrowed(fuser.graph, self.outline.groups, parse_config(precisions), on_gpu)
        patterns = patterns_for("cuda" if on_gpu else "cpu")
        return fuser if graph is fuser.graph else Fuser(graph, patterns, on_gpu)

    def _fuser(self, variant: Variant) -> Fuser:
        if variant not in self._fusers:
            patterns = patterns_for("cuda" if self._on_gpu else "cpu")
            self._fusers[variant] = Fuser(self._graph_of(variant), patterns, self._on_gpu)
        return self._fusers[variant]

    def has_run_passes(self, config: Config) -> bool:
        """Return whether `program(config)` is quick, since its way of combining has been seen."""
        return self.outline.variant(config) in self._fusers

    def blame_importer(self, fork_server: ForkServer) -> None:
        """Raise if TVM's import of the model is wrong, before any pass or kernel of ours."""
        function = "fusetune.passes.diagnosing:misread_operator"
        with contextlib.suppress(WorkerError):  # the run's own error is then reported
            if self.model.onnx and (
                found := fork_server.call(function, self.model, limit_s=_PASSES_LIMIT_S)
            ):
                raise InputError(found)

    def program(self, config: Config) -> FusedGraph:
        """Return the graph that a config yields, cut into kernels."""
        return self._program(config_json({k: v for k, v in config.items() if "." in k}))

    def _fuse(self, decisions: str) -> FusedGraph:
        config = parse_config(decisions)
        fuser = self._narrow_fuser(self.outline.variant(config), config_json(precisions_of(config)))
        return self.outline.program(fuser, config)

    def step_names(self, config: Config) -> list[str]:
        """Return the name of each call of a config's program."""
        graph, fuser = self._fuser(Variant()).graph, self._fuser(self.outline.variant(config))
        return step_names(self.program(config), config, self.outline, graph, fuser)

    def precision_knobs(self, config: Config) -> list[str]:
        """Return the precision knob of each call of a config's program, or "" if it has none."""
        groups, program = self.outline.groups, self.program(config)
        written = self._fuser(self.outline.variant(config)).graph.nodes

        def knob_of(step: Step) -> str:
            products = filter(is_product, (program.graph.nodes[name] for name in step.members))
            anchors = (groups.anchor_of(written[n.name.removesuffix(SUMS)]) for n in products)
            return groups.knobs.get(next(filter(None, anchors), ""), "")

        return [*map(knob_of, program.steps)]

    def separating(self, patterns: Collection[str]) -> Config:
        """Return the pins that take apart each cluster with a separate kernel that a pattern names.

        A spec that pins the knobs of attention's softmax, say, needs that kernel to exist.
        """
        if not (patterns and self.clusters):
            return {}
        apart = {**self.space({})[0].default, **dict.fromkeys(self.clusters, False)}
        steps = zip(self.program(apart).steps, self.step_names(apart), strict=True)
        named = {
            member
            for step, name in steps
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            for member in step.members
        }
        return {
            knob: False
            for knob, clusters in self.clusters.items()
            if any(named & each.members for each in clusters)
        }

    def uncombined(self, config: Config) -> Config:
        """Return the config with no matmuls combined."""
        return {**config, **{each.knob: NONE for each in self.outline.branches}}

    @cached_property
    def values(self) -> Mapping[str, list[str]]:
        """The names of the values that each fusion knob controls.

        A knob is offered only if some kernel can fuse one of its values.
        """
        fuser = self._fuser(Variant())
        graph, knobs = fuser.graph, self.outline.fusion_knobs
        names = [name for name in graph.nodes if name in knobs and graph.nodes[name].computed]
        offered = {knobs[name] for name in names if fuser.can_fuse(name)}
        values: dict[str, list[str]] = {}
        for name in (name for name in names if knobs[name] in offered):
            values.setdefault(knobs[name], []).append(name)
        return values | {
            knob: [each.anchor for each in clusters] for knob, clusters in self.clusters.items()
        }

    @cached_property
    def clusters(self) -> Mapping[str, list[Cluster]]:
        """The clusters, such as attention's, that each knob for them controls."""
        found: dict[str, list[Cluster]] = {}
        for cluster in self._fuser(Variant()).clusters:
            found.setdefault(self.outline.cluster_knob(cluster), []).append(cluster)
        return found

    def _edges_within(self, knob: str) -> set[str]:
        """Return the fusion knobs that make no difference while a knob's clusters are fused."""
        fuser, knobs = self._fuser(Variant()), self.outline.fusion_knobs
        inner = (each.members - {fuser.last_of(each)} for each in self.clusters[knob])
        return {knobs[name] for names in inner for name in names if name in knobs}

    @cached_property
    def recomputed(self) -> Mapping[str, list[str]]:
        """The names of the values that each knob for recomputing controls."""
        fuser, found = self._fuser(Variant()), dict[str, list[str]]()
        for name in fuser.graph.nodes:
            if name in fuser.recomputable and name in self.outline.fusion_knobs:
                found.setdefault(RECOMPUTE + self.outline.shared_name(name), []).append(name)
        return found

    @cached_property
    def tvm_default(self) -> Config:
        """The config that combines nothing, and fuses just the edges that FuseOps fuses."""
        graph = self._fuser(Variant()).graph
        fused = {knob: any(map(graph.fused_by_tvm, names)) for knob, names in self.values.items()}
        layout = {LAYOUT: AS_WRITTEN} if self.outline.has_convolutions else {}
        beyond_tvm = dict.fromkeys((*self.clusters, *self.recomputed), False)
        precisions = dict.fromkeys(self.outline.groups.choices, FLOAT32)
        return {**self.uncombined({}), **layout, **fused, **beyond_tvm, **precisions}

    def as_tvm_would(self, config: Config) -> Config:
        """Return `tvm_default` in a config's precisions."""
        return {**self.tvm_default, **precisions_of(config)}

    def space(self, pins: Mapping[str, Any]) -> tuple[Space, list[Problem]]:
        """Return the space of decisions under `pins`, and the problems with those pins.

        Unless pinned, everything is fused by default. A pin's name may hold *, and later pins win.
        """
        sets = {each.knob: each for each in self.outline.branches}
        choices: dict[str, tuple[Any, ...]] = {
            k: tuple(map(b.spell, b.offered)) for k, b in sets.items()
        }
        readers: dict[str, Callable[[Any], Any]] = {
            knob: partial(_partition, branches) for knob, branches in sets.items()
        }
        if self.outline.has_convolutions:
            choices[LAYOUT], readers[LAYOUT] = LAYOUTS, _layout
        choices |= dict.fromkeys(self.values, (True, False))
        choices |= dict.fromkeys(self.recomputed, (False, True))
        pins = dict(pins)
        own = {pin: pins.pop(pin) for pin in [*pins] if pin.startswith(PRECISION[:-1])}
        precisions, problems = pinned_precisions(self.outline.groups, own)
        for pin, given in pins.items():
            if (names := self._pinned_by(pin, choices)) is None:
                hint = suggest(pin, choices) if choices else ""
                hint = hint if hint.startswith("Did") else "`tune check` lists them."
                problems.append(Problem(pin, f"'{pin}' is not a decision of this model. {hint}"))
            for name in names or ():
                values = given if isinstance(given, list) and given else [given]
                listed = [self.outline.respelt(name, each) for each in values]
                try:
                    choices[name] = tuple(dict.fromkeys(map(readers.get(name, _switch), listed)))
                except ValueError as error:
                    problems.append(Problem(pin, f"{name} can't be {show(given)}. {error}"))
                    break
        for knob in self.clusters:  # an edge that is pinned to be cut needs the separate kernels
            cuts = (False,) in map(choices.get, self._edges_within(knob))
            if cuts and choices[knob] == (True, False):
                choices[knob] = (False,)
        knobs = tuple(Knob(name, own, own[0]) for name, own in (choices | precisions).items())
        space = Space(knobs, signature=lambda c: self.program(c).digest, translate=self._translated)
        return space, problems

    def _pinned_by(self, pin: str, knobs: Collection[str]) -> list[str] | None:
        """Return the knobs that a pin names, by their own names or else by their aliases.

        The list is empty for an edge that a recognised pattern has taken away, and it is None for
        no decision at all. Only a pin that starts with "recompute" or "layout" is about those.
        """
        about = [k for k in knobs if k.startswith(RECOMPUTE) == pin.startswith(RECOMPUTE[:-1])]
        about = [k for k in about if k != LAYOUT or pin.startswith("layout")]
        pin = LAYOUT if pin == "layout" else pin
        if names := [name for name in about if fnmatch.fnmatchcase(name, pin)]:
            return names
        aliases = [
            each for name, each in self.outline.aliased.items() if fnmatch.fnmatchcase(name, pin)
        ]
        meant = [*dict.fromkeys(name for each in aliases for name in each)]
        if names := [name for name in meant if name in knobs]:
            return names
        return [] if meant and self.outline.recognised & set(meant) else None

    def _translated(self, config: Config) -> Config:
        """Return a stored config with each alias replaced by the knobs that it stands for.

        One that has no knob for a cluster was measured with separate kernels.
        """
        outline, known = self.outline, self.tvm_default
        config = {**dict.fromkeys(self.clusters, False), **config}
        if config.keys() - known.keys() <= {"kernels"}:
            return config
        renamed = {
            knob: v for alias, v in config.items() for knob in outline.aliased.get(alias, ())
        }
        return {knob: outline.respelt(knob, value) for knob, value in {**config, **renamed}.items()}

    def combinings(self, space: Space, config: Config) -> Iterator[tuple[str, str]]:
        """Yield a few (knob, partition) changes for each set of matmuls, the extremes first.

        Each needs matmuls of different sizes from the config's and from the others'.
        """
        nodes = self._fuser(Variant()).graph.nodes
        for branches, knob in zip(self.outline.branches, space.knobs, strict=False):
            widths = [
                self.fixed(nodes[n].shape[-1]) if n in nodes else 0 for n in branches.layers[0]
            ]
            seen: dict[object, str] = {}
            for text in (config[knob.name], knob.choices[0], *reversed(knob.choices)):
                groups = branches.parse(text) or ()
                key = sorted((sum(widths[n] for n in group), len(group)) for group in groups)
                seen.setdefault(tuple(key), text)
            yield from ((knob.name, text) for text in [*seen.values()][1:_ALTERNATIVES])

    def other_combinings(self, space: Space, config: Config) -> Iterator[Config]:
        """Yield a few configs that between them make every change of `combinings`.

        Each changes all the sets at once, since the passes run once for each.
        """
        changes: dict[str, list[str]] = {}
        for knob, text in self.combinings(space, config):
            changes.setdefault(knob, []).append(text)
        for n in range(max(map(len, changes.values()), default=0)):
            yield {**config, **{knob: texts[n] for knob, texts in changes.items() if texts[n:]}}

    def doubtful(self, space: Space, config: Config) -> Iterator[tuple[str, Any]]:
        """Yield the (knob, value) changes to a config that are likely enough to pay.

        They are other partitions and layouts, recomputing, edges that TVM doesn't fuse, edges that
        leave a matmul or a transpose, and cuts that only move an activation to the matmul before
        it. Cutting any other edge seldom pays. The most bytes come first.
        """
        yield from self.combinings(space, config)
        for each in (knob for knob in space.knobs if knob.name == LAYOUT):
            yield from ((LAYOUT, other) for other in each.choices if other != config[LAYOUT])
        nodes, values = self._fuser(Variant()).graph.nodes, {**self.values, **self.recomputed}
        free = [each.name for each in space.knobs if each.name in values and each.choices[1:]]

        def only_moves(knob: str) -> bool:
            if not any(nodes[name].op == "matmul" for name in nodes[values[knob][0]].inputs):
                return False
            changed = self.program({**config, knob: not config[knob]})
            return len(changed.steps) <= len(self.program(config).steps)

        for knob in sorted(free, key=self.bytes_behind, reverse=True):
            ends = (nodes[name].op in ("matmul", "permute_dims") for name in values[knob])
            if not self.tvm_default[knob] or any(ends) or only_moves(knob):
                yield knob, not config[knob]

    def bytes_behind(self, knob: str) -> int:
        """Return the bytes that cutting this knob's edges would write and read again."""
        nodes = self._fuser(Variant()).graph.nodes
        names = self.values.get(knob) or self.recomputed[knob]
        return self.fixed(sum(nodes[name].argument.nbytes for name in names))

    def unheeded(self, space: Space, config: Config) -> list[str]:
        """Return the knobs that are pinned to fuse, but that this config's kernels still cut."""
        fused = self.program(in_float32(config)).fused  # narrowing merges some values away
        pinned = (knob.name for knob in space.knobs if knob.choices == (True,))
        values = {**self.values, **self.recomputed}
        return [name for name in pinned if not fused & set(values[name])]


def _switch(value: Any) -> bool:
    """Parse a fusion knob's pinned value."""
    if (meant := switch(value)) is None:
        raise ValueError("Use true to fuse, or false to cut.")
    return meant


def _layout(value: Any) -> str:
    if (name := same_but_for_case(str(value), LAYOUTS)) not in LAYOUTS:
        raise ValueError(f"Use {' or '.join(LAYOUTS)}.")
    return name


def _partition(branches: Branches, value: Any) -> str:
    """Parse a combining knob's pinned value, and return its canonical spelling."""
    wholly = {None: NONE, False: NONE, True: "all"}[value] if isinstance(value, bool | None) else ""
    partition = branches.parse(wholly or same_but_for_case(str(value), (NONE, "all")))
    if partition is None:
        raise ValueError(
            f"Use none, all, or some of {', '.join(branches.labels)} joined by +, "
            "with | between groups."
        )
    if branches.narrowed and partition not in branches.offered:
        left = ", ".join(map(branches.spell, branches.offered))
        raise ValueError(f"workload.combine_check leaves: {left}.")
    return branches.spell(partition)
