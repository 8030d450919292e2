"""The `options` of `torch.compile(model, backend="fusetune")`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusetune.devices import host
from fusetune.errors import InputError, suggest

_DEFAULT_BUDGET_S = 60
# Those that are a spec's keys, and mean the same.
_KEYS = (
    *("time_budget", "trials", "patience", "seed", "threads", "extensions"),
    *("dtype", "precision", "max_error", "tolerance", "space"),
)
_OWN = ("results", "max_sizes")


@dataclass(frozen=True)
class Options:
    results: Path
    max_sizes: int | tuple[int | None, ...] | None  # for every axis, or for each in turn
    keys: Mapping[str, Any]

    def most_along(self, axis: int) -> int | None:
        """Return the bound on an input's axis that varies, if there is one."""
        if isinstance(self.max_sizes, tuple):
            return self.max_sizes[axis] if axis < len(self.max_sizes) else None
        return self.max_sizes

    def keys_for(self, device: str) -> dict[str, Any]:
        threads = min(torch.get_num_threads(), host.usable_threads())
        return {**({"threads": threads} if device == "cpu" else {}), **self.keys}


def read_options(given: Mapping[str, Any]) -> Options:
    for key in (key for key in given if key not in (*_OWN, *_KEYS)):
        raise InputError(f"fusetune has no option '{key}'. {suggest(str(key), (*_OWN, *_KEYS))}")
    results, most = given.get("results") or "results", given.get("max_sizes")
    if not isinstance(results, str | os.PathLike):
        raise InputError(f"The option results can't be {results!r}. Give a folder's path.")
    most = tuple(most) if isinstance(most, list | tuple) else most
    listed = most if isinstance(most, tuple) else (most,)
    if any(each is not None and (type(each) is not int or each < 2) for each in listed):
        raise InputError(
            f"The option max_sizes can't be {most!r}. Give a whole number from 2, or one for each "
            "axis, such as [4, 256]."
        )
    keys = {key: given[key] for key in _KEYS if given.get(key) is not None}
    if "trials" not in keys:
        keys.setdefault("time_budget", _DEFAULT_BUDGET_S)
    return Options(Path(results).expanduser().absolute(), most, keys)


class Notices:
    """Says what is left to PyTorch and why, once for each compiled graph."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def leave(self, what: str, why: str) -> None:
        if (message := f"fusetune leaves {what} to PyTorch: {why}") not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=1)
