"""Tune a run of nodes and export it. A process that finds its exports never imports this."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusetune.api.notes import caller_note
from fusetune.api.outcome import tune_spec
from fusetune.api.winners import stored_winner
from fusetune.errors import FusetuneError
from fusetune.runners.workers import ForkServer
from fusetune.spec.model_source import read_source
from fusetune.spec.modules import module_document
from fusetune.spec.plan import Plan, read_plan
from fusetune.spec.sections import SECTIONS, SearchSection, read_section
from fusetune.tuning.export import export


def require_valid(keys: Mapping[str, Any]) -> None:
    """Raise an InputError if an option has a value that its key in a spec may not have."""
    document = module_document(None, None, keys)
    read_source(document)
    for name in ("target", "search"):
        read_section(document, name, SECTIONS[name])
    document.raise_errors()


def build(
    module: Any,
    inputs: list[Any],
    keys: Mapping[str, Any],
    share: float,
    results: Path,
    out: Path,
    is_tuned: bool,
) -> None:
    """Export a module to `out`, after tuning it for its share of the time if it needs that."""
    whole = module_document(module, inputs, keys)
    if (search := read_section(whole, "search", SearchSection)) and search.time_budget:
        keys = {**keys, "time_budget": max(search.time_budget * share, 1)}
    document, kind = module_document(module, inputs, keys), inputs[0].device.type
    with contextlib.closing(ForkServer()) as server:

        def winners(plan: Plan) -> list[Any]:
            return [(job, stored_winner(job, plan, "")) for job in plan.jobs]

        found = []
        if is_tuned:
            plan = read_plan(document, kind=kind, results=results, fork_server=server)
            with contextlib.suppress(FusetuneError):  # under max_error, new weights have none
                found = winners(plan)
        if not found:
            outcome = tune_spec(document, None, kind, results, None, False, caller_note(), server)
            if outcome.cut_short_by:
                raise outcome.cut_short_by
            for message in outcome.failures():
                raise FusetuneError(message)
            found = winners(outcome.plan)
        export(found, server, out)
