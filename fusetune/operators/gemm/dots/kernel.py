"""The loop nest around the register tile: threads, blocks of A's rows, blocks of B, rows of tiles.

A block of rows stays in L2 while every block of B passes over it. Each tile's rows are converted
as the first block of B reaches them, so they are multiplied while they are still in L1.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import tvm

from fusetune.arrays import Argument
from fusetune.operators.gemm.cpu.kernel import (
    Span,
    at_its_height,
    first_copied_row,
    first_row,
    thread_shares,
)
from fusetune.operators.gemm.cpu.packing import Block, transpose_a
from fusetune.operators.gemm.cpu.tile import Operands, Rows
from fusetune.operators.gemm.dots.converting import ConvertedA
from fusetune.operators.gemm.dots.packing import pack_block
from fusetune.operators.gemm.dots.tile import RowOfTiles
from fusetune.operators.gemm.dots.tiling import DotTiling, held
from fusetune.spaces.codegen.dots import declare
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_thread,
    function,
    let,
    loop,
    smaller,
)


def gemm_module(tiling: DotTiling) -> Any:
    """Build the IRModule of `gemm(a, b, *operands, c)`.

    If `gemm` takes B packed, a standalone module also has `pack_b(b, packed_b)`.
    """
    functions = {"gemm": _gemm_function(tiling)}
    if tiling.packed_b and not tiling.in_model:  # a model's weights are packed as it is built
        functions["pack_b"] = _pack_function(tiling, tiling.packed_b)
    return tvm.IRModule(functions)


def _gemm_function(tiling: DotTiling) -> Any:
    gemm = tiling.gemm
    arguments = list(tiling.in_model.arguments if tiling.in_model else gemm.arguments)
    arguments[1] = tiling.packed_b or arguments[1]
    with function("gemm") as builder:
        a, b, *others, c = Memory.parameters(arguments, gemm.epilogue_dtype, tiling.lanes)
        declare(tiling.dot)
        smoothing = others.pop(0) if tiling.matmul.smooths else None
        a, b = replace(a, sum_dtype=gemm.sum_dtype), replace(b, sum_dtype=tiling.dot.sum_dtype)
        with each_thread(tiling.threads) as thread:
            _thread(tiling, Operands(a, b, others, c), smoothing, thread)
    return builder.get()


def _pack_function(tiling: DotTiling, layout: Argument) -> Any:
    gemm = tiling.gemm
    with function("pack_b") as builder:
        b, packed = Memory.parameters([gemm.inputs[1], layout], tiling.dot.sum_dtype, tiling.lanes)
        declare(tiling.dot)
        with loop(0, gemm.batch) as batch:
            pack_block(tiling, Block(tiling, batch, 0, 0, tiling.panels), b, packed)
    return builder.get()


@contextmanager
def _blocks(span: Span, size: int) -> Iterator[tuple[Expr, Span]]:
    """Emit a loop over a span's blocks of at most `size`, and yield each one's number and span."""
    start, stop = span
    with loop(0, (stop - start + size - 1) // size) as number:
        first = let(start + number * size)
        yield number, (first, let(smaller(first + size, stop)))


def _thread(tiling: DotTiling, arrays: Operands, smoothing: Memory | None, thread: Expr) -> None:
    """Emit one thread's share of the GEMM."""
    gemm, lanes, layout = tiling.gemm, tiling.lanes, tiling.matmul.a
    batches, row_tiles, panels = thread_shares(tiling, thread)
    a, a_stride, tile_arrays = arrays.a, layout.row_stride, arrays
    if gemm.a_transposed:
        height, a_stride = tiling.block_tiles * tiling.rows + 2 * lanes, tiling.transposed_a_stride
        a = Memory.scratch(height * a_stride, gemm.sum_dtype, lanes)
    if copy := ConvertedA.allocate(tiling, smoothing) if tiling.copy_a else None:
        tile_arrays = replace(tile_arrays, a=copy.values)
    if not tiling.packed_b:
        size = tiling.block_panels * tiling.panel_size
        tile_arrays = replace(tile_arrays, b=Memory.scratch(size, held(tiling.dot.b_dtype), lanes))

    with loop(*batches) as batch, _blocks(row_tiles, tiling.block_tiles) as (_, (start, stop)):
        top = let(first_row(tiling, start))
        if gemm.a_transposed:
            origin = first_copied_row(tiling, start)
            transpose_a(tiling, arrays.a, a, batch, origin, let(first_row(tiling, stop)))
        a_top = let(
            (top - origin) * a_stride if gemm.a_transposed else layout.row_start(batch, top)
        )

        def row_of_tiles(block: Block, turn: Expr, first: Expr, height: int) -> None:
            first = let(first)
            place = let(first - top)
            rows = Rows(first, height, let(a_top + place * a_stride), a_stride)
            if copy:
                fill = partial(copy.fill, place, height, a, rows.a_start, a_stride)
                branch(number < 1, fill)
                stride = tiling.copied_a_stride
                rows = replace(rows, a_start=let(place * stride), a_stride=stride)
            scales = copy.scales if copy else None
            block.each_panel(RowOfTiles(tiling, block, tile_arrays, rows, scales, place, turn).tile)

        with _blocks(panels, tiling.block_panels) as (number, span):
            block = Block(tiling, batch, 0, *span)
            if not tiling.packed_b:
                pack_block(tiling, block, arrays.b, tile_arrays.b)
            with loop(start, stop) as row_tile:
                at_its_height(tiling, row_tile, partial(row_of_tiles, block, row_tile - start))
