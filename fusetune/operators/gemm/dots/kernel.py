"""The loop nest around the register tile: threads, blocks of A's rows, blocks of B, rows of tiles.

A block of rows stays in L2 while every block of B passes over it. Each tile's rows are converted
as the first block of B reaches them, so they are multiplied while they are still in L1.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from fusetune.arrays import Argument
from fusetune.operators.gemm.cpu.frame import Share, Turns, each_share, program_of
from fusetune.operators.gemm.cpu.packing import Block, first_copied_row, transpose_a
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
    each_block,
    function,
    let,
    loop,
)
from fusetune.spaces.family import Program


def program(tiling: DotTiling) -> Program:
    return program_of(tiling, _gemm_function, _pack_function)


def _gemm_function(tiling: DotTiling) -> Any:
    gemm = tiling.gemm
    with function("gemm") as builder:
        a, b, *others, c = Memory.parameters(tiling.arguments, gemm.epilogue_dtype, tiling.lanes)
        declare(tiling.dot)
        smoothing = others.pop(0) if tiling.matmul.smooths else None
        a, b = replace(a, sum_dtype=gemm.sum_dtype), replace(b, sum_dtype=tiling.dot.sum_dtype)
        each_share(tiling, partial(_thread, tiling, Operands(a, b, others, c), smoothing))
    return builder.get()


def _pack_function(tiling: DotTiling, layout: Argument) -> Any:
    gemm = tiling.gemm
    with function("pack_b") as builder:
        b, packed = Memory.parameters([gemm.inputs[1], layout], tiling.dot.sum_dtype, tiling.lanes)
        declare(tiling.dot)
        with loop(0, gemm.batch) as batch:
            pack_block(tiling, Block(tiling, batch, 0, 0, tiling.panels), b, packed)
    return builder.get()


def _thread(tiling: DotTiling, arrays: Operands, smoothing: Memory | None, share: Share) -> None:
    """Emit one thread's share of the GEMM."""
    gemm, lanes, layout = tiling.gemm, tiling.lanes, tiling.matmul.a
    a, a_stride, tile_arrays = arrays.a, layout.row_stride, arrays
    if gemm.a_transposed:
        height, a_stride = tiling.block_tiles * tiling.rows + 2 * lanes, tiling.transposed_a_stride
        a = Memory.scratch(height * a_stride, gemm.sum_dtype, lanes)
    if copy := ConvertedA.allocate(tiling, smoothing) if tiling.copy_a else None:
        tile_arrays = replace(tile_arrays, a=copy.values)
    if not tiling.packed_b:
        size = tiling.block_panels * tiling.panel_size
        tile_arrays = replace(tile_arrays, b=Memory.scratch(size, held(tiling.dot.b_dtype), lanes))

    turns = Turns.of(share.block_tiles(tiling.block_tiles))
    with (
        loop(*share.batches) as batch,
        each_block(share.row_tiles, turns.count) as (_, (start, stop)),
    ):
        top = let(share.first_row(start))
        if gemm.a_transposed:
            origin = first_copied_row(share, start)
            transpose_a(tiling, arrays.a, a, batch, origin, let(share.first_row(stop)))
        a_top = let(
            (top - origin) * a_stride if gemm.a_transposed else layout.row_start(batch, top)
        )

        def row_of_tiles(block: Block, turn: Expr, first: Expr, height: Expr) -> None:
            first = let(first)
            place = let(first - top)
            rows = Rows(first, height, let(a_top + place * a_stride), a_stride)
            if copy:
                fill = partial(copy.fill, place, height, a, rows.a_start, a_stride)
                branch(number < 1, fill)
                stride = tiling.copied_a_stride
                rows = replace(rows, a_start=let(place * stride), a_stride=stride)
            scales = copy.scales if copy else None
            tiles = RowOfTiles(tiling, block, tile_arrays, rows, scales, place, turn, turns)
            block.each_panel(tiles.tile)

        with each_block(share.panels, tiling.block_panels) as (number, span):
            block = Block(tiling, batch, 0, *span)
            if not tiling.packed_b:
                pack_block(tiling, block, arrays.b, tile_arrays.b)
            with loop(start, stop) as row_tile:
                share.at_its_height(row_tile, partial(row_of_tiles, block, row_tile - start))
