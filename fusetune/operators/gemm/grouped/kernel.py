"""The loop nest around the register tile: threads, blocks of rows, blocks of B, rows of tiles.

The blocks of B are packed in the order that a single row of tiles reads them, so that B is one
stream from memory. A shallow block keeps the scales, which aren't packed, to a few streams more.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from fusetune.arrays import Argument
from fusetune.operators.gemm.cpu.frame import Share, each_share, program_of
from fusetune.operators.gemm.cpu.tile import Operands
from fusetune.operators.gemm.grouped.activations import prepare
from fusetune.operators.gemm.grouped.blocking import Blocking
from fusetune.operators.gemm.grouped.tile import Rows, dequantised_tile, float_tile, integer_tile
from fusetune.operators.gemm.grouped.weights import (
    Block,
    Weights,
    dequantise,
    pack,
    refuse_wide_weights,
)
from fusetune.sizes import is_varying
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_block,
    function,
    let,
    loop,
    smaller,
    splat,
    switch,
)
from fusetune.spaces.family import Program
from fusetune.workloads.graph.formula import Term


def program(blocking: Blocking) -> Program:
    return program_of(blocking, _gemm_function, _pack_function)


def _pack_function(blocking: Blocking, layout: Argument) -> Any:
    with function("pack_b") as builder:
        arguments = [blocking.gemm.inputs[1], layout]
        b, packed = Memory.parameters(arguments, "int32", blocking.lanes)
        if blocking.bits == 4:
            refuse_wide_weights(b, arguments[0].size)
        pack(blocking, b, packed)
    return builder.get()


def _gemm_function(blocking: Blocking) -> Any:
    gemm, lanes = blocking.gemm, blocking.lanes
    with function("gemm") as builder:
        a, b, *others, c = Memory.parameters(blocking.arguments, "float32", lanes)
        words = b = replace(b, sum_dtype="int32")
        if not gemm.b_constant:  # as when a model reads a slice of its weights
            words = Memory.scratch(blocking.packed.size, "int32", lanes)
            pack(blocking, b, words)
        sides = len(gemm.group_inputs)
        arrays, weights = Operands(a, b, others[sides:], c), Weights(words, *others[:sides])
        each_share(blocking, partial(_thread, blocking, arrays, weights))
    return builder.get()


def _thread(blocking: Blocking, arrays: Operands, weights: Weights, share: Share) -> None:
    """Emit one thread's share of the GEMM. Every tile but the last has the same height."""
    m, lanes, height = blocking.gemm.m, blocking.lanes, share.height
    block_columns = blocking.block_panels * blocking.columns
    floats = None
    if blocking.dequantises:
        floats = Memory.scratch(blocking.depth * block_columns, "float32", lanes)
    # With a single block of K, a row of tiles is finished at once, and the next takes its place.
    kept_tiles, stride = blocking.block_tiles if blocking.k_blocks > 1 else 1, block_columns + lanes
    totals = Memory.scratch(kept_tiles * blocking.rows * stride, "float32", lanes)

    block_tiles = share.block_tiles(blocking.block_tiles)
    with each_block(share.row_tiles, block_tiles) as (_, (first_tile, end_tile)):
        a = prepare(
            blocking, arrays.a, let(first_tile * height), let(smaller(end_tile * height, m))
        )
        with (
            each_block(share.panels, blocking.block_panels) as (_, span),
            loop(0, blocking.k_blocks) as k,
        ):
            block = Block(blocking, weights, k, *span)
            if floats:
                block.each_panel(partial(dequantise, block, floats))
            with loop(first_tile, end_tile) as tile:
                start = let((tile - first_tile) * height * stride) if kept_tiles > 1 else 0
                rows = Rows(block, a, let(tile * height), height, totals, start, stride)
                multiply = partial(_multiply, rows, floats)
                branch(k < 1, partial(_clear, rows))
                if is_varying(m):
                    count = let(smaller(height, m - rows.first))
                    switch(count, range(1, blocking.rows + 1), multiply)
                else:
                    tall, short = partial(multiply, height), partial(multiply, m % height)
                    branch(not m % height or tile < m // height, tall, short)
                branch(k >= blocking.k_blocks - 1, partial(_finish, rows, arrays))


def _multiply(rows: Rows, floats: Memory | None, height: int) -> None:
    rows = replace(rows, count=height)
    if floats:
        rows.block.each_panel(partial(dequantised_tile, rows, floats))
    else:
        rows.block.each_panel(partial(integer_tile if rows.a.rounding else float_tile, rows))


def _clear(rows: Rows) -> None:
    lanes = rows.totals.lanes
    with loop(0, rows.count * rows.totals_stride // lanes) as vector:
        rows.totals.store(rows.totals_start + vector * lanes, splat(0, "float32", lanes))


def _finish(rows: Rows, arrays: Operands) -> None:
    """Emit the epilogue of a row of tiles, and the store to C."""
    block, blocking = rows.block, rows.block.blocking
    gemm, lanes, epilogue = blocking.gemm, blocking.lanes, blocking.matmul.epilogue
    first = let(block.first_panel * blocking.columns)
    end = let(smaller(block.end_panel * blocking.columns, gemm.n))
    with loop(rows.first, smaller(rows.first + rows.count, gemm.m)) as row:
        line = Row(epilogue, arrays.others, row, "float32", lanes)
        source = let(rows.total_at(row - rows.first, 0))
        target = let(blocking.matmul.c.row_start(0, row))

        def write(column: Expr, valid: int) -> None:
            known = {epilogue.terms.index(Term("product")): rows.totals.load(source + column)}
            value = line.compute(len(epilogue.terms) - 1, known, column, valid)
            arrays.c.store(target + column, value, valid)

        if gemm.n >= lanes:
            with loop(first // lanes, end // lanes) as vector:
                write(let(vector * lanes), lanes)
        if rest := gemm.n % lanes:
            branch(end >= gemm.n, partial(write, gemm.n - rest, rest))
