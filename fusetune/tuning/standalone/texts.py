"""Write an export's header and main.c from their templates, and the command that builds main.c."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusetune.devices.target import Cross
from fusetune.export.manifest import Manifest
from fusetune.tuning.models.driver import c_string
from fusetune.tuning.standalone.names import MAIN, MARK, files_in, library_files
from fusetune.tuning.standalone.objects import SOURCES
from fusetune.tuning.standalone.tables import type_text

_CONDITIONAL = re.compile(r"#if ON_GPU\n(.*?)(?:#else\n(.*?))?#endif\n", re.DOTALL)


def usage_in_c(out: Path, name: str, manifest: Manifest, cross: Cross | None) -> str:
    """Return a line that says how to use the export in `out` from C, or "" if a warning has."""
    if manifest.kind == "opencl":
        return "in C: an OpenCL export has no C library"
    if Path(MAIN) not in files_in(out):
        return ""
    return (
        f"in C, with {out / library_files(name)[0]}: {_build_command(name, manifest, cross, out)}"
    )


def _build_command(name: str, manifest: Manifest, cross: Cross | None, folder: Path) -> str:
    compiler = shlex.split(cross.compiler) if cross else ["cc"]
    _, static, _ = library_files(name)
    paths = (str(folder / file) for file in (MAIN, static, "main"))
    source, archive, program = (f"./{each}" if each[0] == "-" else each for each in paths)
    libraries = "-lm", "-lpthread", *(["-ldl"] if manifest.kind == "cuda" else [])
    return shlex.join([*compiler, source, archive, *libraries, "-o", program])


def header(name: str, manifest: Manifest, packs: Sequence[bool]) -> str:
    summary = "\n// ".join(_summary(manifest, packs))
    text = _filled("library.h", name, manifest).replace(
        "// @SIZES@\n", _size_places(name, manifest)
    )
    return text.replace("@KERNELS@", summary)


def _size_places(name: str, manifest: Manifest) -> str:
    """Return a constant for each named size's place among a call's sizes."""
    places = [
        f"  {name.upper()}_SIZE{number if manifest.kernels[1:] else ''}_{size} = {place},\n"
        for number, entry in enumerate(manifest.kernels)
        for place, size in enumerate(entry.sizes)
    ]
    comment = "// The place of each named size in `sizes`. Several kernels' have their numbers."
    return f"{comment}\nenum {{\n{''.join(places)}}};\n\n" if places else ""


def main(name: str, manifest: Manifest, cross: Cross | None) -> str:
    command = _build_command(name, manifest, cross, Path())
    return _filled(MAIN, name, manifest).replace("@BUILD@", command.replace("\n", " "))


def _filled(template: str, name: str, manifest: Manifest) -> str:
    text = (SOURCES / template).read_text("utf-8")
    text = _CONDITIONAL.sub(r"\1" if manifest.kind == "cuda" else r"\2", text)
    spellings = {"prefix": name, "PREFIX": name.upper()}
    return MARK + re.sub("|".join(spellings), lambda found: spellings[found[0]], text)


def _summary(manifest: Manifest, packs: Sequence[bool]) -> Iterator[str]:
    """Yield the lines that list the kernels. Users' text is quoted, so it can't end a comment."""
    needs = (str(each.instruction_set) for each in manifest.builds)
    yield f"It runs on {manifest.machine} Linux, and needs {', or else '.join(needs)}."
    for number, entry in enumerate(manifest.kernels):
        yield f"Kernel {number} is {', or '.join(map(c_string, entry.keys))}."
        for n, size in enumerate(entry.sizes):
            yield f"  sizes[{n}]    {size}, from {size.least} to {size.most}"
        notes = {each.name: f", from {each.least} to {each.most}" for each in entry.input_limits}
        for n, each in enumerate(entry.inputs):
            note = notes.get(each.name, "") + ", packable" * (packs[number] and n == 1)
            yield f"  inputs[{n}]   {c_string(each.name)}, {type_text(each)}{note}"
        for n, each in enumerate(entry.outputs):
            note = ", updated in place" * (each in entry.inputs)
            yield f"  outputs[{n}]  {c_string(each.name)}, {type_text(each)}{note}"
