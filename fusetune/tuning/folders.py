"""Name each job's folder in an export, a bundle or the files of `tune check --emit`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fusetune.tuning.job import Job


def folder_names(jobs: Sequence[Job]) -> list[str]:
    """Return a distinct folder name for each job.

    That is its entry's name, with its sizes if the entry has several shapes. With no name it is the
    sizes, after the operator if there are several. Any that would still be alike are numbered.
    """
    entries = [job.names[0] if job.names else "" for job in jobs]
    workloads = [job.setup.workload for job in jobs]
    folders: dict[str, str] = {}  # by their lower case, since some file systems ignore case
    counts, has_several_operators = Counter(entries), len({each.op for each in workloads}) > 1
    for entry, workload in zip(entries, workloads, strict=True):
        # With no dot, a folder can't have the name of one of an export's files.
        parts = [entry.replace(".", "_") or (workload.op if has_several_operators else "")]
        if not entry or counts[entry] > 1:
            alike = (w for e, w in zip(entries, workloads, strict=True) if e == entry)
            types = {each.arguments[0].dtype for each in alike if each.op == workload.op}
            parts += [workload.slug, workload.arguments[0].dtype if len(types) > 1 else ""]
        folder = stem = "_".join(filter(None, parts))
        number = 1
        while folder.lower() in folders:
            number += 1
            folder = f"{stem}-{number}"
        folders[folder.lower()] = folder
    return [*folders.values()]
