"""Turn a choice of values to keep inside kernels into the kernel calls that run a model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from fusetune.arrays import ITEM_BYTES
from fusetune.devices.native import ALIGNMENT_BYTES
from fusetune.sizes import Size, Undecided
from fusetune.workloads.graph.kernels import Fallback, Place, Step, digest_of
from fusetune.workloads.graph.layout import Inexpressible, Layout
from fusetune.workloads.graph.nodes import Graph, Kind
from fusetune.workloads.graph.patterns import Cluster, Patterns, step_of
from fusetune.workloads.graph.precisions import precision_of
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True, eq=False)
class FusedGraph:
    """A model as a sequence of kernel calls.

    `fused` holds the values that stay inside a kernel, which may be fewer than were asked for.
    """

    graph: Graph
    steps: tuple[Step, ...]
    fused: frozenset[str]

    @cached_property
    def digest(self) -> str:
        return digest_of([(step.kernel, step.reads, step.writes) for step in self.steps])

    def tunable(self) -> list[Kernel]:
        """Return the kernel that is tuned for each call that has one."""
        return [each for step in self.steps if (each := step.kernel.tuned_as)]

    def main_kernels(self) -> list[Kernel]:
        """Return those of `tunable` that can't be built without a config."""
        return [each for each in self.tunable() if each.always_tuned]

    def flops(self, step: Step) -> int:
        """Count the floating-point operations of a step's matmuls and convolutions."""
        total = 0
        for node in (self.graph.nodes[name] for name in step.members):
            if node.op == "matmul":
                total += 2 * node.size * self.graph.nodes[node.inputs[0]].shape[-1]
            elif node.op in ("conv1d", "conv2d", "conv3d"):
                total += 2 * node.size * math.prod(self.graph.nodes[node.inputs[1]].shape[1:])
        return total

    def label(self, step: Step) -> str:
        """Return a readable label for a step: its operators and its sizes."""
        nodes = [self.graph.nodes[name] for name in step.members]
        ops = "+".join(dict.fromkeys(n.op for n in nodes if n.kind is not Kind.VIEW)) or "copy"
        sizes = step.kernel.sizes or nodes[-1].shape
        texts = (
            f"({each})" if isinstance(each, Size) and each.terms[1:] else str(each)
            for each in sizes
        )
        label = f"{ops} {'×'.join(texts) or 'scalar'}"
        precisions = (precision_of(self.graph, node) for node in nodes if self.graph.is_narrowed)
        return " in ".join([label, *dict.fromkeys(filter(None, precisions))])


class Fuser:
    """Groups a graph's nodes into kernels, as far as the patterns allow."""

    def __init__(self, graph: Graph, patterns: Patterns, on_gpu: bool) -> None:
        self.graph, self._finders = graph, patterns.finders
        self._step_of = cache(partial(step_of, patterns.matchers, graph, on_gpu=on_gpu))

    @cached_property
    def clusters(self) -> tuple[Cluster, ...]:
        """The clusters that a kernel can compute. No two share a node."""
        found, taken = [], set[str]()
        for cluster in (each for find in self._finders for each in find(self.graph)):
            if not taken & cluster.members and self._step_of(cluster.members):
                found.append(cluster)
                taken |= cluster.members
        return tuple(found)

    def last_of(self, cluster: Cluster) -> str:
        return max(cluster.members, key=self.graph.places.__getitem__)

    def program(
        self,
        wanted: Container[str],
        recomputed: Container[str] = (),
        clusters: Iterable[Cluster] = (),
    ) -> FusedGraph:
        """Fuse the `wanted` values where that is possible, and return the resulting calls.

        Working back from the outputs, each wanted value joins its users' kernel if one kernel can
        compute them all. A view may join several kernels, and so may a `recomputed` value. Any
        other is computed once, so it joins only if a single kernel reads it. Each of `clusters`
        moves as one with its last node, whether its other values are wanted or not.
        """
        together = {self.last_of(cluster): cluster.members for cluster in clusters}
        graph, fused = self.graph, set()
        groups: dict[str, frozenset[str]] = {}  # each kernel's nodes, by the value that it writes
        homes: dict[str, set[str]] = {}  # the groups that compute each value
        for node in reversed([node for node in graph.nodes.values() if node.computed]):
            name, is_output = node.name, node.name in graph.outputs
            if name in homes:  # it came with its cluster
                continue
            readers = {home for user in graph.users[name] for home in homes[user]}
            homes[name], joining = set(), together.get(name, frozenset([name]))
            may_repeat = node.kind is Kind.VIEW or name in recomputed
            if name in wanted and (may_repeat or len(readers) + is_output == 1):
                homes[name] = {home for home in readers if self._step_of(groups[home] | joining)}
            for home in homes[name]:
                groups[home] |= joining
                fused.add(name)
            if is_output or homes[name] != readers:
                groups[name] = joining
                homes[name].add(name)
            homes |= dict.fromkeys(joining, homes[name])
            fused |= joining - {name}
        return FusedGraph(graph, self._steps(groups), frozenset(fused))

    def has_own_kernel(self, name: str) -> bool:
        """Return whether a pattern takes this node alone, so that it needs no TVM definition."""
        step = self._step_of(frozenset([name]))
        return step is not None and not isinstance(step.kernel, Fallback)

    def can_fuse(self, name: str) -> bool:
        """Return whether this value can stay inside a kernel.

        It is tried with each of its users alone, and then with as much of the graph fused as can
        be.
        """
        users = self.graph.users[name]
        alone = (self._step_of(frozenset([name, user])) for user in users)
        simple = self.graph.nodes[name].kind is Kind.VIEW or (
            len(users) == 1 and name not in self.graph.outputs
        )
        return (simple and any(alone)) or name in self._most_fused

    @cached_property
    def recomputable(self) -> frozenset[str]:
        """The elementwise values that are stored, though each reader could compute them."""
        steps = self.program(self.graph.nodes).steps
        readers: dict[str, list[frozenset[str]]] = {}
        for step in steps:
            read = {name for member in step.members for name in self.graph.nodes[member].inputs}
            for name in read - set(step.members):
                readers.setdefault(name, []).append(frozenset(step.members))
        return frozenset(
            name
            for name, groups in readers.items()
            if self.graph.nodes[name].kind is Kind.MAP and name not in self.graph.outputs
            if groups[1:] and all(self._step_of(group | {name}) for group in groups)
        )

    @cached_property
    def _most_fused(self) -> frozenset[str]:
        """The values that fuse when all are wanted, or when those that FuseOps fuses are."""
        by_tvm = set(filter(self.graph.fused_by_tvm, self.graph.nodes))
        return self.program(self.graph.nodes).fused | self.program(by_tvm).fused

    def _steps(self, groups: dict[str, frozenset[str]]) -> tuple[Step, ...]:
        """Return the groups' calls in order, less the copies that an alias can replace."""
        steps = []
        aliases: dict[str, Place] = {}

        def resolved(place: Place) -> Place:
            home = aliases.get(place.value, Place(place.value))
            return Place(home.value, home.offset + place.offset)

        for members in reversed(groups.values()):
            step = self._step_of(members)
            assert step, "every operator has a kernel of its own"
            if alias := self._alias(step):
                aliases[step.writes] = resolved(alias)
            else:
                steps.append(replace(step, reads=tuple(map(resolved, step.reads))))
        return tuple(steps)

    def _alias(self, step: Step) -> Place | None:
        """Return where a step's result already lies, if it would only copy an aligned run."""
        views = [self.graph.nodes[name] for name in step.members]
        if step.writes in self.graph.outputs or any(v.kind is not Kind.VIEW for v in views):
            return None
        source = self.graph.nodes[views[0].inputs[0]]
        with contextlib.suppress(Inexpressible, Undecided):
            layout = Layout.dense(source.shape).after(m for view in views for m in view.moves)
            if layout.is_dense and layout.offset * ITEM_BYTES[source.dtype] % ALIGNMENT_BYTES == 0:
                return Place(source.name, layout.offset)
        return None
