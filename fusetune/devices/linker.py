"""The system's C compiler, which turns TVM's object code into libraries."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusetune.devices import host
from fusetune.devices.target import Cross
from fusetune.errors import FusetuneError, InputError

# Beside a built library: what an export's C library is linked from. That is its object files, and
# for CUDA its serialised cubins.
KEPT, IMPORTS = ".objects", "imports.bin"


class ToolFailure(FusetuneError):
    """Raised if the compiler or one of its tools fails. No config is blamed for that."""


def find_linker(cross: Cross | None = None) -> list[str]:
    """Return the command of a C compiler that links for this machine, or for `cross`."""
    if cross:
        return _cross_compiler(cross)
    for command in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if command and shutil.which(command[0]):
            return command
    raise InputError(
        "no C compiler was found to link kernels with. "
        "Install one (`apt-get install gcc`), or name it in the CC variable."
    )


@cache
def triple_of(compiler: str) -> str | None:
    """Return the target triple that a compiler builds for, or None if it doesn't run."""
    try:
        command = [*shlex.split(compiler), "-dumpmachine"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except (OSError, ValueError):
        return None
    return done.stdout.strip() if done.returncode == 0 and "-" in done.stdout else None


def _cross_compiler(cross: Cross) -> list[str]:
    if (triple := triple_of(cross.compiler)) is None:
        package = f"gcc-{cross.machine.replace('_', '-')}-linux-gnu"
        raise InputError(
            f"the cross compiler {cross.compiler} was not found. "
            f"Install one (`apt-get install {package}`), or name it in target.cc."
        )
    if Cross(triple, "").machine != cross.machine:
        raise InputError(
            f"{cross.compiler} builds for {triple}, and the target's processor is "
            f"{cross.machine}. Name a compiler for that in target.cc."
        )
    return shlex.split(cross.compiler)


def link(library: Path, inputs: Sequence[Path], cross: Cross | None, *more: str) -> None:
    """Link input files from `library`'s folder into it. `more` holds extra arguments.

    Object files are then moved to the subfolder `KEPT`, and other inputs are deleted.
    """
    lazy = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" and not cross else []
    names, kept = [path.name for path in inputs], library.with_name(KEPT)
    options = "-shared", *lazy, "-o", library.name, *more
    _run(library.parent, *find_linker(cross), *options, *names, "-lm")
    for path in inputs:
        if path.suffix == ".o":
            kept.mkdir(exist_ok=True)
            path.rename(kept / path.name)
        else:
            path.unlink()


def _run(folder: Path, *words: str | Path) -> str:
    command = [*map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ToolFailure(f"`{shlex.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


@dataclass(frozen=True)
class Toolchain:
    """A C compiler for Linux, with the binutils that go with it."""

    machine: str
    compiler: tuple[str, ...]
    objcopy: str
    ar: str

    @property
    def missing(self) -> str | None:
        return next((each for each in (self.objcopy, self.ar) if not shutil.which(each)), None)

    def compile(self, folder: Path, *arguments: str | Path) -> None:
        _run(folder, *self.compiler, *arguments)

    def keep_global(self, file: Path, renamed: Mapping[str, str], more: Iterable[str] = ()) -> None:
        """Rename some of an object file's symbols, and make all but those and `more` local."""
        renames = (f"--redefine-sym={old}={new}" for old, new in renamed.items())
        kept = (f"--keep-global-symbol={name}" for name in (*renamed.values(), *more))
        _run(file.parent, self.objcopy, "--strip-debug", *renames, *kept, file)

    def archive(self, library: Path, file: Path) -> None:
        _run(file.parent, self.ar, "rcsD", library, file.name)


def find_toolchain(cross: Cross | None) -> Toolchain:
    compiler = tuple(find_linker(cross))
    objcopy, ar = (
        _run(Path("/"), *compiler, f"-print-prog-name={name}").strip() for name in ("objcopy", "ar")
    )
    return Toolchain(cross.machine if cross else host.machine(), compiler, objcopy, ar)
