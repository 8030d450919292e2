"""The loops around a panel of queries: threads, heads and panels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from fusetune.arrays import Argument
from fusetune.operators.attention.cpu import along_features, along_queries
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, Matrix, Rows, copy_rows, is_tame
from fusetune.operators.attention.cpu.blocking import FEATURES, Blocking
from fusetune.operators.attention.fused import FusedAttention
from fusetune.spaces.codegen.vector import Expr, Memory, branch, function, index, let, loop, smaller
from fusetune.workloads.graph.layout import stride_of


def attention_module(
    kernel: FusedAttention, arguments: Sequence[Argument], blocking: Blocking
) -> Any:
    """Build the IRModule of `attention(q, k, v, *operands, y)`."""
    with function(kernel.function) as builder:
        arrays = Memory.parameters(arguments, FLOAT, blocking.lanes)
        if blocking.threads == 1:
            _thread(kernel, blocking, arrays, *blocking.shares)
        else:
            with T.parallel(index(0), index(blocking.threads)) as thread:
                shares = Memory.stack(len(blocking.shares), "int64", 1)
                for place, share in enumerate(blocking.shares):
                    shares.store_scalar(place, index(share))
                first, end = (let(shares.scalar(thread + n)) for n in range(2))
                _thread(kernel, blocking, arrays, first, end)
    return tvm.IRModule({kernel.function: builder.get()})


def _thread(
    kernel: FusedAttention, blocking: Blocking, arrays: Sequence[Memory], first: Expr, end: Expr
) -> None:
    """Emit one thread's panels, which are counted through all the heads."""
    method: Any = along_features if blocking.along == FEATURES else along_queries
    scratch, copies = method.Scratch.allocate(kernel, blocking), _copies(kernel, blocking)
    panels, width, step = blocking.panels, blocking.width, blocking.step

    def emit(head: Head, first_step: Expr, steps: int) -> None:
        method.Panel(head, scratch, first_step * step, steps).emit()

    with loop(first // panels, (end + panels - 1) // panels) as number:
        head = _head(kernel, blocking, arrays, copies, let(number))
        own = 0, panels
        if any(share % panels for share in blocking.shares):
            before = number * panels
            own = let(tirx.max(first - before, index(0))), let(smaller(end - before, panels))
        with loop(*own) as panel:
            wide = partial(emit, head, panel * width, width)
            narrow = partial(emit, head, panel * (width - 1) + blocking.wide_panels, width - 1)
            branch(blocking.wide_panels == panels or panel < blocking.wide_panels, wide, narrow)


def _copies(kernel: FusedAttention, blocking: Blocking) -> list[Memory | None]:
    """Allocate room for one head of k and one of v, for each that isn't read in place."""
    size = blocking.attention.kv_length * blocking.pitch
    return [
        Memory.scratch(size, FLOAT, blocking.lanes)
        if blocking.copy_kv or (blocking.along == FEATURES and stride_of(layout.axes[3]) != 1)
        else None
        for layout in (kernel.k, kernel.v)
    ]


def _head(
    kernel: FusedAttention,
    blocking: Blocking,
    arrays: Sequence[Memory],
    copies: Sequence[Memory | None],
    number: Expr,
) -> Head:
    """Emit what is done once for a head of k and v."""
    q, k, v, *others, y = arrays
    keys, queries = blocking.attention.kv_length, Rows.of(q, kernel.q)
    matrices, may_skip = [], True
    if kernel.scores_are_causal:
        may_skip = is_tame(queries, number * blocking.rows, blocking.rows)
    for memory, layout, copy in zip((k, v), (kernel.k, kernel.v), copies, strict=True):
        rows = Rows.of(memory, layout)
        if copy:
            copy_rows(rows, number * keys, keys, copy, blocking.pitch)
            matrices.append(Matrix(copy, 0, blocking.pitch, 1))
        else:
            matrices.append(Matrix.in_place(memory, layout, number))
        if kernel.scores_are_causal:
            may_skip = let(tirx.And(may_skip, is_tame(rows, number * keys, keys)))
    layouts = (each.layout for each in kernel.scores.operands)
    operands = [Rows(*pair) for pair in zip(others, layouts, strict=True)]
    results = Rows.of(y, kernel.y)
    return Head(
        kernel, blocking, number, queries, matrices[0], matrices[1], operands, results, may_skip
    )
