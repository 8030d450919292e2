"""`tune export`: export a spec's winners, and say how to load them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusetune import formatting
from fusetune.api.export import export_spec
from fusetune.api.several_isas import parse_isas
from fusetune.cli import hints
from fusetune.errors import InputError, printable
from fusetune.export.instruction_sets import gpus_for
from fusetune.export.manifest import Entry, Manifest, read_manifest, shortest_key, titled
from fusetune.spec.document import read_document
from fusetune.tuning.job import Job
from fusetune.tuning.standalone.names import library_name
from fusetune.tuning.standalone.texts import usage_in_c
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR
from fusetune.workloads.graph.precisions import is_narrowed, precisions_of
from fusetune.workloads.pieces import pieces_of


def export_command(
    spec: Path,
    out: Path,
    kind: str | None,
    results: Path | None,
    device: str,
    predicted: bool,
    arch: str | None,
    isa: str | None,
    name: str | None,
) -> None:
    isas = () if isa is None else parse_isas(isa, "--isa")
    replaced = _workloads_in(out)
    remedy = f"Run `{hints.command('run', spec, kind, results)}` first."
    plan, manifest = export_spec(
        read_document(spec), out, kind, results, device, remedy, predicted, arch, isas, name
    )
    workloads = [entry.workload for entry in manifest.kernels]
    print(f"exported {formatting.counted(len(workloads), 'workload')} to {out}")
    for earlier in ["the earlier export of the same"] if replaced == workloads else replaced:
        print(printable(f"replaced: {earlier}"))
    for build in manifest.builds:
        for entry in build.kernels:
            print(_table(entry, out, f" ({build.instruction_set})" if manifest.others else ""))
    for build in manifest.builds:
        print(printable(f"runs on: {_processors(build)}"))
    if advice := _advice(manifest):
        print(advice)
    if in_c := usage_in_c(out, library_name(name, out), manifest, plan.target.cross):
        print(in_c)
    print(_usage(plan.jobs, manifest.kernels, f"fusetune.load({str(out)!r})"))


def _processors(build: Manifest) -> str:
    """Say in plain words which processors can run one build of an export."""
    if build.kind == "cpu":
        return build.instruction_set.processors
    if build.kind == "cuda":
        return f"{gpus_for(build.arch)}. The host must be {build.machine}"
    return f"OpenCL devices whose limits are at least those of {build.tuned_on}"


def _advice(manifest: Manifest) -> str:
    """Say how a CPU export is chosen from as it loads, or how to make one for more processors."""
    if manifest.others:
        untimed = [b for b in manifest.builds if any(each.predicted for each in b.kernels)]
        tune = (
            f" To tune for one, give the spec `target: {_as_target(untimed[0])}`."
            if untimed
            else ""
        )
        return f"fusetune.load takes the first of these that the processor has.{tune}"
    if manifest.kind != "cpu":
        return ""
    own, lower = manifest.instruction_set, ["avx2"] if manifest.arch == "avx512" else []
    isas = [*dict.fromkeys([str(own), own.level, *lower])]
    return f"for more processors, add --isa {','.join(isas)}" if isas[1:] else ""


def _as_target(build: Manifest) -> str:
    extensions = f"[{', '.join(build.extensions)}]" if build.extensions else "none"
    return f"{{isa: {build.arch}, extensions: {extensions}}}"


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


def _table(entry: Entry, out: Path, suffix: str) -> str:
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
        for piece in pieces_of(entry.config):
            label = f"from {piece.least}" if piece.least else "config"
            rows.append((label, formatting.as_pins(piece.config)))
    return formatting.table(
        titled(entry.names, entry.workload) + suffix, [*rows, ("library", str(out / entry.library))]
    )


def _workloads_in(folder: Path) -> list[str]:
    """Return the workloads of the export that is already in `folder`, if there is one."""
    try:
        return [entry.workload for entry in read_manifest(folder, verified=False).kernels]
    except InputError:  # there is no export, or the export itself will refuse the folder
        return []
