"""The three forms that a model's kernels take. Equal kernels are compiled once."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace

from fusetune.graph.formula import MAPS, Formula, Operand, Term, Value
from fusetune.graph.layout import Layout, is_flat
from fusetune.workload import Argument, Gemm


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _flat(*operands: Operand) -> tuple[Argument, ...]:
    return tuple(Argument(f"array{n}", (o.layout.span,), o.dtype) for n, o in enumerate(operands))


@dataclass(frozen=True)
class Product:
    """c = epilogue(a @ b). `gemm` is the bare product, which is what gets tuned.

    Layouts are (batch, row, column), with b's as it is stored. The last axis is contiguous.
    """

    gemm: Gemm
    a: Layout
    b: Layout
    c: Layout
    epilogue: Formula

    @classmethod
    def plain(cls, gemm: Gemm) -> Product:
        """On whole arrays, with the epilogue that it names."""
        terms: dict[Term, int] = {}
        value = Value(terms, Term("product"))
        for name in gemm.epilogue:
            value = value + Value(terms, Term("load")) if name == "bias" else MAPS[name](value)
        by_column = Layout.dense((gemm.n,)).broadcast((gemm.batch * gemm.m, gemm.n))
        operands = (Operand(gemm.out_dtype, by_column),) * ("bias" in gemm.epilogue)
        a, b, c = (
            Layout.dense((gemm.batch, *each.shape[-2:])) for each in (*gemm.inputs[:2], gemm.output)
        )
        return cls(replace(gemm, epilogue=()), a, b, c, Formula(tuple(terms), operands))

    @property
    def arguments(self) -> tuple[Argument, ...]:
        a, b = (Operand(self.gemm.dtype, layout) for layout in (self.a, self.b))
        return _flat(a, b, *self.epilogue.operands, Operand(self.gemm.out_dtype, self.c))

    def named_epilogue(self) -> tuple[str, ...] | None:
        """As a GEMM spec would list it, if one can."""
        terms, operands = self.epilogue.terms, self.epilogue.operands
        steps: list[str] = []
        term = terms[-1]
        while term.op != "product":
            given = sorted((terms[n] for n in term.arguments), key=_is_leaf)
            if term.op == "add" and given[1].op == "load":
                bias = operands[int(given[1].number)]
                rows, columns = bias.layout.axes
                by_column = is_flat(rows) and Layout((columns,)).is_dense
                steps.append("bias" if by_column and bias.dtype == self.gemm.out_dtype else "")
            elif term.op == "maximum" and given[1] == Term("constant", (), 0):
                steps.append("relu")
            else:
                steps.append(term.op if term.op in ("gelu", "silu") else "")
            if not steps[-1] or steps[-1] in steps[:-1]:
                return None
            term = given[0]
        return tuple(reversed(steps))


def _is_leaf(term: Term) -> bool:
    return term.op in ("load", "constant")


@dataclass(frozen=True)
class RowKernel:
    """A formula over each row. A row's reductions come first, and then it is written."""

    formula: Formula
    output: Operand

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.layout.shape

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return _flat(*self.formula.operands, self.output)


@dataclass(frozen=True)
class Fallback:
    """Operators that have no family: TVM's definitions of them, under a default schedule."""

    wiring: str
    arguments: tuple[Argument, ...]
    module_file: str = field(compare=False, repr=False)
    members: tuple[str, ...] = field(compare=False, repr=False)
    sources: tuple[str, ...] = field(compare=False, repr=False)


Kernel = Product | RowKernel | Fallback


@dataclass(frozen=True)
class Place:
    """An element of one of the graph's values."""

    value: str
    offset: int = 0


@dataclass(frozen=True)
class Step:
    """One call. It computes its `members`, and writes the last of them."""

    kernel: Kernel
    reads: tuple[Place, ...]
    members: tuple[str, ...]

    @property
    def writes(self) -> str:
        return self.members[-1]
