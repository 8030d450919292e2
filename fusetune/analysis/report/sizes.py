"""The report's findings about a winner whose sizes vary: its speed along each of them."""

from __future__ import annotations

import statistics
from typing import Any

from fusetune import formatting
from fusetune.analysis.report import charts
from fusetune.analysis.report.findings import Finding
from fusetune.analysis.sizes import RANGES
from fusetune.workloads.ranges import spelt


def speed_over_size(sizes: dict[str, Any]) -> dict[str, Finding]:
    """Return a finding for each named size: the speed against the baseline, or else the time."""
    names = dict.fromkeys(name for each in sizes["times"] for name in each["along"])
    return {f"How does the speed change with {name}?": _along(name, sizes) for name in names}


def _along(name: str, sizes: dict[str, Any]) -> Finding:
    times = sorted(
        (e for e in sizes["times"] if name in e["along"]), key=lambda e: e["sizes"][name]
    )
    is_relative = all(each["speedup"] for each in times)
    values = [each["speedup" if is_relative else "time_ms"] for each in times]
    titles = [f"{spelt(e['sizes'])}: {formatting.milliseconds(e['time_ms'])}" for e in times]
    answer, unit = f"From {titles[0]}, to {titles[-1]}.", "ms"
    if is_relative:
        unit, mean = f"× {times[0]['library']}", statistics.geometric_mean(values)
        answer = f"From {min(values):.2f}× to {max(values):.2f}{unit}, with a mean of {mean:.2f}×."
        titles = [f"{title}, {value:.2f}×" for title, value in zip(titles, values, strict=True)]
    detail = f"One export takes {sizes[RANGES]}, and was checked at {len(sizes['checked'])} sizes."
    if others := {k: v for k, v in times[0]["sizes"].items() if k != name}:
        detail += f" The chart is at {spelt(others)}."
    for each in sizes["thresholds"]:
        starts = ", ".join(map(str, each["from"]))
        detail += f" {each['kernel']} changes its config as {each['size']} reaches {starts}."
    lengths = [each["sizes"][name] for each in times]
    plot = charts.curve(name, lengths, unit, values, titles, 1 if is_relative else None)
    return Finding(answer, detail, plot=plot)
