"""The report's commands that reproduce a winner, and the listings of its source."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from fusetune import formatting
from fusetune.analysis.summary import WorkloadSummary
from fusetune.devices.target import NO_EXTENSIONS
from fusetune.errors import printable
from fusetune.operators.registry import workload_named
from fusetune.results.notes import COMMAND, RUN, SOURCE, Note
from fusetune.results.record import CALLER, IN_GRAPH

_ROOM_FOR_A_FILE = 200  # a file is left out unless more characters than this remain
_DEVICE = r"(cpu|cuda|opencl) .*?(?: extensions=([\w+]+))?(?: threads=(\d+))?"
_IMPLIED = ("dtype", "out_dtype")  # keys whose defaults depend on the target or on other keys


@dataclass(frozen=True)
class Listing:
    """A file as the report shows it. `whole` is false if its content was cut short."""

    name: str
    content: str
    lines: int
    whole: bool


@dataclass(frozen=True)
class Reproduction:
    """What the report gives a reader to reproduce a winner."""

    script: str  # measures just the winner, or is empty if no spec can be derived
    command: str  # the command line of the winner's run
    specs: list[Listing]
    sources: list[Listing]
    unlisted: int  # how many source files there was no room for


def reproduction(summary: WorkloadSummary, results: Path, room: int) -> Reproduction:
    """Gather a winner's commands, spec and sources, listing at most `room` characters of files."""
    assert summary.winner
    run = Note(results, RUN, summary.winner.run_id).read()
    command = run.pop(COMMAND, "")[:2000]
    sources = Note(results, SOURCE, summary.winner.program or "").read()
    listed = _listings(sources, room - room // 10)
    specs = _listings(run, room // 10)
    return Reproduction(_script(summary), command, specs, listed, len(sources) - len(listed))


def _listings(files: dict[str, str], room: int) -> list[Listing]:
    found = []
    for name, content in files.items():
        if room > _ROOM_FOR_A_FILE:
            lines = len(content.splitlines())
            found.append(Listing(name, content[:room], lines, len(content) <= room))
        room -= len(content) + _ROOM_FOR_A_FILE
    return found


def _script(summary: WorkloadSummary) -> str:
    """Return a shell script that measures and exports just the winner.

    It is empty unless the stored names of the workload and device are enough to write a spec.
    """
    workload = workload_named(summary.workload)
    device = re.fullmatch(_DEVICE, summary.device)
    values = workload and workload.to_spec()
    if not (workload and values and device) or summary.timing == CALLER:
        return ""
    keys = {"op": workload.op}
    for name, value in values.items():
        key = workload.keys[name]
        is_default = key.default == ((value,) if key.each else value)
        # A dataclass holds each field's default.
        if not is_default and (name in _IMPLIED or value != getattr(type(workload), name, None)):
            keys[name] = value
    target = {"kind": device[1]} | ({"threads": device[3]} if device[3] else {})
    if device[2]:
        target["extensions"] = device[2] if device[2] == NO_EXTENSIONS else device[2].split("+")
    runner = {"cache": "cold" if summary.timing.startswith("cold") else "warm"}
    if device[1] == "cuda":
        runner["launch"] = "graph" if summary.timing.endswith(IN_GRAPH) else "stream"
    lines = [
        "cat > winner.yaml <<'END'",
        f"workload: {formatting.as_pins(keys)}",
        f"target: {formatting.as_pins(target)}",
        f"runner: {formatting.as_pins(runner)}",
        f"space: {formatting.as_pins(summary.config)}",
        "results: winner-results",
        "END",
        "tune run winner.yaml && tune export winner.yaml --out out",
    ]
    return "\n".join(map(printable, lines))
