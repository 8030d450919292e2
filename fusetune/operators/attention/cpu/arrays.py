"""The arrays of an attention kernel, and the rows of one head in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from fusetune.operators.attention.cpu.blocking import Blocking
from fusetune.operators.attention.fused import TAME, FusedAttention
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_run,
    index,
    lane_sum,
    let,
    loop,
    smaller,
)
from fusetune.workloads.graph.formula import Formula, Operand, Term
from fusetune.workloads.graph.layout import Layout, address, stride_of

FLOAT = "float32"


@dataclass(frozen=True)
class Rows:
    """An array with a layout of (row, column), whose last axis is read a vector at a time."""

    memory: Memory
    layout: Layout

    @classmethod
    def of(cls, memory: Memory, layout: Layout) -> Rows:
        """Merge all but the last of the layout's axes."""
        *leading, columns = layout.shape
        return cls(memory, layout.reshape((math.prod(leading), columns)))

    def start(self, row: Expr) -> Expr:
        return let(address(self.layout.axes[0], row))

    def reader(self, row: Expr) -> Callable[[Expr, int], Expr]:
        """Return a function of a column and a count of valid lanes that loads from this row."""
        formula = Formula((Term("load"),), (Operand(self.memory.dtype, self.layout),))
        line = Row(formula, [self.memory], row, FLOAT, self.memory.lanes)
        return lambda column, valid: line.compute(0, {}, column, valid)


@dataclass(frozen=True)
class Matrix:
    """One head of k or v."""

    memory: Memory
    start: Expr
    key_stride: int
    feature_stride: int

    @classmethod
    def in_place(cls, memory: Memory, layout: Layout, head: Expr) -> Matrix:
        batches, heads, keys, features = layout.axes
        key_stride, feature_stride = stride_of(keys), stride_of(features)
        assert key_stride is not None and feature_stride is not None
        return cls(memory, let(address(batches + heads, head)), key_stride, feature_stride)

    def at(self, key: Expr, feature: Expr = 0) -> Expr:
        return self.start + key * self.key_stride + feature * self.feature_stride


@dataclass(frozen=True)
class Head:
    """What the panels of one head of k and v work on."""

    kernel: FusedAttention
    blocking: Blocking
    number: Expr
    q: Rows
    k: Matrix
    v: Matrix
    operands: Sequence[Rows]
    y: Rows
    may_skip: Expr  # whether the keys past the diagonal may be left out

    def row(self, row: Expr) -> Expr:
        """Return a row's number in q, y and the operands. Rows past the end repeat the last."""
        return let(self.blocking.attention_row(self.number, self._within(row)))

    def formula_in(self, row: Expr) -> Row:
        """Return the generator of the scores' terms along one of the head's rows."""
        arrays = [each.memory for each in self.operands]
        return Row(self.kernel.scores, arrays, self.row(row), FLOAT, self.blocking.lanes)

    def flag(self, row: Expr) -> Expr:
        """Return, in every lane, the flag that the guard "flagged" tests in this row."""
        return self.formula_in(row).compute(self.kernel.scores.terms[-1].arguments[0], {}, 0, 1)

    def last_key(self, row: Expr) -> Expr:
        """Return the key that lies on the diagonal in this row."""
        attention = self.blocking.attention
        return self._within(row) // attention.group + attention.diagonal

    def keys_seen(self, row: Expr) -> Expr:
        """Return how many keys this row and those before it need. It may be negative."""
        attention = self.blocking.attention
        if attention.diagonal is None:
            return attention.kv_length
        seen = smaller(self.last_key(row) + 1, attention.kv_length)
        if self.may_skip is not True:
            seen = tirx.Select(self.may_skip, index(seen), index(attention.kv_length))
        return let(seen)

    def _within(self, row: Expr) -> Expr:
        return smaller(row, self.blocking.rows - 1)


def vector_within(size: int, lanes: int, first: Expr, emit: Callable[[Expr, int], None]) -> None:
    """Emit code for the vector of an axis that starts at `first`, a multiple of `lanes`."""
    rest = size % lanes
    is_whole = not rest or (size > lanes and first < size - rest)
    branch(is_whole, lambda: emit(first, lanes), lambda: emit(size - rest, rest))


def copy_rows(source: Rows, first: Expr, count: int, copy: Memory, pitch: int) -> None:
    """Emit a copy of some rows in float32, with their last vectors padded by zeros."""
    with loop(0, count) as row:
        read = source.reader(let(first + row))
        each_run(
            source.layout.shape[1],
            copy.lanes,
            lambda column, valid: copy.store(row * pitch + column, read(column, valid)),
        )


def is_tame(source: Rows, first: Expr, count: int) -> Expr:
    """Return whether the squares of some rows add up to less than TAME, and so hold no NaN."""
    lanes = source.memory.lanes
    functions, total = Functions(FLOAT, lanes), Memory.stack(lanes, FLOAT, lanes)
    total.store(0, functions.constant(0))
    with loop(0, count) as row:
        read, own = source.reader(let(first + row)), Memory.stack(lanes, FLOAT, lanes)
        own.store(0, functions.constant(0))

        def add(column: Expr, valid: int) -> None:
            value = functions.hold(read(column, valid))
            own.store(0, value * value + own.load(0))

        each_run(source.layout.shape[1], lanes, add)
        total.store(0, total.load(0) + own.load(0))
    return let(lane_sum(let(total.load(0)), lanes) < tirx.const(TAME, FLOAT))
