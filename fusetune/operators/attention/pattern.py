"""Find attention in a model, and match it to one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusetune.devices.target import ARCHS, CudaTarget
from fusetune.operators.attention.cuda.families import ATTENTION_CUDA_FAMILIES
from fusetune.operators.attention.fused import FusedAttention, Guard
from fusetune.operators.attention.keys import AXES, BOTTOM_RIGHT, COMPUTE_DTYPES
from fusetune.operators.attention.scores import (
    ScoresBuilder,
    hiding_alignment,
    is_ordinary,
    may_be_causal,
    only_value,
)
from fusetune.operators.attention.workload import Attention
from fusetune.sizes import is_varying
from fusetune.workloads.graph.formula import Formula, Value
from fusetune.workloads.graph.kernels import Place, Step
from fusetune.workloads.graph.layout import Inexpressible, Layout, Shape, is_flat, stride_of
from fusetune.workloads.graph.nodes import FLOATS, Graph, Kind, Node
from fusetune.workloads.graph.patterns import Cluster, Moves, inverse_moves

_ANY_GPU = CudaTarget.from_arch(ARCHS[0])  # the oldest, so what it takes, every other does
_MOST_TERMS = 32
_MOST_STEPS = 16  # operators from a matmul to the softmax, or from that to the next matmul


def find_attention(graph: Graph) -> Iterator[Cluster]:
    """Yield each softmax with a matmul on either side, and the operators between them."""
    for softmax in graph.nodes.values():
        if softmax.op != "softmax" or softmax.kind is not Kind.ROW:
            continue
        if not (after := _up_to_matmul(graph, softmax)):
            continue
        for first in _matmuls_before(graph, softmax):
            if (before := _up_to(graph, first, softmax)) is not None:
                members = frozenset(node.name for node in (first, *before, *after))
                yield Cluster("attention", softmax.name, members)
                break


def _flow(graph: Graph, start: Node) -> Iterator[Node]:
    """Yield in order the nodes that depend on `start`, up to one that isn't elementwise or a view.

    That last one is yielded only if no other node reads any of the earlier ones.
    """
    node, waiting = start, set[str]()
    for _ in range(_MOST_STEPS):
        waiting |= set(graph.users[node.name])
        if node.name in graph.outputs or not waiting:
            return
        node = graph.nodes[min(waiting, key=graph.places.__getitem__)]
        waiting.remove(node.name)
        if node.kind not in (Kind.VIEW, Kind.MAP):
            yield from () if waiting else [node]
            return
        yield node


def _up_to_matmul(graph: Graph, softmax: Node) -> list[Node]:
    nodes = [*_flow(graph, softmax)]
    return nodes if nodes and nodes[-1].kind is Kind.MATMUL else []


def _up_to(graph: Graph, first: Node, softmax: Node) -> list[Node] | None:
    nodes = [*_flow(graph, first)]
    return nodes if nodes and nodes[-1] is softmax else None


def _matmuls_before(graph: Graph, softmax: Node) -> Iterator[Node]:
    """Yield the matmuls of a softmax's size that reach it through elementwise operators."""
    names = softmax.inputs
    for _ in range(_MOST_STEPS):
        nodes = [graph.nodes[name] for name in names if graph.nodes[name].size == softmax.size]
        yield from (node for node in nodes if node.kind is Kind.MATMUL)
        passed = (node for node in nodes if node.kind in (Kind.VIEW, Kind.MAP))
        names = tuple(dict.fromkeys(name for node in passed for name in node.inputs))


def match_attention(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    """Match a matmul, the scores' formula, a softmax and a matmul, with views around them."""
    anchors = [node for node in group if node.kind not in (Kind.VIEW, Kind.MAP)]
    kinds = [node.kind for node in anchors]
    if kinds != [Kind.MATMUL, Kind.ROW, Kind.MATMUL] or anchors[1].op != "softmax":
        return None
    (first, softmax, second), members = anchors, {node.name: node for node in group}
    *leading, length, kv_length = (1, *first.shape)
    size, dtype = graph.nodes[first.inputs[0]].shape[-1], graph.nodes[first.inputs[0]].dtype
    batch = leading[1] if len(leading) > 2 else 1
    heads = math.prod(leading) // batch
    if is_varying(heads):  # as when the graph has merged them with the batch
        batch, heads = batch * heads, 1
    lines_up = (
        softmax.size == first.size
        and softmax.shape[-1] == kv_length
        and graph.nodes[second.inputs[0]].shape[-2:] == (length, kv_length)
        and second.size == batch * heads * length * size
        and second.shape[-2:] == (length, size)
    )
    if not lines_up or dtype not in FLOATS or second.dtype != dtype:
        return None
    compute = first.compute
    if first.inputs[2:] or second.inputs[2:] or second.compute != compute:
        raise Inexpressible  # one of them has quantised weights
    if compute and (on_gpu or compute not in COMPUTE_DTYPES):
        raise Inexpressible

    (q_place, q, q_factor), (k_place, k, k_factor), (v_place, v, v_factor) = (
        _operand(graph, members, name, (batch, heads), dtype)
        for name in (*first.inputs, second.inputs[1])
    )
    k, v = _without_repeats(k.permute((0, 1, 3, 2)), v)
    y = _result(group, second, q.shape)
    strided = all(stride_of(runs) is not None for x in (q, k, v, y) for runs in x.axes[2:])
    if not strided or stride_of(y.axes[3]) != 1 or v_factor != 1:
        raise Inexpressible

    domain = (batch * heads * length, kv_length)
    builder = ScoresBuilder(graph, group, domain, q_factor * k_factor)
    value = builder.value(softmax.inputs[0], (("reshape", domain),))
    guard, flag = _guard(graph, members, softmax, second, builder, domain)
    if flag:
        value = flag.apply("where", -math.inf, value)
    scores, reads = builder.finish(value, _MOST_TERMS)
    if flag and (on_gpu or scores.terms[-1].arguments[0] in scores.varying()):
        raise Inexpressible
    if "product" not in (term.op for term in scores.terms):
        raise Inexpressible

    attention = Attention(batch, heads, k.shape[1], length, kv_length, size, dtype)
    attention = replace(attention, mask=_mask_axes(attention, scores), compute_dtype=compute)
    causal = "" if on_gpu else hiding_alignment(attention, graph, scores, reads)
    is_guess = not (on_gpu or causal) and may_be_causal(attention, scores)
    attention = replace(attention, causal=BOTTOM_RIGHT if is_guess else causal).normalised()
    declines = (family.declines(attention, _ANY_GPU) for family in ATTENTION_CUDA_FAMILIES)
    if attention.problems() or (on_gpu and all(declines)):
        raise Inexpressible
    fused = FusedAttention(attention, q, k, v, y, scores, guard, bool(attention.causal), is_guess)
    return Step(fused, (q_place, k_place, v_place, *reads), tuple(members))


def _operand(
    graph: Graph, members: dict[str, Node], name: str, leading: Shape, dtype: str
) -> tuple[Place, Layout, float]:
    """Return where a matmul's operand lies, its four axes there, and its scalar factor."""
    node, factor = graph.nodes[name], 1.0
    shape = (*leading, *node.shape[-2:])
    is_shared = node.size != math.prod(shape)  # by the whole batch
    if is_shared and node.size != math.prod(shape[2:]):
        raise Inexpressible
    moves: Moves = (("reshape", shape[2:] if is_shared else shape), ("broadcast", shape))
    while node.name in members:
        source = graph.nodes[node.inputs[0]]
        if node.kind is Kind.VIEW:
            moves = node.moves + moves
        elif node.op == "multiply" and source.shape == node.shape:
            number = only_value(graph.nodes[node.inputs[1]])
            factor *= 0 if number is None or is_varying(number) else number
        else:
            raise Inexpressible
        node = source
    if node.dtype != dtype or not is_ordinary(factor):
        raise Inexpressible
    layout = Layout.dense(node.shape).after(moves)
    return Place(node.name, layout.offset), Layout(layout.axes), factor


def _without_repeats(k: Layout, v: Layout) -> tuple[Layout, Layout]:
    """Return k and v with one of each run of heads that both of them repeat."""
    lasts = [layout.axes[1][-1] if layout.axes[1] else (1, 0) for layout in (k, v)]
    group = math.gcd(*(extent if stride == 0 else 1 for extent, stride in lasts))
    batch, heads, *rest = k.shape
    moves: Moves = (
        ("reshape", (batch, heads // group, group, *rest)),
        ("slice", 2, 0, 1, 1),
        ("reshape", (batch, heads // group, *rest)),
    )
    return k.after(moves), v.after(moves)


def _result(group: Sequence[Node], second: Node, shape: Shape) -> Layout:
    """Return the layout of the second matmul's result in the group's, a view of it."""
    members, node = {each.name: each for each in group}, group[-1]
    while node is not second:
        source = members.get(node.inputs[0])
        if node.kind is not Kind.VIEW or not source or source.size != node.size:
            raise Inexpressible
        node = source
    back, _ = inverse_moves(group, second)
    return Layout.dense(group[-1].shape).after((*back, ("reshape", shape)))


def _guard(
    graph: Graph,
    members: dict[str, Node],
    softmax: Node,
    second: Node,
    builder: ScoresBuilder,
    domain: Shape,
) -> tuple[Guard, Value | None]:
    """Return which rows the operators after the softmax turn to zeros, and their flag if any.

    Other than that, they may only reshape the weights and round them to the second matmul's type.
    """
    node, guards = graph.nodes[second.inputs[0]], list[tuple[Guard, Value | None]]()
    while node is not softmax:
        if node.name not in members or node.size != softmax.size:
            raise Inexpressible
        source = graph.nodes[node.inputs[-1]]
        viewed = Layout.dense(source.shape).after(node.moves)
        only_reshapes = node.kind is Kind.VIEW and viewed.is_dense and source.size == node.size
        only_rounds = node.op == "astype" and node.dtype in ("float32", second.dtype)
        if node.op == "where" and only_value(graph.nodes[node.inputs[1]]) == 0:
            test = graph.nodes[node.inputs[0]]
            if test.op == "isnan" and test.inputs == node.inputs[2:]:
                guards.append(("nan", None))
            elif only_value(test) != 0:
                moves: Moves = (("broadcast", node.shape), ("reshape", domain))
                guards.append(("flagged", builder.value(test.name, moves)))
        elif not (only_reshapes or only_rounds):
            raise Inexpressible
        node = source
    if guards[1:]:
        raise Inexpressible
    return guards[0] if guards else ("none", None)


def _mask_axes(attention: Attention, scores: Formula) -> tuple[str, ...]:
    """Return the axes of a mask that costs about as much to read as the scores' operands."""
    varying = {
        axis
        for operand in scores.operands
        for axis, runs in zip(
            AXES, operand.layout.reshape(attention.scores_shape).axes, strict=True
        )
        if axis == "key" or not is_flat(runs)
    }
    return tuple(axis for axis in AXES if axis in varying)
