"""How figures, configs and commands are spelt on the console."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fusetune.spaces.knob import show
from fusetune.spaces.space import Config
from fusetune.spec.plan import Plan


def milliseconds(time_ms: float) -> str:
    return f"{time_ms:.4g} ms" if time_ms < 10_000 else f"{time_ms:.0f} ms"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"


def counts(failures: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in failures.most_common())


def as_pins(config: Config) -> str:
    """A config as the value of a spec's `space` key."""
    return "{" + ", ".join(f"{name}: {show(value)}" for name, value in config.items()) + "}"


def table(title: str, rows: Sequence[tuple[str, str]]) -> str:
    width = max(12, *(len(label) for label, _ in rows))
    return "\n".join([title, *(f"  {label:<{width}} {value}" for label, value in rows)])


def device_line(plan: Plan) -> str:
    return plan.target.name + (f" ({plan.why_target})" if plan.why_target else "")


def command(verb: str, spec: Path, kind: str | None, results: Path | None, *rest: str) -> str:
    """A command line that keeps the overrides of the current one."""
    words = ["tune", *verb.split(), str(spec)]
    words += ["--target", kind] if kind else []
    words += ["--results", str(results)] if results else []
    launcher = ["uv", "run"] if "UV_RUN_RECURSION_DEPTH" in os.environ else []
    return shlex.join([*launcher, *words, *rest])
