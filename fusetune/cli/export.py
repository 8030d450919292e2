"""`tune export`: export a spec's winners, and say how to load them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusetune import formatting
from fusetune.api.export import export_spec
from fusetune.cli import hints
from fusetune.errors import InputError, printable
from fusetune.export.manifest import Entry, read_manifest, shortest_key, titled
from fusetune.spec.document import read_document
from fusetune.tuning.job import Job
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR
from fusetune.workloads.graph.precisions import is_narrowed, precisions_of


def export_command(
    spec: Path,
    out: Path,
    kind: str | None,
    results: Path | None,
    device: str,
    predicted: bool,
    arch: str | None,
) -> None:
    replaced = _workloads_in(out)
    remedy = f"Run `{hints.command('run', spec, kind, results)}` first."
    plan, manifest = export_spec(
        read_document(spec), out, kind, results, device, remedy, predicted, arch
    )
    workloads = [entry.workload for entry in manifest.kernels]
    print(f"exported {formatting.counted(len(workloads), 'workload')} to {out}")
    for name in ["the earlier export of the same"] if replaced == workloads else replaced:
        print(printable(f"replaced: {name}"))
    for entry in manifest.kernels:
        print(_table(entry, out))
    if manifest.extensions:
        print(
            f"needs: a processor with {manifest.arch} and {' and '.join(manifest.extensions)}. "
            "To do without, tune with `target: {extensions: none}`."
        )
    print(_usage(plan.jobs, manifest.kernels, f"fusetune.load({str(out)!r})"))


def _usage(jobs: Sequence[Job], entries: Sequence[Entry], load: str) -> str:
    """Return the Python that calls the export: a line for each different way to do so."""
    calls = {
        (job.setup.workload.usage(), shortest_key(entry, entries)): None
        for job, entry in zip(jobs, entries, strict=True)
    }
    kernel = "kernel" if len(calls) > 1 else load
    lines = [
        usage.replace("{kernel}", f"{kernel}[{key!r}]" if key else kernel, 1)
        for usage, key in calls
    ]
    if len(lines) == 1:
        return f"next, in Python: {lines[0]}"
    return "\n  ".join(["next, in Python:", f"kernel = {load}", *lines])


def _table(entry: Entry, out: Path) -> str:
    caveat = "" if entry.confirmed else " (not confirmed: `tune run` would time it afresh)"
    rows = [("tuned to", formatting.milliseconds(entry.time_ms or 0) + caveat)]
    if entry.predicted:
        rows = [("not timed", "the cost model chose it. `tune run` would measure it and others.")]
    if is_narrowed(entry.config):
        rows.append(("precision", ", ".join(dict.fromkeys(precisions_of(entry.config).values()))))
    if any(entry.errors.get(name) for name in (ERROR, HELD_OUT_ERROR)):
        rows.append(("error", ", ".join(f"{k} {v:.3g}" for k, v in entry.errors.items())))
    if entry.model:
        rows.append(("weights", str(out / entry.model.weights_file)))
    else:
        rows.append(("config", formatting.as_pins(entry.config)))
    return formatting.table(
        titled(entry.names, entry.workload), [*rows, ("library", str(out / entry.library))]
    )


def _workloads_in(folder: Path) -> list[str]:
    """Return the workloads of the export that is already in `folder`, if there is one."""
    try:
        return [entry.workload for entry in read_manifest(folder).kernels]
    except InputError:  # there is no export, or the export itself will refuse the folder
        return []
