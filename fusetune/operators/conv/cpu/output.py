"""Apply a convolution's epilogue to its sums, and store them in y."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusetune.arrays import round_up
from fusetune.spaces.codegen.evaluation import Row
from fusetune.spaces.codegen.vector import Expr, Memory, let, loop
from fusetune.workloads.graph.formula import Formula, Term
from fusetune.workloads.graph.layout import address, is_flat, stride_of

# An epilogue of these alone is unrolled over a tile's registers. Any other would be slow to build.
_CHEAP = {"product", "load", "constant", "add", "subtract", "multiply", "maximum", "minimum"}
_MOST_UNROLLED_TERMS = 12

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

    def row(self, row: Expr) -> Callable[[Expr, Expr, int], None]:
        """Return a function that finishes a vector of this row: (column, sums, valid lanes)."""
        terms = self.epilogue.terms
        line = Row(self.epilogue, self.operands, row, "float32", self.y.lanes)

        def finish(column: Expr, sums: Expr, valid: int) -> None:
            known = {terms.index(Term("product")): sums}
            value = line.compute(len(terms) - 1, known, column, valid, self.aligned)
            self.y.store(row * self.pitch + column, value, valid)

        return finish

    def write_tile(self, sums: Memory, first: Expr, height: int, column: Expr, width: int) -> None:
        """Finish a tile of `height` rows from row `first`, and `width` columns from `column`."""
        lanes, pitch = sums.lanes, round_up(width, sums.lanes)

        def write_row(source: Memory, row: Expr) -> None:
            finish = self.row(let(first + row))
            for at in range(0, width, lanes):
                finish(column + at, source.load(row * pitch + at), width - at)

        if self._is_cheap:
            for row in range(height):
                write_row(sums, row)
            return
        staged = Memory.stack(height * pitch, "float32", lanes)
        for at in range(0, height * pitch, lanes):
            staged.store(at, sums.load(at))
        with loop(0, height) as row:
            write_row(staged, row)

    def prefetch(self, first: Expr, height: int, column: Expr, width: int, line: int) -> None:
        """Fetch a tile of y, and of each operand that has a value for every element."""
        arrays = [(self.y, self.pitch)] + [
            (array, address(rows, 1))
            for array, operand in zip(self.operands, self.epilogue.operands, strict=True)
            for rows, columns in [operand.layout.axes]
            if len(rows) == 1 and not is_flat(rows) and stride_of(columns) == 1
        ]
        for array, pitch in arrays:
            start = let(first * pitch + column)
            for at in (row * pitch + n for row in range(height) for n in range(0, width, line)):
                array.prefetch(start + at)

    @property
    def _is_cheap(self) -> bool:
        terms, operands = self.epilogue.terms, self.epilogue.operands
        gathers = any(stride_of(each.layout.axes[1]) not in (0, 1) for each in operands)
        is_short = len(terms) <= _MOST_UNROLLED_TERMS
        return is_short and not gathers and all(term.op in _CHEAP for term in terms)
