"""The loops around a panel of queries: threads, heads and panels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm

from fusetune.arrays import Argument
from fusetune.operators.attention.cpu import along_features, along_queries, narrow, skipping
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, Matrix, Rows, copy_rows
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
    opaque,
    smaller,
    switch,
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
            layouts = (kernel.q, kernel.k, kernel.v, *kernel.operand_layouts, kernel.y)
            rows = [Rows.of(*pair) for pair in zip(arrays, layouts, strict=True)]
            may_skip = skipping.may_skip(kernel, blocking, rows[3:-1])
            with each_thread(blocking.threads) as thread:
                _thread(kernel, blocking, rows, may_skip, thread)

        branch(below(0, blocking.heads * blocking.rows), emit)
    return tvm.IRModule({kernel.function: builder.get()})


def _thread(
    kernel: FusedAttention, blocking: Blocking, arrays: Sequence[Rows], may_skip: Expr, thread: Expr
) -> None:
    """Emit one thread's panels, which are counted through all the heads."""
    method: Any = along_features if blocking.along == FEATURES else along_queries
    method, panels = narrow if blocking.dot else method, Panels(blocking, may_skip)
    (first, end), count = panels.share(thread), panels.count
    scratch = method.Scratch.allocate(kernel, blocking)
    q, k, v, *operands, y = arrays
    prepare = Packer(blocking, k, v).pack if blocking.dot else _Copier(kernel, blocking, k, v).copy

    def emit(head: Head, first_row: Expr, width: Expr) -> None:
        panel = partial(method.Panel, head, scratch, first_row)
        if method is along_features and not isinstance(width, int):
            switch(width, blocking.possible_widths, lambda each: panel(each).emit())
        else:
            panel(width).emit()

    heads = (0, blocking.heads)
    if blocking.threads > 1:
        heads = opaque(first // count), opaque((end + count - 1) // count)
    with loop(*heads) as number:
        number = let(number)
        (keys, values), skips = prepare(number), True
        if kernel.scores_are_causal:
            skips = skipping.head_may_skip(may_skip, q, k, v, number)
        head = Head(kernel, blocking, number, q, keys, values, operands, y, skips)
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
