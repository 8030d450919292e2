"""Generate the code that computes a formula's terms along a row, one vector at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fusetune.sizes import symbols_of
from fusetune.spaces.codegen.functions import Functions
from fusetune.spaces.codegen.vector import Expr, Memory, index, let, loop, smaller, splat
from fusetune.workloads.graph.formula import Formula
from fusetune.workloads.graph.layout import Runs, address, comes_in_runs, is_flat


class Row:
    """Generates the code for a formula's terms in one row of its operands.

    `row` is the row's number, or a list of where it starts in each operand.
    """

    def __init__(
        self, formula: Formula, arrays: Sequence[Memory], row: Expr, dtype: str, lanes: int
    ) -> None:
        self._formula, self._arrays, self._functions = formula, arrays, Functions(dtype, lanes)
        rows = (each.layout.axes[0] for each in formula.operands)
        self._starts = row if isinstance(row, list) else [offset(runs, row) for runs in rows]
        self._reads = Counter(
            argument
            for term in formula.terms
            for argument in term.arguments * (1 if term.op in Functions.CHEAP else 2)
        )

    def compute(
        self, place: int, known: dict[int, Expr], column: Expr, valid: Expr, aligned: bool = True
    ) -> Expr:
        """Return the vector of the term at `place`, for the columns from `column` on.

        Every term that is computed on the way is added to `known`. Only the first `valid` lanes lie
        within the row. `aligned` says that `column` is a multiple of the number of lanes.
        """
        functions = self._functions
        for each in self._formula.needs(place, set(known)):
            op, arguments, number = self._formula.terms[each]
            if op == "constant":
                known[each] = functions.constant(number)
                continue
            if op == "load":
                value = self._load(int(number), column, valid, aligned)
            else:
                value = getattr(functions, op)(*(known[n] for n in arguments))
            # A term that is read once stays an expression, so TVM can fuse it into a multiply-add.
            known[each] = functions.hold(value) if self._reads[each] > 1 else value
        return known[place]

    def _load(self, operand: int, column: Expr, valid: Expr, aligned: bool) -> Expr:
        """Load a vector of an operand: by broadcast, as one contiguous load, or lane by lane."""
        array, start = self._arrays[operand], self._starts[operand]
        runs = self._formula.operands[operand].layout.axes[1]
        dtype, lanes = self._functions.dtype, self._functions.lanes
        if is_flat(runs):
            return splat(array.scalar(start), dtype, lanes)
        if comes_in_runs(runs, lanes) and (aligned or len(runs) == 1):
            return array.load(start + _address(runs, column), valid)
        gathered = Memory.stack(lanes, dtype, lanes)
        gathered.store(0, splat(0, dtype, lanes))

        def gather(lane: Expr) -> None:
            gathered.store_scalar(lane, array.scalar(start + _address(runs, column + lane)))

        if isinstance(valid, int):
            for lane in range(min(valid, lanes)):
                gather(lane)
        else:
            with loop(0, smaller(valid, lanes)) as lane:
                gather(lane)
        return gathered.load(0)


def offset(runs: Runs, place: Expr) -> Expr:
    """Return the offset of a place along an axis, evaluated once."""
    return let(_address(runs, place))


def _address(runs: Runs, place: Expr) -> Expr:
    """Two sizes that vary are divided at run time, since their quotient may be no polynomial."""
    return address(runs, index(place) if symbols_of(runs[1:]) else place)
