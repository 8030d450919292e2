"""Turn a model's config into one shared library and its weights. Runs in a worker."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from fusetune.devices.library import Library
from fusetune.devices.target import Target
from fusetune.errors import FusetuneError
from fusetune.operators.registry import patterns_for
from fusetune.passes.fused_module import fused_module
from fusetune.passes.narrowing.rules import narrowed
from fusetune.passes.narrowing.writer import Constants
from fusetune.passes.pipeline import graph_of
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config, config_json, parse_config
from fusetune.tuning.models.calibration import calibrate
from fusetune.tuning.models.linking import compile_steps, link_model
from fusetune.workloads.graph.fusion import Fuser
from fusetune.workloads.graph.nodes import Graph
from fusetune.workloads.graph.outline import Outline
from fusetune.workloads.graph.precisions import Groups, precisions_of
from fusetune.workloads.model import Model


@lru_cache(8)
def _fuser(graph: Graph, kind: str, groups: Groups, precisions: str) -> Fuser:
    graph = narrowed(graph, groups, parse_config(precisions), kind == "cuda")
    return Fuser(graph, patterns_for(kind), kind == "cuda")


def build(
    families: Sequence[Family],
    model: Model,
    outline: Outline,
    target: Target,
    config: Config,
    folder: Path,
    sources: bool,
) -> Library:
    """Write kernel.so and weights.bin into `folder`, and with `sources` what they came from."""
    cache = Path(model.stored_cases)
    try:
        graph = graph_of(cache, outline.variant(config))
        fuser = _fuser(graph, target.kind, outline.groups, config_json(precisions_of(config)))
        program = outline.program(fuser, config)
        compiled = compile_steps(program, config["kernels"], families, outline, target, cache)
        constants = Constants(program.graph, partial(calibrate, model, outline, target))
        library, _ = link_model(program, compiled, model, target, cache, folder, constants)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise FusetuneError(
            f"The disk that holds {cache} is full. Every measurement so far is saved. "
            "Make room or set TMPDIR, then run the same command to resume."
        ) from None
    distinct = {each.function: each for pieces in compiled for _, each in pieces}
    for each in distinct.values() if sources else ():
        each.copy_sources(cache, folder)
    if sources and not program.graph.is_narrowed:  # Relax has no such operators
        module = fused_module(program, [f"kernels/{each[-1][1].function}" for each in compiled])
        (folder / "model.relax.py").write_text(module.script(), "utf-8")
    return library
