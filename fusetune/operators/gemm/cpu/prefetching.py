"""Fetch B from memory before the tiles reach it."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from fusetune.arrays import ITEM_BYTES, ceil_div
from fusetune.operators.gemm.cpu.frame import Share, Turns
from fusetune.operators.gemm.cpu.packing import Block
from fusetune.operators.gemm.cpu.tile import Lookahead
from fusetune.operators.gemm.cpu.tiling import CACHE_LINE_BYTES, Tiling
from fusetune.sizes import most
from fusetune.spaces.codegen.vector import Expr, Memory, below, choose, let, opaque

_NEAR_BYTES = 6144  # about what one core has in flight from memory
_MOST_SLICED_TURNS = 4  # with more, the arithmetic hides the reads without slices


def is_sliced(tiling: Tiling, turns: Turns) -> Expr:
    """Return whether a few rows of tiles take a streamed panel one slice at a time.

    They then all read it from L1, and don't compete with the prefetches for the way in from L2.
    """
    if not tiling.slice_depth:
        return False
    several, few = below(1, turns.count), below(turns.count, _MOST_SLICED_TURNS + 1)
    return several and few if isinstance(few, bool) else tirx.all(several, few)


def lookahead(block: Block, b: Memory, share: Share, turn: Expr, turns: Turns) -> Lookahead | None:
    """Return a function that emits prefetches of the next block of B, or None if they are off.

    Each row of tiles fetches a share of that block while it multiplies the current one. If B is
    streamed, a slice is followed by the next, and a lone row of tiles looks just ahead.
    """
    tiling, gemm = block.tiling, block.tiling.gemm
    if not tiling.prefetch:
        return None
    following, shift = replace(block, k_block=0, steps=None), tiling.block_panels
    if tiling.streams_b and tiling.threads > 1:  # what follows the last block is another thread's
        shift = let(choose(below(block.end_panel, share.panels[1]), shift, 0))
    if most(tiling.k_blocks) > 1:
        last = block.k_block >= tiling.k_blocks - 1
        following = replace(following, k_block=let(choose(last, 0, block.k_block + 1)))
        shift = let(choose(last, shift, 0))
    first_step = let(turns.part(turn * (block.depth if block.steps else tiling.depth)))
    item_bytes = ITEM_BYTES[tiling.packed_dtype] if tiling.packed_b else tiling.item_bytes
    line = CACHE_LINE_BYTES // item_bytes
    b_stride, locality = tiling.matmul.b.row_stride, 3 if tiling.streams_b else 2
    if tiling.packed_b:
        distance = following.packed_offset(shift) - block.packed_offset(0)
        if tiling.streams_b:
            to_slice = tiling.slice_depth * tiling.columns
            distance = choose(is_sliced(tiling, turns), to_slice, distance)
            distance = opaque(choose(below(turns.count, 2), _NEAR_BYTES // item_bytes, distance))

    def prefetch(panel: Expr, k: Expr, steps: int) -> None:
        step = first_step + turns.part(k)
        if tiling.packed_b:
            start = block.packed_offset(panel) + distance + step * tiling.columns
            count, stride, offsets = ceil_div(steps * tiling.columns, line), line, [0]
        else:
            start = following.b_offset(step, (panel + shift) * tiling.columns)
            if gemm.b_transposed or gemm.n == 1:
                count, stride = ceil_div(steps, line), line
                offsets = [column * b_stride for column in range(tiling.columns)]
            else:
                count, stride = steps, b_stride * tiling.k_stride
                offsets = [*range(0, tiling.columns, line)]
        start = let(start)

        def fetch(number: int) -> None:
            for offset in offsets:
                b.prefetch(start + (number * stride + offset), locality)

        turns.each_in_part(count, fetch)

    return prefetch
