"""Cut dynamo's graph into runs of nodes that an export can compute.

Nodes keep their order, so whatever PyTorch does between two runs sees what it would have seen.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusetune.pytorch.observing import Node, Note

_LEAST_COMPUTING = 3  # the nodes that make a run worth a call, if it has no matmul or convolution


@dataclass(frozen=True)
class Cut:
    """A run of nodes, and how its results reach the rest of the graph.

    Its outputs each have memory of their own. PyTorch takes any views of them, or of its inputs,
    again afterwards, so they alias as they did.
    """

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    repeated: list[Node]  # the views, sizes and in-place results that are needed afterwards
    products: int


def drop_idle_nodes(graph: Any) -> None:
    """Remove PyTorch's logging, and any switching off of an autocast that is not on."""
    idle = [*graph.find_nodes(op="call_function", target=torch._C._log_api_usage_once)]
    entries = graph.find_nodes(op="call_function", target=torch.amp.autocast_mode._enter_autocast)
    exits = [user for each in entries for user in each.users]
    if (
        not torch._C._is_any_autocast_enabled()
        and all(each.args[2:3] == (False,) for each in entries)
        and all(each.target is torch.amp.autocast_mode._exit_autocast for each in exits)
    ):
        idle += [*exits, *entries]
    for node in idle:
        graph.erase_node(node)


def hoist_constants(graph: Any) -> set[Node]:
    """Move the nodes that read a constant or a Python float to the start, and return them.

    They then end no run.
    """

    def is_constant(node: Node) -> bool:
        if node.op == "call_method" and node.target == "item":
            return getattr(node.args[0].meta.get("grapharg"), "pass_arg_as_tensor", False)
        return bool(node.op == "get_attr")

    constants = [*filter(is_constant, graph.nodes)]
    early = [*graph.find_nodes(op="placeholder"), *constants]
    first = next(node for node in graph.nodes if node not in early)
    for node in early:
        first.prepend(node)
    return {*constants}


def owner(node: Node, notes: Mapping[Node, Note]) -> Node:
    """Return the node whose memory this one's value lies in."""
    while notes[node].shares is not None:
        node = notes[node].shares
    return node


def find_cuts(notes: Mapping[Node, Note], leave: Callable[[Node, str], None]) -> Iterator[Cut]:
    """Yield the runs that are worth tuning, and call `leave` with each node that ends one."""
    run: dict[Node, None] = {}
    for node, note in notes.items():
        refusal = note.refusal
        if refusal is None and any(owner(each, notes) not in run for each in note.writes):
            refusal = "it changes an input, or a tensor that PyTorch made, in place"
        outside = (notes[each] for each in node.all_input_nodes if each not in run)
        if refusal is None and any(
            isinstance(e.value, tuple | list) and not e.is_number for e in outside
        ):
            refusal = ""  # it picks one of the results of something that PyTorch ran
        if refusal is None:
            run[node] = None
            continue
        if refusal:
            leave(node, refusal)
        computing = [each for each in run if not notes[each].is_light]
        is_worth = len(computing) >= _LEAST_COMPUTING or any(notes[n].products for n in run)
        if is_worth and (cut := _cut(run, notes)):
            yield cut
        else:
            why = "there is too little work there to gain from a call"
            for each in computing:
                leave(
                    each, "its inputs or results aren't tensors on one device" if is_worth else why
                )
        run = {}


def _cut(run: Mapping[Node, None], notes: Mapping[Node, Note]) -> Cut | None:
    needed = {node for node in run if any(user not in run for user in node.users)}
    outputs, repeated = list[Node](), list[Node]()
    for node in reversed([*run]):
        note = notes[node]
        if node in needed and (note.is_light or note.shares is not None):
            repeated.insert(0, node)
            needed.update(node.all_input_nodes if note.is_light else [note.shares])
        elif node in needed:
            outputs.insert(0, node)
    inputs = [*dict.fromkeys(n for node in run for n in node.all_input_nodes if n not in run)]
    tensors = [notes[each].value for each in (*inputs, *outputs) if not notes[each].is_number]
    if not outputs or not all(isinstance(each, torch.Tensor) for each in tensors):
        return None
    if len({each.device for each in tensors}) > 1:
        return None
    return Cut([*run], inputs, outputs, repeated, sum(notes[each].products for each in run))


def as_module(cut: Cut) -> Any:
    """Return a run as a graph of its own, whose code is the same for every repeat of a layer."""
    graph = torch.fx.Graph()
    copies = {node: graph.placeholder(f"input{place}") for place, node in enumerate(cut.inputs)}
    for place, node in enumerate(cut.nodes):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"value{place}")
    graph.output(tuple(copies[node] for node in cut.outputs))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def with_calls(whole: Any, calls: list[tuple[Cut, Any]], notes: Mapping[Node, Note]) -> Any:
    """Return a copy of the graph in which a call takes the place of each run."""
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    starting = {cut.nodes[0]: (cut, function) for cut, function in calls}
    inside = {node for cut, _ in calls for node in cut.nodes}
    for node in whole.graph.nodes:
        if node not in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node in starting:
            cut, function = starting[node]
            results = graph.call_function(function, tuple(copies[each] for each in cut.inputs))
            for place, each in enumerate(cut.outputs):
                copies[each] = torch.fx.Proxy(results)[place].node
            for each in cut.repeated:
                if notes[each].is_light:
                    copies[each] = graph.node_copy(each, copies.__getitem__)
                else:  # it worked in place, and the output already holds its result
                    copies[each] = copies[notes[each].shares]
    return torch.fx.GraphModule(whole, graph)
