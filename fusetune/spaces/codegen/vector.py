"""Explicit SIMD in TVM's IR builder: loops, and loads and stores that stop at an array's edge."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.target.codegen import llvm_version_major

from fusetune.arrays import Argument, numpy_dtype
from fusetune.sizes import Size, least, most

Expr = Any  # an expression of TVM's, a Python number, or a `Size`

_ANY_VALUE = 15  # TVM's number for the field of a TVMFFIAny that holds its value


def index(value: Expr) -> Expr:
    if isinstance(value, Size):
        return value.__tvm_ffi_value__()
    return tirx.const(value, "int64") if isinstance(value, int) else value


def let(value: Expr) -> Expr:
    """Evaluate `value` here, once."""
    return value if isinstance(value, int | Size | tirx.IntImm) else T.Bind(value)


def smaller(a: Expr, b: Expr) -> Expr:
    is_less = _decided(b - a) if _are_sizes(a, b) else None
    return tirx.min(index(a), index(b)) if is_less is None else a if is_less else b


def larger(a: Expr, b: Expr) -> Expr:
    is_less = _decided(b - a) if _are_sizes(a, b) else None
    return tirx.max(index(a), index(b)) if is_less is None else b if is_less else a


def below(a: Expr, b: Expr) -> Expr:
    """Return a < b for `branch`: as a Python bool if it is the same at every size."""
    if _are_sizes(a, b) and (least(b - a) > 0 or most(b - a) <= 0):
        return least(b - a) > 0
    return index(a) < index(b)


def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
    """Return the whole number `a` if the condition holds, and else `b`."""
    if isinstance(condition, bool):
        return a if condition else b
    return tirx.Select(condition, index(a), index(b))


def divided(a: Expr, b: Expr) -> Expr:
    """Return a // b, where neither is negative.

    TVM's own // allows for either sign of a variable divisor, and is slow to compile if it nests.
    """
    return a // b if isinstance(b, int) else tirx.truncdiv(index(a), index(b))


def _are_sizes(*values: Expr) -> bool:
    return all(isinstance(each, int | Size) for each in values)


def _decided(gap: int) -> bool | None:
    """Return True if a size is never negative, False if it is never positive, or else None."""
    return True if least(gap) >= 0 else False if most(gap) <= 0 else None


@contextmanager
def function(name: str) -> Iterator[Any]:
    """Open a PrimFunc whose arrays don't alias, and yield its IR builder."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({"global_symbol": name, "tirx.noalias": True})
        yield builder


def hold(value: Expr, dtype: str, lanes: int) -> Expr:
    """Evaluate a vector once, through memory that LLVM turns into a register.

    TVM's simplifier expands every use of a `let`, which takes it minutes when they nest.
    """
    memory = Memory.stack(lanes, dtype, lanes)
    memory.store(0, value)
    return memory.load(0)


def opaque(value: Expr) -> Expr:
    """Evaluate a whole number once, as `let` does, but hide its formula from TVM's simplifier.

    That takes minutes over indices that are made of nested divisions. LLVM still sees through it.
    """
    if isinstance(value, int | tirx.IntImm):
        return value
    memory = Memory.stack(1, "int64", 1)
    memory.store_scalar(0, index(value))
    return T.Bind(memory.scalar(0))


@contextmanager
def loop(start: Expr, stop: Expr) -> Iterator[Expr]:
    """Emit a loop that is never unrolled, and yield its variable.

    For a single iteration it yields a constant instead, which folds in Python.
    """
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        yield start
        return
    with T.serial(index(0), index(stop - start), unroll=False) as step:
        yield start + step


@contextmanager
def each_thread(count: int) -> Iterator[Expr]:
    """Emit code that `count` threads run at once, and yield the number of each."""
    if count == 1:
        yield 0
        return
    with T.parallel(index(0), index(count)) as thread:
        yield thread


def share(count: Expr, parts: Expr, part: Expr) -> tuple[Expr, Expr]:
    """Return the range of `count` items that part number `part` of `parts` takes."""
    if isinstance(parts, int) and parts == 1:
        return 0, count
    return let(divided(part * count, parts)), let(divided((part + 1) * count, parts))


@contextmanager
def each_block(span: tuple[Expr, Expr], size: Expr) -> Iterator[tuple[Expr, tuple[Expr, Expr]]]:
    """Emit a loop over a span's blocks of at most `size`, and yield each one's number and span."""
    start, stop = span
    with loop(0, divided(stop - start + size - 1, size)) as number:
        first = let(start + number * size)
        yield number, (first, let(smaller(first + size, stop)))


def each_run(length: Expr, size: int, body: Callable[[Expr, Any], None]) -> None:
    """Emit `body(start, count)` in a loop over whole runs of `size`, then for what is left.

    If the length is known only at run time, so is the last count. It is from 1 to `size` - 1.
    """
    if below(length, size) is not True:
        with loop(0, length // size) as run:
            body(let(run * size), size)
    rest = let(length % size) if size > 1 else 0
    branch(below(0, rest), lambda: body(length - rest, rest))


def switch(value: Expr, choices: Sequence[int], body: Callable[[int], None]) -> None:
    """Emit `body(choice)` for each of the ascending choices, and run the one that `value` is."""
    if len(choices) == 1:
        body(choices[0])
        return
    low, high = choices[: len(choices) // 2], choices[len(choices) // 2 :]
    branch(below(value, high[0]), *(partial(switch, value, each, body) for each in (low, high)))


def branch(
    condition: Expr, then: Callable[[], None], otherwise: Callable[[], None] | None = None
) -> None:
    """Emit an `if`. When the condition is a Python bool, only the side that is taken is emitted."""
    if isinstance(condition, bool):
        if condition:
            then()
        elif otherwise:
            otherwise()
        return
    with T.If(condition):
        with T.Then():
            then()
        if otherwise:
            with T.Else():
                otherwise()


def splat(value: Expr, dtype: str, lanes: int) -> Expr:
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes)


def transpose(square: Sequence[Expr]) -> list[Expr]:
    """Transpose lanes × lanes values in registers, by swapping ever larger off-diagonal blocks."""
    vectors, lanes = list(square), len(square)
    span = 1
    while span < lanes:
        low = [lanes + i - span if i & span else i for i in range(lanes)]
        high = [lanes + i if i & span else i + span for i in range(lanes)]
        for top in (i for i in range(lanes) if not i & span):
            pair = [vectors[top], vectors[top + span]]
            vectors[top] = let(tirx.Shuffle(pair, low))
            vectors[top + span] = let(tirx.Shuffle(pair, high))
        span *= 2
    return vectors


def lane_sum(vector: Expr, lanes: int) -> Expr:
    """Add up a vector's lanes, by adding its halves until one lane is left."""
    while lanes > 1:
        lanes //= 2
        low, high = list(range(lanes)), list(range(lanes, 2 * lanes))
        vector = let(tirx.Shuffle([vector], low) + tirx.Shuffle([vector], high))
    return vector


@dataclass(frozen=True)
class Memory:
    """A flat array that holds `dtype`, and whose vectors are loaded and stored as `sum_dtype`."""

    buffer: Any
    dtype: str
    sum_dtype: str
    lanes: int

    @classmethod
    def parameters(cls, arguments: Sequence[Argument], sum_dtype: str, lanes: int) -> list[Memory]:
        """Declare the function's signature, and view each array as flat."""

        def declare(make: Any, shape: Sequence[int], dtype: str, data: Any = None) -> Any:
            # Promising no more than element alignment lets any numpy array in without a copy.
            align = numpy_dtype(dtype).itemsize
            return make([*map(index, shape)], dtype, data=data, align=align, layout=None)

        def flat(argument: Argument, shaped: Any) -> Memory:
            # TVM's own bfloat16 pass misreads a second view of an array, so we convert the bits.
            held = {"bfloat16": "uint16", "bool": "uint8"}.get(argument.dtype, argument.dtype)
            buffer = declare(T.decl_buffer, [argument.size], held, shaped.data)
            return cls(buffer, argument.dtype, sum_dtype, lanes)

        shaped = [T.arg(each.name, declare(T.buffer, each.shape, each.dtype)) for each in arguments]
        return list(map(flat, arguments, shaped))

    @classmethod
    def scratch(cls, size: int, dtype: str, lanes: int) -> Memory:
        """Allocate from the thread's workspace pool, which keeps the memory between calls."""
        return cls(T.alloc_buffer([index(opaque(size))], dtype, layout=None), dtype, dtype, lanes)

    @classmethod
    def stack(cls, size: int, dtype: str, lanes: int) -> Memory:
        """Allocate on the stack. LLVM uses registers instead if every index is a constant."""
        # Without the annotation TVM calls its workspace allocator, about 100 cycles a tile.
        on_stack = {"disable_lower_builtin": True}
        buffer = T.alloc_buffer([index(size)], dtype, layout=None, annotations=on_stack)
        return cls(buffer, dtype, dtype, lanes)

    @classmethod
    def zeros(cls, size: int, lanes: int) -> Memory:
        """Allocate float32 zeros for `either` to choose.

        TVM tells LLVM that no two buffers overlap, so stores of our own would be dropped as dead.
        """
        memory, size_bytes = cls.scratch(size, "float32", lanes), index(4 * size)
        filling = memory._address(0), tirx.const(0, "int8"), size_bytes, tirx.const(False, "bool")
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.memset", *filling))
        return memory

    def scalar(self, at: Expr) -> Expr:
        return self._read(at, 1)

    def store_scalar(self, at: Expr, value: Expr) -> None:
        T.buffer_store(self.buffer, value, [index(at)])

    def load(self, at: Expr, valid: Expr = None) -> Expr:
        """Load one vector. Lanes from `valid` on aren't read, and are zero.

        If `valid` is known only at run time, it may be any number, even a negative one.
        """
        if not isinstance(valid, int | None):
            zero = splat(0, str(self.buffer.dtype), self.lanes)
            operands = self._address(at), *_masking(self._mask(valid)), zero
            loaded = tirx.call_llvm_intrin(zero.ty.dtype, "llvm.masked.load", *operands)
            return self._widened(T.Bind(loaded), self.lanes)
        # Load a short vector, because TVM's masked loads read past the array's end.
        count = min(valid or self.lanes, self.lanes)
        value = self._read(at, count)
        if count == self.lanes:
            return value
        picks = [self.lanes + lane if lane < count else lane for lane in range(self.lanes)]
        return tirx.Shuffle([splat(0, self.sum_dtype, self.lanes), value], picks)

    def store(self, at: Expr, value: Expr, valid: Expr = None) -> None:
        """Store one vector, or only its first `valid` lanes."""
        is_masked = not isinstance(valid, int | None)
        count = self.lanes if is_masked else min(valid or self.lanes, self.lanes)
        if count < self.lanes:
            value = tirx.Shuffle([value], list(range(count)))
        if self.dtype == "bfloat16":
            value = rounded_to_bfloat16(let(value), count) >> _uint32(16, count)
        held = _vector_type(str(self.buffer.dtype), count)
        if is_masked:
            operands = value.astype(held), self._address(at), *_masking(self._mask(valid))
            T.evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", *operands))
        else:
            T.buffer_store(self.buffer, value.astype(held), [_indices(at, count)])

    def _mask(self, valid: Expr) -> Expr:
        count = index(smaller(valid, self.lanes)).astype("int32")
        return tirx.Ramp(0, 1, self.lanes) < splat(count, "int32", self.lanes)

    def either(self, condition: Expr, at: Expr, other: Memory, size: int) -> Memory:
        """View `size` elements: this array's from `at` if the condition holds, else the other's."""
        # TVM's passes fail on a select between pointers, so both go in a table.
        table = T.Bind(tirx.tvm_stack_alloca("tvm_ffi_any", 2))
        for place, pointer in enumerate((other._address(0), self._address(at))):
            T.evaluate(tirx.tvm_struct_set(table, place, _ANY_VALUE, pointer))
        data = T.Bind(tirx.tvm_struct_get(table, condition.astype("int32"), _ANY_VALUE, pointer.ty))
        view = T.decl_buffer([index(size)], self.dtype, data=data, align=4, layout=None)
        return replace(self, buffer=view)

    def _address(self, at: Expr) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, [index(at)]))

    def prefetch(self, at: Expr, locality: int = 3) -> None:
        """Prefetch an element, to L1 at locality 3 or to L2 at locality 2.

        An address out of bounds is harmless.
        """
        T.evaluate(
            tirx.call_llvm_intrin("void", "llvm.prefetch", self._address(at), 0, locality, 1)
        )

    def _read(self, at: Expr, count: int) -> Expr:
        return self._widened(tirx.BufferLoad(self.buffer, [_indices(at, count)]), count)

    def _widened(self, value: Expr, count: int) -> Expr:
        if self.dtype != "bfloat16":
            return value.astype(_vector_type(self.sum_dtype, count))
        bits = value.astype(_vector_type("uint32", count)) << _uint32(16, count)
        return tirx.reinterpret(_vector_type("float32", count), bits)


def _masking(mask: Expr) -> tuple[Expr, ...]:
    """Return the operands that follow a masked access's address. LLVM 22 drops the alignment."""
    return (mask,) if llvm_version_major() >= 22 else (tirx.const(1, "int32"), mask)


def rounded_to_bfloat16(value: Expr, count: int) -> Expr:
    """Return the bits of float32 values, rounded to bfloat16's precision with ties to even.

    NaN is handled apart, because rounding its bits could overflow.
    """
    bits = tirx.reinterpret(_vector_type("uint32", count), value)
    odd = bits >> _uint32(16, count) & _uint32(1, count)
    rounded = (bits + _uint32(0x7FFF, count) + odd) & _uint32(0xFFFF0000, count)
    return tirx.Select(tirx.isnan(value), _uint32(0x7FC00000, count), rounded)


def _uint32(value: int, count: int) -> Expr:
    return splat(value, "uint32", count) if count > 1 else tirx.const(value, "uint32")


def _indices(at: Expr, count: int) -> Expr:
    return tirx.Ramp(index(at), index(1), count) if count > 1 else index(at)


def _vector_type(dtype: str, count: int) -> str:
    return f"{dtype}x{count}" if count > 1 else dtype
