"""Name a model's kernel calls, for reports and for `kernel.NAME` pins."""

from __future__ import annotations

import itertools
from collections import Counter

from fusetune.spaces.space import Config
from fusetune.workloads.graph.fusion import FusedGraph, Fuser
from fusetune.workloads.graph.kernels import Step
from fusetune.workloads.graph.nodes import Graph, Kind
from fusetune.workloads.graph.outline import Outline
from fusetune.workloads.graph.precisions import SUMS


def step_names(
    program: FusedGraph, config: Config, outline: Outline, uncombined: Graph, variant: Fuser
) -> list[str]:
    """Name each call after its main operator, or else after its result.

    A combined matmul has the name of its set, followed by its members. A cluster is named as its
    knob is. `variant` has the config's graph as it was before any narrowing.
    """
    anchors = {each.anchor: each for each in variant.clusters}
    written, combined = variant.graph.nodes, _combined_names(config, outline, uncombined)

    def name_of(step: Step, shared: bool = True) -> str:
        for each in (anchors[name] for name in step.members if name in anchors):
            if each.members <= {name.removesuffix(SUMS) for name in step.members}:
                return f"{outline.shared_name(each.anchor) if shared else each.anchor}.{each.kind}"
        members = [program.graph.nodes[name] for name in reversed(step.members)]
        main = min(members, key=lambda node: (node.kind is Kind.VIEW, node.kind is Kind.MAP))
        main = written.get(main.name.removesuffix(SUMS), main)  # as it was before narrowing
        if main.kind is Kind.MATMUL and main.name not in outline.fusion_knobs:
            return combined.get((main.inputs[0], main.shape[-1]), main.name)
        named = (n for n in (main, *members) if n.name in outline.fusion_knobs)
        own = next(named, main).name
        value, *role = own.split("#", 1) if own not in written else [own]  # a conversion
        return ".".join([outline.shared_name(value) if shared else value, *role])

    # Layers may share a decision and yet differ in their work. Each then has its own name.
    names, work = [*map(name_of, program.steps)], dict[str, set[int]]()
    for name, step in zip(names, program.steps, strict=True):
        work.setdefault(name, set()).add(program.flops(step))
    calls = Counter(names)
    alone = (len(work[name]) == calls[name] > 1 for name in names)
    return [
        name_of(step, shared=False) if is_alone else name
        for name, step, is_alone in zip(names, program.steps, alone, strict=True)
    ]


def _combined_names(
    config: Config, outline: Outline, uncombined: Graph
) -> dict[tuple[str, int], str]:
    """Return the name of each combined matmul, by its input and its width."""
    nodes, combined = uncombined.nodes, {}
    for each in outline.branches:
        for layer, group in itertools.product(each.layers, each.parse(config[each.knob]) or ()):
            if all(layer[place] in nodes for place in group):
                width = sum(nodes[layer[place]].shape[-1] for place in group)
                name = f"{each.knob.removeprefix('combine.')}.{each.spell((group,))}"
                combined[nodes[layer[group[0]]].inputs[0], width] = name
    return combined
