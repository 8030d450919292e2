"""Read the built-in operators in a spec's `workload`: one entry, or a list of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusetune.devices.target import Target
from fusetune.operators.registry import WORKLOADS as OPERATORS
from fusetune.parsing import usual_key, usual_name
from fusetune.sizes import most
from fusetune.spec.document import Document, Place
from fusetune.spec.sections import WORKLOADS, OperatorSection, label_of, read_keys
from fusetune.spec.sizes import is_range, parse_range, resolved
from fusetune.workloads.ranges import Ranges
from fusetune.workloads.workload import Workload

_MAX_SHAPES = 256
_EXAMPLE = "{op: gemm, m: 64, n: 64, k: 64}"
# The workloads that are read from a file: each one's op, the keys that imply it, and what it is.
_FROM_FILES = {
    "graph": (("onnx", "relax", "torch"), "a model"),
    "custom": (("template",), "a template"),
    "tir": (("tir",), "a TIR function"),
}


@dataclass(frozen=True)
class Entry:
    """One operator's keys in a spec. `values` is None if they have errors."""

    place: Place
    kind: type[Workload]
    name: str | None
    values: Mapping[str, Any] | None
    ranges: Ranges | None = None  # of the values that are a `Size`

    @property
    def lists(self) -> dict[str, tuple[Any, ...]]:
        """The keys that may list several values, each of which makes a workload."""
        values = self.values or {}
        return {n: values[n] or (None,) for n in values if self.kind.keys[n].each}

    @property
    def count(self) -> int:
        return math.prod(map(len, self.lists.values()))

    def workloads(self, target: Target) -> list[Workload]:
        """Return a workload for each combination of the listed values. Sizes vary fastest."""
        assert self.values is not None
        lists = self.lists
        names = sorted(lists, key=lambda name: self.kind.keys[name].is_size)
        return [
            self.kind.from_spec({**self.values, **dict(zip(names, each, strict=True))}, target)
            for each in itertools.product(*(lists[name] for name in names))
        ]


def op_from_file(keys: Any) -> str | None:
    """Return graph, custom or tir if these keys name such a workload, by its op or its file."""
    if not isinstance(keys, dict):
        return None
    found = (
        op
        for op, (implying, _) in _FROM_FILES.items()
        if usual_name(keys.get("op")) == op or keys.keys() & implying
    )
    return next(found, None)


def read_entries(document: Document) -> list[Entry]:
    """Return the spec's entries, and record their errors in the document."""
    given = document.data.get("workload")
    if given is None:
        document.report([], f"workload is missing. Add workload: {_EXAMPLE}.")
        return []
    if given == []:
        document.report(["workload"], f"workload is an empty list. Add an entry: - {_EXAMPLE}.")
        return []
    if (
        isinstance(given, dict)
        and given
        and all(isinstance(e, dict) and "op" in e for e in given.values())
    ):
        entry = f"- {{name: {next(iter(given))}, op: …}}"
        document.report(["workload"], f"workload is a mapping of names. Make it a list: {entry}.")
        return []
    if not isinstance(given, list):
        return [_entry(document, ("workload",), given)]
    entries = []
    for position, keys in enumerate(given):
        place = ("workload", position)
        if op := op_from_file(keys):
            *_, what = _FROM_FILES[op]
            only = f"a list holds only {joined([*OPERATORS], 'and')}"
            message = f"{label_of(place)} is {what}, and {only}. Give it a spec of its own."
            document.report(place, message)
        elif not isinstance(keys, dict):
            shown = "empty" if keys is None else repr(keys)
            spaced = ", with a space after each colon" * (":" in str(keys))
            message = f"{label_of(place)} can't be {shown}. Give it keys{spaced}: {_EXAMPLE}."
            document.report(place, message)
        else:
            entries.append(_entry(document, place, keys))
    _report_repeated_names(document, entries)
    return entries


def is_within_limit(document: Document, entries: Sequence[Entry]) -> bool:
    """Return whether the entries have few enough shapes, and record an error if not."""
    totals = itertools.accumulate(entry.count for entry in entries)
    for entry, total in zip(entries, totals, strict=True):
        if entry.count > _MAX_SHAPES:
            keys = entry.kind.keys
            names = [n for n, each in entry.lists.items() if keys[n].default is ... or each[1:]]
            message = f"{joined(names, 'and')} combine into {entry.count} shapes."
            document.report(entry.place, f"{message} Keep it to {_MAX_SHAPES}.")
            return False
        if total > _MAX_SHAPES:
            message = f"{label_of(entry.place)} brings the list to {total} shapes."
            document.report(entry.place, f"{message} Keep it to {_MAX_SHAPES}.")
            return False
    return True


def joined(names: Sequence[str], conjunction: str) -> str:
    *others, last = names or ["it"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _entry(document: Document, place: Place, given: Any) -> Entry:
    keys = given if isinstance(given, dict) else {}
    kind = OPERATORS.get(usual_name(keys.get("op"))) or _likeliest_operator(keys)
    if (found := _named_sizes(document, place, kind, keys)) is None:
        return Entry(place, kind, None, None)
    sizes, ranges = found
    if sizes:  # each is validated as its largest value
        given = {**keys, **{name: most(size) for name, size in sizes.items()}, "sizes": None}
    if not (section := read_keys(document, place, given, WORKLOADS[kind.op])):
        return Entry(place, kind, None, None)
    values: dict[str, Any] = dict(section) | {
        n: (s,) if kind.keys[n].each else s for n, s in sizes.items()
    }
    return Entry(place, kind, values["name"], {name: values[name] for name in kind.keys}, ranges)


def _named_sizes(
    document: Document, place: Place, kind: type[Workload], keys: Mapping[str, Any]
) -> tuple[dict[str, int], Ranges | None] | None:
    """Return the sizes that are ranges or are under `sizes`, or record an error and return None."""
    label, errors = label_of(place), len(document.errors)
    section = read_keys(
        document, place, {"op": kind.op, "sizes": keys.get("sizes")}, OperatorSection
    )
    given = {usual_key(name): each for name, each in section.sizes.items()} if section else {}
    for name in (name for name in given if keys.get(name) not in (None, name)):
        document.report([*place, name], f"{label} has {name} twice, once in sizes. Keep one.")
    for name in (name for name, key in kind.keys.items() if key.is_size):
        if isinstance(listed := keys.get(name), list) and any(map(is_range, listed)):
            message = f"{label}.{name} lists a range. A range stands alone, as in {name}: 1..256."
            document.report([*place, name], message)
        try:
            given |= {name: parse_range(keys[name])} if is_range(keys.get(name)) else {}
        except ValueError as error:
            document.report([*place, name], f"{label}.{name} {error}")
    varying = [name for name, key in kind.keys.items() if key.may_vary]
    for name in (name for name in given if name not in varying):
        may = f"Only {joined(varying, 'and')} can." if varying else f"No size of {kind.op} can."
        document.report(
            [*place, name if name in keys else "sizes"], f"{label}.{name} can't vary. {may}"
        )
    try:
        return resolved(given) if len(document.errors) == errors else None
    except ValueError as error:
        document.report([*place, "sizes"], f"{label}.sizes {error}")
        return None


def _likeliest_operator(keys: Mapping[str, Any]) -> type[Workload]:
    """Guess the operator from the keys if `op` is unknown, so that they can still be checked."""
    return max(OPERATORS.values(), key=lambda kind: len(kind.keys.keys() & keys.keys()))


def _report_repeated_names(document: Document, entries: Sequence[Entry]) -> None:
    firsts: dict[str, Entry] = {}
    for entry in entries:
        if entry.name and (first := firsts.setdefault(entry.name, entry)) is not entry:
            message = f"the name '{entry.name}' is already that of {label_of(first.place)}."
            document.report([*entry.place, "name"], f"{message} Give each entry its own.")
