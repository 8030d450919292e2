"""What `tune run` says of a model's precisions and its error, as data and as text."""

from __future__ import annotations

from collections import Counter
from typing import Any

from fusetune.errors import Status
from fusetune.formatting import counted
from fusetune.results.goal import metrics_of
from fusetune.results.history import History
from fusetune.results.record import Measurement
from fusetune.workloads.accuracy import ERROR, HELD_OUT_ERROR
from fusetune.workloads.graph.precisions import FLOAT32, is_narrowed, precisions_of
from fusetune.workloads.model import Model


def precision_summary(model: Model, history: History, winner: Measurement) -> dict[str, Any]:
    accuracy, numbers = model.accuracy, metrics_of(winner)
    assert accuracy
    narrow = [row for row in history.eligible() if is_narrowed(history.config(row) or {})]
    beyond = [row for row in narrow if row.status == Status.OUT_OF_BOUNDS]
    errors = (max(metrics_of(row)[name] for name in accuracy.bounds) for row in beyond)
    return {
        "groups": precisions_of(history.config(winner) or {}),
        "quantised_file": model.is_quantised,
        "max_error": accuracy.max_error,
        "error": numbers.get(ERROR),
        "held_out_error": numbers.get(HELD_OUT_ERROR),
        "tuning_samples": accuracy.tuning,
        "held_out_samples": accuracy.held_out,
        "random_inputs": accuracy.is_random,
        "narrow_trials": len(narrow),
        "narrow_trials_within_limit": sum(row.ok for row in narrow),
        "least_error_beyond_limit": min(errors, default=None),
    }


def precision_rows(about: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the rows of a run's table for the winner's precisions and error."""
    groups, limit = about["groups"], f"max_error is {about['max_error']:g}"
    if not about["quantised_file"] and {*groups.values()} <= {FLOAT32}:
        return [("precision", f"float32 throughout: {_why_float32(about)}")]
    counts = Counter(groups.values()).most_common()
    shown = ", ".join(f"{name} in {counted(count, 'group')}" for name, count in counts)
    rows = [("precision", shown)] if groups else []
    tuning = f"{about['error']:.3g} on {counted(about['tuning_samples'], 'tuning sample')}"
    if held_out := about["held_out_samples"]:
        confirmed = f"{about['held_out_error']:.3g} on {counted(held_out, 'held-out sample')}"
        rows.append(("error", f"{confirmed}, and {tuning} ({limit})"))
    elif about["quantised_file"] and {*groups.values()} <= {FLOAT32}:  # no sample chose a scale
        rows.append(("error", f"{about['error']:.3g} on its sample ({limit})"))
    else:
        rows.append(("error", f"{tuning} ({limit})"))
        rows.append(
            ("", "not confirmed: too few samples to hold one out. Give sample several files")
        )
    if about["quantised_file"]:
        rows.append(("", "that is the distance from onnxruntime's outputs on this quantised file"))
    if about["random_inputs"]:
        rows.append(
            ("", "some inputs were random, and real ones may give another error. Give a sample")
        )
    return rows


def _why_float32(about: dict[str, Any]) -> str:
    if not about["groups"]:
        return "no matmul or convolution has a kernel in the other precisions"
    if about["narrow_trials_within_limit"]:
        return "no narrower model within max_error was faster"
    if (least := about["least_error_beyond_limit"]) is not None:
        return (
            f"nothing narrower met max_error {about['max_error']:g}. "
            f"The least error tried was {least:.3g}"
        )
    if about["narrow_trials"]:
        return "every narrower trial failed"
    return "nothing narrower was tried, since the pins or the budget left no room"
