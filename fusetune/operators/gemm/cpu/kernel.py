"""The loop nest around the register tile: threads, blocks of B, rows of tiles.

A block of B stays in L2 while every row of tiles passes over it, and one tile's rows of A stay in
L1 while they pass over its panels. Only B is packed: A is read in place, or with `copy_a` is
copied one tile's rows at a time. If A is stored transposed, each thread first copies all its rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from fusetune.arrays import Argument, ceil_div
from fusetune.operators.gemm.cpu.packing import Block, pack_block, transpose_a
from fusetune.operators.gemm.cpu.tile import Lookahead, Operands, Rows, dot_tile, outer_tile
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES, Tiling
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    each_thread,
    function,
    index,
    let,
    loop,
    share,
    smaller,
)

Span = tuple[Expr, Expr]


def gemm_module(tiling: Tiling) -> Any:
    """Build the IRModule of `gemm(a, b, *operands, c)`.

    If `gemm` takes B packed, a standalone module also has `pack_b(b, packed_b)`.
    """
    functions = {"gemm": gemm_function(tiling, "gemm")}
    if tiling.packed_b and not tiling.in_model:  # a model's weights are packed as it is built
        functions["pack_b"] = _pack_function(tiling, tiling.packed_b)
    return tvm.IRModule(functions)


def gemm_function(tiling: Tiling, name: str) -> Any:
    gemm = tiling.gemm
    a, b, *others = tiling.in_model.arguments if tiling.in_model else gemm.arguments
    with function(name) as builder:
        memory = Memory.parameters([a, tiling.packed_b or b, *others], gemm.sum_dtype, tiling.lanes)
        arrays = Operands(memory[0], memory[1], memory[2:-1], memory[-1])
        with each_thread(tiling.threads) as thread:
            _thread(tiling, arrays, thread)
    return builder.get()


def _pack_function(tiling: Tiling, layout: Argument) -> Any:
    gemm = tiling.gemm
    with function("pack_b") as builder:
        b, packed = Memory.parameters([gemm.inputs[1], layout], gemm.sum_dtype, tiling.lanes)
        with loop(0, gemm.batch) as batch, loop(0, tiling.k_blocks) as k_block:
            pack_block(Block(tiling, batch, k_block, 0, tiling.panels), b, packed)
    return builder.get()


def thread_shares(tiling: Tiling, thread: Expr) -> tuple[Span, Span, Span]:
    """Return the entries of the batch, the rows of tiles and the panels that a thread takes."""
    batch_parts, row_parts, column_parts = tiling.split
    return (
        share(tiling.gemm.batch, batch_parts, thread // (row_parts * column_parts)),
        share(tiling.row_tiles, row_parts, thread // column_parts % row_parts),
        share(tiling.panels, column_parts, thread % column_parts),
    )


def _thread(tiling: Tiling, arrays: Operands, thread: Expr) -> None:
    """Emit one thread's share of the GEMM."""
    gemm, lanes = tiling.gemm, tiling.lanes
    batches, row_tiles, (first_panel, end_panel) = thread_shares(tiling, thread)
    n_blocks = (end_panel - first_panel + tiling.block_panels - 1) // tiling.block_panels

    packs = tiling.method == "packed" and not tiling.packed_b
    tile_arrays = arrays
    if packs:
        size = tiling.block_panels * tiling.panel_size
        tile_arrays = replace(tile_arrays, b=Memory.scratch(size, gemm.sum_dtype, lanes))
    if tiling.copy_a:
        size = tiling.rows * tiling.copied_a_stride
        tile_arrays = replace(tile_arrays, a=Memory.scratch(size, gemm.sum_dtype, lanes))

    if gemm.a_transposed:
        height = min(gemm.m, ceil_div(tiling.row_tiles, tiling.split[1]) * tiling.rows) + 2 * lanes
        size = height * tiling.transposed_a_stride
        tile_arrays = replace(tile_arrays, a=Memory.scratch(size, gemm.sum_dtype, lanes))

    start, stop = row_tiles
    with loop(*batches) as batch:
        if gemm.a_transposed:
            span = first_copied_row(tiling, start), let(first_row(tiling, stop))
            transpose_a(tiling, arrays.a, tile_arrays.a, batch, *span)
        with loop(0, n_blocks) as n_block:
            first = let(first_panel + n_block * tiling.block_panels)
            end = let(smaller(first + tiling.block_panels, end_panel))
            with loop(0, tiling.k_blocks) as k_block:
                block = Block(tiling, batch, k_block, first, end)
                if tiling.packs_in_tile:
                    packing = replace(tile_arrays, unpacked_b=arrays.b)
                    _rows_of_tiles(block, arrays, packing, start, (start, smaller(start + 1, stop)))
                elif packs:
                    pack_block(block, arrays.b, tile_arrays.b)
                span = start + tiling.packs_in_tile, stop
                _rows_of_tiles(block, arrays, tile_arrays, start, span)


def first_row(tiling: Tiling, row_tile: Expr) -> Expr:
    return row_tile * (tiling.rows - 1) + smaller(row_tile, tiling.tall_tiles)


def first_copied_row(tiling: Tiling, first_row_tile: Expr) -> Expr:
    """Return the row that a thread's copy of a transposed A starts with."""
    return let(first_row(tiling, first_row_tile) // tiling.lanes * tiling.lanes)


def _rows_of_tiles(
    block: Block, arrays: Operands, tile_arrays: Operands, first_row_tile: Expr, span: Span
) -> None:
    """Emit the loop over the rows of tiles in `span`, for one block of B."""
    tiling = block.tiling
    top = first_copied_row(tiling, first_row_tile) if tiling.gemm.a_transposed else 0
    with loop(*span) as row_tile:
        ahead = _lookahead(block, arrays.b, row_tile - first_row_tile)
        emit = partial(_row_of_tiles, block, arrays.a, tile_arrays, ahead, top)
        at_its_height(tiling, row_tile, emit)


def at_its_height(tiling: Tiling, row_tile: Expr, emit: Callable[[Expr, int], None]) -> None:
    """Call `emit(first row, height)` for a row of tiles, under a branch if heights differ."""
    tall = partial(emit, row_tile * tiling.rows, tiling.rows)
    short = partial(emit, row_tile * (tiling.rows - 1) + tiling.tall_tiles, tiling.rows - 1)
    all_tall = tiling.tall_tiles == tiling.row_tiles
    branch(all_tall or row_tile < tiling.tall_tiles, tall, short)


def _row_of_tiles(
    block: Block,
    a: Memory,
    arrays: Operands,
    ahead: Lookahead | None,
    top: Expr,
    first: Expr,
    height: int,
) -> None:
    """Emit the tiles of `height` rows from row `first`, one for each panel of the block.

    `top` is the first row in the thread's copy of a transposed A.
    """
    tiling, layout = block.tiling, block.tiling.matmul.a
    first = let(first)
    if tiling.gemm.a_transposed:
        start, stride = (first - top) * tiling.transposed_a_stride, tiling.transposed_a_stride
    else:
        start, stride = layout.row_start(block.batch, first), layout.row_stride
    rows = Rows(first, height, let(start + block.first_k), stride)
    if tiling.copy_a:
        rows = _copy_rows(block, rows, a, arrays.a)
    tile = dot_tile if tiling.method == "dot" else outer_tile
    block.each_panel(partial(tile, block, arrays, rows, ahead))


def _copy_rows(block: Block, rows: Rows, a: Memory, copy: Memory) -> Rows:
    """Emit a copy of a tile's rows of A, which widens them once and avoids cache conflicts."""
    lanes, stride, depth = block.tiling.lanes, block.tiling.copied_a_stride, let(block.depth)
    with loop(0, rows.count) as row:
        source = let(rows.a_start + row * rows.a_stride)
        with loop(0, depth // lanes) as vector:
            copy.store(row * stride + vector * lanes, a.load(source + vector * lanes))
        with loop(depth // lanes * lanes, depth) as k:
            copy.store_scalar(row * stride + k, a.scalar(source + k))
    return replace(rows, a_start=0, a_stride=stride)


def _lookahead(block: Block, b: Memory, turn: Expr) -> Lookahead | None:
    """Return a function that emits prefetches of the next block of B, or None if they are off.

    Each row of tiles fetches a share of that block while it multiplies the current one.
    """
    tiling, gemm = block.tiling, block.tiling.gemm
    if not tiling.prefetch:
        return None
    turns, b_stride = ceil_div(tiling.row_tiles, tiling.split[1]), tiling.matmul.b.row_stride
    following, shift = replace(block, k_block=0), tiling.block_panels
    if tiling.k_blocks > 1:
        last = block.k_block >= tiling.k_blocks - 1
        following = replace(block, k_block=let(tirx.Select(last, index(0), block.k_block + 1)))
        shift = let(tirx.Select(last, index(shift), index(0)))
    first_step = let(turn * tiling.depth // turns)

    def prefetch(panel: Expr, k: Expr, steps: int) -> None:
        step, part = first_step + tirx.truncdiv(index(k), index(turns)), ceil_div(steps, turns)
        line = CACHE_LINE_BYTES // (4 if tiling.packed_b else tiling.item_bytes)
        if tiling.packed_b:
            start = following.packed_offset(panel + shift) + step * tiling.columns
            offsets = list(range(0, ceil_div(steps * tiling.columns, turns), line))
        else:
            start = following.b_offset(step, (panel + shift) * tiling.columns)
            if gemm.b_transposed or gemm.n == 1:
                runs, stride, length = tiling.columns, b_stride, part
            else:
                runs, stride, length = part, b_stride * tiling.k_stride, tiling.columns
            offsets = [run * stride + at for run in range(runs) for at in range(0, length, line)]
        start = let(start)
        for offset in offsets:
            b.prefetch(start + offset, locality=2)

    return prefetch
