"""The calls that run a model, and the kernel for operators that no pattern takes."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import ClassVar

from fusetune.arrays import Argument
from fusetune.sizes import symbol_named, symbols_of
from fusetune.workloads.graph.formula import Operand
from fusetune.workloads.workload import Kernel


def digest_of(value: object) -> str:
    """Hash plain data.

    Class and field names are left out, so that a rename orphans no stored result. So are a
    dataclass's fields whose metadata says `added_later`, while they all have their defaults.
    """
    return hashlib.sha256(repr(_values(value)).encode()).hexdigest()[:16]


def _values(value: object) -> object:
    if is_dataclass(value):
        held = [(each, getattr(value, each.name)) for each in fields(value) if each.compare]
        later = [(each, part) for each, part in held if each.metadata.get("added_later")]
        if all(part == each.default for each, part in later):
            held = [(each, part) for each, part in held if not each.metadata.get("added_later")]
        return [_values(part) for _, part in held]
    return [*map(_values, value)] if isinstance(value, list | tuple) else value


def flat_arguments(*operands: Operand) -> tuple[Argument, ...]:
    """Return the arguments of a kernel that addresses each operand as a flat array."""
    return tuple(Argument(f"array{n}", (o.layout.span,), o.dtype) for n, o in enumerate(operands))


@dataclass(frozen=True)
class Fallback(Kernel):
    """A kernel for operators that no pattern takes. A worker makes a TIR workload of it.

    If its sizes vary, it isn't tuned, and is built with no config.
    """

    op: ClassVar[str] = "tir"
    function: ClassVar[str] = "default"
    always_tuned: ClassVar[bool] = False

    wiring: str  # each operator's definition and inputs, which identify the kernel
    arguments: tuple[Argument, ...]
    module_file: str = field(compare=False, repr=False)
    members: tuple[str, ...] = field(compare=False, repr=False)
    sources: tuple[str, ...] = field(compare=False, repr=False)
    slug: str = field(compare=False, repr=False)  # its operators' names
    named: tuple[tuple[str, int], ...] = field(default=(), metadata={"added_later": True})
    """The name of TVM's variable for each named size, with the `Size` or else its value."""

    @cached_property
    def name(self) -> str:
        return " ".join([self.op, self.slug, digest_of(self)[:8], *map(str, self.arguments)])

    @property
    def tuned_as(self) -> Fallback | None:
        return None if symbols_of(self.named) else self

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return True


def named_sizes(wiring: str, arguments: tuple[Argument, ...]) -> tuple[tuple[str, int], ...]:
    """Return a Fallback's `named`. A size may be only in an attribute, as an arange's start is."""
    in_attributes = [*map(symbol_named, re.findall(r"\bsize_\d+_\d+_\w+", wiring))]
    symbols = symbols_of((in_attributes, arguments))
    return tuple((f"size_{e.least}_{e.most}_{e.name}", e.size) for e in symbols)


@dataclass(frozen=True)
class Place:
    """A position in one of the graph's values, as an offset in elements."""

    value: str
    offset: int = 0


@dataclass(frozen=True)
class Step:
    """One kernel call. It computes its `members`, and writes the last of them."""

    kernel: Kernel
    reads: tuple[Place, ...]
    members: tuple[str, ...]

    @property
    def writes(self) -> str:
        return self.members[-1]
