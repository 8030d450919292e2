"""The name of an export's C library, which starts each of its symbols, and its files."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fusetune.errors import InputError

MAIN = "main.c"
MARK = "// Written by fusetune, which replaces this file at each export.\n"

_LONGEST = 64
_VALID = re.compile(rf"[A-Za-z][A-Za-z0-9_]{{0,{_LONGEST - 1}}}")
# With one of these, a header, a library or a symbol would have the name of one of the system's.
_TAKEN = re.compile(
    r"c|m|dl|rt|gcc|cuda|pthread|thrd|tss|timer|memfd|epoll|[frwx]|std(io|lib|int|def|arg|bool)"
    r"|math|strings?|time|errno|error|assert|ctype|float|limits|locale|signal|complex|threads"
    r"|inttypes|unistd|dlfcn|features|alloca|endian|sched|search|memory|link|wchar|fcntl",
    re.IGNORECASE,
)


def library_name(given: str | None, out: Path) -> str:
    """Return the name that the user gave, if it will do, or else one made from the folder's."""
    if given is None:
        name = "_".join(re.findall("[A-Za-z0-9]+", out.resolve().name))[: _LONGEST // 2]
        return name if name[:1].isalpha() and not _TAKEN.fullmatch(name) else f"export{name}"
    if not (isinstance(given, str) and _VALID.fullmatch(given)):
        raise InputError(
            f"The C library's name must be a letter and then up to {_LONGEST - 1} letters, digits "
            f"or underscores, such as minilm, not {given!r}."
        )
    if _TAKEN.fullmatch(given):
        raise InputError(f"The C library can't be named {given}, since the system uses that name.")
    return given


def library_files(name: str) -> tuple[Path, Path, Path]:
    """Return the header, the static library and the shared one."""
    return Path(f"{name}.h"), Path(f"lib{name}.a"), Path(f"lib{name}.so")


def _is_ours(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK.encode()


def files_in(folder: Path) -> set[Path]:
    """Return the files of the C library that is in an export's folder. Others are the user's."""
    files = {Path(MAIN)} if _is_ours(folder / MAIN) else set()
    for header in filter(_is_ours, folder.glob("*.h")):
        if f"{header.stem}_create(".encode() in header.read_bytes():  # or it is the user's copy
            files |= {file for file in library_files(header.stem) if (folder / file).exists()}
    return files
