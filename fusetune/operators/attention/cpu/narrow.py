"""A panel along the queries whose two matmuls are in bfloat16 or int8.

Its queries and weights are vectors of words, and it broadcasts the words of a packed k and v.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from fusetune.arrays import ceil_div
from fusetune.operators.attention.cpu import along_queries
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, Rows
from fusetune.operators.attention.cpu.blocking import LINE, Blocking
from fusetune.operators.attention.cpu.packing import KEY_ZERO, WORD, Packed, Words, finite_or_nan
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.quantising import LEAST, WEIGHT_LEVELS
from fusetune.sizes import is_varying
from fusetune.spaces.codegen.dots import add_dot
from fusetune.spaces.codegen.registers import zeroed
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    below,
    branch,
    each_run,
    index,
    larger,
    let,
    loop,
    smaller,
    splat,
)
from fusetune.workloads.graph.layout import address


@dataclass(frozen=True)
class Scratch:
    """A thread's memory for one panel."""

    floats: along_queries.Scratch
    q: Memory
    weights: Memory  # for one block of keys

    @classmethod
    def allocate(cls, kernel: FusedAttention, blocking: Blocking) -> Scratch:
        def words(count: int) -> Memory:
            rows = ceil_div(count, blocking.terms)
            return Memory.scratch(rows * blocking.width * blocking.lanes, WORD, blocking.lanes)

        floats = along_queries.Scratch.allocate(kernel, blocking)
        return cls(floats, words(blocking.attention.head_size), words(blocking.key_block))


class Panel(along_queries.Panel):
    def __init__(self, head: Head, scratch: Scratch, first: Expr, width: Expr) -> None:
        super().__init__(head, scratch.floats, first, width)
        assert head.blocking.dot and isinstance(head.k, Packed) and isinstance(head.v, Packed)
        self._k, self._v, self._q, self._weights = head.k, head.v, scratch.q, scratch.weights
        self._words, self._terms = Words(head.blocking.dot, self._lanes), head.blocking.terms
        # A product is its integer sum times its query's step, plus its query's offset.
        self._steps, self._offsets = self._filled(0), self._filled(0)
        self._share = self._filled(0)  # the weight of a block's largest score in its row
        # This panel prefetches some rows of each tile in the next head: the first, and how many.
        blocking = head.blocking
        height, panels = index(blocking.height), blocking.panels
        self._prefetched = (
            let(self._first * height // blocking.rows),
            let((height + panels - 1) // panels),
        )

    def _load_queries(self) -> None:
        self._transpose_queries(factor=1)
        if self._words.is_integer:
            self._at_each_width(self._quantise_queries)
        else:
            self._at_each_width(partial(self._pack_queries, self._query))

    def _query(self, feature: Expr, column: int) -> Expr:
        return self._scratch.q.load(feature * self._pitch + column)

    def _pack_queries(self, value: Callable[[Expr, int], Expr]) -> None:
        def row(feature: Expr, count: int) -> None:
            for column in self._columns:
                words = self._words.across([value(feature + n, column) for n in range(count)])
                self._q.store(feature // self._terms * self._pitch + column, words)

        each_run(self._attention.head_size, self._terms, row)

    def _quantise_queries(self) -> None:
        functions, words, offsets = self._functions, self._words, self._offsets
        spans, totals = self._filled(0), self._filled(0)
        with loop(0, self._attention.head_size) as feature:
            mean, step = self._scales(self._k, feature)
            for column in self._columns:
                value = functions.hold(self._query(feature, column))
                offsets.store(column, value * mean + offsets.load(column))
                scaled = functions.hold(value * step)
                self._scratch.q.store(feature * self._pitch + column, scaled)
                spans.store(column, functions.at_least(spans.load(column), functions.abs(scaled)))
        scales = {column: words.scales(spans.load(column)) for column in self._columns}

        def level(feature: Expr, column: int) -> Expr:
            rounded = words.level(self._query(feature, column), scales[column][1])
            totals.store(column, totals.load(column) + rounded)
            return rounded

        self._pack_queries(level)
        factor = functions.constant(self._softmax.q_factor)
        for column, (step, _) in scales.items():
            offset = offsets.load(column) - totals.load(column) * step * functions.constant(
                KEY_ZERO
            )
            offsets.store(column, finite_or_nan(functions, offset) * factor)
            self._steps.store(column, step * factor)

    def _scales(self, packed: Packed, feature: Expr) -> list[Expr]:
        """Return a feature's mean and step, in every lane."""
        scalars = packed.means.scalar(feature), packed.steps.scalar(feature)
        return [let(splat(each, FLOAT, self._lanes)) for each in scalars]

    def _add_block(self, first: Expr, count: Expr) -> None:
        attention = self._attention
        is_even = attention.diagonal is None and attention.kv_length % self._blocking.key_block == 0
        count, largest = self._blocking.key_block if is_even else count, self._filled(LEAST)
        self._stage_operands(first, count)
        self._at_each_width(partial(self._add_staged_block, first, count, largest))

    def _add_staged_block(self, first: Expr, count: Expr, largest: Memory) -> None:
        attention, height = self._attention, self._blocking.height
        # Whole tiles that every query sees become scores while they are in registers.
        seen = count
        if self._hides:
            seen = larger(smaller(self._head.last_key(self._first) + 1 - first, count), 0)
        done, score = let(seen // height * height), self._scorer(first, largest)
        with loop(0, done // height) as tile:
            self._multiply_tile(first, tile * height, score)
        sizes = attention.kv_length, self._blocking.key_block
        if attention.diagonal is not None or any(size % height != 0 for size in sizes):
            with loop(0, (count - done + height - 1) // height) as tile:
                self._multiply_tile(first, done + tile * height, self._store_score)
            self._score(first, largest, done, count, self._hides)
        rows = let((count + self._terms - 1) // self._terms)
        if attention.diagonal is not None or attention.kv_length % self._terms != 0:
            with loop(count, rows * self._terms) as key:
                for column in self._columns:
                    self._store_score(key, column, self._functions.constant(-math.inf))
        self._weigh(rows, largest)
        self._each_tile_of_features(partial(self._add_values, first, rows))

    def _store_score(self, key: Expr, column: int, score: Expr) -> None:
        self._scratch.scores.store(self._score_at(key) + column, score)

    def _multiply_tile(
        self, first: Expr, key: Expr, use: Callable[[Expr, int, Expr], None]
    ) -> None:
        """Multiply a tile of a block's keys by the queries, and `use` each vector of products."""
        k, height, factor = self._k, self._blocking.height, self._softmax.q_factor
        if self._blocking.prefetch:
            self._prefetch_next_head(first + key)
        sums, start = self._zeroed(height), let(k.at(first + key))
        depth = ceil_div(self._attention.head_size, self._terms)

        def word(row: int, step: Expr) -> Expr:
            return k.memory.scalar(start + row * k.key_stride + step)

        self._tile(sums, height, 0, depth, word, self._q, 0)
        for row in range(height):
            for column in self._columns:
                product = sums.load(row * self._pitch + column).astype(f"{FLOAT}x{self._lanes}")
                if self._words.is_integer:
                    product = product * self._steps.load(column) + self._offsets.load(column)
                elif factor != 1:
                    product = product * self._functions.constant(factor)
                use(key + row, column, self._functions.hold(product))

    def _prefetch_next_head(self, key: Expr) -> None:
        """Prefetch this panel's share of a tile's keys and values in the next head."""
        (first, count), blocking = self._prefetched, self._blocking

        def prefetch(source: Rows, row: Expr) -> None:
            start = source.start(self._head.number + 1, key + first + row)
            for feature in range(0, self._attention.head_size, LINE):
                source.memory.prefetch(start + address(source.columns, feature), locality=2)

        def share() -> None:
            for source in (self._k.source, self._v.source):
                if is_varying(blocking.panels):
                    with loop(0, count) as row:
                        prefetch(source, row)
                else:
                    for row in range(ceil_div(blocking.height, blocking.panels)):
                        prefetch(source, row)

        # With more panels, packing is a small part of the work.
        branch(below(blocking.panels, blocking.height + 1), share)

    def _zeroed(self, height: int) -> Memory:
        return zeroed(height * self._width, self._words.dot.sum_dtype, self._lanes)

    def _add_products(
        self, sums: Memory, scalars: Iterable[Expr], vectors: Memory, loaded: Sequence[Expr]
    ) -> None:
        for row, scalar in enumerate(scalars):
            word = let(splat(scalar, WORD, self._lanes))
            for column, vector in zip(self._columns, loaded, strict=True):
                unsigned, signed = (word, vector) if vectors is self._q else (vector, word)
                at = row * self._pitch + column
                sums.store(
                    at, add_dot(self._words.dot, sums.load(at), unsigned, signed, self._lanes)
                )

    def _weigh(self, count: Expr, largest: Memory) -> None:
        """Turn a block's scores into `count` rows of words, as shares of the block's `largest`."""
        softmax, functions, total = self._softmax, self._functions, self._filled(0)
        with loop(0, count) as row:
            for column in self._columns:
                places = (self._score_at(row * self._terms + n) for n in range(self._terms))
                scores = (self._scratch.scores.load(at + column) for at in places)
                weights = [softmax.weight(score, largest.load(column)) for score in scores]
                total.store(column, total.load(column) + sum(weights[1:], weights[0]))
                if not self._words.is_integer:  # whose sums can't be NaN
                    weights = [*map(softmax.for_values, weights)]
                self._weights.store(row * self._pitch + column, self._words.weights(weights))
        for column in self._columns:
            earlier, own = self._largest.load(column), largest.load(column)
            overall = functions.hold(functions.at_least(earlier, own))
            rescale, share = softmax.weight(earlier, overall), softmax.weight(own, overall)
            self._total.store(
                column, self._total.load(column) * rescale + total.load(column) * share
            )
            self._largest.store(column, overall)
            self._rescale.store(column, softmax.for_values(rescale))
            self._share.store(column, softmax.for_values(share))

    def _add_values(self, first: Expr, rows: Expr, feature: Expr, height: int) -> None:
        """Rescale a tile of the results, and add a block's weighted values to it."""
        v, results = self._v, self._scratch.results
        if self._blocking.prefetch:
            self._prefetch_ends(first, feature, height)
        sums, start = self._zeroed(height), let(v.at(first // self._terms, feature))

        def word(row: int, step: Expr) -> Expr:
            return v.memory.scalar(start + row + step * v.key_stride)

        self._tile(sums, height, 0, rows, word, self._weights, 0)
        for column in self._columns:
            rescale, share = let(self._rescale.load(column)), let(self._share.load(column))
            for at in range(column, height * self._pitch, self._pitch):
                added = sums.load(at).astype(f"{FLOAT}x{self._lanes}") * share
                place = feature * self._pitch + at
                results.store(place, results.load(place) * rescale + added)

    def _finish(self) -> None:
        if self._words.is_integer:
            self._at_each_width(self._restore_results)
        super()._finish()

    def _restore_results(self) -> None:
        """Give integer results their steps and means. The means also carry a sum of NaN to them."""
        results = self._scratch.results
        totals = [let(self._softmax.for_values(self._total.load(n))) for n in self._columns]
        with loop(0, self._attention.head_size) as feature:
            mean, step = self._scales(self._v, feature)
            step = let(step * self._functions.constant(1 / WEIGHT_LEVELS))
            for column, total in zip(self._columns, totals, strict=True):
                at = feature * self._pitch + column
                results.store(at, results.load(at) * step + total * mean)
