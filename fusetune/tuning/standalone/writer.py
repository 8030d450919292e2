"""Write an export's C library: a header, a static and a shared library, and main.c."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from fusetune.devices.linker import IMPORTS, KEPT, Toolchain, ToolFailure, find_toolchain
from fusetune.export.manifest import Manifest
from fusetune.runners.protocol import Setup
from fusetune.sizes import symbols_of
from fusetune.tuning.standalone import objects, texts
from fusetune.tuning.standalone.cubins import Cubin, read_cubins
from fusetune.tuning.standalone.names import MAIN, files_in, library_files
from fusetune.tuning.standalone.objects import NotPossible
from fusetune.tuning.standalone.tables import tables_source


def write_library(
    staging: Path, out: Path, name: str, manifest: Manifest, setups: Sequence[Setup]
) -> None:
    """Add the C library to the export in `staging`, which is then to be moved into `out`.

    It uses up the object files that the builds have kept. If there can be no library, the export
    still serves Python, so this only warns.
    """
    if manifest.kind == "opencl":
        return
    cross, entries = setups[0].target.cross, zip(setups, manifest.kernels, strict=True)
    # Some configs read a constant as it is. A caller's code must not depend on which of them won.
    packs = [
        manifest.kind == "cpu" and setup.workload.has_constant_b and not symbols_of(entry.inputs[1])
        for setup, entry in entries
    ]
    users = {file for file in (*library_files(name), Path(MAIN)) if (out / file).exists()}
    users -= files_in(out)
    try:
        if taken := sorted(users - {Path(MAIN)}):
            raise NotPossible(f"It would replace {out / taken[0]}. Give it another name.")
        if sys.platform != "linux" and not cross:
            raise NotPossible("That is built only for Linux.")
        tools = find_toolchain(cross)
        if missing := tools.missing:
            raise NotPossible(f"{missing} was not found. Install binutils.")
        with tempfile.TemporaryDirectory(dir=staging) as work:
            _link(tools, staging.absolute(), Path(work).absolute(), name, manifest, packs)
    except NotPossible as reason:
        warnings.warn(f"The export has no C library. {reason}", stacklevel=1)
        return
    finally:
        for kept in [*staging.rglob(KEPT)]:
            shutil.rmtree(kept)
    (staging / library_files(name)[0]).write_text(texts.header(name, manifest, packs), "utf-8")
    if users:
        warnings.warn(f"{out / MAIN} is not an export's, so it is left as it is.", stacklevel=1)
    else:
        (staging / MAIN).write_text(texts.main(name, manifest, cross), "utf-8")


def _link(
    tools: Toolchain,
    staging: Path,
    work: Path,
    name: str,
    manifest: Manifest,
    packs: Sequence[bool],
) -> None:
    """Join the kernels, their tables and the runtime in one object, and hide its insides."""
    kind, parts, cubins = manifest.kind, [], list[Cubin]()
    for build, each in enumerate(manifest.builds):
        for number, entry in enumerate(each.kernels):
            kept = (staging / entry.library).with_name(KEPT)
            parts.append(objects.kernel_object(tools, kind, entry, kept, build, number))
            if (kept / IMPORTS).exists():
                cubins += read_cubins((kept / IMPORTS).read_bytes(), number)
    for number, cubin in enumerate(cubins):
        (work / f"{number}.cubin").write_bytes(cubin.image)
    (work / "tables.c").write_text(tables_source(staging, manifest, packs, cubins), "utf-8")
    objects.compile_source(tools, kind, work / "tables.c", work / "tables.o", level=0)
    (work / "runtime.o").write_bytes(objects.runtime_object(tools, kind))

    whole = work / f"{name}.o"
    tools.compile(work, "-r", "-nostdlib", "runtime.o", "tables.o", *parts, "-o", "joined")
    (work / "joined").replace(whole)
    functions = re.findall(r"\bprefix(_\w+)\(", (objects.SOURCES / "library.h").read_text("utf-8"))
    tools.keep_global(whole, {f"prefix{each}": f"{name}{each}" for each in functions})
    _, static, shared = library_files(name)
    flags = f"-Wl,-soname,{shared},-x,--no-undefined,--as-needed", "-lm", "-lpthread", "-ldl"
    try:
        tools.compile(work, "-shared", "-o", staging / shared, whole, *flags)
    except ToolFailure as error:
        if not (found := re.search(r"undefined (?:reference to .|symbol: )(\w+)", str(error))):
            raise
        raise NotPossible(f"A kernel calls {found[1]}, which is not in libc or libm.") from None
    tools.archive(staging / static, whole)
