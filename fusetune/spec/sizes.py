"""Read a spec's named sizes, each of which is a number, a range, or a formula of the others."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fusetune.errors import suggest
from fusetune.parsing import usual_key
from fusetune.sizes import Symbol, least, parse_size, symbols_of
from fusetune.workloads.keys import Read, mapping_of, one_or_list, whole_number
from fusetune.workloads.ranges import Ranges

_LONGEST, _MOST_RANGES, _MOST_TYPICAL = 2**20, 6, 8
_EXAMPLE = "{max: 256, typical: [16, 64]}"
_KEYS = ("min", "max", "typical")
_FROM_TO = re.compile(r"\s*(\d+)\s*(?:\.\.\.?|[-:\u2013]|to)\s*(\d+)\s*")


@dataclass(frozen=True)
class Range:
    least: int
    most: int
    typical: tuple[int, ...]


def is_range(value: Any) -> bool:
    return isinstance(value, dict) or bool(isinstance(value, str) and _FROM_TO.fullmatch(value))


def parse_range(value: Any) -> Range:
    """Parse a mapping of min, max and typical, or text such as "1..256"."""
    if isinstance(value, str) and (ends := _FROM_TO.fullmatch(value)):
        value = {"min": ends[1], "max": ends[2]}
    given = {usual_key(str(key)): each for key, each in value.items() if each is not None}
    for key in (key for key in given if key not in _KEYS):
        remedy = "Put a space after its colon." if ":" in key else suggest(key, _KEYS)
        raise ValueError(f"has no key '{key}'. {remedy}")
    if "max" not in given:
        raise ValueError(f"needs max, the largest size that the export takes, as in {_EXAMPLE}.")

    def number(key: str, each: Any, low: int, high: int) -> int:
        try:
            return whole_number(each, low, high)
        except ValueError as error:
            raise ValueError(f"has a {key} that {error}") from None

    high = number("max", given["max"], 1, _LONGEST)
    if (low := number("min", given.get("min", 1), 0, _LONGEST)) > high:
        raise ValueError(f"runs backwards, from {low} to {high}. Put the smaller size first.")
    listed = each if isinstance(each := given.get("typical", []), list) else [each]
    if len(listed) > _MOST_TYPICAL:
        raise ValueError(f"has {len(listed)} typical sizes. Give at most {_MOST_TYPICAL}.")
    return Range(low, high, tuple(sorted({number("typical", n, low, high) for n in listed})))


def _named_size(value: Any) -> int | str | Range:
    if is_range(value):
        return parse_range(value)
    if isinstance(value, list):
        raise ValueError(f"can't be {value!r}. Give one size, or a range such as {_EXAMPLE}.")
    return value if _holds_a_name(value) else whole_number(value)


def _holds_a_name(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(r"(?<![\d.])[^\W\d]", value))


def _named_sizes(value: Any) -> dict[str, int | str | Range]:
    found = {}
    for name, each in mapping_of(lambda each: each, "{batch: 1}")(value).items():
        try:
            found[name] = _named_size(each)
        except ValueError as error:
            raise ValueError(f"gives {name}, which {error}") from None
    return found


def _shape(value: Any) -> tuple[int | str, ...]:
    listed = value if isinstance(value, list) else [value]
    return tuple(each if _holds_a_name(each) else whole_number(each) for each in listed)


_WHOLE = {"type": "integer", "minimum": 1}
RANGE_SCHEMA = {
    "type": "object",
    "required": ["max"],
    "additionalProperties": False,
    "properties": {
        "min": {"type": "integer", "minimum": 0},
        "max": {**_WHOLE, "maximum": _LONGEST},
        "typical": one_or_list({"type": "integer", "minimum": 0}),
    },
}
_SIZE_OR_NAME = {"anyOf": [_WHOLE, {"type": "string"}]}
NamedSizes = Annotated[
    dict[str, Any],
    Read(
        _named_sizes, type="object", additionalProperties={"anyOf": [_SIZE_OR_NAME, RANGE_SCHEMA]}
    ),
]
Shapes = Annotated[
    dict[str, Any],
    Read(
        mapping_of(_shape, "{x: [1, 64]}"),
        type="object",
        additionalProperties=one_or_list(_SIZE_OR_NAME),
    ),
]


def resolved(given: Mapping[str, int | str | Range]) -> tuple[dict[str, int], Ranges | None]:
    """Return each named size as a number or a `Size`, and the ranges. Raise ValueError if wrong."""
    sizes, typical = dict[str, int](), dict[Symbol, tuple[int, ...]]()
    for name, each in given.items():
        if isinstance(each, Range) and each.least < each.most:
            identifier = re.sub(r"^(?=\d|$)|\W+", "_", name, flags=re.ASCII)
            while identifier in (other.name for other in typical):
                identifier += "_"
            typical[symbol := Symbol(identifier, each.least, each.most)] = each.typical
            sizes[name] = symbol.size
        elif not isinstance(each, str):
            sizes[name] = each.most if isinstance(each, Range) else each
    if len(typical) > _MOST_RANGES:
        raise ValueError(f"has {len(typical)} ranges. Give at most {_MOST_RANGES}.")
    sizes |= {name: size_from(each, sizes) for name, each in given.items() if isinstance(each, str)}
    return sizes, Ranges(typical) if typical else None


def size_from(text: int | str, sizes: Mapping[str, int]) -> int:
    """Return the size that a name or a formula stands for."""
    if isinstance(text, int):
        return text
    try:
        size = sizes[text] if text in sizes else parse_size(text, sizes)
    except ValueError:
        known = f" It gives {', '.join(sizes)}." if sizes else ""
        raise ValueError(
            f"has {text!r}, which is no name in workload.sizes, nor a formula of those.{known}"
        ) from None
    if least(size) < (0 if symbols_of(size) else 1):
        raise ValueError(f"has {text!r}, which may be {least(size)}.")
    return size


def shapes_from(
    given: Mapping[str, Sequence[int | str]], sizes: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    return {name: tuple(size_from(each, sizes) for each in shape) for name, shape in given.items()}
