"""Copy a block of B into panels, with each column's values for one word of K side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_

from tvm import tirx

from fusetune.arrays import ITEM_BYTES
from fusetune.operators.gemm.cpu.packing import Block, load_transposed
from fusetune.operators.gemm.dots.tiling import DotTiling
from fusetune.spaces.codegen.dots import add_dot, bfloat16_bits, load_b
from fusetune.spaces.codegen.registers import zeroed
from fusetune.spaces.codegen.vector import Expr, Memory, each_run, let, loop, splat

_ROWS_AT_ONCE = 16  # so that B is read in long runs, and each panel is written in long runs


def pack_block(tiling: DotTiling, block: Block, b: Memory, packed: Memory) -> None:
    """Emit the copy of one block of B into `packed`."""

    def rows(k: Expr, count: int, panel: Expr, width: int) -> None:
        def word(offset: Expr, steps: int) -> None:
            for column in range(0, width, tiling.lanes):
                starts = [
                    block.b_offset(k + offset + step, panel * tiling.columns + column)
                    for step in range(steps)
                ]
                store([b.load(at, width - column) for at in starts], panel, k + offset, column)

        each_run(count, tiling.dot.steps, word)

    def square(panel: Expr, column: Expr, valid: int, k: Expr, count: int) -> None:
        source = block.b_offset(k, panel * tiling.columns + column)
        vectors = load_transposed(b, source, tiling.matmul.b.row_stride, valid, count)
        for step in range(0, count, tiling.dot.steps):
            store(vectors[step : step + tiling.dot.steps], panel, k + step, column)

    def transposed_panel(panel: Expr, width: int) -> None:
        def strip(column: Expr, valid: int) -> None:
            each_run(tiling.gemm.k, tiling.lanes, partial(square, panel, column, valid))

        each_run(width, tiling.lanes, strip)

    def store(vectors: Sequence[Expr], panel: Expr, k: Expr, column: Expr) -> None:
        start = block.packed_offset(panel) + tiling.header_size
        at = start + k * tiling.columns + column * tiling.dot.steps
        _store_as_held(packed, at, _interleaved(tiling, vectors), tiling.dot.steps)

    if tiling.gemm.b_transposed:
        block.each_panel(transposed_panel)
    else:
        each_run(
            tiling.gemm.k, _ROWS_AT_ONCE, lambda k, count: block.each_panel(partial(rows, k, count))
        )
    if tiling.header_size:
        block.each_panel(partial(_sum_columns, tiling, block, packed))


def column_sums(packed: Memory, panel_start: Expr, column: int) -> Expr:
    """Load a vector of column sums from a panel's header."""
    as_bytes = replace(packed, sum_dtype="int8", lanes=4 * packed.lanes)
    return tirx.reinterpret(f"int32x{packed.lanes}", as_bytes.load(panel_start + 4 * column))


def _interleaved(tiling: DotTiling, vectors: Sequence[Expr]) -> Expr:
    """Join the vectors of one word's steps into one unsigned number for each lane."""
    dot, lanes = tiling.dot, tiling.lanes
    bits = 8 * ITEM_BYTES[dot.b_dtype]
    word = f"uint{bits * dot.steps}"

    def placed(step: int, vector: Expr) -> Expr:
        if tiling.gemm.dtype == "bfloat16":
            vector = tirx.reinterpret(f"uint32x{lanes}", vector) >> splat(16, "uint32", lanes)
        elif dot.b_dtype == "bfloat16":
            vector = bfloat16_bits(dot, vector, lanes)
        own = vector.astype(f"uint{bits}x{lanes}").astype(f"{word}x{lanes}")
        return own << splat(step * bits, word, lanes)

    return reduce(or_, (placed(step, vector) for step, vector in enumerate(vectors)))


def _store_as_held(packed: Memory, at: Expr, value: Expr, per_lane: int) -> None:
    """Store a vector's bits, each lane of which fills `per_lane` elements."""
    count = per_lane * packed.lanes
    replace(packed, lanes=count).store(at, tirx.reinterpret(f"{packed.dtype}x{count}", value))


def _sum_columns(tiling: DotTiling, block: Block, packed: Memory, panel: Expr, width: int) -> None:
    """Emit a panel's header, as its product with a row of ones."""
    dot, lanes, start = tiling.dot, tiling.lanes, let(block.packed_offset(panel))
    ones = splat(sum(1 << 32 // dot.steps * step for step in range(dot.steps)), "int32", lanes)
    columns = range(0, width, lanes)
    sums = zeroed(len(columns), "int32", lanes)
    with loop(0, tiling.words) as word:
        for column in columns:
            at = start + tiling.header_size + word * tiling.word_size + column * dot.steps
            sums.store(
                column, add_dot(dot, sums.load(column), ones, load_b(dot, packed, at), lanes)
            )
    for column in columns:
        _store_as_held(packed, start + 4 * column, sums.load(column), 4)
