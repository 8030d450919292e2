"""Pack B's weights into words, and take them out again: as integers, or as float32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from fusetune.arrays import ceil_div
from fusetune.operators.gemm.cpu.frame import each_panel
from fusetune.operators.gemm.grouped.blocking import WORD_BITS, Blocking
from fusetune.operators.gemm.quantising import WEIGHT_RANGES
from fusetune.spaces.codegen.registers import zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    each_run,
    hold,
    lane_sum,
    let,
    loop,
    smaller,
    splat,
)

_MANTISSA_BITS = 23
_LINE_WORDS = 16  # in a cache line
_PANELS_AHEAD = 2  # for the prefetch of scales


@dataclass(frozen=True)
class Weights:
    """B as the kernel reads it. The scales and any zero points are [groups, n]."""

    words: Memory
    scales: Memory
    zeros: Memory | None = None


@dataclass(frozen=True)
class Block:
    """A block of B: the panels from `first_panel` up to `end_panel`, over one block of K."""

    blocking: Blocking
    weights: Weights
    k_block: Expr
    first_panel: Expr
    end_panel: Expr

    @property
    def first_k(self) -> Expr:
        return self.k_block * self.blocking.depth

    @property
    def depth(self) -> Expr:
        """The number of steps of K in this block, which is fewer if the blocks don't divide K."""
        length, depth = self.blocking.length, self.blocking.depth
        return let(smaller(depth, length - self.first_k)) if length % depth else depth

    def each_panel(self, body: Callable[[Expr, int], None]) -> None:
        each_panel(self.blocking, (self.first_panel, self.end_panel), body)

    def load_words(self, panel: Expr, word: Expr, width: int) -> list[Expr]:
        """Load one row of a panel's words, and prefetch as many from further on."""
        blocking, words = self.blocking, self.weights.words
        _, panels, height, columns = blocking.packed.shape
        start = let(((self.k_block * panels + panel) * height + word) * columns)
        for column in range(0, width, _LINE_WORDS) if blocking.prefetch else ():
            words.prefetch(start + (column + blocking.prefetch // 4))
        return [let(words.load(start + column)) for column in range(0, width, blocking.lanes)]

    def load_group(self, array: Memory | None, panel: Expr, group: Expr, width: int) -> list[Expr]:
        """Load a panel's scales or zero points for one group. With no array, there are none."""
        if array is None:
            return []
        blocking = self.blocking
        start = let(group * blocking.gemm.n + panel * blocking.columns)
        for column in range(0, width, _LINE_WORDS) if blocking.prefetch else ():
            array.prefetch(start + (column + _PANELS_AHEAD * blocking.columns))
        starts = range(0, width, blocking.lanes)
        return [let(array.load(start + column, width - column)) for column in starts]

    def float_offset(self, panel: Expr) -> Expr:
        """Return a panel's offset in the dequantised block."""
        return (panel - self.first_panel) * (self.blocking.depth * self.blocking.columns)


def _constant(bits: int, lanes: int) -> Expr:
    return splat(int(np.uint32(bits).astype(np.int32)), "int32", lanes)


def _shifted_down(words: Expr, shift: int, lanes: int) -> Expr:
    if not shift:
        return words
    unsigned = tirx.reinterpret(f"uint32x{lanes}", words) >> splat(shift, "uint32", lanes)
    return tirx.reinterpret(f"int32x{lanes}", unsigned)


def integer_part(blocking: Blocking, words: Expr, part: int) -> Expr:
    """Return one part of each word as a dot instruction takes it, with `bias` still added."""
    lanes, bits = blocking.lanes, blocking.bits
    mask = sum((2**bits - 1) << blocking.shift(step) for step in range(blocking.part_steps))
    return let(_shifted_down(words, part * bits, lanes) & _constant(mask, lanes))


def float_part(blocking: Blocking, words: Expr, part: int, zero: Expr | None) -> Expr:
    """Return one weight of each word as float32, less any zero point."""
    # The two ways use different ports, so taking turns is faster than either.
    if blocking.lanes == 2**blocking.bits and part % 2 == 0:
        weight = _looked_up(_shifted_down(words, part * blocking.bits, blocking.lanes))
    else:
        weight = _as_mantissa(words, part * blocking.bits, blocking.bits, blocking.lanes)
    weight = hold(weight, "float32", blocking.lanes)
    return weight if zero is None else let(weight - zero)


def _looked_up(words: Expr) -> Expr:
    """Convert the lowest four bits of each word, by a table that fills one AVX-512 register."""
    sign = _constant(8, 16)
    table = ((tirx.Ramp(0, 1, 16) ^ sign) - sign).astype("float32x16")
    return tirx.call_llvm_pure_intrin("float32x16", "llvm.x86.avx512.permvar.sf.512", table, words)


def _as_mantissa(words: Expr, lowest: int, bits: int, lanes: int) -> Expr:
    """Convert a signed field of each word, where it lies within its half of the word.

    The field becomes the mantissa of a number whose exponent makes its lowest bit worth 1. That
    number is then subtracted, which is exact. Flipping the field's sign bit on the way adds half of
    its range, and so that half is subtracted too.
    """
    shift = lowest % (WORD_BITS // 2)
    offset = np.float32(2 ** (_MANTISSA_BITS - shift) + 2 ** (bits - 1))
    field = _shifted_down(words, lowest - shift, lanes) & _constant((2**bits - 1) << shift, lanes)
    raised = field ^ _constant(int(offset.view(np.uint32)), lanes)
    return tirx.reinterpret(f"float32x{lanes}", raised) - splat(float(offset), "float32", lanes)


def dequantise(block: Block, floats: Memory, panel: Expr, width: int) -> None:
    """Emit the copy of one panel of a block, as the float32 numbers that its weights stand for."""
    blocking, weights = block.blocking, block.weights
    with loop(0, block.depth // blocking.word_steps) as word:
        k = let(word * blocking.word_steps)
        group = let((block.first_k + k) // blocking.group)
        scales = block.load_group(weights.scales, panel, group, width)
        zeros = block.load_group(weights.zeros, panel, group, width)
        start = let(block.float_offset(panel) + k * blocking.columns)
        words = block.load_words(panel, word, width)
        for part in range(blocking.word_steps):
            for place, vector in enumerate(words):
                weight = float_part(blocking, vector, part, zeros[place] if zeros else None)
                at = part * blocking.columns + place * blocking.lanes
                floats.store(start + at, weight * scales[place])


def refuse_wide_weights(b: Memory, size: int) -> None:
    """Emit a check that raises ValueError unless every value of B fits in four bits."""
    lanes, (least, most) = b.lanes, WEIGHT_RANGES["int4"]
    seen = zeroed(1, "int32", lanes)

    def look(at: Expr, valid: int) -> None:
        seen.store(0, seen.load(0) | (b.load(at, valid) + _constant(-least, lanes)))

    each_run(size, lanes, look)
    high_bits = lane_sum(let(seen.load(0) & _constant(0xF0, lanes)), lanes)
    message = f"b holds a value outside {least} to {most}, which is the range of int4 weights."
    with T.Assert(high_bits == 0, message, "ValueError"):
        T.evaluate(0)


def pack(blocking: Blocking, b: Memory, packed: Memory) -> None:
    """Emit the packing of all of B, which `Blocking.pack` does in numpy."""
    gemm, lanes, stride = blocking.gemm, blocking.lanes, blocking.matmul.b.row_stride
    _, panels, height, columns = blocking.packed.shape
    bias, mask = _constant(blocking.bias, lanes), _constant(2**blocking.bits - 1, lanes)

    def weights_at(k: Expr, column: Expr, valid: int) -> Expr:
        if not gemm.b_transposed:
            return b.load(k * stride + column, valid)
        gathered = Memory.stack(lanes, "int32", lanes)
        gathered.store(0, _constant(0, lanes))
        for lane in range(valid):
            gathered.store_scalar(lane, b.scalar((column + lane) * stride + k))
        return gathered.load(0)

    def store_words(word: Expr, steps: int, column: Expr, valid: int) -> None:
        fields = []
        for step in range(blocking.word_steps):
            k, value = word * blocking.word_steps + step, _constant(0, lanes)
            if step < steps and valid:
                value = weights_at(k, column, valid)
            fields.append(let((value + bias & mask) << _constant(blocking.shift(step), lanes)))
        panel = word // height * panels + column // columns
        at = (panel * height + word % height) * columns + column % columns
        packed.store(at, reduce(or_, fields))

    def strip(column: Expr, width: int, valid: int, word: Expr, steps: int) -> None:
        each_run(valid, lanes, lambda at, count: store_words(word, steps, column + at, count))
        if (padding := (width - valid) // lanes) > 0:
            with loop(0, padding) as vector:
                store_words(word, 0, column + width - (vector + 1) * lanes, 0)

    def panel(column: Expr, valid: int) -> None:
        row = partial(strip, column, columns, valid)
        steps = blocking.word_steps
        each_run(gemm.k, steps, lambda k, count: row(k // steps, count))
        if (filled := ceil_div(gemm.k, steps)) < blocking.k_blocks * height:
            with loop(filled, blocking.k_blocks * height) as word:
                row(word, 0)

    each_run(gemm.n, columns, panel)
