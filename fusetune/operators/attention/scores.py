"""The formula for a model's attention scores, and what its constant masks imply."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fusetune.arrays import Array, numpy_dtype
from fusetune.operators.attention.fused import NO_WEIGHT, TAME
from fusetune.operators.attention.keys import BOTTOM_RIGHT, TOP_LEFT
from fusetune.operators.attention.workload import Attention
from fusetune.sizes import Point, at, is_varying, least, most, symbols_of
from fusetune.workloads.graph.formula import Formula, Term, Value, constant
from fusetune.workloads.graph.kernels import Place
from fusetune.workloads.graph.layout import address
from fusetune.workloads.graph.nodes import Graph, Kind, Node
from fusetune.workloads.graph.patterns import FormulaBuilder, Moves

_BLOCK_SCORES = 2**18  # examined at a time
_Bounds = tuple[Array, Array]
_Constant = tuple[str, str, int]  # a file, its type, and an offset in it
# Operations that rise or fall with each argument, so their extremes lie at the arguments' bounds.
_MONOTONIC = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "tanh": np.tanh,
}


class ScoresBuilder(FormulaBuilder):
    """Builds the scores with their scales merged, and without masks that change nothing.

    `factor` is the product of the scalars that q and k were multiplied by.
    """

    def __init__(
        self, graph: Graph, group: Sequence[Node], domain: tuple[int, int], factor: float
    ) -> None:
        super().__init__(graph, group, domain)
        self._factor = factor
        self._scales: dict[int, float] = {}  # of the terms that are the product times a constant

    def value(self, name: str, moves: Moves) -> Value:
        node = self._nodes[name]
        if (number := only_value(node)) is not None:
            return constant(self._terms, number)
        value = super().value(name, moves)
        if node.kind is Kind.MATMUL and value.term.op == "product":
            return self._scaled(self._factor)
        return self._simplified(value) if node.kind is Kind.MAP else value

    def _scaled(self, factor: float) -> Value:
        product = Value(self._terms, Term("product"))
        value = product if factor == 1 else product * factor
        self._scales[value.place] = factor
        return value

    def _simplified(self, value: Value) -> Value:
        op, terms = value.term.op, [*self._terms]
        if op not in ("add", "multiply", "divide"):
            return value
        a, b = value.term.arguments
        for x, other in [(a, b)] if op == "divide" else [(a, b), (b, a)]:
            number = terms[other].number
            if terms[other].op != "constant":
                continue
            if op == "add" and number == 0:
                return Value(self._terms, terms[x])
            if op != "add" and x in self._scales and is_ordinary(number):
                return self._scaled(self._scales[x] * (1 / number if op == "divide" else number))
        return value


def is_ordinary(factor: float) -> bool:
    """Return whether a factor may change its place in a product with no risk of overflow."""
    return not is_varying(factor) and 1e-3 < factor < 1e3


def only_value(node: Node) -> float | None:
    """Return the value of a constant whose elements are all the same."""
    if node.kind is not Kind.CONSTANT:
        return None
    return node.numbers[0] if node.numbers else _only_value(node.file, node.dtype)


@lru_cache(256)
def _only_value(file: str, dtype: str) -> float | None:
    values = np.memmap(file, numpy_dtype(dtype), "r")
    return float(values[0]) if (values == values[0]).all() else None


def hiding_alignment(
    attention: Attention, graph: Graph, scores: Formula, reads: Sequence[Place]
) -> str:
    """Return the alignment of a causal mask that hides only keys with no weight, or "".

    The scores' constants must make that so for any product within `TAME`.
    """
    nodes = [graph.nodes[place.value] for place in reads]
    if attention.length == 1 or {node.kind for node in nodes} != {Kind.CONSTANT}:
        return ""
    pairs = zip(nodes, reads, strict=True)
    constants = tuple((node.file, node.dtype, place.offset) for node, place in pairs)
    if not symbols_of((attention, scores, reads)):
        return _alignment(scores, constants, attention.length)
    largest = {each.name: each.most for each in symbols_of(attention)}
    if not _nests(attention, scores, largest) or symbols_of(reads):
        return ""
    return _alignment(at(scores, largest), constants, most(attention.length))


def may_be_causal(attention: Attention, scores: Formula) -> bool:
    """Return whether it is worth testing, on each call, for a mask that hides the later keys.

    A model whose length varies computes its causal mask as it runs.
    """
    is_decoder = is_varying(attention.length) and least(attention.kv_length - attention.length) >= 0
    return is_decoder and "query" in attention.mask and _rises_with_product(scores)


def _rises_with_product(scores: Formula) -> bool:
    """Return whether no score falls as its product rises, whatever the operands hold."""
    rising = set[int]()
    for place, (op, arguments, _) in enumerate(scores.terms):
        depends = [each in rising for each in arguments]
        if op != "product" and not any(depends):
            continue
        others = [scores.terms[each] for each in arguments if each not in rising]
        is_scaled = [term.op for term in others] == ["constant"] and is_ordinary(others[0].number)
        if not (
            op in ("product", "add", "maximum", "minimum", "tanh")
            or (op == "where" and not depends[0])
            or (op == "subtract" and not depends[1])
            or (is_scaled and (op == "multiply" or (op == "divide" and depends[0])))
        ):
            return False
        rising.add(place)
    return True


def _nests(attention: Attention, scores: Formula, largest: Point) -> bool:
    """Return whether what the masks hide at the largest sizes, they hide at all.

    The masks at any size must then be a corner of the largest, which holds each query's diagonal.
    """
    shape, lengths = attention.scores_shape, (attention.length, attention.kv_length)
    axes = [runs for each in scores.operands for runs in each.layout.reshape(shape).axes if runs]
    return (
        at(shape, largest) == tuple(map(most, shape))
        and (lengths[0] == lengths[1] or not symbols_of(lengths))
        and not symbols_of((scores.terms, [(runs[0][1], runs[1:]) for runs in axes]))
    )


@lru_cache(64)
def _alignment(scores: Formula, constants: tuple[_Constant, ...], length: int) -> str:
    rows, keys = map(np.arange, scores.operands[0].layout.shape)
    layouts = [operand.layout for operand in scores.operands]
    starts = [rows * 0 + address(layout.axes[0], rows) for layout in layouts]
    columns = [keys * 0 + address(layout.axes[1], keys) for layout in layouts]
    arrays = [np.memmap(file, numpy_dtype(dtype), "r")[n:] for file, dtype, n in constants]
    distinct = np.unique([rows % length, *starts], axis=1)  # most masks are the same for all heads
    blocks = min(distinct.shape[1], math.ceil(distinct.shape[1] * len(keys) / _BLOCK_SCORES))
    diagonal = 0
    for queries, *firsts in np.array_split(distinct, blocks, axis=1):
        places = zip(arrays, firsts, columns, strict=True)
        loads = [array[first[:, None] + n].astype("float32") for array, first, n in places]
        with np.errstate(all="ignore"):
            if (bounds := _bounds(scores, loads)) is None:
                return ""
            low, high = (np.broadcast_to(each, loads[0].shape) for each in bounds)
            floor = low.max(axis=1, keepdims=True)
            is_hidden = (high < floor - NO_WEIGHT) & np.isfinite(floor)
        last_seen = len(keys) - 1 - is_hidden[:, ::-1].argmin(axis=1)
        diagonal = max(diagonal, int((last_seen - queries).max()))
        if diagonal > max(0, len(keys) - length):
            return ""
    return BOTTOM_RIGHT if diagonal else TOP_LEFT


def _bounds(scores: Formula, loads: Sequence[Array]) -> _Bounds | None:
    """Return the least and the greatest scores that tame products give, if that can be told."""
    found: list[_Bounds] = []
    for op, arguments, number in scores.terms:
        given = [found[place] for place in arguments]
        if op == "product":
            values = [np.array([sign * TAME], "float32") for sign in (-2, 2)]  # 2 for rounding
        elif op in ("load", "constant"):
            values = [loads[int(number)] if op == "load" else np.array([number], "float32")]
        elif op == "where" and np.array_equal(*given[0]):
            values = [np.where(given[0][0] > 0, a, b) for a, b in zip(*given[1:], strict=True)]
        elif op == "divide" and np.array_equal(*given[1]) and given[1][0].all():
            values = [each / given[1][0] for each in given[0]]
        elif op in _MONOTONIC:
            values = [_MONOTONIC[op](*corner) for corner in itertools.product(*given)]
        else:
            return None
        stacked = np.array(np.broadcast_arrays(*values))
        if np.isnan(stacked).any() or (op == "multiply" and np.isinf(stacked).any()):
            return None  # zero times infinity may lie between the bounds
        found.append((stacked.min(axis=0), stacked.max(axis=0)))
    return found[-1]
