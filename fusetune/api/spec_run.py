"""`fusetune.run`: tune a spec from Python."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fusetune.analysis.lookup import Winner
from fusetune.api.export import export_spec
from fusetune.api.notes import caller_note
from fusetune.api.outcome import Outcome, tune_spec
from fusetune.api.search_run import Run, Trial
from fusetune.api.settings import Folder, whole
from fusetune.api.several_isas import parse_isas
from fusetune.errors import InputError
from fusetune.parsing import choose
from fusetune.spec.document import Document, read_document
from fusetune.spec.modules import module_document
from fusetune.spec.sections import TARGET_KINDS


class SpecRun:
    """What `fusetune.run` found for each of a spec's workloads. It prints as `tune run` does."""

    def __init__(self, spec: Document, kind: str | None, outcome: Outcome) -> None:
        self._spec, self._kind, self._outcome = spec, kind, outcome

    @property
    def results(self) -> Path:
        """The folder that holds the measurements."""
        return self._outcome.plan.results

    @property
    def winners(self) -> list[Winner]:
        """The winner of each workload that has one, in the spec's order."""
        return [
            Winner(
                config=dict(best["config"]),
                exact=True,
                workload=each["workload"],
                device=each["device"],
                time_ms=best["time_ms"],
                confirmed=best["confirmed"],
                speedup=best.get("speedup"),
                names=tuple(each["names"]),
            )
            for each in self._outcome.summaries()
            if (best := each["best"])
        ]

    @property
    def best(self) -> Winner | Any:  # so that a caller need not rule None out for the type checker
        """The winner of a spec that has one workload, or None if no candidate was correct."""
        self._require_one("winners")
        return next(iter(self.winners), None)

    @property
    def runs(self) -> dict[str, Run]:
        """Each workload's search, by the workload's name, as `fusetune.tune` would return it."""
        names = (job.identity.workload for job, _ in self._outcome.searches)
        return {name: Run(self._outcome.tasks[name], has_ended=True) for name in names}

    @property
    def study(self) -> Any:
        """The Optuna study of a spec that has one workload. Each of `runs` has its own."""
        self._require_one("runs")
        return next(iter(self.runs.values())).study

    def _require_one(self, each_in: str) -> None:
        if (count := len(self._outcome.plan.jobs)) > 1:
            raise InputError(f"This spec has {count} workloads. Each has its own in `{each_in}`.")

    @property
    def trials(self) -> list[Trial]:
        """Every workload's trials, stored ones included. A model's are its end-to-end ones."""
        return [trial for run in self.runs.values() for trial in run.trials]

    def to_frame(self) -> Any:
        """Return a pandas DataFrame of the trials, with a `workload` column and one per knob."""
        frames = {name: run.to_frame() for name, run in self.runs.items()}
        return pd.concat(frames, names=["workload"]).reset_index(0).reset_index(drop=True)

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        isa: str | Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        """Build the winners again, check them, and write them to `out` for `fusetune.load`.

        `isa` lists the CPU instruction sets to hold, such as ["avx512", "avx2"]. `name` is the C
        library's, and starts its symbols. By default it is the folder's.
        """
        isas = () if isa is None else parse_isas(isa, "isa")
        remedy = "Mend what made its candidates fail, and run it again."
        export_spec(
            self._spec,
            Path(out).expanduser(),
            self._kind,
            self.results,
            "",
            remedy,
            isas=isas,
            name=name,
        )

    def __repr__(self) -> str:
        return self._outcome.tables()


def run(
    spec: str | os.PathLike[str] | Mapping[str, Any] | Callable[..., Any],
    example_inputs: Any = None,
    *,
    trials: int | None = None,
    results: Folder = None,
    target: str | None = None,
    more_trials: int | None = None,
    retry_failed: bool = False,
    **keys: Any,
) -> SpecRun:
    """Tune a spec, resuming from its stored results, and show the progress on stderr.

    A bad spec raises ValueError before anything is measured. If the run is cut short, as by Ctrl-C
    or a lost device, the exception's `run` holds what was found until then.

    Args:
        spec: The path of a YAML spec, or a dict of its keys. A dict's own paths are relative to the
            working folder. Or a `torch.nn.Module`, to tune as a model.
        example_inputs: For a module: a tensor, a tuple of them, or a dict of them by name.
        trials: The trials for each shape, or for a model, stored ones included.
        results: The folder of measurements, in place of the spec's.
        target: "auto", "cpu", "cuda" or "opencl", in place of the spec's.
        more_trials: In place of `trials`, this many new ones, however many are stored.
        retry_failed: Measure the stored failures again.
        **keys: For a module: the keys of a spec's `workload`, `target` and `search`, such as
            `sizes`, `max_error`, `threads` and `time_budget`, and its `space` and `runner`.
    """
    if not isinstance(results, str | os.PathLike | None):
        raise InputError(f"results can't be {results!r}. Give a folder's path.")
    if trials is not None and more_trials is not None:
        raise InputError("trials= counts stored trials, and more_trials= adds to them. Give one.")
    try:
        kind = None if target is None else choose(target, TARGET_KINDS)
    except ValueError as error:
        raise InputError(f"target {error}") from None
    document = _document(spec, example_inputs, keys)
    outcome = tune_spec(
        document,
        None if trials is None else whole("trials", trials),
        kind,
        None if results is None else _absolute(results),
        None if more_trials is None else whole("more_trials", more_trials),
        bool(retry_failed),
        caller_note(),
    )
    found = SpecRun(document, kind, outcome)
    if ending := outcome.cut_short_by:
        vars(ending)["run"] = found
        ending.add_note(f"What was measured is in {found.results}, and in this exception's `run`.")
        raise ending
    for message in outcome.failures():
        warnings.warn(message, stacklevel=2)
    return found


def _document(spec: Any, example_inputs: Any, keys: Mapping[str, Any]) -> Document:
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    if torch and isinstance(spec, torch.nn.Module):
        return module_document(spec, example_inputs, keys)
    if not isinstance(spec, str | os.PathLike | Mapping):
        raise InputError(
            f"The spec must be a path or a dict, and its type is {type(spec).__name__}. "
            "A torch.nn.Module will also do."
        )
    if keys or example_inputs is not None:
        given = next(iter(keys), "example_inputs")
        raise TypeError(f"run() takes no {given} with a spec, which holds its own settings.")
    return read_document(spec if isinstance(spec, Mapping) else _absolute(spec))


def _absolute(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute, so that an export still finds it if the working folder changes."""
    return Path(path).expanduser().absolute()
