"""`tune predict`."""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from fusetune import formatting
from fusetune.api.export import read_plan_away_from_device
from fusetune.cli import hints
from fusetune.errors import say
from fusetune.export.manifest import titled
from fusetune.results.parts import read_current
from fusetune.runners.workers import ForkServer
from fusetune.spec.document import read_document
from fusetune.tuning.models.job import KERNELS


def predict_command(
    spec: Path,
    top: int,
    kind: str | None,
    arch: str | None,
    results: Path | None,
    device: str,
    as_json: bool,
) -> None:
    with closing(ForkServer()) as fork_server:
        document = read_document(spec)
        plan = read_plan_away_from_device(document, kind, results, device, fork_server, True, arch)
        if results and not results.exists():
            say(f"warning: there is no folder {results}, so no stored trial guides the ranking.")
        stored, reports = read_current(plan.results), []
        for job in plan.jobs:
            ranking = job.predict(stored, plan.search)
            configs = [{"config": c, "predicted_ms": ms} for c, ms in ranking.configs[:top]]
            about = {
                "workload": job.exported_name,
                "names": job.names,
                "device": job.identity.device,
            }
            reports.append(about | {"basis": ranking.basis, "configs": configs})
    if as_json:
        print(json.dumps({"workloads": reports}))
        return
    print(f"device: {plan.device_line}", *map(_table, reports), sep="\n")
    same = [*(["--arch", arch] if arch else []), *(["--device", device] if device else [])]
    rest = *same, "--predicted", "--out", f"out/{spec.stem}"
    print(f"Nothing was timed. next: {hints.command('export', spec, kind, results, *rest)}")


def _table(report: dict[str, Any]) -> str:
    rows = [("ranked by", report["basis"])]
    for place, each in enumerate(report["configs"], 1):
        config, time_ms = dict(each["config"]), each["predicted_ms"]
        kernels = config.pop(KERNELS) if isinstance(config.get(KERNELS), dict) else {}
        label = f"{place}. {formatting.milliseconds(time_ms)}" if time_ms else f"{place}."
        rows.append((label, formatting.as_pins(config)))
        rows += [("", f"{name}: {formatting.as_pins(pins)}") for name, pins in kernels.items()]
    return formatting.table(titled(report["names"], report["workload"]), rows)
