"""An export's kernel for one shape, and a fast path for calling it on numpy arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusetune.arrays import Argument, numpy_dtype
from fusetune.devices import native
from fusetune.export.arrays import overlap
from fusetune.export.dispatch import on_threads
from fusetune.export.manifest import Entry

# Takes the unbound inputs and `out`. Returns the output, or None if the fast path doesn't apply.
Shortcut = Callable[[Sequence[Any], Any], Any]

# For a smaller output, aligning it takes longer than it saves.
_ALIGN_FROM_BYTES = 128 * 1024


@dataclass(frozen=True)
class Variant:
    """The loaded kernel for one shape, with the inputs that `Kernel.bind` has fixed.

    `last_arguments` returns the arrays that a model takes after its outputs.
    """

    entry: Entry
    function: Any
    pack_b: Any
    last_arguments: Callable[[], tuple[Any, ...]] = tuple
    bound: Mapping[str, Any] = field(default_factory=dict)
    replays: dict[Any, Any] = field(default_factory=dict)  # a CUDA model's graphs, by stream

    @property
    def unbound(self) -> tuple[Argument, ...]:
        """The inputs that a call must give."""
        return tuple(each for each in self.entry.inputs if each.name not in self.bound)


def shortcut(variants: Sequence[Variant], threads: int) -> Shortcut:
    """Build the fast path for numpy arrays that need no copying, packing or check of their values.

    The general path takes 10 µs longer.
    """
    calls: dict[tuple[tuple[int, ...], ...], Shortcut] = {}
    takes = [tuple((each.shape, each.dtype) for each in variant.unbound) for variant in variants]
    counts = Counter(takes)
    for variant, taken in zip(variants, takes, strict=True):
        if counts[taken] > 1:  # ambiguous, which the general path reports
            continue
        free = variant.unbound
        packs = variant.entry.packed_b and variant.entry.packed_input not in variant.bound
        any_address = variant.entry.alignment_bytes == 1  # true only of the built-in kernels
        checks = any(limit.name not in variant.bound for limit in variant.entry.input_limits)
        needs_views = any(each.dtype == "bfloat16" for each in variant.entry.arguments)
        if free and any_address and not (packs or checks or needs_views):
            calls.setdefault(tuple(each.shape for each in free), _direct_call(variant, threads))

    def call(inputs: Sequence[Any], out: Any) -> Any:
        shapes = []
        for array in inputs:
            if type(array) is not np.ndarray or not array.flags.carray:
                return None
            shapes.append(array.shape)
        direct = calls.get(tuple(shapes))
        return direct and direct(inputs, out)

    return call


def _direct_call(variant: Variant, threads: int) -> Shortcut:
    """Build one variant's fast path, for arrays whose shapes are known to match."""
    inputs, (output,), function = variant.entry.inputs, variant.entry.outputs, variant.function
    template = [variant.bound.get(each.name) for each in inputs]
    slots = [(i, numpy_dtype(a.dtype)) for i, a in enumerate(inputs) if a.name not in variant.bound]
    bound = [array for name, array in variant.bound.items() if name != variant.entry.packed_input]
    shape, dtype = output.shape, numpy_dtype(output.dtype)
    empty: Any = native.aligned_empty if output.nbytes >= _ALIGN_FROM_BYTES else np.empty

    def call(arrays: Sequence[Any], out: Any) -> Any:
        if out is not None and not (
            type(out) is np.ndarray
            and out.shape == shape
            and out.dtype is dtype
            and out.flags.carray
            and not (bound and any(overlap(out, array) for array in bound))
        ):
            return None
        arguments = template.copy()
        for position, (slot, expected) in enumerate(slots):
            arguments[slot] = array = arrays[position]
            if array.dtype is not expected or (out is not None and np.may_share_memory(out, array)):
                return None
        c = empty(shape, dtype) if out is None else out
        if threads > 1:
            on_threads(threads, function, *arguments, c)
        else:
            function(*arguments, c)
        return c

    return call
