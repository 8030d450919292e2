"""A panel whose vectors run along the queries.

It holds q, the scores and the results transposed, with a lane for each query. Both matmuls then
broadcast single values of k and v, which need no packing, and the softmax never crosses lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from fusetune.arrays import ceil_div, round_up
from fusetune.operators.attention.cpu.arrays import FLOAT, Head, Rows, vector_within
from fusetune.operators.attention.cpu.blocking import LINE, Blocking
from fusetune.operators.attention.cpu.softmax import Softmax
from fusetune.operators.attention.fused import FusedAttention
from fusetune.operators.attention.quantising import LEAST
from fusetune.sizes import is_varying, least, most, symbols_of
from fusetune.spaces.codegen.registers import add_outer_product
from fusetune.spaces.codegen.vector import (
    Expr,
    Memory,
    branch,
    choose,
    each_run,
    index,
    let,
    loop,
    opaque,
    smaller,
    splat,
    switch,
    transpose,
)
from fusetune.workloads.graph.layout import Layout, address, is_flat


@dataclass(frozen=True)
class Scratch:
    """A thread's memory for one panel. Each row of it has a value for each query."""

    q: Memory
    scores: Memory  # for one block of keys, and then their weights
    results: Memory
    operands: dict[int, Memory]  # a block of each operand that differs between the queries

    @classmethod
    def allocate(cls, kernel: FusedAttention, blocking: Blocking) -> Scratch:
        def rows(count: int) -> Memory:
            return Memory.scratch(count * blocking.width * blocking.lanes, FLOAT, blocking.lanes)

        features = round_up(blocking.attention.head_size, blocking.lanes)
        operands = {
            number: rows(blocking.key_block)
            for number, layout in enumerate(kernel.operand_layouts)
            if not _is_shared(layout, blocking.attention.group)
        }
        scores = rows(blocking.short_height(1) + blocking.key_block + blocking.height)
        return cls(rows(features), scores, rows(features), operands)


def _is_shared(layout: Layout, group: int) -> bool:
    """Return whether an operand is the same for all the rows of a head of k and v."""
    _, heads, queries, _ = layout.axes
    extent, stride = heads[-1] if heads else (1, 0)
    return is_flat(queries) and (group == 1 or (stride == 0 and extent % group == 0))


class Panel:
    """Emits the code for `width` vectors of queries, from row `first` of a head.

    The width may be known only at run time. Then the code that keeps a row of vectors in registers
    is emitted for each width, by `_at_each_width`, and the rest only once.
    """

    def __init__(self, head: Head, scratch: Scratch, first: Expr, width: Expr) -> None:
        self._head, self._scratch, self._first = head, scratch, let(first)
        self._blocking, self._attention = head.blocking, head.blocking.attention
        self._lanes = lanes = head.blocking.lanes
        self._set_width(width)
        staged = (head.operands[number] for number in scratch.operands)
        self._q_starts, self._y_starts, *starts = (
            head.starts(each, self._first, self._pitch) for each in (head.q, head.y, *staged)
        )
        self._operand_starts = dict(zip(scratch.operands, starts, strict=True))
        if self._blocking.prefetch and is_varying(rows := self._blocking.rows):
            is_last = self._first + self._pitch >= rows
            following = replace(head, number=opaque(head.number + choose(is_last, 1, 0)))
            next_first = opaque(choose(is_last, 0, self._first + self._pitch))
            self._next_q_starts = following.starts(head.q, next_first, self._pitch)
        self._softmax = Softmax(head.kernel, lanes)
        self._functions = self._softmax.functions
        self._hides = self._attention.diagonal is not None and not head.kernel.scores_are_causal
        self._largest, self._total = self._filled(LEAST), self._filled(0)
        self._rescale, self._last_keys = self._filled(0), self._filled(0)

    def _set_width(self, width: Expr) -> None:
        widest = width if isinstance(width, int) else self._blocking.width
        self._width, self._pitch = width, width * self._lanes
        self._columns = range(0, widest * self._lanes, self._lanes)
        self._short = self._blocking.short_height(widest)

    def _at_each_width(self, *steps: Callable[[], None]) -> None:
        """Emit some steps with the width as a constant."""
        given = self._width

        def emit(width: int) -> None:
            self._set_width(width)
            for step in steps:
                step()

        switch(given, [given] if isinstance(given, int) else self._blocking.possible_widths, emit)
        self._set_width(given)

    def emit(self) -> None:
        head, key_block = self._head, self._blocking.key_block
        self._start()
        end = head.keys_seen(self._first + self._pitch - 1)
        settle = opaque if symbols_of(self._attention) else let
        with loop(0, (end + key_block - 1) // key_block) as block:
            first = let(block * key_block)
            self._add_block(first, settle(smaller(end - first, key_block)))
        self._finish()

    def _add_block(self, first: Expr, count: Expr) -> None:
        """Add `count` keys to the sums and the results."""
        largest = self._filled(0)
        self._copy(self._largest, largest)
        self._at_each_width(partial(self._multiply_keys, first, count, largest))
        self._stage_operands(first, count)
        self._at_each_width(
            partial(self._make_scores, first, count, largest),
            partial(self._weigh, count, largest),
            partial(self._multiply_values, first, count),
        )

    def _filled(self, value: float, rows: int = 1) -> Memory:
        size = rows * self._columns.stop
        memory = Memory.stack(size, FLOAT, self._lanes)
        for at in range(0, size, self._lanes):
            memory.store(at, self._functions.constant(value))
        return memory

    def _copy(self, source: Memory, copy: Memory) -> None:
        for column in self._columns:
            copy.store(column, source.load(column))

    def _score_at(self, key: Expr) -> Expr:
        """Return where the scores of a key of the block start. A tile may begin before it."""
        return (key + self._short) * self._pitch

    def _start(self) -> None:
        """Load the queries, and clear the results."""
        head, size, lanes = self._head, self._attention.head_size, self._lanes
        self._load_queries()
        with loop(0, round_up(size, lanes) * self._width) as vector:
            self._scratch.results.store(vector * lanes, self._functions.constant(0))
        if self._hides:
            with loop(0, self._pitch) as row:
                last_key = index(head.last_key(self._first + row)).astype(FLOAT)
                self._last_keys.store_scalar(row, last_key)

    def _load_queries(self) -> None:
        self._transpose_queries(self._softmax.q_factor)

    def _transpose_queries(self, factor: float) -> None:
        with loop(0, self._width) as vector:
            square = self._transposer(
                self._head.q, self._q_starts, vector, self._scratch.q, 0, factor
            )
            each_run(self._attention.head_size, self._lanes, square)

    def _transposer(
        self,
        source: Rows,
        starts: Callable[[Expr], Expr],
        vector: Expr,
        copy: Memory,
        origin: Expr,
        factor: float = 1,
    ) -> Callable[[Expr, Expr], None]:
        """Return a function that copies a square of one vector of rows, transposed.

        The source's column `origin` becomes the copy's first row.
        """
        readers = [
            source.reader(starts(vector * self._lanes + lane)) for lane in range(self._lanes)
        ]

        def square(column: Expr, valid: Expr) -> None:
            at = let((column - origin) * self._pitch + vector * self._lanes)
            rows = transpose([let(read(column, valid)) for read in readers])
            for row, value in enumerate(rows[:valid] if isinstance(valid, int) else rows):
                scaled = value if factor == 1 else value * self._functions.constant(factor)
                copy.store(at + row * self._pitch, scaled)

        return square

    def _tile(
        self,
        sums: Memory,
        height: int,
        origin: Expr,
        depth: Expr,
        scalar: Callable[[int, Expr], Expr],
        vectors: Memory,
        start: Expr,
    ) -> None:
        """Add to a register tile the outer products of `scalar(row, step)` and rows of vectors.

        It takes `depth` steps, from step `origin`.
        """
        unroll = self._blocking.unroll

        def steps(first: Expr, count: int) -> None:
            for step in (origin + first + each for each in range(count)):
                loaded = [let(vectors.load(start + step * self._pitch + n)) for n in self._columns]
                self._add_products(sums, (scalar(n, step) for n in range(height)), vectors, loaded)

        with loop(0, depth // unroll) as group:
            steps(group * unroll, unroll)
        if unroll > 1 and not (isinstance(depth, int) and depth % unroll == 0):
            with loop(depth // unroll * unroll, depth) as step:
                steps(step, 1)

    def _add_products(
        self, sums: Memory, scalars: Iterable[Expr], vectors: Memory, loaded: Sequence[Expr]
    ) -> None:
        """Add one step to a tile. `loaded` is that step's row of `vectors`."""
        add_outer_product(sums, scalars, loaded)

    def _multiply_keys(self, first: Expr, count: Expr, largest: Memory) -> None:
        """Compute a block's products of q and k. If they are the scores, also raise `largest`."""
        k, v, scratch, blocking = self._head.k, self._head.v, self._scratch, self._blocking
        tall, short, keys = blocking.height, self._short, self._attention.kv_length

        def tile(key: Expr, height: int, may_overhang: bool = False) -> None:
            """Multiply some keys. Any past the last then repeat it."""
            sums, start = self._filled(0, height), let(k.at(first + key))
            rows = [
                let(smaller(n, keys - 1 - first - key)) if may_overhang else n
                for n in range(height)
            ]

            def scalar(row: int, feature: Expr) -> Expr:
                return k.memory.scalar(
                    start + rows[row] * k.key_stride + feature * k.feature_stride
                )

            def line(feature: Expr, size: int) -> None:
                """Take a cache line of each key, and prefetch the next tile's and the values'."""
                for row in range(height):
                    k.memory.prefetch(k.at(first + key + row + tall, feature))
                    v.memory.prefetch(v.at(first + key + row, feature), locality=2)
                self._tile(sums, height, feature, size, scalar, scratch.q, 0)

            if blocking.prefetch:
                each_run(self._attention.head_size, LINE, line)
            else:
                self._tile(sums, height, 0, self._attention.head_size, scalar, scratch.q, 0)
            for at in range(0, height * self._pitch, self._lanes):
                scratch.scores.store(self._score_at(key) + at, sums.load(at))
                if not self._softmax.has_formula:
                    column = at % self._pitch
                    raised = self._functions.at_least(largest.load(column), sums.load(at))
                    largest.store(column, raised)

        if tall <= min(blocking.key_block, most(keys)):
            with loop(0, count // tall) as number:
                tile(number * tall, tall)
        if not (isinstance(count, int) and count % tall == 0):
            with loop(0, (count % tall + short - 1) // short) as number:
                key = count // tall * tall + number * short
                if least(keys) < short:
                    tile(let(key), short, may_overhang=True)
                else:  # the last tile of k steps back, and repeats some keys
                    tile(let(smaller(key, keys - short - first)), short)

    def _stage_operands(self, first: Expr, count: Expr) -> None:
        lanes = self._lanes
        for number, copy in self._scratch.operands.items():
            with loop(0, self._width) as vector:
                source, starts = self._head.operands[number], self._operand_starts[number]
                square = self._transposer(source, starts, vector, copy, first)
                with loop(0, (count + lanes - 1) // lanes) as each:
                    vector_within(self._attention.kv_length, lanes, first + each * lanes, square)

    def _make_scores(self, first: Expr, count: Expr, largest: Memory) -> None:
        """Apply the formula and the diagonal to a block's products, where they need either."""
        score, has_formula = partial(self._score, first, largest), self._softmax.has_formula
        if not self._hides:
            branch(has_formula, partial(score, 0, count, hides=False))
            return
        seen_by_all = let(self._head.last_key(self._first) + 1 - first)

        def afresh() -> None:
            self._copy(self._largest, largest)
            split = let(tirx.max(index(smaller(seen_by_all, count)), index(0)))
            score(0, split, hides=False)
            score(split, count, hides=True)

        # The last tile may have taken a few keys past the block's end.
        branch(has_formula or seen_by_all < count + self._short, afresh)

    def _weigh(self, count: Expr, largest: Memory) -> None:
        """Turn a block's scores into weights, and update each row's largest score and sum."""
        softmax, scores = self._softmax, self._scratch.scores
        total = self._filled(0)
        with loop(0, count) as key:
            for column in self._columns:
                at = self._score_at(key) + column
                weight = softmax.weight(scores.load(at), largest.load(column))
                scores.store(at, softmax.for_values(weight))
                total.store(column, total.load(column) + weight)
        for column in self._columns:
            rescale = softmax.weight(self._largest.load(column), largest.load(column))
            self._total.store(column, self._total.load(column) * rescale + total.load(column))
            self._rescale.store(column, softmax.for_values(rescale))
        self._copy(largest, self._largest)

    def _score(self, first: Expr, largest: Memory, start: Expr, stop: Expr, hides: bool) -> None:
        """Turn some stored products into scores, and keep their largest."""
        score = self._scorer(first, largest, hides)
        with loop(start, stop) as key:
            for column in self._columns:
                score(key, column, self._scratch.scores.load(self._score_at(key) + column))

    def _scorer(
        self, first: Expr, largest: Memory, hides: bool = False
    ) -> Callable[[Expr, int, Expr], None]:
        """Return a function that stores the scores for a vector of products, and raises `largest`.

        `hides` applies the diagonal.
        """
        head, scratch, functions = self._head, self._scratch, self._functions
        formula, line = head.kernel.scores, head.formula_in(0)
        starts = [each.start(*head.row(0)) for each in head.operands]

        def load(number: int, key: Expr, column: int) -> Expr:
            if number in scratch.operands:
                return scratch.operands[number].load(key * self._pitch + column)
            operand = head.operands[number]
            at = starts[number] + address(operand.columns, index(first + key))
            return splat(operand.memory.scalar(at), FLOAT, self._lanes)

        def store(key: Expr, column: int, score: Expr) -> None:
            if self._softmax.has_formula:
                known = {
                    place: load(int(term.number), key, column) if term.op == "load" else score
                    for place, term in enumerate(formula.terms)
                    if term.op in ("product", "load")
                }
                score = line.compute(len(formula.terms) - 1, known, 0, self._lanes)
            if hides:
                position = splat(index(first + key).astype(FLOAT), FLOAT, self._lanes)
                is_hidden = self._last_keys.load(column) < position
                score = tirx.Select(is_hidden, functions.constant(-math.inf), score)
            score = functions.hold(score)
            scratch.scores.store(self._score_at(key) + column, score)
            largest.store(column, functions.at_least(largest.load(column), score))

        return store

    def _multiply_values(self, first: Expr, count: Expr) -> None:
        """Rescale the results, and add a block's weighted values to them."""
        v, scratch = self._head.v, self._scratch

        def tile(feature: Expr, height: int) -> None:
            if self._blocking.prefetch:
                self._prefetch_ends(first, feature, height)
            sums, start = self._filled(0, height), let(v.at(first, feature))

            def scalar(row: int, key: Expr) -> Expr:
                return v.memory.scalar(start + row * v.feature_stride + key * v.key_stride)

            self._tile(sums, height, 0, count, scalar, scratch.scores, self._score_at(0))
            for column in self._columns:
                rescale = let(self._rescale.load(column))
                for at in range(column, height * self._pitch, self._pitch):
                    earlier = scratch.results.load(feature * self._pitch + at)
                    scratch.results.store(
                        feature * self._pitch + at, earlier * rescale + sums.load(at)
                    )

        self._each_tile_of_features(tile)

    def _each_tile_of_features(self, tile: Callable[[Expr, int], None]) -> None:
        """Cut the features into tiles, and emit each from its first feature and its height."""
        size = self._attention.head_size
        tiles = ceil_div(size, self._blocking.height)
        height = ceil_div(size, tiles)
        tall = size - tiles * (height - 1)
        with loop(0, tall) as number:
            tile(number * height, height)
        if tall < tiles:
            with loop(tall, tiles) as number:
                tile(number * (height - 1) + tall, height - 1)

    def _prefetch_ends(self, first: Expr, feature: Expr, height: int) -> None:
        """Prefetch a tile's share of this panel's rows of y, and of the next panel's rows of q."""
        head, size, rows = self._head, self._attention.head_size, self._blocking.rows

        def share() -> None:
            with loop(*(n * self._pitch // size for n in (feature, feature + height))) as row:
                y_start = self._y_starts(row)
                if is_varying(rows):
                    q_start = self._next_q_starts(row)
                else:
                    later = smaller(self._first + self._pitch, rows) + row
                    q_start = head.q.start(*head.place(head.number + later // rows, later % rows))
                for column in range(0, size, LINE):
                    q_at = q_start + address(head.q.columns, column)
                    head.q.memory.prefetch(q_at, locality=2)
                    head.y.memory.prefetch(y_start + column, locality=2)

        branch(first < 1, share)

    def _flags(self, first: Expr) -> Expr:
        flags = Memory.stack(self._lanes, FLOAT, self._lanes)
        with loop(0, self._lanes) as lane:
            flag = self._functions.hold(self._head.flag(first + lane))
            flags.store_scalar(lane, tirx.Shuffle([flag], [0]))
        return flags.load(0)

    def _finish(self) -> None:
        """Normalise the results, and write them transposed."""
        head, results, lanes = self._head, self._scratch.results, self._lanes
        factors = self._filled(0)
        for column in self._columns:
            flags = partial(self._flags, self._first + column)
            factors.store(column, self._softmax.normaliser(self._total.load(column), flags))
        with loop(0, self._width) as vector:
            factor = let(factors.load(vector * lanes))
            starts = [self._y_starts(vector * lanes + lane) for lane in range(lanes)]

            def square(feature: Expr, valid: int) -> None:
                at = let(feature * self._pitch + vector * lanes)
                rows = [let(results.load(at + n * self._pitch) * factor) for n in range(lanes)]
                for start, value in zip(starts, transpose(rows), strict=True):
                    head.y.memory.store(start + feature, value, valid)

            each_run(self._attention.head_size, lanes, square)
