"""`tune compare`: compare the winners of two folders, devices, families or runs."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusetune import formatting
from fusetune.analysis.comparing import Comparison, Verdict, compare, last_two
from fusetune.analysis.selection import Selection
from fusetune.analysis.summary import WorkloadSummary
from fusetune.analysis.winners import workload_summaries
from fusetune.cli.analysis import read
from fusetune.errors import InputError, printable

_WORDS = {
    Verdict.SAME: "no clear change",
    Verdict.BROKEN: "now failing",
    Verdict.MENDED: "no longer failing",
    Verdict.ONLY_OLD: "only in the old",
    Verdict.ONLY_NEW: "only in the new",
}


def print_comparison(
    folders: Sequence[Path],
    workload: str | None,
    filters: Mapping[str, Sequence[str]],
    tolerance: str,
    as_json: bool,
) -> int:
    """Print the comparison, and return the exit status: 1 if any workload regressed."""
    share = _parse_tolerance(tolerance)
    for name, given in {"a folder": folders, **{f"--{k}": v for k, v in filters.items()}}.items():
        if len(given) > 2:
            raise InputError(f"There are two sides, so give {name} once or twice.")
    sides = [
        (folders[end], Selection(workload, **{k: v[end] for k, v in filters.items() if v}))
        for end in (0, -1)
    ]
    # Both sides are held to the new one's limits on error, so that a stricter one is no regression.
    rows = {folders[-1]: read(folders[-1], whole=False)}
    if folders[0] not in rows:
        rows[folders[0]] = read(folders[0], whole=False, limits=rows[folders[-1]].limits)
    if any(len(given) == 2 for given in (folders, *filters.values())):
        old, new = (workload_summaries(rows[folder], selection) for folder, selection in sides)
        titles = [", ".join(filter(None, map(str, side))) for side in sides]
    else:
        runs, overall = (
            workload_summaries(rows[folders[0]], sides[0][1], each) for each in (True, False)
        )
        old, new = last_two(runs, overall)
        titles = [f"{folders[0]}, each workload's {run}" for run in ("run before", "last run")]
    found = compare(old, new, share)
    regressed = any(each.regressed for each in found)
    if as_json:
        print(json.dumps({"regressed": regressed, "workloads": [*map(_entry, found)]}))
    else:
        print(_render(found, titles, (old, new)))
    if not regressed and rows[folders[-1]].skipped and any(not each.new for each in found):
        raise InputError("What the new side lacks may be in a file that was skipped. Mend that.")
    return int(regressed)


def _parse_tolerance(tolerance: str) -> float:
    """Parse `--tolerance`, such as 5% or 0.05, into a fraction."""
    try:
        share = float(tolerance.removesuffix("%")) / (100 if tolerance.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share < (math.inf if tolerance.endswith("%") else 1):
        raise InputError(f"--tolerance can't be '{tolerance}'. Give a share, such as 5% or 0.05.")
    return share


def _entry(each: Comparison) -> dict[str, Any]:
    """Return one workload's entry in the JSON output."""
    return {
        "workload": each.either.workload,
        "verdict": each.verdict,
        "ratio": each.ratio,
        "margin": each.margin,
        "baseline_ratio": each.baseline_ratio,
        "old": each.old.summary() if each.old else None,
        "new": each.new.summary() if each.new else None,
    }


def _render(
    found: Sequence[Comparison], titles: Sequence[str], sides: Sequence[Sequence[WorkloadSummary]]
) -> str:
    def time(summary: WorkloadSummary | None) -> str:
        if not (summary and summary.winner and summary.winner.time_ms):
            return "none correct" if summary else ""
        return formatting.milliseconds(summary.winner.time_ms) + ("" if summary.confirmed else "?")

    def change(ratio: float | None) -> str:
        return f"{ratio - 1:+.1%}" if ratio else ""

    lines, devices = [], [{each.device for each in side} for side in sides]
    several = max(map(len, devices)) > 1
    for label, title, own in zip(("old", "new"), titles, devices, strict=True):
        where = "" if several else f", on {min(own)}"
        lines.append(printable(f"{label}: {title}{where}"))
    rows = [("workload", "device", "timing", "old", "new", "change", "margin", "baseline", "")]
    for each in found:
        timings = dict.fromkeys(side.timing for side in (each.old, each.new) if side)
        about = each.either.workload, each.either.device if several else "", ", then ".join(timings)
        times = time(each.old), time(each.new), change(each.ratio)
        noise = f"±{each.margin:.1%}" if each.ratio else "", change(each.baseline_ratio)
        rows.append((*about, *times, *noise, _WORDS.get(each.verdict, each.verdict)))
    lines += formatting.columns(rows, range(3, 8))
    if any(cell.endswith("?") for row in rows for cell in row[3:5]):
        lines.append("A time with ? is one trial's, and was not confirmed.")
    return "\n".join([*lines, formatting.counts(Counter(row[-1] for row in rows[1:]))])
