"""What `tune run` adds to the summary of a workload whose sizes vary."""

from __future__ import annotations

import statistics
from typing import Any

from fusetune import formatting
from fusetune.analysis.sizes import RANGES
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR, MAX_ERROR
from fusetune.workloads.ranges import spelt


def size_rows(sizes: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the rows for a summary's `sizes`."""
    rows = [("range", sizes[RANGES])]
    if "times" not in sizes:
        return [*rows, ("", "only the size above is tuned so far")]
    rows.append(("checked", f"at {len(sizes['checked'])} sizes: the ends, primes and thresholds"))
    starts: dict[str, set[int]] = {}
    for each in sizes["thresholds"]:
        starts.setdefault(each["size"], set()).update(each["from"])
    changes = [f"{size} reaches {', '.join(map(str, sorted(own)))}" for size, own in starts.items()]
    text = f"a kernel gives way as {'; and as '.join(changes)}" if changes else "none pays"
    rows.append(("thresholds", text))
    times = sizes["times"]
    if speedups := [each["speedup"] for each in times if each["speedup"]]:
        mean, library = statistics.geometric_mean(speedups), max(e["library"] or "" for e in times)
        rows.append(("over sizes", f"{mean:.2f}× {library} in the geometric mean"))
    width = max((len(spelt(each["sizes"])) for each in times), default=0)
    for place, each in enumerate(times):
        line = f"{spelt(each['sizes']):{width}} {formatting.milliseconds(each['time_ms']):>12}"
        line += f"  {each['speedup']:.2f}×" if each["speedup"] else ""
        line += f"  error {_error(each):.3g}" if _error(each) else ""
        rows.append(("" if place or speedups else "over sizes", line))
    return rows


def size_warnings(sizes: dict[str, Any]) -> list[str]:
    """Return a warning if a narrowed model is beyond its limit on error at some size."""
    beyond = [each for each in sizes.get("times", ()) if _error(each) > each.get(MAX_ERROR, 1)]
    return [
        f"At {spelt(each['sizes'])} the error is {_error(each):.3g}, which is beyond max_error. "
        "Precisions are chosen at one size. Lower max_error, or narrow the range."
        for each in sorted(beyond, key=_error)[-1:]
    ]


def _error(timed: dict[str, Any]) -> float:
    return max(timed.get(ERROR, 0), timed.get(HELD_OUT_ERROR, 0))
