"""The errors that a user is meant to read."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


class FusetuneError(Exception):
    """The work can't be done: no correct candidate, no device, no room. Commands exit 1."""


class InputError(FusetuneError, ValueError):
    """What the user gave is wrong. Commands exit 2."""


class DeviceLost(FusetuneError):
    """A remote device can't be reached. It is no config's fault."""


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, with the setting that the user should change."""

    key: str
    message: str


def install_hint(extra: str) -> str:
    return f"Install the {extra} extra: `uv sync --extra {extra}`, or `pip install '.[{extra}]'`."


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for an unknown word: the likely one, or all of them."""
    names = list(known)
    meant = "cuda" if word.lower() == "gpu" else word.lower()  # by spelling, that would be cpu
    close = difflib.get_close_matches(meant, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Use one of: {', '.join(names)}."


def printable(text: str, keep: str = "") -> str:
    """With escapes for whatever a terminal would obey or hide, since stored names are anyone's."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
