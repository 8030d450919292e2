"""Which stored rows a command is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from fusetune.errors import InputError, printable

_LISTED = 8


@dataclass(frozen=True)
class Selection:
    """Each is a name, or words that the names must hold. None takes all."""

    workload: str | None = None
    device: str | None = None
    family: str | None = None
    run: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{key} '{words}'" for key, words in asdict(self).items() if words)


def matching(words: str, names: Sequence[str], what: str) -> list[str]:
    """The name itself, or else those that hold every word. m=128 is not in m=1280."""

    def pattern(word: str) -> str:
        before, after = r"(?<![a-z])" * word[0].isalpha(), r"(?!\d)" * word[-1].isdigit()
        return re.escape(word) if what == "run" else before + re.escape(word) + after

    if words in names:
        return [words]
    patterns = [re.compile(pattern(word), re.IGNORECASE) for word in words.split()]
    if found := [name for name in names if all(each.search(name) for each in patterns)]:
        return found
    raise InputError(f"No {what} matches '{words}'. The results have:{listed(names)}")


def listed(names: Sequence[str]) -> str:
    """On lines of their own. Of many, the last few."""
    lines = [*map(printable, names[-_LISTED:])] or ["none"]
    lines += [f"and {len(names) - _LISTED:,} more"] * (len(names) > _LISTED)
    return "".join(f"\n  {line}" for line in lines)
