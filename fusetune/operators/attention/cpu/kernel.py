"""The loops around a panel of queries: threads, heads and panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from fusetune.arrays import Argument
from fusetune.operators.attention.cpu import along_features, along_queries, narrow
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, Matrix, Rows, copy_rows, is_tame
from fusetune.operators.attention.cpu.blocking import FEATURES, Blocking
from fusetune.operators.attention.cpu.packing import Packer
from fusetune.operators.attention.cpu.sharing import Panels
from fusetune.operators.attention.fused import FusedAttention
from fusetune.spaces.codegen.dots import declare
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_thread,
    function,
    larger,
    let,
    loop,
    smaller,
)
from fusetune.workloads.graph.layout import stride_of


def attention_module(
    kernel: FusedAttention, arguments: Sequence[Argument], blocking: Blocking
) -> Any:
    """Build the IRModule of `attention(q, k, v, *operands, y)`."""
    with function(kernel.function) as builder:
        arrays = Memory.parameters(arguments, FLOAT, blocking.lanes)
        if blocking.dot:
            declare(blocking.dot)

        def emit() -> None:
            with each_thread(blocking.threads) as thread:
                _thread(kernel, blocking, arrays, thread)

        branch(below(0, blocking.heads * blocking.rows), emit)
    return tvm.IRModule({kernel.function: builder.get()})


def _thread(
    kernel: FusedAttention, blocking: Blocking, arrays: Sequence[Memory], thread: Expr
) -> None:
    """Emit one thread's panels, which are counted through all the heads."""
    method: Any = along_features if blocking.along == FEATURES else along_queries
    method, panels = narrow if blocking.dot else method, Panels(blocking)
    (first, end), count = panels.share(thread), panels.count
    scratch = method.Scratch.allocate(kernel, blocking)
    k, v = Rows.of(arrays[1], kernel.k), Rows.of(arrays[2], kernel.v)
    prepare = Packer(blocking, k, v).pack if blocking.dot else _Copier(kernel, blocking, k, v).copy

    def emit(head: Head, first_row: Expr, width: int) -> None:
        method.Panel(head, scratch, first_row, width).emit()

    heads = (0, blocking.heads)
    if blocking.threads > 1:
        heads = let(first // count), let((end + count - 1) // count)
    with loop(*heads) as number:
        head = _head(kernel, blocking, arrays, prepare, let(number))
        own = 0, count
        if not panels.shares_whole_heads:
            before = number * count
            own = let(larger(first - before, 0)), let(smaller(end - before, count))
        with loop(*own) as panel:
            panels.emit(panel, partial(emit, head))


class _Copier:
    """Holds a thread's float32 copies of one head of k and v, for each that isn't read in place."""

    def __init__(self, kernel: FusedAttention, blocking: Blocking, k: Rows, v: Rows) -> None:
        self._sources, self._pitch = (k, v), blocking.pitch
        size = larger(blocking.attention.kv_length, 1) * self._pitch
        self._copies = [
            Memory.scratch(size, FLOAT, blocking.lanes)
            if blocking.copy_kv or (blocking.along == FEATURES and stride_of(layout.axes[3]) != 1)
            else None
            for layout in (kernel.k, kernel.v)
        ]

    def copy(self, head: Expr) -> list[Matrix]:
        matrices = []
        for rows, copy in zip(self._sources, self._copies, strict=True):
            if copy:
                copy_rows(rows, head, copy, self._pitch)
                matrices.append(Matrix(copy, 0, self._pitch, 1))
            else:
                matrices.append(Matrix.in_place(rows, head))
        return matrices


def _head(
    kernel: FusedAttention,
    blocking: Blocking,
    arrays: Sequence[Memory],
    prepare: Callable[[Expr], list[Matrix]],
    number: Expr,
) -> Head:
    """Emit what is done once for a head of k and v."""
    q, k, v, *others, y = arrays
    group, queries = blocking.attention.group, Rows.of(q, kernel.q)
    matrices, may_skip = prepare(number), True
    if kernel.scores_are_causal:
        may_skip = is_tame(queries, number * group, group)
        for rows in (Rows.of(k, kernel.k), Rows.of(v, kernel.v)):
            may_skip = let(tirx.And(may_skip, is_tame(rows, number, 1)))
    layouts = kernel.operand_layouts
    operands = [Rows.of(*pair) for pair in zip(others, layouts, strict=True)]
    results = Rows.of(y, kernel.y)
    return Head(
        kernel, blocking, number, queries, matrices[0], matrices[1], operands, results, may_skip
    )
