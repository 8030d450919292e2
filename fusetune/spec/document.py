"""Read a YAML or JSON spec, keeping the line of every key so that errors can point at it."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from fusetune.errors import InputError
from fusetune.parsing import usual_key
from fusetune.workloads.keys import THOUSANDS

Place = tuple[str | int, ...]

_MAX_BYTES = 256 * 1024
_MAX_VALUES = 5_000
_MAX_DEPTH, _MAX_DIGITS = 16, 100
_TOO_MUCH = (
    f"a spec holds at most {_MAX_VALUES:,} values and {_MAX_BYTES // 1024} KiB, "
    f"{_MAX_DEPTH} levels deep."
)
_EXAMPLE = "`tune init` writes one, or start with workload: {op: gemm, m: 1024, n: 1024, k: 1024}"
# The remedy to suggest when the parser's error holds each of these phrases.
_REMEDIES = {
    "\\t": "A tab can't indent. Indent with spaces.",
    "single document": "Remove the --- between them.",
    "escape": "In double quotes, a backslash escapes. Use / in paths, or single quotes.",
    "alias": "Put quotes round a value that starts with *.",
    "tag": "A spec holds only plain values. Remove the tag.",
}


@dataclass
class Document:
    """A spec's data, the line of each key, and the errors found in it so far."""

    path: Path | None  # None for keys that were given in Python
    data: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    lines: dict[Place, int] = field(default_factory=dict)
    errors: list[tuple[int, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.folder = (self.path.parent if self.path else Path()).absolute()
        """The folder that the spec's own paths are relative to."""

    @property
    def name(self) -> str:
        return str(self.path or "the spec")

    def report(self, place: Sequence[str | int], message: str) -> None:
        """Record an error at `place`, or at the nearest enclosing key that is in the file."""
        within = (tuple(place[:depth]) for depth in range(len(place), 0, -1))
        self.errors.append((next((self.lines[p] for p in within if p in self.lines), 1), message))

    def raise_errors(self) -> None:
        """Raise the recorded errors, if there are any, as one InputError in line order."""
        errors = sorted(dict.fromkeys(self.errors), key=lambda error: error[0])
        if errors and self.path is None:
            raise InputError("\n".join(text for _, text in errors))
        if errors:
            raise InputError("\n".join(f"{self.path}:{line}: {text}" for line, text in errors))


def read_document(spec: Path | Mapping[str, Any]) -> Document:
    """Read a spec's file, or a dict of its keys, which is held to the same rules."""
    if isinstance(spec, Path):
        return _parsed(Document(spec, text=_read_text(spec)))
    try:
        text = json.dumps(dict(spec), indent=1, ensure_ascii=False, default=_plain_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A spec holds only numbers, text, lists and dicts: {error}.") from None
    return _parsed(Document(None, text=text))


def _plain_value(value: Any) -> Any:
    """Convert a path, range, mapping or numpy value to one that JSON can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range | Mapping):
        return dict(value) if isinstance(value, Mapping) else list(value[: _MAX_VALUES + 1])
    if hasattr(value, "tolist"):  # a numpy array or scalar
        return value.tolist()
    raise TypeError(f"this one has a {type(value).__name__}")


def _parsed(document: Document) -> Document:
    """Fill in the document's data from its text, and turn a parser's error into an InputError."""
    path = document.name
    try:
        with warnings.catch_warnings(action="ignore"):  # such as about a reused anchor
            data = _parse(document)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(filter(None, (error.context, error.problem)))
        remedies = (remedy for sign, remedy in _REMEDIES.items() if sign in cause)
        remedy = next(remedies, "Check the brackets and indentation.")
        raise InputError(f"{path}:{mark.line + 1}: not valid YAML: {cause}. {remedy}") from None
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        line = _normalized(document.text).count("\n", 0, getattr(error, "position", 0)) + 1
        raise InputError(f"{path}:{line}: not valid YAML: {cause}.") from None
    if not isinstance(data, dict):
        cause = "the spec is empty" if data is None else "the spec is not a mapping of keys"
        raise InputError(f"{path}:1: {cause}. {_EXAMPLE}")
    document.data = data
    return document


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        remedy = "Give the path of a spec, or write one with `tune init`."
        raise InputError(f"{path}: {error.strerror}. {remedy}") from None
    if len(raw) > _MAX_BYTES:
        raise InputError(f"{path}:1: {_TOO_MUCH} This is larger.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 or UTF-16. Save it as UTF-8.") from None


def _parse(document: Document) -> Any:
    text = _normalized(document.text)
    _check_size(document, text)
    yaml = YAML(typ="safe", pure=True)
    yaml.allow_duplicate_keys = True  # reported by _index, along with everything else
    if (root := yaml.compose(text)) is None:
        return None
    _index(document, root)
    return yaml.constructor.construct_document(root)


def _normalized(text: str) -> str:
    """Remove what pasting and editors add and YAML refuses, such as code fences and tabs.

    Each line keeps its number.
    """
    lines = ["" if line.startswith(("```", "//")) else line for line in re.split(r"\r\n?|\n", text)]
    is_json = "".join(lines).lstrip().startswith("{")

    def spaced(line: str) -> str:
        """Turn tabs and no-break spaces into spaces, except for an ambiguous tab in an indent."""
        rest = line.lstrip()
        if not rest or rest.startswith(("#", "//")):
            return ""
        indent = "" if is_json else line.removesuffix(rest).replace("\xa0", " ")
        return indent + re.sub(r"\t|(?<=[:,])\xa0", " ", rest)

    return "\n".join(map(spaced, lines))


def _check_size(document: Document, text: str) -> None:
    """Refuse a spec that has too many values or levels.

    This reads the parser's events, so that the refusal is quick and nothing recurses.
    """
    depth = count = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, events.CollectionStartEvent)
        depth -= isinstance(event, events.CollectionEndEvent)
        count += isinstance(event, events.NodeEvent)
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            line = event.start_mark.line + 1
            raise InputError(f"{document.name}:{line}: {_TOO_MUCH} Here it passes that.")


def _index(document: Document, root: Any) -> None:
    """Record each key's line, normalize the spelling of built-in keys, and report duplicates.

    The walk expands aliases, so it also refuses a spec that they make too large.
    """
    pending: list[tuple[Place, Any]] = [((), root)]
    count = characters = 0
    while pending:
        place, node = pending.pop()
        children: list[tuple[str | int, Any, Any]] = []
        if isinstance(node, ScalarNode):
            # JSON spells an emoji as two escapes.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            characters += len(node.value)
            if str(node.tag).endswith(":timestamp") or (
                not node.style and len(node.value) > _MAX_DIGITS
            ):
                node.tag = "tag:yaml.org,2002:str"  # no key takes a date, or such a number
            elif re.fullmatch(THOUSANDS, node.value) and not {"space", "arguments"} & {*place}:
                node.tag = "tag:yaml.org,2002:str"  # so that it can be refused as a whole number
        elif isinstance(node, SequenceNode):
            children = [(position, item, item) for position, item in enumerate(node.value)]
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    line = key.start_mark.line + 1
                    raise InputError(
                        f"{document.name}:{line}: a key must be a word, not a list or a mapping."
                    )
                in_an_entry = len(place) == 2 and place[0] == "workload" and type(place[1]) is int
                # Other keys are the user's names.
                if in_an_entry or (len(place) < 2 and place != ("space",)):
                    key.value = usual_key(key.value)
                children.append((key.value, key, value))
                characters += len(key.value)
        count += len(children)
        if count > _MAX_VALUES or characters > _MAX_BYTES or len(place) > _MAX_DEPTH:
            remedy = "Its aliases expand to more. Look for one that repeats itself."
            raise InputError(f"{document.name}:1: {_TOO_MUCH} {remedy}")
        for name, marker, value in children:
            line = marker.start_mark.line + 1
            if _follows_a_comma(marker, document.text):
                message = f"the comma before {marker.value} splits a number in two. Remove it."
                document.errors.append((line, message))
            if first := document.lines.get((*place, name)):
                message = f"'{name}' is already set on line {first}. Keep one."
                document.errors.append((line, message))
                node.value = [pair for pair in node.value if pair[0] is not marker]
                continue
            document.lines[*place, name] = line
            pending.append(((*place, name), value))


def _follows_a_comma(node: Any, text: str) -> bool:
    """Return whether the node is the tail of a number that a comma split, as in 1,024.

    Only a leading zero shows this. Without one, it could as well be two numbers.
    """
    plain = isinstance(node, ScalarNode) and not node.style
    return plain and bool(re.fullmatch(r"0\d\d", node.value)) and f",{node.value}" in text
