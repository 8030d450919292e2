"""Read a spec's samples one at a time, and check each against the first."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fusetune.arrays import Array
from fusetune.devices.interface import as_bytes
from fusetune.errors import InputError
from fusetune.passes.arrays import read_npz, typed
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
    first: dict[str, Array], source: Source, limits: Sequence[IndexLimit]
) -> Iterator[Sample]:
    """Yield the first sample, and each later one that differs from all before it.

    `first` also holds any weights that stay inputs, which every sample then has.
    """
    seen = set()
    names = set(read_npz(source.sample, "sample")) if source.more_samples else set()
    for file in (None, *source.more_samples):
        arrays = first | _like_first(file, first, names, source) if file else first
        for limit in (limit for limit in limits if limit.name in arrays):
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
    file: Path, first: Mapping[str, Array], names: set[str], source: Source
) -> dict[str, Array]:
    arrays = read_npz(file, "sample")
    assert source.sample
    if arrays.keys() != names:
        raise InputError(
            f"workload.sample: {file.name} holds {', '.join(sorted(arrays)) or 'nothing'}, and "
            f"{source.sample.name} holds {', '.join(sorted(names))}. Give each the same inputs."
        )
    for name, array in arrays.items():
        if array.shape != first[name].shape:
            raise InputError(
                f"workload.sample: {name} is {[*array.shape]} in {file.name}, and "
                f"{[*first[name].shape]} in {source.sample.name}. A model's sizes are fixed, so "
                "pad or cut every sample to the same ones."
            )
    key = f"sample: {file.name}"
    return {name: typed(key, name, a, first[name].dtype.name) for name, a in arrays.items()}
