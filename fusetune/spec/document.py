"""A YAML file, read with the line of every key so that errors can point at it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from fusetune.errors import InputError

Place = tuple[str | int, ...]

_MAX_BYTES = 256 * 1024
_MAX_VALUES = 20_000  # with aliases expanded
_MAX_DEPTH = 16
_EXAMPLE = "A spec starts like this: workload: {op: gemm, m: 1024, n: 1024, k: 1024}"


@dataclass
class Document:
    """The data, and the errors found in it so far."""

    path: Path | None  # None for keys that were given in Python
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[Place, int] = field(default_factory=dict)
    errors: list[tuple[int, str]] = field(default_factory=list)

    def report(self, place: Sequence[str | int], message: str) -> None:
        """Note an error at `place`, or at the nearest enclosing key that is in the file."""
        within = (tuple(place[:depth]) for depth in range(len(place), 0, -1))
        self.errors.append((next((self.lines[p] for p in within if p in self.lines), 1), message))

    def raise_errors(self) -> None:
        errors = sorted(dict.fromkeys(self.errors), key=lambda error: error[0])
        if errors and self.path is None:
            raise InputError("\n".join(text for _, text in errors))
        if errors:
            raise InputError("\n".join(f"{self.path}:{line}: {text}" for line, text in errors))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML spec.") from None
    if len(text) > _MAX_BYTES:
        raise InputError(f"{path}:1: over {_MAX_BYTES // 1024} KiB is too much for a spec.")
    document = Document(path)
    try:
        _index(document, YAML(typ="safe", pure=True).compose(text))
        parser = YAML(typ="safe", pure=True)
        parser.allow_duplicate_keys = True  # reported by _index, along with everything else
        data = parser.load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(filter(None, (error.context, error.problem)))
        remedy = "Indent with spaces." if "\\t" in cause else "Check the brackets and indentation."
        raise InputError(f"{path}:{mark.line + 1}: not valid YAML: {cause}. {remedy}") from None
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}:1: not valid YAML: {cause}. Save it as plain UTF-8.") from None
    if not isinstance(data, dict):
        cause = "the spec is empty" if data is None else "the spec is not a mapping of keys"
        raise InputError(f"{path}:1: {cause}. {_EXAMPLE}")
    document.data = data
    return document


def _index(document: Document, root: Any) -> None:
    pending: list[tuple[Place, Any]] = [((), root)]
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        place, node = pending.pop()
        if isinstance(node, MappingNode):
            children = [(str(key.value), key, value) for key, value in node.value]
        else:
            items = node.value if isinstance(node, SequenceNode) else []
            children = [(position, item, item) for position, item in enumerate(items)]  # type: ignore[misc]
        for name, marker, value in children:
            line = marker.start_mark.line + 1
            if first := document.lines.get((*place, name)):
                document.errors.append(
                    (line, f"'{name}' is already set on line {first}. Keep one.")
                )
                continue
            document.lines[*place, name] = line
            pending.append(((*place, name), value))
        if len(place) > _MAX_DEPTH:
            break
    raise InputError(
        f"{document.path}:1: a spec holds at most {_MAX_VALUES} values, {_MAX_DEPTH} levels deep. "
        "Look for an alias that repeats itself."
    )
