"""A panel whose vectors run along the features, for too few queries to fill one, as in decoding.

The rows take turns on each block of k and v, so it is read from memory once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from fusetune.arrays import round_up
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, each_vector, vector_within
from fusetune.operators.attention.cpu.blocking import Blocking
from fusetune.operators.attention.cpu.softmax import LEAST, Softmax
from fusetune.operators.attention.fused import FusedAttention
from fusetune.spaces.codegen.vector import Expr, Memory, index, let, loop, smaller, splat
from fusetune.workloads.graph.formula import Term

_MOST_SUMS = 8  # vectors of results in registers


@dataclass(frozen=True)
class Scratch:
    """A thread's memory for one panel."""

    q: Memory
    results: Memory
    largest: Memory  # a vector for each row, with equal lanes
    totals: Memory  # a vector for each row, whose lanes add up to its sum
    products: Memory  # a vector for each key of a block, whose lanes add up to its product
    scores: Memory

    @classmethod
    def allocate(cls, kernel: FusedAttention, blocking: Blocking) -> Scratch:
        lanes, rows, keys = blocking.lanes, blocking.width, blocking.key_block
        features = round_up(blocking.attention.head_size, lanes)
        sizes = rows * features, rows * features, rows * lanes, rows * lanes, keys * lanes, keys
        return cls(*(Memory.scratch(size, FLOAT, lanes) for size in sizes))


class Panel:
    """Emits the code for `width` queries, from row `first` of a head."""

    def __init__(self, head: Head, scratch: Scratch, first: Expr, width: int) -> None:
        self._head, self._scratch, self._first, self._width = head, scratch, let(first), width
        self._lanes, self._size = head.blocking.lanes, head.blocking.attention.head_size
        self._pitch = round_up(self._size, self._lanes)
        self._softmax = Softmax(head.kernel, self._lanes)
        self._functions = self._softmax.functions

    def emit(self) -> None:
        head, key_block = self._head, self._head.blocking.key_block
        with loop(0, self._width) as row:
            self._start(row)
        end = head.keys_seen(self._first + self._width - 1)
        with loop(0, (end + key_block - 1) // key_block) as block, loop(0, self._width) as row:
            first = let(block * key_block)
            count = let(smaller(head.keys_seen(self._first + row) - first, key_block))
            self._multiply_keys(row, first, count)
            self._multiply_values(row, first, count, self._weigh(row, first, count))
        with loop(0, self._width) as row:
            self._finish(row)

    def _start(self, row: Expr) -> None:
        scratch, constant = self._scratch, self._functions.constant
        read = self._head.q.reader(self._head.row(self._first + row))

        def vector(feature: Expr, valid: int) -> None:
            at = row * self._pitch + feature
            scratch.q.store(at, read(feature, valid) * constant(self._softmax.q_factor))
            scratch.results.store(at, constant(0))

        each_vector(self._size, self._lanes, vector)
        scratch.largest.store(row * self._lanes, constant(LEAST))
        scratch.totals.store(row * self._lanes, constant(0))

    def _multiply_keys(self, row: Expr, first: Expr, count: Expr) -> None:
        k, scratch, lanes = self._head.k, self._scratch, self._lanes
        with loop(0, count) as key:
            start, total = let(k.at(first + key)), Memory.stack(lanes, FLOAT, lanes)
            for feature in range(0, self._size, lanes):
                query = scratch.q.load(row * self._pitch + feature)
                product = query * k.memory.load(start + feature, self._size - feature)
                total.store(0, product + total.load(0) if feature else product)
            scratch.products.store(key * lanes, total.load(0))

    def _weigh(self, row: Expr, first: Expr, count: Expr) -> Expr:
        """Turn a block's products into weights, and return the factor for the earlier results."""
        head, scratch, lanes = self._head, self._scratch, self._lanes
        softmax, functions, formula = self._softmax, self._functions, head.kernel.scores
        line = head.formula_in(self._first + row)
        earlier = functions.hold(scratch.largest.load(row * lanes))
        running = Memory.stack(lanes, FLOAT, lanes)
        running.store(0, earlier)

        def apply_formula(key: Expr, valid: int) -> None:
            known = {formula.terms.index(Term("product")): scratch.scores.load(key - first)}
            scratch.scores.store(
                key - first, line.compute(len(formula.terms) - 1, known, key, valid)
            )

        with loop(0, (count + lanes - 1) // lanes) as vector:
            key = vector * lanes
            scratch.scores.store(key, self._lane_sums(key))
            if softmax.has_formula:
                vector_within(head.blocking.attention.kv_length, lanes, first + key, apply_formula)
            left = splat(index(count - key).astype("int32"), "int32", lanes)
            hidden = functions.constant(-math.inf)
            is_seen = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes) < left
            score = functions.hold(tirx.Select(is_seen, scratch.scores.load(key), hidden))
            scratch.scores.store(key, score)
            running.store(0, functions.at_least(running.load(0), score))

        largest = functions.across_lanes(functions.at_least, running.load(0))
        rescale = softmax.weight(earlier, largest)
        running.store(0, scratch.totals.load(row * lanes) * rescale)
        with loop(0, (count + lanes - 1) // lanes) as vector:
            weight = softmax.weight(scratch.scores.load(vector * lanes), largest)
            scratch.scores.store(vector * lanes, softmax.for_values(weight))
            running.store(0, running.load(0) + weight)
        scratch.totals.store(row * lanes, running.load(0))
        scratch.largest.store(row * lanes, largest)
        return functions.hold(softmax.for_values(rescale))

    def _lane_sums(self, key: Expr) -> Expr:
        """Return the products of a vector of keys, by adding neighbouring lanes again and again."""
        lanes, hold = self._lanes, self._functions.hold
        vectors = [self._scratch.products.load((key + lane) * lanes) for lane in range(lanes)]
        even, odd = ([*range(start, 2 * lanes, 2)] for start in (0, 1))
        while len(vectors) > 1:
            pairs = (vectors[n : n + 2] for n in range(0, len(vectors), 2))
            vectors = [hold(tirx.Shuffle(pair, even) + tirx.Shuffle(pair, odd)) for pair in pairs]
        return vectors[0]

    def _multiply_values(self, row: Expr, first: Expr, count: Expr, rescale: Expr) -> None:
        v, scratch, lanes = self._head.v, self._scratch, self._lanes

        def features(feature: Expr, size: int) -> None:
            sums = Memory.stack(round_up(size, lanes), FLOAT, lanes)
            for at in range(0, size, lanes):
                sums.store(at, self._functions.constant(0))
            with loop(0, count) as key:
                start = let(v.at(first + key, feature))
                weight = let(splat(scratch.scores.scalar(key), FLOAT, lanes))
                for at in range(0, size, lanes):
                    sums.store(at, weight * v.memory.load(start + at, size - at) + sums.load(at))
            for at in range(0, size, lanes):
                place = row * self._pitch + feature + at
                scratch.results.store(place, scratch.results.load(place) * rescale + sums.load(at))

        each_vector(self._size, _MOST_SUMS * lanes, features)

    def _finish(self, row: Expr) -> None:
        y, scratch, functions = self._head.y, self._scratch, self._functions
        total = functions.across_lanes(functions.add, scratch.totals.load(row * self._lanes))
        flag = partial(self._head.flag, self._first + row)
        factor = functions.hold(self._softmax.normaliser(total, flag))
        start = y.start(self._head.row(self._first + row))

        def vector(feature: Expr, valid: int) -> None:
            result = scratch.results.load(row * self._pitch + feature) * factor
            y.memory.store(start + feature, result, valid)

        each_vector(self._size, self._lanes, vector)
