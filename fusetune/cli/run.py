"""`tune run`: tune a spec and print its winners."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from fusetune.api.outcome import tune_spec
from fusetune.cli import hints, interrupts
from fusetune.errors import InputError, Status, say
from fusetune.results.notes import COMMAND
from fusetune.spec.document import read_document

_INTERRUPTED = 130

_NORMAL = {Status.LOCAL_MEMORY, Status.OUT_OF_BOUNDS}  # failures that a retry can't mend


def run_command(
    spec: Path,
    trials: int | None,
    kind: str | None,
    results: Path | None,
    as_json: bool,
    more: int | None,
    retry_failed: bool,
) -> int:
    """Tune the spec, print the results and the next command, and return the exit status."""
    if trials and more:
        raise InputError("--trials counts the stored trials, and --more adds to them. Give one.")
    run = partial(hints.command, "run", spec, kind, results)
    budget = ["--trials", str(trials)] if trials else []
    again = run(*(["--more", str(more)] if more else budget))
    note = {COMMAND: again}
    outcome = tune_spec(read_document(spec), trials, kind, results, more, retry_failed, note)
    interrupts.ignore_further()

    folder, ending = outcome.plan.results, outcome.cut_short_by
    status, next_command = 1, None
    if isinstance(ending, KeyboardInterrupt):
        say(f"Interrupted. What was measured is saved in {folder}.")
        if any(history.winner() for _, history in outcome.searches):
            export = hints.command("export", spec, kind, results, "--out", f"out/{spec.stem}")
            say(f"The best so far can be exported: {export}")
        else:
            say("No trial has passed its check yet, so there is nothing to export.")
        status, next_command = _INTERRUPTED, again
    elif causes := [str(ending)] if ending else outcome.failures():
        say("\n".join(causes))
    else:
        out = f"out/{spec.stem}"
        status, next_command = 0, hints.command("export", spec, kind, results, "--out", out)

    summaries = outcome.summaries()
    if as_json:
        print(json.dumps({"results": str(folder), "workloads": summaries, "next": next_command}))
        return status
    print(outcome.tables())
    has_failures = any(set(each["failures"]) - _NORMAL for each in summaries)
    is_only_beyond = all(set(each["failures"]) == {Status.OUT_OF_BOUNDS} for each in summaries)
    if has_failures or (status == 1 and not ending and not is_only_beyond):
        print(f"retry: {run(*budget, '--retry-failed')}")
    if status == 0:
        print(f"report: {hints.command('report', folder, None, None)}")
    if next_command:
        print(f"next: {next_command}")
    return status
