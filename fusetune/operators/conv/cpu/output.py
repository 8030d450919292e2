"""Apply a convolution's epilogue to its sums, and store them in y."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fusetune.arrays import ITEM_BYTES, round_up
from fusetune.spaces.codegen.dots import bfloat16_bits
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.saturating import PACKED_VECTORS, saturated_bytes
from fusetune.spaces.codegen.vector import Expr, Memory, below, branch, let, loop
from fusetune.spaces.dots import Dot
from fusetune.workloads.graph.formula import Formula, Term
from fusetune.workloads.graph.layout import address, is_flat, stride_of
from fusetune.workloads.graph.nodes import BYTES

# An epilogue of these alone is unrolled over a tile's registers. Any other would be slow to build.
_CHEAP = {"product", "load", "constant", "add", "subtract", "multiply", "maximum", "minimum"}
_MOST_UNROLLED_TERMS = 12
_SCALING_TERMS = 10  # more are allowed with 8-bit arrays, for their scales and zero points
LINE_BYTES = 64

BARE = Formula((Term("product"),), ())


@dataclass(frozen=True)
class Output:
    """A dense y of rows that are `pitch` long, with the epilogue and its operands."""

    y: Memory
    pitch: int
    epilogue: Formula = BARE
    operands: Sequence[Memory] = ()
    aligned: bool = True  # whether every vector starts at a multiple of the number of lanes
    unfinished: Memory | None = None  # holds partial sums, if y is too narrow to
    on_x86: bool = False
    dot: Dot | None = None  # the kernel's instruction, whose extension may round to bfloat16 too

    def row(self, row: Expr) -> Callable[[Expr, Expr, int], None]:
        """Return a function that finishes a vector of this row: (column, sums, valid lanes)."""
        finish = self._vectors_of(row)
        return lambda column, sums, valid: finish(column, [sums], min(valid, self.y.lanes))

    def _vectors_of(self, row: Expr) -> Callable[[Expr, Sequence[Expr], int], None]:
        """Do as `row` does, for up to four vectors of sums that lie side by side."""
        terms, y, lanes = self.epilogue.terms, self.y, self.y.lanes
        line = Row(self.epilogue, self.operands, row, "float32", lanes)

        def finish(column: Expr, sums: Sequence[Expr], width: int) -> None:
            start, starts = row * self.pitch + column, range(0, width, lanes)

            def value(at: int) -> Expr:
                known = {terms.index(Term("product")): sums[at // lanes]}
                return line.compute(self._stored, known, column + at, width - at, self.aligned)

            if self._packs:
                packed = saturated_bytes([*map(value, starts)], y.dtype, lanes)
                replace(y, lanes=PACKED_VECTORS * lanes).store(start, packed, width)
            elif self.dot and self.dot.name == "dpbf16ps" and y.dtype == "bfloat16":
                for at in starts:
                    bits = bfloat16_bits(self.dot, value(at), lanes)
                    replace(y, dtype="uint16").store(start + at, bits, width - at)
            else:
                for at in starts:
                    y.store(start + at, value(at), width - at)

        return finish

    @property
    def _packs(self) -> bool:
        """Whether x86's packing instructions saturate the result, in the epilogue's place."""
        return self.on_x86 and self.y.dtype in BYTES and self.epilogue.terms[-1].op == "saturate"

    @property
    def _stored(self) -> int:
        """The term that is stored. A last rounding is left out if the store does the same."""
        last = self.epilogue.terms[-1]
        is_repeated = self._packs or last.op == f"round_to_{self.y.dtype}"
        return last.arguments[0] if is_repeated else len(self.epilogue.terms) - 1

    def write_tile(
        self, sums: Memory, first: Expr, height: int, column: Expr, width: int, kept: Expr = None
    ) -> None:
        """Finish a tile of `height` rows from row `first`, and `width` columns from `column`.

        If only some of its rows lie within y, `kept` counts them.
        """
        lanes, pitch = sums.lanes, round_up(width, sums.lanes)
        kept = height if kept is None else kept

        def write_row(source: Memory, row: Expr) -> None:
            finish, size = self._vectors_of(let(first + row)), PACKED_VECTORS * lanes
            for start in range(0, width, size):
                end = min(start + size, width)
                vectors = [source.load(row * pitch + at) for at in range(start, end, lanes)]
                finish(column + start, vectors, end - start)

        if self._is_cheap:
            for row in range(height):
                branch(below(row, kept), partial(write_row, sums, row))
            return
        staged = Memory.stack(height * pitch, "float32", lanes)
        for at in range(0, height * pitch, lanes):
            staged.store(at, sums.load(at))
        with loop(0, kept) as row:
            write_row(staged, row)

    def prefetch(self, first: Expr, height: int, column: Expr, width: int) -> None:
        """Fetch a tile of y, and of each operand that has a value for every element."""
        arrays = [(self.y, self.pitch)] + [
            (array, address(rows, 1))
            for array, operand in zip(self.operands, self.epilogue.operands, strict=True)
            for rows, columns in [operand.layout.axes]
            if len(rows) == 1 and not is_flat(rows) and stride_of(columns) == 1
        ]
        for array, pitch in arrays:
            start, line = let(first * pitch + column), LINE_BYTES // ITEM_BYTES[array.dtype]
            for at in (row * pitch + n for row in range(height) for n in range(0, width, line)):
                array.prefetch(start + at)

    @property
    def _is_cheap(self) -> bool:
        terms, operands = self.epilogue.terms, self.epilogue.operands
        gathers = any(stride_of(each.layout.axes[1]) not in (0, 1) for each in operands)
        has_bytes = any(each.dtype in BYTES for each in (self.y, *self.operands))
        is_short = len(terms) <= _MOST_UNROLLED_TERMS + (_SCALING_TERMS if has_bytes else 0)
        needed = self.epilogue.needs(self._stored, set())
        is_simple = all(terms[place].op in {*_CHEAP, "saturate"} for place in needed)
        return is_short and is_simple and not gathers
