"""manifest.json: what an export holds and what it needs. docs/exports.md describes the format."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import GetPydanticSchema, TypeAdapter, ValidationError

from fusetune.arrays import GPU_ALIGNMENT_BYTES, ITEM_BYTES, Argument
from fusetune.errors import InputError, too_new
from fusetune.export.instruction_sets import InstructionSet
from fusetune.sizes import Point, Symbol, at, defining_axes, is_varying, least, parse_size
from fusetune.workloads.model import IndexLimit

FORMAT_VERSION = 3
FILE_NAME = "manifest.json"
_VERSION_KEY, _CHECKSUM_KEY = "fusetune_export", "checksum"
_FIRST_WITH_CHECKSUM = 3


@dataclass(frozen=True)
class _StoredArgument:
    name: str
    shape: tuple[int | str, ...]  # an axis that varies is stored as its text
    dtype: str


_Argument = Annotated[Argument, GetPydanticSchema(lambda _, schema_of: schema_of(_StoredArgument))]


@dataclass(frozen=True)
class ModelEntry:
    """The weights and workspace that a model's function takes last, and its inputs' limits."""

    weights_file: str
    weights_sha256: str
    weights: Argument
    workspace: Argument
    limits: tuple[IndexLimit, ...]


@dataclass(frozen=True)
class Entry:
    """The manifest's record of the kernel for one workload."""

    workload: str
    library: str  # relative to the export
    sha256: str
    function: str  # takes the inputs, then the outputs that are not also inputs
    inputs: tuple[_Argument, ...]
    outputs: tuple[_Argument, ...]
    alignment_bytes: int  # what the kernel assumes of its arrays
    packed_b: Argument | None
    family: str
    config: dict[str, Any]
    time_ms: float | None
    confirmed: bool
    model: ModelEntry | None = None
    predicted: bool = False  # the cost model chose it, and it was not timed
    names: tuple[str, ...] = ()  # of the spec's entries that it serves
    extensions: tuple[str, ...] = ()  # of the CPU's instruction set, which its code needs
    limits: tuple[IndexLimit, ...] = ()  # on its inputs' values; a model's are in `model`
    errors: dict[str, float] = field(default_factory=dict)  # of a narrowed model, with its limit
    sizes: tuple[Symbol, ...] = ()  # the named sizes that its shapes hold
    checks_arrays: bool = False  # its function refuses overlaps, and values beyond the limits

    def at(self, point: Point) -> Entry:
        """Return it with these named sizes filled in."""
        free = tuple(each for each in self.sizes if each.name not in point)
        return replace(self._with_axes(lambda size: at(size, point)), sizes=free)

    def as_text(self) -> Entry:
        """Return it with each axis that varies as its text, to be stored or shown."""
        return self._with_axes(lambda size: str(size) if is_varying(size) else size)

    def parsed(self) -> Entry:
        """Undo `as_text`."""
        named = {each.name: each.size for each in self.sizes}
        return self._with_axes(lambda s: parse_size(s, named) if isinstance(s, str) else s)

    def _with_axes(self, convert: Callable[[Any], Any]) -> Entry:
        convert = cache(convert)  # a decoder's many arrays have few distinct sizes
        inputs, outputs = (
            tuple(Argument(each.name, (*map(convert, each.shape),), each.dtype) for each in arrays)
            for arrays in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def input_limits(self) -> tuple[IndexLimit, ...]:
        return self.model.limits if self.model else self.limits

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return tuple(dict.fromkeys((*self.inputs, *self.outputs)))

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that `kernel[key]` finds it by."""
        return (*self.names, self.workload)

    @property
    def packed_input(self) -> str | None:
        """The name of the input that `pack_b` packs, which is the second, if the kernel has one."""
        return self.inputs[1].name if self.packed_b else None


@dataclass(frozen=True)
class Manifest:
    kind: str
    machine: str
    arch: str  # an instruction set level, or a CUDA architecture
    threads: int
    tuned_on: str
    tvm_version: str
    kernels: tuple[Entry, ...]
    ffi_version: str = ""  # of tvm-ffi, whose calling convention the libraries follow
    others: tuple[Manifest, ...] = ()  # the same kernels for lesser instruction sets, best first

    @property
    def builds(self) -> tuple[Manifest, ...]:
        """The manifest of each instruction set that it holds, best first."""
        return replace(self, others=()), *self.others

    @property
    def extensions(self) -> list[str]:
        """The extensions of `arch` that any of its kernels needs."""
        return sorted({name for entry in self.kernels for name in entry.extensions})

    @property
    def instruction_set(self) -> InstructionSet:
        """What a CPU's kernels need of it."""
        return InstructionSet(self.arch, tuple(self.extensions))

    def with_entries(self, convert: Callable[[Entry], Entry]) -> Manifest:
        others = tuple(each.with_entries(convert) for each in self.others)
        return replace(self, kernels=tuple(map(convert, self.kernels)), others=others)

    def write(self, folder: Path) -> None:
        content = {_VERSION_KEY: FORMAT_VERSION, **asdict(self.with_entries(Entry.as_text))}
        content = json.loads(json.dumps(content))
        content[_CHECKSUM_KEY] = _checksum(content)
        (folder / FILE_NAME).write_text(json.dumps(content, indent=2) + "\n")


def _checksum(content: dict[str, Any]) -> str:
    """Hash what a manifest says, whatever its spacing and the order of its keys."""
    others = {key: value for key, value in content.items() if key != _CHECKSUM_KEY}
    text = json.dumps(others, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def shortest_key(entry: Entry, entries: Sequence[Entry]) -> str:
    """Return a key under which the entry's arrays choose it, or "" if they do so with no key."""

    def takes(each: Entry) -> list[tuple[tuple[int, ...], str]]:
        return [(argument.shape, argument.dtype) for argument in each.inputs]

    rivals = [each for each in entries if each != entry and takes(each) == takes(entry)]
    if not rivals and not entry.names:
        return ""
    return next(key for key in entry.keys if not any(key in r.keys for r in rivals))


def titled(names: Sequence[str], workload: str) -> str:
    """Return a workload's name, after the names that a spec's entries give it."""
    return f"{', '.join(names)}: {workload}" if names else workload


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path, verified: bool = True) -> Manifest:
    """Read and validate an export's manifest, upgrading it from an older format if necessary.

    Unless it must be `verified`, it may differ from its checksum.
    """
    path = folder / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        if (version := content[_VERSION_KEY]) <= FORMAT_VERSION:
            has_checksum = version >= _FIRST_WITH_CHECKSUM or _CHECKSUM_KEY in content
            if verified and has_checksum and content.get(_CHECKSUM_KEY) != _checksum(content):
                raise InputError(
                    f"{path} is damaged: it doesn't match its checksum. "
                    "Copy the whole folder, or export again."
                )
            for fields in content["kernels"] if version == 1 else ():  # all were GEMMs
                alignment = GPU_ALIGNMENT_BYTES if content["kind"] == "cuda" else 1
                outputs = [fields.pop("output")]
                fields |= {"function": "gemm", "outputs": outputs, "alignment_bytes": alignment}
            manifest = _reader().validate_json(json.dumps(content), strict=True)
            manifest = manifest.with_entries(Entry.parsed)
            causes = (cause for each in manifest.builds for cause in _invalid_fields(each))
            if not (cause := next(causes, "")):
                return manifest
            raise InputError(f"{path} is damaged: {cause} can't be as it is. Export again.")
    except OSError as error:
        cause = f"{error.strerror}: {path}"
        if (folder.absolute().parent / FILE_NAME).exists():
            raise InputError(
                f"{cause}. It is part of the export {folder.absolute().parent}: give that."
            ) from None
        raise InputError(f"{cause}. Give a folder that `tune export --out` wrote.") from None
    except InputError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {place}: {first['msg']}. Export again.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Export again.") from None
    raise too_new(path, "export", version, FORMAT_VERSION)


@cache
def _reader() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)


def _invalid_fields(manifest: Manifest) -> Iterator[str]:
    """Yield the names of the fields that have the right type but an impossible value."""
    rules = {
        "kernels": manifest.kernels,
        "threads": manifest.threads > 0,
        "arch": manifest.kind != "cuda" or re.fullmatch(r"sm_\d+[a-z]?", manifest.arch),
    }
    yield from (name for name, holds in rules.items() if not holds)
    for entry in manifest.kernels:
        last = (entry.model.weights, entry.model.workspace) if entry.model else ()
        arrays = [*entry.arguments, *last, *filter(None, [entry.packed_b])]
        rules = {
            "function": entry.function.isidentifier(),
            "outputs": entry.outputs,
            "alignment_bytes": entry.alignment_bytes > 0,
            "packed_b": not entry.packed_b or len(entry.inputs) > 1,
            "dtype": all(each.dtype in ITEM_BYTES for each in arrays),
            "shape": all(least(size) >= 0 for each in arrays for size in each.shape),
            "sizes": all(0 <= each.least <= each.most for each in entry.sizes)
            and {*entry.sizes} == {*defining_axes([each.shape for each in entry.inputs])},
        }
        yield from (f"a kernel's {name}" for name, holds in rules.items() if not holds)
