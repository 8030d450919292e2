"""A panel whose vectors run along the features, for too few queries to fill one, as in decoding.

Each vector of k and v is loaded once for all of the panel's rows.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from fusetune.arrays import round_up
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, vector_within
from fusetune.operators.attention.cpu.blocking import LINE, Blocking
from fusetune.operators.attention.cpu.softmax import Softmax
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.quantising import LEAST
from fusetune.spaces.codegen.vector import Expr, Memory, each_run, index, let, loop, smaller, splat
from fusetune.workloads.graph.formula import Term


@dataclass(frozen=True)
class Scratch:
    """A thread's memory for one panel."""

    q: Memory
    results: Memory
    largest: Memory  # a vector for each row, with equal lanes
    totals: Memory  # a vector for each row, whose lanes add up to its sum
    rescales: Memory  # a vector for each row: the factor for its results before this block
    products: Memory  # a vector for each row and key of a block, whose lanes add up to its product
    scores: Memory

    @classmethod
    def allocate(cls, kernel: FusedAttention, blocking: Blocking) -> Scratch:
        lanes, rows, keys = blocking.lanes, blocking.width, blocking.key_block
        features = round_up(blocking.attention.head_size, lanes)
        sizes = features, features, lanes, lanes, lanes, keys * lanes, keys
        return cls(*(Memory.scratch(rows * size, FLOAT, lanes) for size in sizes))


class Panel:
    """Emits the code for `width` queries, from row `first` of a head."""

    def __init__(self, head: Head, scratch: Scratch, first: Expr, width: int) -> None:
        self._head, self._scratch, self._first, self._width = head, scratch, let(first), width
        self._lanes, self._size = head.blocking.lanes, head.blocking.attention.head_size
        self._pitch = round_up(self._size, self._lanes)
        self._key_block, self._prefetches = head.blocking.key_block, head.blocking.prefetch
        self._softmax = Softmax(head.kernel, self._lanes)
        self._functions = self._softmax.functions

    def emit(self) -> None:
        head, key_block = self._head, self._key_block
        with loop(0, self._width) as row:
            self._start(row)
        end = head.keys_seen(self._first + self._width - 1)
        with loop(0, (end + key_block - 1) // key_block) as block:
            first = let(block * key_block)
            count = let(smaller(end - first, key_block))
            self._multiply_keys(first, count)
            with loop(0, self._width) as row:
                self._weigh(row, first, count)
            self._multiply_values(first, count)
        with loop(0, self._width) as row:
            self._finish(row)

    def _start(self, row: Expr) -> None:
        scratch, constant = self._scratch, self._functions.constant
        read = self._head.q.reader(self._head.q.start(*self._head.row(self._first + row)))

        def vector(feature: Expr, valid: int) -> None:
            at = row * self._pitch + feature
            scratch.q.store(at, read(feature, valid) * constant(self._softmax.q_factor))
            scratch.results.store(at, constant(0))

        each_run(self._size, self._lanes, vector)
        scratch.largest.store(row * self._lanes, constant(LEAST))
        scratch.totals.store(row * self._lanes, constant(0))

    def _multiply_keys(self, first: Expr, count: Expr) -> None:
        k, v, scratch, lanes = self._head.k, self._head.v, self._scratch, self._lanes
        with loop(0, count) as key:
            start, sums = let(k.at(first + key)), Memory.stack(self._width * lanes, FLOAT, lanes)
            for feature in range(0, self._size, lanes):
                if self._prefetches and feature % LINE == 0:
                    v.memory.prefetch(v.at(first + key, feature))
                vector = let(k.memory.load(start + feature, self._size - feature))
                for row in range(self._width):
                    product = scratch.q.load(row * self._pitch + feature) * vector
                    sums.store(
                        row * lanes, product + sums.load(row * lanes) if feature else product
                    )
            for row in range(self._width):
                scratch.products.store(
                    (row * self._key_block + key) * lanes, sums.load(row * lanes)
                )

    def _weigh(self, row: Expr, first: Expr, count: Expr) -> None:
        """Turn a row's products into weights, and update its largest score and its sum."""
        head, scratch, lanes = self._head, self._scratch, self._lanes
        softmax, functions, formula = self._softmax, self._functions, head.kernel.scores
        line, start = head.formula_in(self._first + row), let(row * self._key_block)
        seen = let(head.keys_seen(self._first + row) - first)
        earlier = functions.hold(scratch.largest.load(row * lanes))
        running = Memory.stack(lanes, FLOAT, lanes)
        running.store(0, earlier)

        def apply_formula(key: Expr, valid: Expr) -> None:
            at = start + key - first
            known = {formula.terms.index(Term("product")): scratch.scores.load(at)}
            scratch.scores.store(at, line.compute(len(formula.terms) - 1, known, key, valid))

        with loop(0, (count + lanes - 1) // lanes) as vector:
            key, at = vector * lanes, start + vector * lanes
            scratch.scores.store(at, self._lane_sums(at))
            if softmax.has_formula:
                vector_within(head.blocking.attention.kv_length, lanes, first + key, apply_formula)
            left = splat(index(seen - key).astype("int32"), "int32", lanes)
            hidden = functions.constant(-math.inf)
            is_seen = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes) < left
            score = functions.hold(tirx.Select(is_seen, scratch.scores.load(at), hidden))
            scratch.scores.store(at, score)
            running.store(0, functions.at_least(running.load(0), score))

        largest = functions.across_lanes(functions.at_least, running.load(0))
        rescale = softmax.weight(earlier, largest)
        running.store(0, scratch.totals.load(row * lanes) * rescale)
        with loop(0, (count + lanes - 1) // lanes) as vector:
            weight = softmax.weight(scratch.scores.load(start + vector * lanes), largest)
            scratch.scores.store(start + vector * lanes, softmax.for_values(weight))
            running.store(0, running.load(0) + weight)
        scratch.totals.store(row * lanes, running.load(0))
        scratch.largest.store(row * lanes, largest)
        scratch.rescales.store(row * lanes, softmax.for_values(rescale))

    def _lane_sums(self, first: Expr) -> Expr:
        """Return the products of a vector of keys, by adding neighbouring lanes again and again."""
        lanes, hold = self._lanes, self._functions.hold
        vectors = [self._scratch.products.load((first + lane) * lanes) for lane in range(lanes)]
        even, odd = ([*range(start, 2 * lanes, 2)] for start in (0, 1))
        while len(vectors) > 1:
            pairs = (vectors[n : n + 2] for n in range(0, len(vectors), 2))
            vectors = [hold(tirx.Shuffle(pair, even) + tirx.Shuffle(pair, odd)) for pair in pairs]
        return vectors[0]

    def _multiply_values(self, first: Expr, count: Expr) -> None:
        """Rescale the results, and add a block's weighted values to them."""
        k, v, scratch, lanes = self._head.k, self._head.v, self._scratch, self._lanes

        def tile(feature: Expr, size: int) -> None:
            pitch, rows, columns = round_up(size, lanes), range(self._width), range(0, size, lanes)
            sums = Memory.stack(self._width * pitch, FLOAT, lanes)
            for at in range(0, self._width * pitch, lanes):
                sums.store(at, self._functions.constant(0))
            with loop(0, count) as key:
                start = let(v.at(first + key, feature))
                weights = [scratch.scores.scalar(row * self._key_block + key) for row in rows]
                for column in columns:
                    if self._prefetches and column % LINE == 0:
                        k.memory.prefetch(k.at(first + key + self._key_block, feature + column))
                    vector = let(v.memory.load(start + column, size - column))
                    for row, weight in enumerate(weights):
                        at = row * pitch + column
                        sums.store(at, splat(weight, FLOAT, lanes) * vector + sums.load(at))
            for row, column in itertools.product(rows, columns):
                at = row * self._pitch + feature + column
                earlier = scratch.results.load(at) * scratch.rescales.load(row * lanes)
                scratch.results.store(at, earlier + sums.load(row * pitch + column))

        each_run(self._size, self._head.blocking.feature_vectors(self._width) * lanes, tile)

    def _finish(self, row: Expr) -> None:
        y, scratch, functions = self._head.y, self._scratch, self._functions
        total = functions.across_lanes(functions.add, scratch.totals.load(row * self._lanes))
        flag = partial(self._head.flag, self._first + row)
        factor = functions.hold(self._softmax.normaliser(total, flag))
        start = y.start(*self._head.row(self._first + row))

        def vector(feature: Expr, valid: int) -> None:
            result = scratch.results.load(row * self._pitch + feature) * factor
            y.memory.store(start + feature, result, valid)

        each_run(self._size, self._lanes, vector)
