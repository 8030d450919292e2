"""Sizes that are known only when a kernel is called, as polynomials of named sizes.

A `Size` stands wherever a whole number does in a shape, a stride or an offset. Arithmetic that
gives a constant gives an int. `==` says whether two sizes are the same polynomial. An ordering, or
a truth value, must hold throughout the ranges, or else it raises `Undecided`. So code that was
written for ints is either right at every size, or fails as it builds.
"""

from __future__ import annotations

import ast
import dataclasses
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

T = TypeVar("T")
Point = Mapping[str, int]
"""A value for each named size."""

_LARGEST_GRID = 2**21  # of the points at which a size is evaluated, to find its exact bounds


class Undecided(Exception):
    """Raised if a question about sizes has no one answer throughout their ranges."""


@dataclass(frozen=True, order=True)
class Symbol:
    """A named size and its range. The name is an ASCII identifier, which C source may hold."""

    name: str
    least: int
    most: int

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return _size({(self,): 1})

    def complaint(self, value: int) -> str | None:
        """Return an error message if the value is out of range, or else None."""
        if self.least <= value <= self.most:
            return None
        return f"{self.name} is {value}, and must be from {self.least} to {self.most}."


@dataclass(frozen=True)
class Quotient:
    """A size that is divided and rounded down, as a strided convolution's length is."""

    dividend: Size
    divisor: int

    def __str__(self) -> str:
        return f"(({self.dividend})//{self.divisor})"


_Factors = tuple[Symbol | Quotient, ...]
_Terms = Mapping[_Factors, int]

if TYPE_CHECKING:  # so that shapes keep the type tuple[int, ...]
    _Number = int
else:
    _Number = object


def _arithmetic(name: str, of_terms: Callable[[_Terms, _Terms], Any], reflected: bool) -> Any:
    """Return a method for an operator. Beside one of TVM's expressions, a size becomes one too."""

    def method(self: Size, other: Any) -> Any:
        if isinstance(other, Size | int | np.integer):
            pair, compute = (_terms(self), _terms(other)), of_terms
        elif hasattr(other, "ty"):
            pair, compute = (self.__tvm_ffi_value__(), other), getattr(operator, name)
        else:
            return NotImplemented
        return compute(*(pair[::-1] if reflected else pair))

    return method


def _ordering(name: str) -> Any:
    def decide(a: _Terms, b: _Terms) -> bool:
        answers = {getattr(operator, name)(each, 0) for each in bounds(_subtract(a, b))}
        if len(answers) > 1:
            raise Undecided(f"it depends on which of {_size(a)} and {_size(b)} is larger")
        return bool(answers.pop())

    return _arithmetic(name, decide, reflected=False)


def _add(a: _Terms, b: _Terms) -> int:
    return _size({factors: a.get(factors, 0) + b.get(factors, 0) for factors in {*a, *b}})


def _subtract(a: _Terms, b: _Terms) -> int:
    return _add(a, {factors: -count for factors, count in b.items()})


def _multiply(a: _Terms, b: _Terms) -> int:
    total = Counter[_Factors]()
    for ours, count in a.items():
        for theirs, other_count in b.items():
            total[tuple(sorted(ours + theirs, key=str))] += count * other_count
    return _size(total)


def _floor_divide(a: _Terms, b: _Terms) -> int:
    dividend, divisor = _size(a), _size(b)
    if isinstance(divisor, Size):
        if (exact := exact_quotient(dividend, divisor)) is None:
            raise Undecided(f"{divisor} may not divide {dividend}")
        return exact
    if divisor < 0:
        return -dividend // -divisor
    whole = _size({factors: count // divisor for factors, count in a.items()})
    rest = dividend - whole * divisor  # whose coefficients are all below the divisor
    least, most = bounds(rest)
    if not isinstance(rest, Size) or least // divisor == most // divisor:
        return whole + least // divisor
    common = math.gcd(divisor, *(count for factors, count in rest.terms if factors))
    if common > 1:
        return whole + rest // common // (divisor // common)
    inner = [each for factors, _ in rest.terms for each in factors if isinstance(each, Quotient)]
    if inner and not is_varying(added := rest - _size({(inner[0],): 1})):
        first = inner[0]  # (x // a + n) // b is (x + n a) // (a b)
        return whole + (first.dividend + added * first.divisor) // (first.divisor * divisor)
    return whole + _size({(Quotient(rest, divisor),): 1})


def _modulo(a: _Terms, b: _Terms) -> int:
    return _size(a) - _floor_divide(a, b) * _size(b)


@dataclass(frozen=True)
class Size(_Number):
    """A sum of terms, each a product of named sizes and a coefficient. It is never a constant."""

    terms: tuple[tuple[_Factors, int], ...]

    __add__, __radd__ = (_arithmetic("add", _add, each) for each in (False, True))
    __sub__, __rsub__ = (_arithmetic("sub", _subtract, each) for each in (False, True))
    __mul__, __rmul__ = (_arithmetic("mul", _multiply, each) for each in (False, True))
    __mod__, __rmod__ = (_arithmetic("mod", _modulo, each) for each in (False, True))
    __floordiv__ = _arithmetic("floordiv", _floor_divide, False)
    __rfloordiv__ = _arithmetic("floordiv", _floor_divide, True)
    __lt__, __le__, __gt__, __ge__ = map(_ordering, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> int:
        return self * -1

    def __bool__(self) -> bool:
        least, most = bounds(self)
        if least <= 0 <= most:
            raise Undecided(f"it depends on whether {self} is 0")
        return True

    def __index__(self) -> int:
        raise Undecided(f"it needs {self} to be fixed")

    def __str__(self) -> str:
        """Write it in Python's syntax, with no spaces. `parse_size` reads that back."""
        parts = (
            "*".join([*([str(count)] if count != 1 or not factors else []), *map(str, factors)])
            for factors, count in self.terms
        )
        return "+".join(parts).replace("+-1*", "-").replace("+-", "-")

    __repr__ = __str__

    def __format__(self, specification: str) -> str:
        return str(self)

    def __tvm_ffi_value__(self) -> Any:
        """Return it as an expression of TVM's, which takes it so in any call."""
        return evaluate(self, variable_of)


def _terms(size: Any) -> _Terms:
    return dict(size.terms) if isinstance(size, Size) else {(): int(size)}


def _degree_order(term: tuple[_Factors, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [*map(str, term[0])]


def _size(terms: _Terms) -> int:
    kept = tuple(sorted((each for each in terms.items() if each[1]), key=_degree_order))
    return Size(kept) if any(factors for factors, _ in kept) else terms.get((), 0)


def is_varying(size: object) -> bool:
    return isinstance(size, Size)


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """Return the quotient if the divisor divides the dividend as a polynomial, or else None."""
    if divisor == 0:
        return None
    if not (is_varying(dividend) or is_varying(divisor)):
        return None if dividend % divisor else dividend // divisor
    quotient, (leading, leading_count) = 0, next(iter(_terms(divisor).items()))
    while dividend != 0:
        factors, count = next(iter(_terms(dividend).items()))
        if count % leading_count or Counter(leading) - Counter(factors):
            return None
        step = _size({(*(Counter(factors) - Counter(leading)).elements(),): count // leading_count})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def evaluate(size: int, value_of: Callable[[Symbol], Any]) -> Any:
    """Compute a size from a value for each name: numbers, arrays, sizes or TVM's expressions."""
    if not isinstance(size, Size):
        return size

    def factor(each: Symbol | Quotient) -> Any:
        if isinstance(each, Symbol):
            return value_of(each)
        return evaluate(each.dividend, value_of) // each.divisor

    return sum(math.prod(map(factor, factors)) * count for factors, count in size.terms)


@lru_cache(2**14)
def bounds(size: int) -> tuple[int, int]:
    """Return the least and the most that a size can be, or wider bounds if those are costly."""
    if not isinstance(size, Size):
        return size, size
    # A size is extreme at an end of each range that it is linear in.
    curved = {
        symbol
        for factors, _ in size.terms
        for each in factors
        if isinstance(each, Quotient) or factors.count(each) > 1
        for symbol in symbols_of(each)
    }
    values = {
        each: range(each.least, each.most + 1) if each in curved else (each.least, each.most)
        for each in symbols_of(size)
    }
    if math.prod(map(len, values.values())) <= _LARGEST_GRID:
        grid = dict(zip(values, np.ix_(*values.values()), strict=True))
        found = evaluate(size, grid.__getitem__)
        return int(found.min()), int(found.max())
    # No factor is negative, and each grows with every name, so each term is extreme at a corner.
    corners = operator.attrgetter("least"), operator.attrgetter("most")
    ends = [sorted(evaluate(Size((term,)), each) for each in corners) for term in size.terms]
    return sum(low for low, _ in ends), sum(high for _, high in ends)


def least(size: int) -> int:
    return bounds(size)[0]


def most(size: int) -> int:
    return bounds(size)[1]


def _parts(value: Any) -> Iterable[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name) for each in dataclasses.fields(value)]
    return value if isinstance(value, tuple | list) else ()


def symbols_of(value: object) -> tuple[Symbol, ...]:
    """Return the named sizes within dataclasses, tuples and lists, in order of their names."""

    def found(part: Any) -> Iterator[Symbol]:
        if isinstance(part, Symbol):
            yield part
        elif not isinstance(part, int | str):
            for each in _parts(part):
                yield from found(each)

    return tuple(sorted(set(found(value))))


def at(value: T, point: Point) -> T:
    """Return a size, or dataclasses and tuples that hold some, with the point's values filled in.

    A dataclass that has a normal form gives it by its method `normalised`.
    """
    given: Any = value
    if isinstance(given, Size):
        return evaluate(given, lambda symbol: point.get(symbol.name, symbol.size))
    if isinstance(given, Symbol) or not (parts := _parts(given)):
        return value
    filled = [at(each, point) for each in parts]
    if all(map(operator.is_, filled, parts)):
        return value
    if isinstance(given, tuple | list):
        return cast(T, getattr(given, "_make", type(given))(filled))
    names = (each.name for each in dataclasses.fields(given))
    given = dataclasses.replace(given, **dict(zip(names, filled, strict=True)))
    return given.normalised() if hasattr(given, "normalised") else given


def defining_axes(shapes: Sequence[Sequence[int]]) -> dict[Symbol, tuple[int, int]]:
    """Return, for each named size, the first shape and axis that it alone is the length of."""
    axes = {
        size: (number, axis)
        for number, shape in reversed([*enumerate(shapes)])
        for axis, size in reversed([*enumerate(shape)])
    }
    return {each: axes[each.size] for each in symbols_of(shapes) if each.size in axes}


def c_expression(size: int, prefix: str) -> str:
    """Write a size in C, with a prefix before each name. No dividend is negative, so / will do."""
    return re.sub(r"\b[A-Za-z_]", rf"{prefix}\g<0>", str(size)).replace("//", "/")


_OPERATORS: Mapping[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_TEXT = 1000


def parse_size(text: str, named: Mapping[str, int]) -> int:
    """Read a size such as "past + 1" from the sizes of its names. Raise ValueError if it isn't."""

    def read(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.Name) and node.id in named:
            return named[node.id]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -read(node.operand)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](read(node.left), read(node.right))
        raise ValueError

    try:
        return read(ast.parse(text.strip() if len(text) < _LONGEST_TEXT else "", mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, Undecided):
        raise ValueError(f"{text!r} is not a sum or product of {', '.join(named)}") from None


@cache
def variable_of(symbol: Symbol) -> Any:
    """Return TVM's variable for a named size. Its name holds the range, for `symbol_named`."""
    from tvm import tirx

    return tirx.Var(f"size_{symbol.least}_{symbol.most}_{symbol.name}", "int64")


def symbol_named(variable_name: str) -> Symbol:
    _, low, high, name = variable_name.split("_", 3)
    return Symbol(name, int(low), int(high))
