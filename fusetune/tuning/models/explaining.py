"""Measure what a model's winner owes to each decision, and where its time goes."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusetune.arrays import Array
from fusetune.results.history import History
from fusetune.results.record import Measurement, Role
from fusetune.spaces.space import Config, config_json
from fusetune.tuning.models.job import ModelJob
from fusetune.tuning.models.probing import Prober
from fusetune.workloads.graph.fusion import FusedGraph
from fusetune.workloads.graph.outline import NONE
from fusetune.workloads.graph.precisions import precisions_of

NO_COMBINING, TVM_DEFAULT = "no combining", "TVM's default passes"

_MOST_DRAWN = 48  # calls in the block that the report draws


def rival_rows(job: ModelJob, history: History, winner: Measurement) -> list[Measurement]:
    """Return a row for each rival that was confirmed beside the winner."""
    decisions, roles = job.decisions, (Role.CONFIRM, Role.RIVAL)
    confirmed = (row for row in history.rows if row.role in roles and row.run_id == winner.run_id)
    rivals = [(row, job.built_as(row)) for row in confirmed if row.ok]
    own = precisions_of(job.built_as(winner))
    rivals = [(row, config) for row, config in rivals if precisions_of(config) == own]
    default = job.space.signature(decisions.as_tvm_would(job.built_as(winner)))
    times_ms = {
        NO_COMBINING: [r.time_ms for r, c in rivals if c == decisions.uncombined(c)],
        TVM_DEFAULT: [r.time_ms for r, c in rivals if job.space.signature(c) == default],
    }
    rows = []
    for name, found in times_ms.items():
        if found and winner.time_ms and (time_ms := min(each or math.inf for each in found)):
            about, ratio = config_json({"against": name}), time_ms / winner.time_ms
            rows.append(Measurement(about, Role.DECISION, time_ms=time_ms, relative_time=ratio))
    return rows


def decision_rows(
    job: ModelJob, config: Config, prober: Prober, deadline: float
) -> list[Measurement]:
    """Return a row for each decision that is about combining, or that differs from TVM's."""
    decisions, changes = job.decisions, list[tuple[str, Any]]()
    for each in decisions.outline.branches:
        tried = [
            text for knob, text in decisions.combinings(job.space, config) if knob == each.knob
        ]
        most = tried[0] if tried else each.spell(each.offered[-1])
        changes.append((each.knob, NONE if config[each.knob] != NONE else most))
    edges = [k for k, v in decisions.tvm_default.items() if isinstance(v, bool) and config[k] != v]
    changes += [(k, not config[k]) for k in sorted(edges, key=decisions.bytes_behind, reverse=True)]
    if unheeded := ", ".join(decisions.unheeded(job.space, config)):
        message = f"Pinned to true, but cut, since a later value takes the kernel: {unheeded}."
        warnings.warn(message, stacklevel=2)
    return [
        Measurement(
            config_json({"knob": knob, "value": config[knob], "against": other, "noise": noise}),
            Role.DECISION,
            relative_time=ratio,
        )
        for (knob, other), (ratio, noise) in prober.ratios(config, changes, deadline).items()
        if math.isfinite(ratio)
    ]


def kernel_rows(job: ModelJob, config: Config, times_ms: Array) -> list[Measurement]:
    """Return a row with the time spent in each kind of kernel, the longest first.

    Each also lists its calls within one block of the model, for the report to draw.
    """
    program, names = job.decisions.program(config), job.decisions.step_names(config)
    labels, rows = np.array([program.label(step) for step in program.steps]), []
    block = _block(program, names, np.median(times_ms, axis=0))
    for label, calls in Counter(labels.tolist()).items():
        places = np.flatnonzero(labels == label).tolist()
        kernel = program.steps[places[0]].kernel.tuned_as
        unsearched = [n for n in places if not job.trials_of(program.steps[n].kernel.tuned_as)]
        about = {
            "kernel": label,
            "name": names[places[0]],
            "calls": calls,
            "product": job.decisions.at_its_point(kernel).name
            if kernel and kernel.always_tuned
            else None,
            "unsearched_ms": float(np.median(times_ms[:, unsearched].sum(axis=1))),
            "flops": job.decisions.fixed(sum(program.flops(program.steps[n]) for n in places)),
            "block": [block[place] for place in places if place in block],
        }
        time_ms = float(np.median(times_ms[:, places].sum(axis=1)))
        rows.append(
            Measurement(config_json(about), Role.KERNEL, time_ms=time_ms, samples=len(times_ms))
        )
    return sorted(rows, key=lambda row: -(row.time_ms or 0))


def _block(program: FusedGraph, names: Sequence[str], times_ms: Array) -> dict[int, Config]:
    """Describe the block whose repeats hold the most calls, or else the first calls."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)

    def covered(found: list[int]) -> int:
        """Count the calls in the repeats of the stretch between a name's first two calls."""
        first, second = found[:2]
        stretch = names[first:second]
        return len(stretch) * sum(names[at : at + len(stretch)] == stretch for at in found)

    repeated = [found for found in places.values() if found[1:]]
    first, end = max(repeated, key=covered)[:2] if repeated else (0, len(names))
    span = range(first, min(end, first + _MOST_DRAWN))
    writers = {program.steps[place].writes: place - first for place in span}
    return {
        place: {
            "place": place - first,
            "name": names[place],
            "reads": sorted(
                {writers[r.value] for r in program.steps[place].reads if r.value in writers}
            ),
            "time_ms": float(times_ms[place]),
            "repeats": len(places[names[first]]),
        }
        for place in span
    }
