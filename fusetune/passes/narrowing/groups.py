"""Find the groups of like kernels whose precision is one decision."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

from fusetune.errors import Problem, suggest
from fusetune.formatting import show
from fusetune.operators.gemm.quantising import LONGEST_SUM
from fusetune.passes.narrowing.rules import has_weights
from fusetune.sizes import symbols_of
from fusetune.workloads.graph.fusion import Fuser
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.outline import Outline
from fusetune.workloads.graph.precisions import (
    FLOAT32,
    HALVES,
    INT8,
    PRECISION,
    PRECISIONS,
    Groups,
    is_product,
    usual_precision,
)


def find_groups(fuser: Fuser, outline: Outline, allowed: Collection[str], on_gpu: bool) -> Groups:
    """Return the groups of a graph with nothing combined, each with those `allowed` that suit it.

    Layers that share their other decisions make one group. So do the matmuls that may be combined,
    and attention's two. A group with only float32 keeps its knob, so that a stored row in which it
    was narrow is never taken for a float32 one.
    """
    graph, clustered = fuser.graph, dict[str, str]()
    for cluster in fuser.clusters:
        clustered |= dict.fromkeys(cluster.members, outline.cluster_knob(cluster))
    sets = {name: b.knob for b in outline.branches for layer in b.layers for name in layer}
    knobs, choices = dict[str, str](), dict[str, set[str]]()
    for name, node in graph.nodes.items():
        suited = _suited(graph, node, name in clustered and not on_gpu)
        if not (on_gpu or name in clustered) and suited and _varies(graph, node):
            continue  # the CPU's narrow GEMMs need a fixed n and k
        if suited and fuser.has_own_kernel(name):
            own = (clustered.get(name) or sets.get(name) or "").partition(".")[2]
            knobs[name] = PRECISION + (own or outline.shared_name(name))
            choices.setdefault(knobs[name], suited).intersection_update(suited)
    every = PRECISIONS["cuda" if on_gpu else "cpu"]
    offered = {
        knob: tuple(p for p in every if p == FLOAT32 or (p in own and p in allowed))
        for knob, own in choices.items()
    }
    by_input = {graph.nodes[name].inputs[0]: name for name in knobs if name in sets}
    return Groups(knobs, by_input, offered)


def _varies(graph: Graph, product: Node) -> bool:
    return bool(symbols_of(graph.nodes[product.inputs[1]].shape[-2:]))


def _suited(graph: Graph, node: Node, in_cpu_attention: bool) -> set[str]:
    """Return the narrow precisions that a node has kernels for."""
    is_conv = node.kind is not Kind.MATMUL
    dtypes = {node.dtype, *(graph.nodes[name].dtype for name in node.inputs)}
    if not is_product(node) or dtypes != {FLOAT32}:
        return set()
    weights = graph.nodes[node.inputs[1]]
    if not has_weights(graph, node):
        return set() if is_conv else {*HALVES, INT8} if in_cpu_attention else {*HALVES}
    if is_conv and weights.shape[-1] == 1 and node.numbers[0] > 1:
        return set()  # a depthwise convolution has no sum over channels to speed up
    suited = {*HALVES, INT8} if is_conv else {*HALVES, *PRECISIONS["cpu"]}
    return suited - {INT8} if weights.size // node.shape[-1] > LONGEST_SUM else suited


def pinned_precisions(
    groups: Groups, pins: Mapping[str, Any]
) -> tuple[dict[str, tuple[str, ...]], list[Problem]]:
    """Return each knob's choices under the pins, and the problems with those pins.

    A pattern passes over the groups that have none of its precisions. Later pins win.
    """
    choices, problems = dict(groups.choices), []
    for pin, given in pins.items():
        pattern = f"{PRECISION}*" if pin == PRECISION[:-1] else pin
        named = {k: own for k, own in groups.choices.items() if fnmatch.fnmatchcase(k, pattern)}
        offered = [*dict.fromkeys(each for own in named.values() for each in own)]
        wanted = [usual_precision(each) for each in (given if isinstance(given, list) else [given])]
        if not groups.choices:
            remedy = (
                "Give the workload precision and max_error, and a float32 matmul or convolution."
            )
            problems.append(Problem(pin, f"'{pin}' is not a decision of this model. {remedy}"))
        elif not named:
            hint = suggest(pin, groups.choices)
            hint = hint if hint.startswith("Did") else "`tune check` lists them."
            problems.append(Problem(pin, f"'{pin}' is not a decision of this model. {hint}"))
        elif not wanted or not {*wanted} <= {*offered}:
            remedy = f"With this workload's precision, use {' or '.join(offered)}."
            problems.append(Problem(pin, f"{pin} can't be {show(given)}. {remedy}"))
        for knob, own in named.items():
            choices[knob] = tuple(each for each in own if each in wanted) or choices[knob]
    return choices, problems
