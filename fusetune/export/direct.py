"""The fast path on the CPU, which passes arrays as they are and lets the library check them.

A library refuses an array of the wrong type, shape, layout or device before it writes anything.
The call then takes the general path, which copies the array or says what is wrong with it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import call as called
from operator import itemgetter
from typing import Any

import numpy as np
import tvm_ffi

from fusetune.arrays import Argument, numpy_dtype
from fusetune.devices import native
from fusetune.export.arrays import bounds_of, is_negated
from fusetune.export.dispatch import on_threads
from fusetune.export.variant import Variant
from fusetune.sizes import Symbol, at, defining_axes

# Takes a call's positional inputs, its keywords and `out`. Returns None if it didn't run.
Direct = Callable[[Sequence[Any], Mapping[str, Any], Any], Any]

_ALIGN_FROM_BYTES = 128 * 1024  # for a smaller output, aligning it takes longer than it saves
_MOST_REMEMBERED = 1024  # sets of sizes
_REFUSALS = (ValueError, TypeError, BufferError, RuntimeError, AttributeError, LookupError)


def never(inputs: Sequence[Any], named: Mapping[str, Any], out: Any) -> None:
    """The fast path of a kernel that has none."""


class BySignature:
    """The fast path of several kernels, which remembers what the general path chose."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._chosen: dict[tuple[Any, ...], Direct] = {}
        self._directs: dict[int, Direct] = {}

    def call(self, inputs: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
        try:
            direct = self._chosen[_signature(inputs, named)]
        except _REFUSALS:
            return None
        return direct(inputs, named, out)

    def remember(self, inputs: Sequence[Any], named: Mapping[str, Any], variant: Variant) -> None:
        if len(self._chosen) >= _MOST_REMEMBERED:
            self._chosen.clear()
        if id(variant) not in self._directs:
            self._directs[id(variant)] = direct_call(variant, self._threads)
        try:
            self._chosen[_signature(inputs, named)] = self._directs[id(variant)]
        except _REFUSALS:  # DLPack doesn't ask an array to have a shape
            return


def _signature(inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    return *named, *[(each.shape, each.dtype) for each in (*inputs, *named.values())]


def _has_fast_path(variant: Variant) -> bool:
    entry = variant.entry
    packs = entry.packed_b and entry.packed_input not in variant.bound
    updates = len(entry.arguments) < len(entry.inputs) + len(entry.outputs)
    limited = {limit.name for limit in entry.input_limits}
    # Only a model's driver looks at values, and only at whole numbers.
    has_unchecked_values = any(
        each.name in limited and not (entry.checks_arrays and entry.model and "int" in each.dtype)
        for each in variant.unbound
    )
    is_unusual = not entry.checks_arrays and (entry.sizes or len(entry.outputs) > 1)
    obstacles = packs, updates, has_unchecked_values, is_unusual
    return entry.alignment_bytes == 1 and not any(obstacles)


def direct_call(variant: Variant, threads: int) -> Direct:
    """Build one kernel's fast path."""
    if not _has_fast_path(variant):
        return never
    entry, last = variant.entry, variant.last_arguments
    names = [each.name for each in variant.unbound]
    count, output_count = len(names), len(entry.outputs)
    keywords = [_getter(names[given:]) for given in range(count + 1)]
    # The library's inputs are picked from the caller's, followed by the bound ones.
    bound = tuple(_as_tensor(each) for each in variant.bound.values())
    in_order = _getter([[*names, *variant.bound].index(each.name) for each in entry.inputs])
    axes, allocators = _output_allocators(variant)
    fixed = None if axes else allocators()
    is_single = output_count == 1 and not entry.model
    overlaps = None if entry.checks_arrays else _overlap_test(variant)
    function = variant.function if threads == 1 else partial(on_threads, threads, variant.function)

    def call(inputs: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
        if len(inputs) + len(named) != count:
            return None
        try:
            if named:
                inputs = (*inputs, *keywords[len(inputs)](named))
            if "torch" in sys.modules and _has_negated(inputs):
                return None
            if out is None:
                allocate = fixed or allocators(*[inputs[n].shape[axis] for n, axis in axes])
                outputs = (allocate[0](),) if output_count == 1 else (*map(called, allocate),)
            else:
                outputs = out if type(out) is tuple else (out,)
                for each in outputs:
                    if type(each) is not np.ndarray and not _is_plain_torch(each):
                        return None  # TVM wouldn't see that it is read-only or negated
                if len(outputs) != output_count or (overlaps and overlaps(inputs, outputs[0])):
                    return None
            function(*(in_order((*inputs, *bound)) if bound else inputs), *outputs, *last())
        except _REFUSALS:
            return None
        return (outputs[0] if out is None else out) if is_single else outputs

    return call


def _getter(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Return an `itemgetter` that gives a tuple however few the keys are."""
    if len(keys) > 1:
        return itemgetter(*keys)
    return (lambda items: (items[keys[0]],)) if keys else (lambda _: ())


def _as_tensor(array: Any) -> Any:
    """Convert an array once, which TVM would otherwise do at each call."""
    return tvm_ffi.from_dlpack(array) if isinstance(array, np.ndarray) else array


def _output_allocators(
    variant: Variant,
) -> tuple[list[tuple[int, int]], Callable[..., list[Callable[[], Any]]]]:
    """Return the inputs' axes that fix the free sizes, and a function of their lengths.

    That function returns an allocator for each output. It raises if a size is out of range.
    """
    entry = variant.taking({}).entry
    axes = defining_axes([each.shape for each in entry.inputs if each.name not in variant.bound])
    kinds = [*dict.fromkeys((each.shape, each.dtype) for each in entry.outputs)]
    in_order = _getter([kinds.index((each.shape, each.dtype)) for each in entry.outputs])

    @lru_cache(_MOST_REMEMBERED)
    def allocators(*lengths: int) -> Any:
        if any(map(Symbol.complaint, axes, lengths)):
            raise ValueError
        point = {symbol.name: length for symbol, length in zip(axes, lengths, strict=True)}
        return in_order([_allocator(at(shape, point), dtype) for shape, dtype in kinds])

    return [*axes.values()], allocators


def _allocator(shape: tuple[int, ...], dtype: str) -> Callable[[], Any]:
    is_large = Argument("", shape, dtype).nbytes >= _ALIGN_FROM_BYTES
    return partial(native.aligned_empty if is_large else np.empty, shape, numpy_dtype(dtype))


def _is_plain_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(array) is torch.Tensor and not array.is_neg()


def _has_negated(arrays: Sequence[Any]) -> bool:
    for each in arrays:  # noqa: SIM110 (a generator would cost more than the test)
        if type(each) is not np.ndarray and is_negated(each):
            return True
    return False


def _overlap_test(variant: Variant) -> Callable[[Sequence[Any], Any], bool]:
    """Return a test of whether the one output overlaps the caller's inputs or the bound ones."""
    bound, output_bytes = tuple(variant.bound.values()), variant.entry.outputs[0].nbytes
    sizes = [each.nbytes for each in variant.unbound]
    sizes += (end - start for start, end in map(bounds_of, bound))

    def overlaps(inputs: Sequence[Any], output: Any) -> bool:
        for number, each in enumerate((*inputs, *bound)):
            if type(each) is type(output) is np.ndarray:
                if np.may_share_memory(each, output):
                    return True
            elif -sizes[number] < _address(each) - _address(output) < output_bytes:
                return True
        return False

    return overlaps


def _address(array: Any) -> int:
    return (tvm_ffi.from_dlpack(array) if isinstance(array, np.ndarray) else array).data_ptr()
