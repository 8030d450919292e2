"""The loop nest around the register tile: threads, blocks of B, rows of tiles.

A block of B stays in L2 while every row of tiles passes over it, and one tile's rows of A stay in
L1 while they pass over its panels. Only B is packed: A is read in place, or with `copy_a` is
copied one tile's rows at a time. If A is stored transposed, each thread first copies all its rows.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from fusetune.arrays import Argument
from fusetune.operators.gemm.cpu.frame import (
    Share,
    Span,
    Turns,
    divided_up,
    each_share,
    program_of,
    repeat,
)
from fusetune.operators.gemm.cpu.packing import Block, first_copied_row, pack_block, transpose_a
from fusetune.operators.gemm.cpu.tile import Lookahead, Operands, Rows, tile
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES, Tiling
from fusetune.sizes import most
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    each_block,
    function,
    index,
    larger,
    let,
    loop,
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

    def rows_of_tiles(block: Block, used: Operands, top: Expr, span: Span) -> None:
        with loop(*span) as row_tile:
            ahead = _lookahead(block, arrays.b, row_tile - start, turns)
            share.at_its_height(row_tile, partial(_row_of_tiles, block, arrays.a, used, ahead, top))

    with loop(*share.batches) as batch:
        top = first_copied_row(share, start) if gemm.a_transposed else 0
        if gemm.a_transposed:
            transpose_a(tiling, arrays.a, tile_arrays.a, batch, top, let(share.first_row(stop)))
        with (
            each_block(share.panels, tiling.block_panels) as (_, panels),
            loop(0, larger(tiling.k_blocks, 1)) as k_block,  # an empty sum is still written
        ):
            block = Block(tiling, batch, k_block, *panels)
            if tiling.packs_in_tile:
                packing = replace(tile_arrays, unpacked_b=arrays.b)
                rows_of_tiles(block, packing, top, (start, smaller(start + 1, stop)))
            elif packs:
                pack_block(block, arrays.b, tile_arrays.b)
            rows_of_tiles(block, tile_arrays, top, (start + tiling.packs_in_tile, stop))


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


def _lookahead(block: Block, b: Memory, turn: Expr, turns: Turns) -> Lookahead | None:
    """Return a function that emits prefetches of the next block of B, or None if they are off.

    Each row of tiles fetches a share of that block while it multiplies the current one.
    """
    tiling, gemm = block.tiling, block.tiling.gemm
    if not tiling.prefetch:
        return None
    b_stride = tiling.matmul.b.row_stride
    following, shift = replace(block, k_block=0), tiling.block_panels
    if most(tiling.k_blocks) > 1:
        last = block.k_block >= tiling.k_blocks - 1
        following = replace(block, k_block=let(tirx.Select(last, index(0), block.k_block + 1)))
        shift = let(tirx.Select(last, index(shift), index(0)))
    first_step = let(turns.part(turn * tiling.depth))
    line = CACHE_LINE_BYTES // (4 if tiling.packed_b else tiling.item_bytes)

    def prefetch(panel: Expr, k: Expr, steps: int) -> None:
        step = first_step + turns.part(k)
        if tiling.packed_b:
            start = following.packed_offset(panel + shift) + step * tiling.columns
            count = turns.whole_part(divided_up(steps * tiling.columns, line))
            stride, offsets = line, [0]
        else:
            start = following.b_offset(step, (panel + shift) * tiling.columns)
            if gemm.b_transposed or gemm.n == 1:
                count, stride = turns.whole_part(divided_up(steps, line)), line
                offsets = [column * b_stride for column in range(tiling.columns)]
            else:
                count, stride = turns.whole_part(steps), b_stride * tiling.k_stride
                offsets = [*range(0, tiling.columns, line)]
        start = let(start)

        def fetch(number: Expr) -> None:
            for offset in offsets:
                b.prefetch(start + (number * stride + offset), locality=2)

        repeat(count, fetch)

    return prefetch
