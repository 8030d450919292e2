"""The loop nest around the register tile: threads, blocks of B, rows of tiles.

A block of B stays in L2 while every row of tiles passes over it, and one tile's rows of A stay in
L1 while they pass over its panels. Only B is packed: A is read in place, or with `copy_a` is
copied one tile's rows at a time. If A is stored transposed, each thread first copies all its rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fusetune.arrays import Argument
from fusetune.operators.gemm.cpu.frame import Share, Span, Turns, each_share, program_of
from fusetune.operators.gemm.cpu.packing import Block, first_copied_row, pack_block, transpose_a
from fusetune.operators.gemm.cpu.prefetching import is_sliced, lookahead
from fusetune.operators.gemm.cpu.tile import Lookahead, Operands, Rows, tile
from fusetune.operators.gemm.cpu.tiling import Tiling
from fusetune.sizes import most
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    choose,
    each_block,
    function,
    larger,
    let,
    loop,
    opaque,
    smaller,
)
from fusetune.spaces.family import Program


def program(tiling: Tiling) -> Program:
    return program_of(tiling, _gemm_function, _pack_function)


def _gemm_function(tiling: Tiling) -> Any:
    with function("gemm") as builder:
        a, b, *others, c = Memory.parameters(tiling.arguments, tiling.gemm.sum_dtype, tiling.lanes)
        each_share(tiling, partial(_thread, tiling, Operands(a, b, others, c)))
    return builder.get()


def _pack_function(tiling: Tiling, layout: Argument) -> Any:
    gemm = tiling.gemm
    with function("pack_b") as builder:
        b, packed = Memory.parameters([gemm.inputs[1], layout], gemm.sum_dtype, tiling.lanes)
        with loop(0, gemm.batch) as batch, loop(0, tiling.k_blocks) as k_block:
            pack_block(Block(tiling, batch, k_block, 0, tiling.panels), b, packed)
    return builder.get()


def _thread(tiling: Tiling, arrays: Operands, share: Share) -> None:
    """Emit one thread's share of the GEMM."""
    gemm, lanes = tiling.gemm, tiling.lanes
    packs = tiling.method == "packed" and not tiling.packed_b
    tile_arrays = arrays
    if packs:
        size = tiling.block_panels * tiling.panel_size
        tile_arrays = replace(tile_arrays, b=Memory.scratch(size, gemm.sum_dtype, lanes))
    if tiling.copy_a:
        size = tiling.rows * tiling.copied_a_stride
        tile_arrays = replace(tile_arrays, a=Memory.scratch(size, gemm.sum_dtype, lanes))

    if gemm.a_transposed:
        height = min(most(gemm.m), tiling.thread_row_tiles * tiling.rows) + 2 * lanes
        size = height * tiling.transposed_a_stride
        tile_arrays = replace(tile_arrays, a=Memory.scratch(size, gemm.sum_dtype, lanes))

    (start, stop), turns = share.row_tiles, Turns.of(share.most_row_tiles)
    sliced = is_sliced(tiling, turns)

    def rows_of_tiles(block: Block, used: Operands, top: Expr, span: Span) -> None:
        with loop(*span) as row_tile:
            ahead = lookahead(block, arrays.b, share, row_tile - start, turns)
            share.at_its_height(row_tile, partial(_row_of_tiles, block, arrays.a, used, ahead, top))

    with loop(*share.batches) as batch:
        top = first_copied_row(share, start) if gemm.a_transposed else 0
        if gemm.a_transposed:
            transpose_a(tiling, arrays.a, tile_arrays.a, batch, top, let(share.first_row(stop)))
        with (
            each_block(share.panels, let(choose(sliced, 1, tiling.block_panels))) as (_, panels),
            loop(0, larger(tiling.k_blocks, 1)) as k_block,  # an empty sum is still written
        ):
            block = Block(tiling, batch, k_block, *panels)
            if tiling.packs_in_tile:
                packing = replace(tile_arrays, unpacked_b=arrays.b)
                rows_of_tiles(block, packing, top, (start, smaller(start + 1, stop)))
            elif packs:
                pack_block(block, arrays.b, tile_arrays.b)
            with _each_slice(block, sliced) as part:
                rows_of_tiles(part, tile_arrays, top, (start + tiling.packs_in_tile, stop))


@contextmanager
def _each_slice(block: Block, sliced: Expr) -> Iterator[Block]:
    """Emit a loop over a block's slices if it is `sliced`, and else yield all of it."""
    if sliced is False:
        yield block
        return
    size = let(choose(sliced, block.tiling.slice_depth, block.tiling.depth))
    with each_block((0, let(block.depth)), size) as (_, steps):
        yield replace(block, steps=(opaque(steps[0]), opaque(steps[1])))


def _row_of_tiles(
    block: Block,
    a: Memory,
    arrays: Operands,
    ahead: Lookahead | None,
    top: Expr,
    first: Expr,
    height: Expr,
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
