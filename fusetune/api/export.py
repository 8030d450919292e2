"""Export the stored winners of a spec."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from fusetune.api.several_isas import Chooser
from fusetune.api.winners import best_ranked, stored_winner
from fusetune.devices.requirements import require
from fusetune.errors import InputError, say
from fusetune.export.instruction_sets import InstructionSet
from fusetune.export.manifest import Manifest
from fusetune.runners.workers import ForkServer
from fusetune.spec.document import Document
from fusetune.spec.plan import Plan, read_plan
from fusetune.tuning.export import export
from fusetune.tuning.standalone.names import library_name


def export_spec(
    spec: Document,
    out: Path,
    kind: str | None,
    results: Path | None,
    device: str,
    remedy: str,
    predicted: bool = False,
    arch: str | None = None,
    isas: Sequence[InstructionSet] = (),
    name: str | None = None,
) -> tuple[Plan, Manifest]:
    """Build each winner again and write the export. `remedy` ends the error if there is none.

    With `predicted`, the cost model's best-ranked config stands in for each winner. With `isas`,
    the export holds kernels for each of those, in place of the target's own instruction set.
    """
    name = library_name(name, out)
    with closing(ForkServer()) as fork_server:
        kind = kind or ("cpu" if isas and not arch else None)
        plan = read_plan_away_from_device(spec, kind, results, device, fork_server, predicted, arch)
        require(plan.target, to_run=False)
        say(f"device: {plan.device_line}")
        others = {}
        if isas:
            read = partial(read_plan, spec, results=plan.results, fork_server=fork_server)
            chooser = Chooser(plan, lambda target: read(target=target), fork_server, predicted)
            others = chooser.choose(isas, remedy)
            winners = others.pop(next(iter(others)))
        elif predicted:
            winners = [(job, best_ranked(job, plan, fork_server)) for job in plan.jobs]
        else:
            winners = [(job, stored_winner(job, plan, remedy)) for job in plan.jobs]
        return plan, export(winners, fork_server, out, others, name)


def read_plan_away_from_device(
    spec: Document,
    kind: str | None,
    results: Path | None,
    device: str,
    fork_server: ForkServer,
    predicts: bool,
    arch: str | None,
) -> Plan:
    """Read a plan whose GPU may be known only by its stored rows, or if it `predicts`, by `arch`.

    With no GPU here, `auto` means the CPU. A spec that pins a GPU's knobs is then read for CUDA.
    """
    read = partial(
        read_plan,
        spec,
        needs_device=not predicts,
        arch=arch,
        results=results,
        fork_server=fork_server,
        exported=device,
    )
    try:
        return read(kind=kind)
    except InputError as error:
        if kind or not re.search("is not a knob of|needs target: cuda", str(error)):
            raise
        with suppress(InputError):
            return read(kind="cuda")
        raise
