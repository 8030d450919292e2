"""Generate the tests of whether keys that the scores' formula hides may be left out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from fusetune.operators.attention.cpu.arrays import FLOAT, Rows
from fusetune.operators.attention.cpu.blocking import Blocking
from fusetune.operators.attention.fused import NO_WEIGHT, TAME, FusedAttention
from fusetune.sizes import symbols_of
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_run,
    index,
    lane_sum,
    let,
    loop,
)
from fusetune.workloads.graph.formula import Term
from fusetune.workloads.graph.layout import is_flat

# Skipping pays if the rows after the first panel, times the length, are this many times the keys.
_TESTING_COST = 4


def may_skip(kernel: FusedAttention, blocking: Blocking, operands: Sequence[Rows]) -> Expr:
    """Return whether this call's masks hide the keys past the diagonal, and skipping them pays."""
    if not kernel.scores_are_causal:
        return True
    attention, pays = kernel.attention, True
    if symbols_of(attention):
        later_rows = blocking.rows - blocking.width * blocking.step
        pays = below(_TESTING_COST * attention.kv_length, later_rows * attention.length)
    if not kernel.checks_diagonal:
        return pays
    answer, layouts = _Conjunction(pays), kernel.operand_layouts
    counts = (
        1 if all(is_flat(each.axes[axis]) for each in layouts) else attention.scores_shape[axis]
        for axis in range(2)
    )
    with (
        loop(0, next(counts)) as batch,
        loop(0, next(counts)) as head,
        loop(0, attention.length) as query,
    ):
        place = batch * attention.heads + head, query
        answer.require(lambda: _hides(kernel, operands, *place))
    return answer.value()


def head_may_skip(call_may_skip: Expr, q: Rows, k: Rows, v: Rows, number: Expr) -> Expr:
    """Return whether a head of k and v, and its heads of q, are also within TAME."""
    group = q.layout.shape[0] // k.layout.shape[0]

    def are_tame() -> Expr:
        found = _is_tame(q, number * group, group)
        for rows in (k, v):
            found = let(tirx.And(found, _is_tame(rows, number, 1)))
        return found

    if call_may_skip is True:
        return are_tame()
    answer = _Conjunction(call_may_skip)
    answer.require(are_tame)
    return answer.value()


class _Conjunction:
    """A condition whose later parts are computed only while it holds."""

    def __init__(self, first: Expr) -> None:
        self._memory = Memory.stack(1, "int32", 1)
        self._set(tirx.const(first, "bool") if isinstance(first, bool) else first)

    def require(self, part: Callable[[], Expr]) -> None:
        branch(self.value(), lambda: self._set(part()))

    def value(self) -> Expr:
        return let(self._memory.scalar(0) > 0)

    def _set(self, condition: Expr) -> None:
        self._memory.store_scalar(0, condition.astype("int32"))


def _hides(kernel: FusedAttention, operands: Sequence[Rows], head: Expr, query: Expr) -> Expr:
    """Return whether a row's keys past the diagonal get no weight, for any tame products."""
    formula, lanes = kernel.scores, operands[0].memory.lanes
    functions, starts = Functions(FLOAT, lanes), [each.start(head, query) for each in operands]
    line = Row(formula, [each.memory for each in operands], starts, FLOAT, lanes)
    nothing = functions.constant(-math.inf)
    floor, ceiling = (Memory.stack(lanes, FLOAT, lanes) for _ in range(2))
    for memory in (floor, ceiling):
        memory.store(0, nothing)

    def take(key: Expr, valid: Expr) -> None:
        def score(product: float) -> Expr:
            known = {formula.terms.index(Term("product")): functions.constant(product)}
            value = line.compute(len(formula.terms) - 1, known, key, valid)
            return functions.hold(functions.first_lanes(valid, value, nothing))

        seen = index(query + kernel.attention.diagonal + 1 - key)
        hidden = functions.hold(functions.first_lanes(seen, nothing, score(2 * TAME)))
        ceiling.store(0, functions.maximum(ceiling.load(0), hidden))
        floor.store(0, functions.at_least(floor.load(0), score(-2 * TAME)))

    each_run(kernel.attention.kv_length, lanes, take)
    limit = functions.across_lanes(functions.at_least, floor.load(0)) - functions.constant(
        NO_WEIGHT
    )
    is_hidden = tirx.Or(ceiling.load(0) < limit, ceiling.load(0) <= nothing)
    failures = tirx.Select(is_hidden, functions.constant(0), functions.constant(1))
    return lane_sum(let(failures), lanes) < tirx.const(1, FLOAT)


def _is_tame(source: Rows, first: Expr, heads: int) -> Expr:
    """Return whether the squares of some heads add up to less than TAME, and so hold no NaN."""
    lanes = source.memory.lanes
    functions, total = Functions(FLOAT, lanes), Memory.stack(lanes, FLOAT, lanes)
    total.store(0, functions.constant(0))
    with loop(0, heads) as head, loop(0, source.layout.shape[1]) as row:
        read, own = (
            source.reader(source.start(first + head, row)),
            Memory.stack(lanes, FLOAT, lanes),
        )
        own.store(0, functions.constant(0))

        def add(column: Expr, valid: int) -> None:
            value = functions.hold(read(column, valid))
            own.store(0, value * value + own.load(0))

        each_run(source.layout.shape[2], lanes, add)
        total.store(0, total.load(0) + own.load(0))
    return let(lane_sum(let(total.load(0)), lanes) < tirx.const(TAME, FLOAT))
