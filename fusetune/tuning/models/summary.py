"""What `tune check` and `tune run` add for a model, as data and as text."""

from __future__ import annotations

from typing import Any

from fusetune import formatting
from fusetune.formatting import show
from fusetune.results.record import GRAPH
from fusetune.tuning.models.errors import precision_rows

Rows = list[tuple[str, str]]

_SHOWN = 12  # the most decisions, and the most kernels, that are listed. --json has them all
_CHOICES, _BLAMED, _NOTED_SHARE = 5, 4, 0.01


def check_rows(report: dict[str, Any]) -> Rows:
    """Return the rows that `tune check` prints for a model."""

    def decision(name: str, choices: tuple[Any, ...]) -> str:
        default = report["tvm_default"][name]
        more = f" and {len(choices) - _CHOICES} more" if choices[_CHOICES:] else ""
        return f"{name}: {', '.join(map(show, choices[:_CHOICES]))}{more} (TVM: {show(default)})"

    tuned = [f"{name}, by {config['family']}" for name, config in report["products"].items()]
    return [
        *_listed("inputs", report["inputs"]),
        *_listed("outputs", report["outputs"]),
        *_listed(
            "kernels", [f"{each['calls']:>3} × {_titled(each)}" for each in report["kernels"]]
        ),
        *_listed("tuned as", tuned),
        *_listed("decisions", [decision(*knob) for knob in report["knobs"][GRAPH].items()]),
    ]


def result_rows(summary: dict[str, Any]) -> Rows:
    """Return the rows that `tune run` prints for a model's winner."""

    def decision(each: dict[str, Any]) -> str:
        noise = f" ± {each['noise']:.3f}" if each.get("noise") is not None else ""
        change = f"{each['knob']}: {show(each['value'])}, not {show(each['against'])}"
        return f"{each['speedup']:.3f}×{noise} {change}"

    def kernel(each: dict[str, Any]) -> str:
        share, time = each["time_ms"] / total_ms, formatting.milliseconds(each["time_ms"])
        return f"{share:6.1%} {time:>12} {each['calls']:>3} × {_titled(each)}"

    total_ms = sum(each["time_ms"] for each in summary["kernels"])
    rivals = (
        f"{e['speedup']:.2f}× {e['against']} ({formatting.milliseconds(e['time_ms'])})"
        for e in summary["rivals"]
    )
    measured = [each for each in summary["decisions"] if each["speedup"]]
    clear = [each for each in measured if abs(each["speedup"] - 1) > (each.get("noise") or 0)]
    shown = [each for each in measured if each in clear or each["knob"].startswith("combine.")]
    lines = [*map(decision, shown)]
    if rest := len(measured) - len(shown):
        lines.append(f"{formatting.counted(rest, 'other')} made no difference beyond the noise")
    if any(each["speedup"] < 1 - _NOTED_SHARE for each in clear):
        lines.insert(
            0, "below 1×, the other value is better: unless it is pinned, --more 8 tries it"
        )
    unsearched = [
        each["unsearched_ms"] / total_ms
        for each in summary["kernels"]
        if each.get("unsearched_ms", 0) > _NOTED_SHARE * total_ms
    ]
    note = (
        f"no trials went to {formatting.counted(len(unsearched), 'kind')} of kernel, with "
        f"{sum(unsearched):.1%} of the time: the budget ran out, or there is nothing to search"
    )
    return [
        *(precision_rows(summary["precision"]) if "precision" in summary else ()),
        *_listed("against", [*rivals]),
        *_listed("decisions", lines, _SHOWN),
        *_listed("kernels", [*map(kernel, summary["kernels"])], _SHOWN),
        *([("note", note)] if unsearched else []),
    ]


def blame_rows(summary: dict[str, Any]) -> Rows:
    """Return the kernels that account for a model's loss to its baseline.

    A kernel's excess is its time beyond the baseline's, were that divided by floating-point work.
    """
    kernels, baseline_ms = summary["kernels"], summary["baseline"]["time_ms"]
    flops, lines = sum(each.get("flops", 0) for each in kernels) or 1, list[str]()
    scale = summary["best"]["time_ms"] / (sum(each["time_ms"] for each in kernels) or 1)
    excess_ms = [scale * e["time_ms"] - baseline_ms * e.get("flops", 0) / flops for e in kernels]
    left_ms = summary["best"]["time_ms"] - baseline_ms
    for ms, each in sorted(zip(excess_ms, kernels, strict=True), key=lambda pair: -pair[0]):
        if left_ms > 0 and ms > 0 and len(lines) < _BLAMED:
            lines.append(f"about {formatting.milliseconds(ms)} of it is in {_titled(each)}")
            left_ms -= ms
    return [("", line) for line in lines]


def _titled(kernel: dict[str, Any]) -> str:
    return f"{kernel['kernel']} ({kernel['name']})" if "name" in kernel else kernel["kernel"]


def _listed(label: str, lines: list[str], most: int | None = None) -> Rows:
    """Return a row for each line, with the label on the first. `most` shortens a long list."""
    if most and len(lines) > most + 1:
        lines = [*lines[:most], f"and {len(lines) - most} smaller ones, which --json lists"]
    return [("" if place else label, line) for place, line in enumerate(lines)]
