"""The `conv` family's knobs, rules and first guesses."""

from __future__ import annotations

from fusetune.spaces.family import Family

CPU_FAMILIES: tuple[Family, ...] = ()
