"""Generate the C tables that describe an export to its runtime. tables.h has their types."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from fusetune.arrays import ITEM_BYTES, Argument
from fusetune.export.manifest import Entry, Manifest
from fusetune.sizes import c_expression, is_varying
from fusetune.tuning.models.driver import c_string
from fusetune.tuning.standalone.cubins import Cubin
from fusetune.tuning.standalone.objects import NotPossible, symbol_of

_MOST_AXES = 16  # as in library.h


def tables_source(
    folder: Path, manifest: Manifest, packs: Sequence[bool], cubins: Sequence[Cubin]
) -> str:
    """Return the tables of the export in `folder`.

    `packs` says which kernels have a `packed_input`. Each cubin is read from NUMBER.cubin.
    """
    entries, builds = manifest.kernels, manifest.builds
    lines = ['#include "tables.h"']
    for build, each in enumerate(builds):
        for number in range(len(each.kernels)):
            symbol = partial(symbol_of, build=build, kernel=number)
            lines.append(f"Kernel {symbol('run')}, {symbol('pack')};")
    for number in range(len(cubins)):
        assembly = f'.pushsection .rodata\n.balign 64\ncubin{number}: .incbin "{number}.cubin"\n'
        lines.append(f"__asm__({c_string(f'{assembly}.popsection')});")
        lines.append(f"extern const char cubin{number}[];")
    descriptions = []
    for number, entry in enumerate(entries):
        axes = [*dict.fromkeys(s for a in entry.arguments for s in a.shape if is_varying(s))]
        lines += _axis_function(number, entry, axes)
        descriptions.append(_description(number, entry, axes, packs[number], manifest.kind))
    rows = (_build(folder, n, each, packs, cubins) for n, each in enumerate(builds))
    lines += [
        f"const int KERNEL_COUNT = {len(entries)}, BUILD_COUNT = {len(builds)};",
        f"const Description DESCRIPTIONS[] = {{{', '.join(descriptions)}}};",
        f"const Build BUILDS[] = {{{', '.join(rows)}}};\n",
    ]
    return "\n".join(lines)


def _list(item_type: str, items: Iterable[object]) -> str:
    listed = ",\n".join(map(str, items))
    return f"(const {item_type}[]){{{listed}}}" if listed else "0"


def _texts(texts: Iterable[str]) -> str:
    return _list("char* const", [*map(c_string, texts), 0])


def _fields(*values: object) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _axis_function(number: int, entry: Entry, axes: Sequence[int]) -> Iterator[str]:
    yield f"static int64_t axis{number}(int which, const int64_t* sizes) {{"
    yield from (f"  const int64_t size_{each} = sizes[{n}];" for n, each in enumerate(entry.sizes))
    for which, size in enumerate(axes):
        yield f"  if (which == {which}) return {c_expression(size, 'size_')};"
    yield "  return 0;\n}"


def type_text(argument: Argument) -> str:
    return f"{argument.dtype}[{','.join(map(str, argument.shape))}]"


def _array(
    argument: Argument,
    axes: Sequence[int] = (),
    alignment: int = 1,
    limits: tuple[int, int] | None = None,
    updates: int = -1,
) -> str:
    if len(argument.shape) > _MOST_AXES:
        raise NotPossible(f"{argument.name} has more than {_MOST_AXES} axes.")
    item_bytes = ITEM_BYTES[argument.dtype]
    return _fields(
        *map(c_string, (argument.name, type_text(argument))),
        f"PREFIX_{argument.dtype.upper()}",
        item_bytes,
        len(argument.shape),
        _list("int64_t", (~axes.index(s) if is_varying(s) else s for s in argument.shape)),
        max(alignment, item_bytes),
        *((1, *limits) if limits else (0, 0, 0)),
        updates,
    )


def _description(number: int, entry: Entry, axes: Sequence[int], packs: bool, kind: str) -> str:
    alignment = entry.alignment_bytes if kind == "cuda" else 1  # the CPU's runtime makes a copy
    limits = {each.name: (each.least, each.most) for each in entry.input_limits}
    places = {each: place for place, each in enumerate(entry.inputs)}
    inputs = (_array(each, axes, alignment, limits.get(each.name)) for each in entry.inputs)
    outputs = (_array(each, axes, alignment, None, places.get(each, -1)) for each in entry.outputs)
    about = _fields(
        c_string(entry.workload),
        *map(len, (entry.sizes, entry.inputs, entry.outputs)),
        _list("prefix_size", (_fields(c_string(s.name), s.least, s.most) for s in entry.sizes)),
        _list("prefix_array", inputs),
        _list("prefix_array", outputs),
        1 if packs else -1,
    )
    return _fields(about, _texts(entry.keys), f"axis{number}", entry.alignment_bytes)


def _code(build: int, number: int, entry: Entry, packs: bool) -> str:
    run, pack = (symbol_of(role, build, number) for role in ("run", "pack"))
    assert packs or not entry.packed_b, "only a constant is packed"
    packed = [_array(entry.packed_b or entry.inputs[1])] if packs else []
    return _fields(run, pack if entry.packed_b else 0, _list("prefix_array", packed))


def _build(
    folder: Path, build: int, manifest: Manifest, packs: Sequence[bool], cubins: Sequence[Cubin]
) -> str:
    weights: tuple[object, ...] = 0, 0, 0, 0
    if model := manifest.kernels[0].model:  # which is always alone in its export
        sizes = model.weights.nbytes, model.workspace.nbytes
        weights = c_string(model.weights_file), *sizes, f"{_crc32(folder / model.weights_file)}u"
    launches = [
        _fields(c_string(name), cubin.kernel, number, c_string(arguments), c_string(extents))
        for number, cubin in enumerate(cubins)
        for name, arguments, extents in cubin.launches
    ]
    return _fields(
        c_string(str(manifest.instruction_set)),
        _texts([manifest.arch, *manifest.extensions]),
        manifest.threads,
        _list("Code", (_code(build, n, e, packs[n]) for n, e in enumerate(manifest.kernels))),
        *weights,
        len(cubins),
        len(launches),
        _list("char* const", (f"cubin{number}" for number in range(len(cubins)))),
        _list("Launch", launches),
    )


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
    return crc
