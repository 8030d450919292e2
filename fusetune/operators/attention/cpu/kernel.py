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
from fusetune.operators.attention.fused import FusedAttention
from fusetune.spaces.codegen.dots import declare
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_thread,
    function,
    index,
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
        with each_thread(blocking.threads) as thread:
            _thread(kernel, blocking, arrays, *_share(blocking, thread))
    return tvm.IRModule({kernel.function: builder.get()})


def _share(blocking: Blocking, thread: Expr) -> Sequence[Expr]:
    """Return a thread's first panel, and the one after its last."""
    if blocking.threads == 1:
        return blocking.shares
    shares = Memory.stack(len(blocking.shares), "int64", 1)
    for place, share in enumerate(blocking.shares):
        shares.store_scalar(place, index(share))
    return [let(shares.scalar(thread + n)) for n in range(2)]


def _thread(
    kernel: FusedAttention, blocking: Blocking, arrays: Sequence[Memory], first: Expr, end: Expr
) -> None:
    """Emit one thread's panels, which are counted through all the heads."""
    method: Any = along_features if blocking.along == FEATURES else along_queries
    method = narrow if blocking.dot else method
    scratch = method.Scratch.allocate(kernel, blocking)
    k, v = Rows.of(arrays[1], kernel.k), Rows.of(arrays[2], kernel.v)
    prepare = Packer(blocking, k, v).pack if blocking.dot else _Copier(kernel, blocking, k, v).copy
    panels, width, step = blocking.panels, blocking.width, blocking.step

    def emit(head: Head, first_step: Expr, steps: int) -> None:
        method.Panel(head, scratch, first_step * step, steps).emit()

    with loop(first // panels, (end + panels - 1) // panels) as number:
        head = _head(kernel, blocking, arrays, prepare, let(number))
        own = 0, panels
        if any(share % panels for share in blocking.shares):
            before = number * panels
            own = let(tirx.max(first - before, index(0))), let(smaller(end - before, panels))
        with loop(*own) as panel:
            wide = partial(emit, head, panel * width, width)
            slim = partial(emit, head, panel * (width - 1) + blocking.wide_panels, width - 1)
            branch(blocking.wide_panels == panels or panel < blocking.wide_panels, wide, slim)


class _Copier:
    """Holds a thread's float32 copies of one head of k and v, for each that isn't read in place."""

    def __init__(self, kernel: FusedAttention, blocking: Blocking, k: Rows, v: Rows) -> None:
        self._layouts, self._keys = (kernel.k, kernel.v), blocking.attention.kv_length
        self._sources, self._pitch = (k, v), blocking.pitch
        self._copies = [
            Memory.scratch(self._keys * self._pitch, FLOAT, blocking.lanes)
            if blocking.copy_kv or (blocking.along == FEATURES and stride_of(layout.axes[3]) != 1)
            else None
            for layout in self._layouts
        ]

    def copy(self, head: Expr) -> list[Matrix]:
        matrices = []
        for rows, layout, copy in zip(self._sources, self._layouts, self._copies, strict=True):
            if copy:
                copy_rows(rows, head * self._keys, self._keys, copy, self._pitch)
                matrices.append(Matrix(copy, 0, self._pitch, 1))
            else:
                matrices.append(Matrix.in_place(rows.memory, layout, head))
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
    keys, queries = blocking.attention.kv_length, Rows.of(q, kernel.q)
    matrices, may_skip = prepare(number), True
    if kernel.scores_are_causal:
        may_skip = is_tame(queries, number * blocking.rows, blocking.rows)
        for rows in (Rows.of(k, kernel.k), Rows.of(v, kernel.v)):
            may_skip = let(tirx.And(may_skip, is_tame(rows, number * keys, keys)))
    layouts = (each.layout for each in kernel.scores.operands)
    operands = [Rows(*pair) for pair in zip(others, layouts, strict=True)]
    results = Rows.of(y, kernel.y)
    return Head(
        kernel, blocking, number, queries, matrices[0], matrices[1], operands, results, may_skip
    )
