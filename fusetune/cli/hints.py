"""What a command says of its device, and of the command to type next."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from fusetune.errors import printable

if TYPE_CHECKING:
    from fusetune.spec.plan import Plan


def device_line(plan: Plan) -> str:
    return printable(plan.target.name + (f" ({plan.why_target})" if plan.why_target else ""))


def command(verb: str, path: Path, kind: str | None, results: Path | None, *rest: str) -> str:
    """A command line that keeps the overrides of the current one."""
    words = ["tune", *verb.split(), str(path)]
    words += ["--target", kind] if kind else []
    words += ["--results", str(results)] if results else []
    launcher = ["uv", "run"] if "UV_RUN_RECURSION_DEPTH" in os.environ else []
    return shlex.join([*launcher, *words, *rest])
