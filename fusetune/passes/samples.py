"""Read a spec's samples one at a time, and check each against the first."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusetune.arrays import Argument, Array
from fusetune.devices.interface import as_bytes
from fusetune.errors import InputError
from fusetune.passes.arrays import read_npz, typed
from fusetune.sizes import is_varying
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.model import IndexLimit


class Sample(NamedTuple):
    name: str  # for messages
    arrays: dict[str, Array]
    digest: str

    @property
    def is_constant(self) -> bool:
        """Whether it is a placeholder, such as all zeros."""
        arrays = [each for each in self.arrays.values() if each.size > 1]
        return bool(arrays) and all((each == each.flat[0]).all() for each in arrays)


def distinct_samples(
    first: dict[str, Array],
    source: Source,
    limits: Sequence[IndexLimit],
    inputs: Sequence[Argument],
) -> Iterator[Sample]:
    """Yield the first sample, and each later one that differs from all before it.

    `first` also holds any weights that stay inputs, which every sample then has.
    """
    seen, shapes = set(), {each.name: each.shape for each in inputs}
    names = set(read_npz(source.sample, "sample")) if source.more_samples else set()
    for file in (None, *source.more_samples):
        arrays = first | _like_first(file, first, names, source, shapes) if file else first
        for limit in (
            limit for limit in limits if limit.name in arrays and arrays[limit.name].size
        ):
            if complaint := limit.complaint(arrays[limit.name]):
                where = f"workload.sample: in {file.name}" if file else "In workload.sample"
                raise InputError(f"{where}, {complaint}")
        digest = hashlib.sha256()
        for name in sorted(arrays):
            digest.update(as_bytes(arrays[name]).data)
        if digest.digest() not in seen:
            seen.add(digest.digest())
            yield Sample(file.name if file else "random inputs", arrays, digest.hexdigest())


def _like_first(
    file: Path,
    first: Mapping[str, Array],
    names: set[str],
    source: Source,
    shapes: Mapping[str, Shape],
) -> dict[str, Array]:
    arrays = read_npz(file, "sample")
    assert source.sample
    if arrays.keys() != names:
        raise InputError(
            f"workload.sample: {file.name} holds {', '.join(sorted(arrays)) or 'nothing'}, and "
            f"{source.sample.name} holds {', '.join(sorted(names))}. Give each the same inputs."
        )
    for name, array in arrays.items():
        axes = zip(array.shape, shapes[name], strict=False)
        if array.ndim != first[name].ndim or any(n != m and not is_varying(m) for n, m in axes):
            raise InputError(
                f"workload.sample: {name} is {[*array.shape]} in {file.name}, and "
                f"{[*first[name].shape]} in {source.sample.name}. A model's sizes are fixed unless "
                "workload.sizes gives them ranges, so pad or cut every sample to the same ones."
            )
    key = f"sample: {file.name}"
    return {name: typed(key, name, a, first[name].dtype.name) for name, a in arrays.items()}


def fitted(array: Array, shape: Shape) -> Array | None:
    """Crop an array to a shape, or repeat it until it fills that. Return None if it is empty."""
    for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
        if old != new:
            if not old:
                return None if math.prod(shape) else np.zeros(shape, array.dtype)
            array = array.take(np.arange(new) % old, axis)
    return array


def with_open_rows(array: Array, sample: Array) -> Array:
    """Return an array whose rows all start with 1, if it was made from a mask of zeros and ones.

    A cropped mask may hide all of a row, or under a causal mask all that its first token sees.
    """
    if not (array.ndim and array.size and sample.any() and np.isin(sample, (0, 1)).all()):
        return array
    opened = array.copy()
    opened[..., 0] = 1
    return opened
