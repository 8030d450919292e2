"""The arrays of an attention kernel, and the rows of one head in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from fusetune.devices.target import VECTOR_UNITS
from fusetune.operators.attention.cpu.blocking import Blocking
from fusetune.operators.attention.fused import FusedAttention
from fusetune.sizes import is_varying, most
from fusetune.spaces.codegen.evaluation import Row, offset
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_run,
    index,
    let,
    loop,
    opaque,
    smaller,
)
from fusetune.workloads.graph.formula import Formula, Operand, Term
from fusetune.workloads.graph.layout import Layout, Runs, merged, stride_of

FLOAT = "float32"


@dataclass(frozen=True)
class Rows:
    """An array with a layout of (head, position, column), read a vector of columns at a time.

    Heads are counted through the batch. A row is given as its head and its position, so that no
    address takes a division by the length.
    """

    memory: Memory
    layout: Layout

    @classmethod
    def of(cls, memory: Memory, layout: Layout) -> Rows:
        """Merge the first two of the layout's four axes."""
        batches, heads, *rest = layout.axes
        return cls(memory, Layout((merged(batches + heads), *rest)))

    @property
    def columns(self) -> Runs:
        return self.layout.axes[2]

    def start(self, head: Expr, position: Expr) -> Expr:
        return let(offset(self.layout.axes[0], head) + offset(self.layout.axes[1], position))

    def reader(self, start: Expr) -> Callable[[Expr, Expr], Expr]:
        """Return a function of a column and a count of valid lanes that loads from a row."""
        operand = Operand(self.memory.dtype, Layout(self.layout.axes[1:]))
        formula = Formula((Term("load"),), (operand,))
        line = Row(formula, [self.memory], [start], FLOAT, self.memory.lanes)
        return lambda column, valid: line.compute(0, {}, column, valid)


@dataclass(frozen=True)
class Matrix:
    """One head of k or v."""

    memory: Memory
    start: Expr
    key_stride: int
    feature_stride: int

    @classmethod
    def in_place(cls, rows: Rows, head: Expr) -> Matrix:
        heads, keys, features = rows.layout.axes
        key_stride, feature_stride = stride_of(keys), stride_of(features)
        assert key_stride is not None and feature_stride is not None
        return cls(rows.memory, offset(heads, head), key_stride, feature_stride)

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

    def row(self, row: Expr) -> tuple[Expr, Expr]:
        """Return a row's place in q, y and the operands. Rows past the end repeat the last."""
        return self.place(self.number, let(self._within(row)))

    def place(self, number: Expr, row: Expr) -> tuple[Expr, Expr]:
        """Return the head of q and the position of a row, for any head of k and v."""
        group = self.blocking.attention.group
        return let(number * group + row % group), let(row // group)

    def starts(self, array: Rows, first: Expr, count: Expr) -> Callable[[Expr], Expr]:
        """Return a function of n, below `count`, that gives the start of row `first` + n.

        If the length varies, so do the strides between heads. A group's rows are then tabled.
        """
        blocking, group = self.blocking, self.blocking.attention.group
        if not is_varying(blocking.rows):
            return lambda n: array.start(*self.row(first + n))
        heads, positions, _ = array.layout.axes
        if group == 1:
            start, last = opaque(offset(heads, self.number)), opaque(blocking.rows - 1)
            return lambda n: let(start + offset(positions, smaller(first + n, last)))
        table = Memory.stack(blocking.width * blocking.step + 2 * group, "int64", 1)
        position = opaque(first // group)
        before = opaque(first - position * group)
        last = opaque(before + smaller(count, blocking.rows - first) - 1)
        with loop(0, group) as member:
            start = offset(heads, self.number * group + member)
            with loop(0, last // group + 1) as n:
                own = start + offset(positions, position + n)
                table.store_scalar(n * group + member, index(own))
        return lambda n: let(table.scalar(smaller(before + n, last)))

    def formula_in(self, row: Expr) -> Row:
        """Return the generator of the scores' terms along one of the head's rows."""
        arrays, place = [each.memory for each in self.operands], self.row(row)
        starts = [each.start(*place) for each in self.operands]
        return Row(self.kernel.scores, arrays, starts, FLOAT, self.blocking.lanes)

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


def vector_within(size: int, lanes: int, first: Expr, emit: Callable[[Expr, Expr], None]) -> None:
    """Emit code for the vector of an axis that starts at `first`, a multiple of `lanes`."""
    rest = size % lanes
    if is_varying(rest) and lanes == VECTOR_UNITS["avx512"].lanes:  # where a mask costs nothing
        emit(first, let(smaller(size - first, lanes)))
        return
    is_whole = rest == 0 or (most(size) >= lanes and first < size - rest)
    branch(is_whole, lambda: emit(first, lanes), lambda: emit(size - rest, rest))


def copy_rows(source: Rows, head: Expr, copy: Memory, pitch: int) -> None:
    """Emit a copy of a head's rows in float32, with their last vectors padded by zeros."""
    with loop(0, source.layout.shape[1]) as row:
        read = source.reader(source.start(head, row))
        each_run(
            source.layout.shape[2],
            copy.lanes,
            lambda column, valid: copy.store(row * pitch + column, read(column, valid)),
        )
