"""Read a library's cubins and their kernel tables back from what `runners/stub.py` serialised."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from fusetune.tuning.standalone.objects import NotPossible

_EXTENTS = (
    *(f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"),
    "tirx.use_dyn_shared_memory",
)
_FLOAT32, _TENSOR_MAP = (2, 32, 1), (1,)  # a DLDataType, and an argument's tag


@dataclass(frozen=True)
class Cubin:
    kernel: int  # the export's kernel that launches it
    image: bytes
    launches: tuple[tuple[str, str, str], ...]  # a name, arguments and extents, as in tables.h


class _Reader(io.BytesIO):
    def count(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def sized(self) -> bytes:
        return self.read(self.count())

    def listed(self, form: str) -> list[tuple[int, ...]]:
        return [*struct.iter_unpack(form, self.read(self.count() * struct.calcsize(form)))]


def read_cubins(imports: bytes, kernel: int) -> Iterator[Cubin]:
    reader = _Reader(_Reader(imports).sized())
    _, children, _ = reader.listed("<Q"), reader.listed("<Q"), reader.sized()  # the import tree
    for _child in children:
        reader.sized()  # the module's kind
        module = _Reader(reader.sized())
        module.sized()  # its format
        launches = tuple(_launch(module) for _ in range(module.count()))
        yield Cubin(kernel, module.sized(), launches)


def _launch(reader: _Reader) -> tuple[str, str, str]:
    name, _, types = reader.sized().decode(), reader.sized(), reader.listed("<BBH")
    extents = [reader.sized().decode() for _ in range(reader.count())]
    tags = dict(enumerate(reader.listed("<i")))
    if unknown := [each for each in extents if each not in _EXTENTS]:
        raise NotPossible(f"{name} is launched with {unknown[0]}, which needs TVM's runtime.")
    letters = (
        "m" if tags.get(place) == _TENSOR_MAP else "f" if each == _FLOAT32 else "v"
        for place, each in enumerate(types)
    )
    return name, "".join(letters), "".join(str(_EXTENTS.index(each)) for each in extents)
