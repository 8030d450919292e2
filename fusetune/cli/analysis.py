"""`tune best`, `report`, `dump`, `merge` and `compact`."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from fusetune import formatting
from fusetune.analysis.limits import Limits
from fusetune.analysis.rows import Rows
from fusetune.analysis.selection import Selection
from fusetune.analysis.summary import WorkloadSummary
from fusetune.analysis.winners import workload_summaries
from fusetune.errors import InputError, printable, unwritable
from fusetune.results import merging
from fusetune.results.files import write_whole
from fusetune.results.parts import existing
from fusetune.results.record import GRAPH
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR, MAX_ERROR

_JOURNALS, _JOURNAL_START = (".log", ".journal"), b'{"op_code"'
_HEADING: Sequence[str] = ("workload", "run", "TVM", "timing", "time", "speed", "trials", "")
_MOST_SHOWN = 12  # a merge that adds to more workloads than this prints no summaries


def read(
    folder: Path, whole: bool = True, as_stored: bool = False, limits: Limits | None = None
) -> Rows:
    """Load a folder's rows, and raise an InputError if it has none."""
    if not len(rows := Rows(folder, whole, as_stored, limits)):
        raise InputError(f"{folder} holds no measurements. `tune run` stores them.")
    return rows


def print_best(folder: Path, selection: Selection, by_run: bool, as_json: bool) -> None:
    found = workload_summaries(read(folder, whole=False), selection, by_run)
    if as_json:
        workloads = [each.summary() for each in found]
        print(json.dumps({"results": str(folder), "workloads": workloads}))
    else:
        print(_tables(found, by_run))


def _tables(found: Sequence[WorkloadSummary], by_run: bool) -> str:
    """Format the winners as one table for each device."""
    lines = []
    for device, own in itertools.groupby(found, lambda each: each.device):
        group = [*own]
        several_versions = len({each.tvm_version for each in group}) > 1
        rows, configs = [_HEADING], []
        for each in group:
            run_id = each.run_id if by_run else ""
            tvm_version = each.tvm_version if several_versions else ""
            about = each.workload, run_id, tvm_version, each.timing
            *outcome, config = _outcome(each)
            # A model's name is "graph NAME ...".
            model = " ".join((each.part_of or "").split()[1:2])
            rows.append((*about, *outcome, f"part of {model}" if each.part_of else ""))
            configs.append(printable(config))
        heading, *entries = formatting.columns(rows, {6})
        lines += [printable(device), f"  {heading}"]
        lines += [
            f"  {entry}\n    {config}" for entry, config in zip(entries, configs, strict=True)
        ]
    return "\n".join(lines)


def _outcome(summary: WorkloadSummary) -> tuple[str, str, str, str]:
    """Return the table cells for a workload's time, speed, trials and config."""
    winner, trials, config = summary.winner, f"{summary.trials:,}", summary.config
    if not (winner and winner.time_ms):
        return (
            "none correct",
            "",
            trials,
            f"failed: {formatting.counts(summary.failures) or 'none'}",
        )
    speed = "" if summary.confirmed else "not confirmed"
    if summary.speedup:
        speed = f"{summary.speedup:.2f}× {summary.library}"
    shown = formatting.as_pins(config)
    if summary.other_numbers:
        shown += f", the fastest whatever the run's objective was. It has {summary.other_numbers}"
    if summary.family == GRAPH:
        decisions = formatting.counted(len(config) - 1, "decision")
        shown = f"{decisions}. `tune report` says what each was worth"
    if errors := summary.errors:
        held_out = f"{errors[HELD_OUT_ERROR]:.3g}" if HELD_OUT_ERROR in errors else "not measured"
        found = f"error {errors[ERROR]:.3g} (held out: {held_out})"
        shown = f"{found}, within max_error {errors[MAX_ERROR]:g}. {shown}"
    return formatting.with_spread(winner.time_ms, winner.spread_ms), speed, trials, shown


def write_report(folder: Path, selection: Selection, out: Path) -> None:
    _check_suffix(out, (".html", ".htm"))
    rows = read(folder)
    from fusetune.analysis.report.page import render

    page, detailed, total = render(rows, selection)
    _write(out, page.encode())
    rest = f", of {total:,}. Choose others with --workload" if detailed < total else ""
    print(f"wrote {out}, with {formatting.counted(detailed, 'workload')} in full{rest}")


def write_dump(folder: Path, selection: Selection, out: Path) -> None:
    _check_suffix(out, (".csv", *_JOURNALS))
    from fusetune.analysis.dumping import write_csv, write_journal

    is_journal, content = out.suffix.lower() in _JOURNALS, io.BytesIO()
    if is_journal and out.is_file():
        with contextlib.suppress(OSError), out.open("rb") as there:
            if not _JOURNAL_START.startswith(there.read(len(_JOURNAL_START))):
                raise InputError(f"{out} is there already, and is no journal. Give another --out.")
    rows = read(folder, as_stored=not is_journal)
    count = (write_journal if is_journal else write_csv)(rows, selection, content)
    _write(out, content.getbuffer())
    print(
        f"wrote {out}, with {formatting.counted(count, 'trial' if is_journal else 'measurement')}"
    )
    if is_journal:
        print(f"next: {shlex.join(['optuna-dashboard', str(out)])}")


def _check_suffix(out: Path, suffixes: Sequence[str]) -> None:
    """Refuse an `--out` with another suffix, so that a typo can't overwrite a spec or results."""
    if out.suffix.lower() not in suffixes:
        raise InputError(f"--out can't be {out}. Give a name that ends in {' or '.join(suffixes)}.")


def _write(out: Path, content: bytes | memoryview) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, content)
    except OSError as error:
        raise unwritable(out, error, "Give another --out.") from None


def merge_results(sources: Sequence[Path], results: Path) -> None:
    """Merge the sources into `results`, and summarize each workload that gained rows."""
    merged = merging.merge(sources, results)
    gained = merged.added.group_by(["workload", "device"]).aggregate([]).to_pylist()
    if 0 < len(gained) <= _MOST_SHOWN:
        for each in workload_summaries(Rows(results, whole=False), Selection()):
            if {"workload": each.workload, "device": each.device} in gained:
                time, speed, trials, config = _outcome(each)
                failed = formatting.counts(each.faults) or "none"
                rows = [("trials", f"{trials}, failed: {failed}"), ("winner", time)]
                if speed:
                    rows.append(("speed", speed))
                if each.winner:
                    rows.append(("config", config))
                print(formatting.table(f"{each.workload} on {each.device}", rows))
    print(
        f"{len(merged.added)} measurements were added to {results}, "
        f"and {merged.already_there} were there already."
    )
    if merged.damaged:
        raise InputError("\n".join([*merged.damaged, "Copy that again, and repeat the command."]))


def compact_results(folder: Path) -> None:
    files, rows = merging.compact(existing(folder))
    if not rows:
        raise InputError(f"{folder} holds no measurements to compact.")
    print(
        f"{formatting.counted(rows, 'measurement')} "
        f"from {formatting.counted(files, 'file')} are now in one."
    )
