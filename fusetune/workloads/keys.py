"""A spec's keys and the kinds of value that they take, each with its parser and JSON Schema."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fusetune.devices.target import ARCHS
from fusetune.parsing import choose, parse_seconds, switch, usual_name

THOUSANDS = r"[1-9]\d{0,2}\.\d{3}"  # ambiguous, since much of Europe writes 1024 as 1.024
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Key:
    """A key of an operator's `workload` section."""

    kind: Any
    """The value's type: one of this module's, such as `Sizes`, or `Annotated[str, one_of(...)]`."""
    meaning: str
    """The key's description in the JSON Schema, which an editor shows."""
    default: Any = ...
    """The value if the spec gives none. With `...`, the key is required."""
    example: Any = 1024
    """The value that the error message suggests if the key is missing."""
    each: bool = False
    """Whether its kind gives a tuple of values, each of which makes a workload of its own."""
    may_vary: bool = False
    """Whether a spec may give it a range. The workload's field is then a `Size`."""

    @property
    def is_size(self) -> bool:
        return self.kind in (Sizes, Sizes | None, Count, Count | None)


def whole_number(value: Any, least: int = 1, most: int = _LARGEST) -> int:
    """Parse a whole number from `least` to `most`. Refuse one with a thousands separator."""
    if isinstance(value, str) and re.fullmatch(THOUSANDS, value):
        meant = f"{float(value):g} or {value.replace('.', '')}"
        raise ValueError(f"can't be {value}, which could mean {meant}. Write it with no point.")
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if not isinstance(value, bool) and number.is_integer() and least <= number <= most:
            return int(number)
    raise ValueError(f"can't be {value!r}. Give a whole number from {least} to {most}.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _sizes(value: Any) -> tuple[int, ...]:
    """Parse one size or a list of them, and drop repeats."""
    return tuple(dict.fromkeys(map(whole_number, _listed(value) or [value])))


def _switch(value: Any) -> bool:
    if (meant := switch(value)) is None:
        raise ValueError(f"can't be {value!r}. Use true or false.")
    return meant


def parse_path(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"can't be {value!r}. Give a path, in quotes if it is a number.")
    return value


def _names(value: Any) -> tuple[str, ...]:
    """Parse a name or a list of names. true means "all", and false means none."""
    if isinstance(value, bool):
        return ("all",) if value else ()
    return ("all",) if str(value).lower() == "all" else tuple(map(str, _listed(value)))


def mapping_of(read: Callable[[Any], Any], example: str) -> Callable[[Any], dict[str, Any]]:
    """Return a parser for a mapping of names to values, which parses each value with `read`."""

    def read_all(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(f"can't be {value!r}. Give names and values, such as {example}.")
        return {str(name): read(each) for name, each in value.items()}

    return read_all


def _keywords(value: Any) -> dict[str, Any]:
    return mapping_of(lambda each: each, "{rows: 64}")(value)


def _fraction(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 1:
            return float(value)
    raise ValueError(f"can't be {value!r}. Give a number between 0 and 1, such as 1e-3.")


def parse_arch(value: Any) -> str:
    arch = "sm_" + re.sub(r"^sm[-_]?|\.", "", str(value).strip().lower())  # also SM90, and 9.0
    if arch not in ARCHS:
        known = ", ".join(each for each in ARCHS if each[-1].isdigit() or each == "sm_90a")
        raise ValueError(f"can't be {value!r}. CUDA 13 builds for: {known}.")
    return arch


def _triple(value: Any) -> str:
    if not re.fullmatch(r"(aarch64|arm64|x86_64)(-[\w.]+){1,3}", str(value).lower()):
        known = "aarch64-linux-gnu or x86_64-linux-gnu"
        raise ValueError(f"can't be {value!r}. Give a 64-bit triple such as {known}.")
    return str(value).lower()


class Read:
    """An annotation that gives a pydantic field its parser and its JSON Schema."""

    def __init__(self, read: Callable[[Any], Any], **schema: Any) -> None:
        self._read, self._schema = read, schema

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator  # imported late: a bundle's host has no pydantic

        return BeforeValidator(self._read).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        return copy.deepcopy(self._schema)


def _chosen(value: Any, known: Collection[str], elsewhere: Mapping[str, str]) -> str:
    if key := elsewhere.get(usual_name(value)):
        raise ValueError(f"can't be {value!r}. Use {key} for that.")
    return choose(value, known)


def one_of(*known: str, **elsewhere: str) -> Read:
    """Return the annotation for a value that must be one of `known`.

    `elsewhere` gives, for a word that this key refuses, the key that takes it.
    """
    return Read(lambda value: _chosen(value, known, elsewhere), enum=[*known])


def one_or_more_of(*known: str, **elsewhere: str) -> Read:
    """Return the annotation for several of `known`, as a list or as comma-separated text."""

    def read(value: Any) -> tuple[str, ...]:
        words = re.split(r",\s*", value) if isinstance(value, str) else _listed(value) or [value]
        return tuple(dict.fromkeys(_chosen(word, known, elsewhere) for word in words))

    return Read(read, **one_or_list({"enum": [*known]}))


def _integer(least: int = 1, most: int = _LARGEST) -> dict[str, Any]:
    return {"type": "integer", "minimum": least, "maximum": most}


def whole_from(least: int, most: int = _LARGEST) -> Read:
    """Return the annotation for a whole number from `least` to `most`."""
    return Read(lambda value: whole_number(value, least, most), **_integer(least, most))


def one_or_list(item: dict[str, Any], others: Collection[Any] = ()) -> dict[str, Any]:
    """Return a JSON Schema that takes one `item`, a list of them, or any of `others`."""
    return {"anyOf": [item, {"type": "array", "items": item}, *others]}


_STRING = {"type": "string"}
Count = Annotated[int, whole_from(1)]
Seed = Annotated[int, whole_from(0)]
Sizes = Annotated[tuple[int, ...], Read(_sizes, **one_or_list(_integer()))]
Switch = Annotated[bool, Read(_switch, type="boolean")]
Fraction = Annotated[float, Read(_fraction, type="number", exclusiveMinimum=0, exclusiveMaximum=1)]
Seconds = Annotated[float, Read(parse_seconds, type=["number", "string"], examples=["90s", "10m"])]
Text = Annotated[str, Read(str, type="string")]
File = Annotated[str, Read(parse_path, type="string")]
Names = Annotated[tuple[str, ...], Read(_names, **one_or_list(_STRING, [{"type": "boolean"}]))]
Keywords = Annotated[dict[str, Any], Read(_keywords, type="object")]
Arch = Annotated[str, Read(parse_arch, enum=[*ARCHS])]
Triple = Annotated[str, Read(_triple, type="string", examples=["aarch64-linux-gnu"])]
