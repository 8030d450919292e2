"""Look up the best stored config for a workload, as `fusetune.best`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusetune.analysis.rows import Rows
from fusetune.analysis.selection import Selection, listed, matching
from fusetune.analysis.summary import WorkloadSummary
from fusetune.analysis.winners import workload_summaries
from fusetune.errors import InputError
from fusetune.operators.gemm.workload import OUT_DTYPES, Gemm, parse_epilogue, parse_scale
from fusetune.parsing import choose, plain
from fusetune.results.related import distance, without_sizes
from fusetune.spaces.knob import is_size

_TYPE_KEYS = ("dtype", "b_dtype", "compute_dtype", "group_size", "b_zero_points")


@dataclass(frozen=True)
class Winner:
    """The best stored config for a workload, as `best` returns it.

    If `exact` is false, that workload was never tuned, and every field describes the nearest one
    that was. `confirmed` says whether `time_ms` comes from a confirmation or from a single trial.
    `speedup` is over the baseline, and None if none was timed with the winner. `names` are
    those of the spec's entries for this workload, which only `fusetune.run` knows.
    """

    config: dict[str, Any]
    exact: bool
    workload: str
    device: str
    time_ms: float
    confirmed: bool
    speedup: float | None
    names: tuple[str, ...] = ()


def best(
    results: str | os.PathLike[str] = "results",
    *,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    batch: int = 1,
    dtype: str | None = None,
    out_dtype: str | None = None,
    a_transposed: bool = False,
    b_transposed: bool = False,
    b_constant: bool = False,
    epilogue: str | Sequence[str] = (),
    scale: float = 1,
    workload: str | None = None,
    device: str | None = None,
) -> Winner:
    """Return the best stored config for a GEMM, by its spec keys, or for any workload, by name.

    If that workload was never tuned, the nearest one's winner is returned, with `exact` false.

    Args:
        results: The results folder.
        m: The rows of a and c. Give `m`, `n` and `k` together, or else `workload`.
        n: The columns of b and c.
        k: The length of each sum.
        batch: The GEMM's batch size.
        dtype: The type of a and b. By default, any type matches, and so does a GEMM with a
            `compute_dtype` or a `b_dtype`. Choose among those by `workload`.
        out_dtype: The type of c. By default, any type matches.
        a_transposed: Whether a is stored with k rows and m columns.
        b_transposed: Whether b is stored with n rows and k columns.
        b_constant: Whether b is a weight, which may be packed once.
        epilogue: The steps that are applied to c, in order.
        scale: The number that the epilogue's step `scale` multiplies by.
        workload: A workload's name, or words from it.
        device: Part of a device's name. It is needed if several devices have such results.
    """
    every = workload_summaries(Rows(Path(results), whole=False), Selection(device=device))
    if not (tuned := [each for each in every if each.winner]):
        where = f" on {device}" if device else ""
        raise InputError(f"{results} has no correct candidate{where}.")
    if (m, n, k) == (None, None, None):
        distances = _by_name(tuned, workload)
    elif workload is not None:
        raise InputError("Give m, n and k for a GEMM, or else workload=, but not both.")
    elif None in (m, n, k):
        raise InputError("Give m, n and k together.")
    else:
        rows, columns, depth, count = _sizes(m=m, n=n, k=k, batch=batch)
        steps = _read("epilogue", parse_epilogue, epilogue)
        wanted = Gemm(rows, columns, depth, count, "", "", b_transposed, b_constant, steps)
        factor = _read("scale", parse_scale, scale)
        wanted = replace(wanted, a_transposed=a_transposed, scale=factor)
        distances = _by_shape(tuned, wanted, dtype, out_dtype)
    if len(devices := sorted({each.device for each, _ in distances})) > 1:
        raise InputError(f"Give device=, since several have such results:{listed(devices)}")
    found, apart = min(distances, key=lambda pair: (pair[1], -pair[0].recency))
    if len(equals := sorted({each.workload for each, apart in distances if not apart})) > 1:
        remedy = "dtype= and out_dtype=" if m else "more of its name as workload="
        if m and not all(_input_type(each) for each in filter(None, map(Gemm.from_name, equals))):
            remedy += ", or its name as workload="
        raise InputError(f"Give {remedy}, since several workloads match:{listed(equals)}")
    assert found.winner and found.winner.time_ms
    about = found.workload, found.device, found.winner.time_ms, found.confirmed, found.speedup
    return Winner(dict(found.config), not apart, *about)


def _by_name(
    tuned: Sequence[WorkloadSummary], words: str | None
) -> list[tuple[WorkloadSummary, float]]:
    """Return the workloads that match `words`, each with a distance of 0.

    If none does, return those whose names differ only in their sizes, with their distances.
    """
    try:
        names = matching(words or "", [each.workload for each in tuned], "workload")
    except InputError:
        alike = [e for e in tuned if without_sizes(e.workload) == without_sizes(words or "")]
        if not (alike and words):
            raise
        return [(each, 1 + distance(each.workload, words)) for each in alike]
    return [(each, 0) for each in tuned if each.workload in names]


def _by_shape(
    tuned: Sequence[WorkloadSummary], wanted: Gemm, dtype: str | None, out_dtype: str | None
) -> list[tuple[WorkloadSummary, float]]:
    """Return the tuned GEMMs, each with its distance from `wanted`, which is 0 for a match.

    A type that isn't given matches any. A GEMM of another input type is never returned.
    """
    dtype = dtype and _read("dtype", choose, dtype, [*OUT_DTYPES, "uint8"])
    out_dtype = out_dtype and _read("out_dtype", choose, out_dtype, [*OUT_DTYPES, "uint8", "int32"])
    found: list[tuple[WorkloadSummary, float]] = []
    for each in tuned:
        if (gemm := Gemm.from_name(each.workload)) and dtype in (None, _input_type(gemm)):
            types = {key: getattr(gemm, key) for key in _TYPE_KEYS}
            typed = replace(wanted, **types, out_dtype=out_dtype or gemm.out_dtype)
            typed = replace(typed, b_constant=wanted.b_constant or bool(gemm.b_dtype))
            found.append((each, 0 if typed == gemm else 1 + distance(typed.name, gemm.name)))
    if not found:
        names = [each.workload for each in tuned]
        kind = f"{dtype} GEMM" if dtype else "GEMM"
        raise InputError(f"No {kind} has been tuned. The results have:{listed(names)}")
    return found


def _input_type(gemm: Gemm) -> str:
    """Return the type that both factors are multiplied in as they are, or "" if there is none."""
    return "" if gemm.b_dtype or gemm.compute_dtype else gemm.dtype


def _sizes(**sizes: Any) -> list[int]:
    for name, size in sizes.items():
        if not is_size(plain(size)):
            raise InputError(f"{name} can't be {size!r}. Give a positive whole number.")
    return [*map(int, sizes.values())]


def _read(name: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """Parse the argument `name` with `read`, and turn a ValueError into an InputError."""
    try:
        return read(*arguments)
    except ValueError as error:
        raise InputError(f"{name} {error}") from None
