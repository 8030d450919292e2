"""What `tune run` says of a model's precisions and its error, as data and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fusetune.errors import Status
from fusetune.formatting import counted
from fusetune.results.goal import metrics_of
from fusetune.results.history import History
from fusetune.results.record import Measurement
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR, WORST, WORST_OUTPUT
from fusetune.workloads.graph.precisions import FLOAT32, PRECISION, is_narrowed, precisions_of
from fusetune.workloads.model import Model

_CLOSE = 0.9  # an error above this share of the limit is likely to be exceeded on other inputs


def precision_summary(model: Model, history: History, winner: Measurement) -> dict[str, Any]:
    accuracy, numbers = model.accuracy, metrics_of(winner)
    assert accuracy
    narrow = [row for row in history.eligible() if is_narrowed(history.config(row) or {})]
    knobs = (knob for knob in history.space.knobs if knob.name.startswith(PRECISION))
    return {
        "groups": precisions_of(history.config(winner) or {}),
        "offers_narrow_types": any(knob.choices != (FLOAT32,) for knob in knobs),
        "quantised_file": model.is_quantised,
        "max_error": accuracy.max_error,
        "max_error_is_stated": accuracy.is_stated,
        "error": numbers.get(ERROR),
        "held_out_error": numbers.get(HELD_OUT_ERROR),
        "tuning_samples": accuracy.tuning,
        "held_out_samples": accuracy.held_out,
        "random_inputs": accuracy.is_random,
        "narrow_trials": len(narrow),
        "narrow_trials_within_limit": sum(row.ok for row in narrow),
        "nearest_miss": nearest_miss(model, history),
    }


def nearest_miss(model: Model, history: History) -> str:
    """Describe the least error beyond the limit, or return "" if no trial has one."""
    rows = (row for row in history.eligible() if row.status == Status.OUT_OF_BOUNDS)
    if not (numbers := min(map(metrics_of, rows), key=_greatest, default=None)):
        return ""
    output = model.outputs[int(numbers.get(WORST_OUTPUT, 0))].name
    where = f", in the output {output}" if model.outputs[1:] else ""
    return f"The least error tried was {described(numbers)}{where}"


def described(numbers: Mapping[str, float]) -> str:
    """Return the greater of a row's errors, in words."""
    if (error := _greatest(numbers)) >= WORST:
        return "infinite: NaN or infinity stands elsewhere than in float32's outputs"
    return f"{error:.3g}" + (" on held-out samples" if error > numbers[ERROR] else "")


def _greatest(numbers: Mapping[str, float]) -> float:
    return max(numbers[ERROR], numbers.get(HELD_OUT_ERROR, 0))


def precision_rows(about: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the rows of a run's table for the winner's precisions and error."""
    is_narrow, is_quantised = is_narrowed(about["groups"]), about["quantised_file"]
    if not (is_narrow or is_quantised):
        return [("precision", f"float32 throughout: {_why_float32(about)}")]
    counts = Counter(about["groups"].values()).most_common()
    shown = ", ".join(f"{name} in {counted(count, 'group')}" for name, count in counts)
    limit = "max_error" if about["max_error_is_stated"] else "the limit that its own drift sets"
    error = f"{about['error']:.3g} on {counted(about['tuning_samples'], 'tuning sample')}"
    if held_out := about["held_out_samples"]:
        error = (
            f"{about['held_out_error']:.3g} on {counted(held_out, 'held-out sample')}, and {error}"
        )
    is_close = max(about["error"], about["held_out_error"] or 0) > _CLOSE * about["max_error"]
    notes = {
        "that is the distance from onnxruntime's outputs on this quantised file": is_quantised,
        "not confirmed: too few samples to hold one out. Give sample several files that differ": (
            is_narrow and not held_out
        ),
        "that is close to the limit, so expect some other inputs to exceed it": is_narrow
        and is_close,
        "some inputs were random, and real ones may give another error": about["random_inputs"],
    }
    return [
        *([("precision", shown)] if is_narrow else []),
        ("error", f"{error} ({limit} is {about['max_error']:g})"),
        *(("", note) for note, applies in notes.items() if applies),
    ]


def _why_float32(about: dict[str, Any]) -> str:
    if not about["offers_narrow_types"]:
        return "precision and the pins allow no narrower type that suits its kernels"
    if about["narrow_trials_within_limit"]:
        return "no narrower model within max_error was faster"
    if about["nearest_miss"]:
        return f"nothing narrower met max_error {about['max_error']:g}. {about['nearest_miss']}"
    if about["narrow_trials"]:
        return "every narrower trial failed"
    return "the budget left no trial for anything narrower. --more 8 tries it"
