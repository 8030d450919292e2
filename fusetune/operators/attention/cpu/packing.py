"""Round q, k, v and the weights as `quantising.py` defines, and pack them for a dot instruction.

Everything is packed into words of 32 bits, each of which holds `dot.steps` terms of one sum.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tvm import tirx

from fusetune.arrays import round_up
from fusetune.operators.attention.cpu.arrays import FLOAT, Matrix, Rows
from fusetune.operators.attention.cpu.blocking import Blocking
from fusetune.operators.attention.quantising import LEVELS, WEIGHT_LEVELS
from fusetune.operators.gemm.quantising import TINY
from fusetune.spaces.codegen import dots
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    each_run,
    index,
    larger,
    let,
    loop,
    splat,
    switch,
)
from fusetune.spaces.dots import Dot

WORD = "int32"
KEY_ZERO = 128  # is added to k's levels, since vpdpbusd takes one unsigned operand
_VECTORS_AT_ONCE = 4  # of features, whose statistics stay in registers
# Adding one of these to a float32 leaves its nearest whole number in the low bits of the sum.
_UNSIGNED_ROUNDER, _SIGNED_ROUNDER = 2.0**23, 1.5 * 2.0**23


class Words:
    """Generates the conversions from vectors of float32 to words, and the products of words."""

    def __init__(self, dot: Dot, lanes: int) -> None:
        self.dot, self.is_integer, self.functions = (
            dot,
            dot.sum_dtype == WORD,
            Functions(FLOAT, lanes),
        )
        self._lanes, self._bits = lanes, 32 // dot.steps

    def scales(self, span: Expr) -> tuple[Expr, Expr]:
        """Return the step of the levels that reach to `span`, and its inverse."""
        functions = self.functions
        span = functions.hold(functions.at_least(span, functions.constant(float(TINY))))
        levels = functions.constant(LEVELS)
        return functions.hold(span / levels), functions.hold(levels / span)

    def level(self, value: Expr, inverse: Expr) -> Expr:
        return self.functions.hold(self.functions.round_even(self.functions.hold(value) * inverse))

    def across(self, vectors: Sequence[Expr]) -> Expr:
        """Pack each lane of up to `dot.steps` vectors into a word. Integers must be whole."""
        vectors = [*vectors, *[self.functions.constant(0)] * (self.dot.steps - len(vectors))]
        if self.is_integer:
            return self._joined([self._low_bits(self._whole(each)) for each in vectors])
        halves = [let(dots.bfloat16_bits(self.dot, each, self._lanes)) for each in vectors]
        if self.dot.steps == 1:
            return halves[0].astype(f"{WORD}x{self._lanes}") << self._number(16)
        order = [lane + half * self._lanes for lane in range(self._lanes) for half in (0, 1)]
        return tirx.reinterpret(f"{WORD}x{self._lanes}", tirx.Shuffle(halves, order))

    def along(self, vector: Expr) -> Expr:
        """Pack a vector's neighbouring lanes into words. Integers get `KEY_ZERO` added."""
        if self.dot.steps == 1:
            return self.across([vector])
        if self.is_integer:
            parts = self._whole(vector, KEY_ZERO).astype(f"int{self._bits}x{self._lanes}")
        else:
            parts = dots.bfloat16_bits(self.dot, vector, self._lanes)
        return tirx.reinterpret(f"{WORD}x{self._lanes // self.dot.steps}", parts)

    def weights(self, vectors: Sequence[Expr]) -> Expr:
        """Round `dot.steps` vectors of weights from 0 to 1, and pack them as `across` does."""
        if not self.is_integer:
            return self.across(vectors)
        levels, rounder = map(self.functions.constant, (WEIGHT_LEVELS, _UNSIGNED_ROUNDER))
        first, *rest = (self._as_bits(each * levels + rounder) for each in vectors)
        return self._joined([self._low_bits(first), *rest])  # a shift drops the others' exponents

    def _whole(self, vector: Expr, offset: int = 0) -> Expr:
        return self._as_bits(vector + self.functions.constant(_SIGNED_ROUNDER + offset))

    def _as_bits(self, vector: Expr) -> Expr:
        return tirx.reinterpret(f"{WORD}x{self._lanes}", vector)

    def _low_bits(self, vector: Expr) -> Expr:
        return vector & self._number(2**self._bits - 1)

    def _joined(self, parts: Sequence[Expr]) -> Expr:
        shifted = (part << self._number(n * self._bits) for n, part in enumerate(parts))
        return reduce(operator.or_, shifted)

    def _number(self, value: int) -> Expr:
        return splat(value, WORD, self._lanes)


@dataclass(frozen=True)
class Packed(Matrix):
    """One head of k or v in words, with each feature's mean and step if they hold integers.

    k has a row of words for each key. v has a row for each `dot.steps` keys.
    """

    means: Memory
    steps: Memory
    source: Rows  # every head, as it was given


class Packer:
    """Holds a thread's packed copies of one head of k and v, and emits the code that fills them."""

    def __init__(self, blocking: Blocking, k: Rows, v: Rows) -> None:
        assert blocking.dot
        self._words, self._lanes = Words(blocking.dot, blocking.lanes), blocking.lanes
        self._keys, self._size = blocking.attention.kv_length, blocking.attention.head_size
        steps, features = blocking.dot.steps, round_up(self._size, self._lanes)

        def allocate(source: Rows, rows: int, pitch: int) -> Packed:
            means, steps = (Memory.stack(features, FLOAT, self._lanes) for _ in range(2))
            return Packed(
                Memory.scratch(rows * pitch, WORD, self._lanes), 0, pitch, 1, means, steps, source
            )

        # The last tile may read past the last key. Its sums there aren't used.
        self._k = allocate(k, self._keys + blocking.height, features // steps)
        self._v = allocate(v, larger((self._keys + steps - 1) // steps, 1), features)

    def pack(self, head: Expr) -> list[Matrix]:
        for pack in (self._pack_keys, self._pack_values):
            each_run(self._size, _VECTORS_AT_ONCE * self._lanes, partial(pack, head))
        return [self._k, self._v]

    def _pack_keys(self, head: Expr, feature: Expr, count: int) -> None:
        words, k = self._words, self._k
        read = self._reader(head, feature, count, k)
        memory = replace(k.memory, lanes=self._lanes // words.dot.steps)
        with loop(0, self._keys) as key:
            for number, vector in enumerate(read(key)):
                word = (feature + number * self._lanes) // words.dot.steps
                memory.store(k.at(key, word), words.along(vector))

    def _pack_values(self, head: Expr, feature: Expr, count: int) -> None:
        words, v = self._words, self._v
        read = self._reader(head, feature, count, v)

        def row(key: Expr, keys: int) -> None:
            for number, vectors in enumerate(
                zip(*(read(key + n) for n in range(keys)), strict=True)
            ):
                at = v.at(key // words.dot.steps, feature + number * self._lanes)
                v.memory.store(at, words.across(vectors))

        def rows(key: Expr, keys: Expr) -> None:
            counts = [keys] if isinstance(keys, int) else range(1, words.dot.steps)
            switch(keys, counts, partial(row, key))

        each_run(self._keys, words.dot.steps, rows)

    def _reader(
        self, head: Expr, feature: Expr, count: int, packed: Packed
    ) -> Callable[[Expr], list[Expr]]:
        """Return a function that loads `count` features of a key, as levels if they need those."""
        words, functions, lanes = self._words, self._words.functions, self._lanes
        columns = range(0, count, lanes)

        def values(key: Expr) -> list[Expr]:
            read = packed.source.reader(packed.source.start(head, key))
            return [functions.hold(read(feature + n, min(lanes, count - n))) for n in columns]

        if not words.is_integer:
            return values
        totals, lows, highs = (Memory.stack(len(columns) * lanes, FLOAT, lanes) for _ in range(3))
        joins = (totals, functions.add), (lows, functions.at_most), (highs, functions.at_least)
        for memory, start in ((totals, 0), (lows, math.inf), (highs, -math.inf)):
            for column in columns:
                memory.store(column, functions.constant(start))
        with loop(0, self._keys) as key:
            for column, value in zip(columns, values(key), strict=True):
                for memory, join in joins:
                    memory.store(column, join(memory.load(column), value))
        scales = []
        for column in columns:
            mean = self._mean(totals.load(column))
            below, above = mean - lows.load(column), highs.load(column) - mean
            step, inverse = words.scales(functions.hold(functions.at_least(below, above)))
            packed.means.store(feature + column, mean)
            packed.steps.store(feature + column, step)
            scales.append((mean, inverse))
        return lambda key: [
            words.level(value - mean, inverse)
            for value, (mean, inverse) in zip(values(key), scales, strict=True)
        ]

    def _mean(self, total: Expr) -> Expr:
        """Return a mean, or NaN if it isn't finite.

        The select also keeps LLVM from fusing the product into a subtraction, which numpy can't do.
        """
        functions = self._words.functions
        keys = index(larger(self._keys, 1)).astype("float64")
        inverse = splat((tirx.const(1, "float64") / keys).astype(FLOAT), FLOAT, self._lanes)
        return finite_or_nan(functions, total * inverse)


def finite_or_nan(functions: Functions, value: Expr) -> Expr:
    value = functions.hold(value)
    is_finite = tirx.abs(value) < functions.constant(math.inf)
    return functions.hold(tirx.Select(is_finite, value, functions.constant(math.nan)))
