"""The system's C compiler, which turns TVM's object code into a shared library."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fusetune.errors import FusetuneError, InputError


def find_linker() -> list[str]:
    for command in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if command and shutil.which(command[0]):
            return command
    raise InputError(
        "no C compiler was found to link kernels with. "
        "Install one (`apt-get install gcc`), or name it in the CC variable."
    )


def link(library: Path, inputs: Sequence[Path], *more: str) -> None:
    """Link files that lie beside `library`, and remove them. `more` is for the compiler."""
    lazy = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    names = [path.name for path in inputs]
    command = [*find_linker(), "-shared", *lazy, "-o", library.name, *more, *names, "-lm"]
    done = subprocess.run(command, cwd=library.parent, capture_output=True, text=True)
    if done.returncode:  # no config causes this, so none is blamed
        raise FusetuneError(f"`{shlex.join(command)}` failed: {done.stderr.strip()}")
    for path in inputs:
        path.unlink()
