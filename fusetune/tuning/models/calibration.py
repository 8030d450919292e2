"""Run the float32 model on its tuning samples, to see what each anchor reads. Runs in a worker.

It runs on this machine's CPU, whatever the target. Its kernels are always the first guesses, so
that every build of a config gets the same scales.
"""

from __future__ import annotations

import fcntl
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from fusetune.arrays import Argument, Array
from fusetune.devices import host
from fusetune.devices.cpu import Cpu
from fusetune.devices.interface import from_bytes
from fusetune.devices.library import Library
from fusetune.devices.target import CpuTarget, Target
from fusetune.operators.registry import families_for, model_families, patterns_for
from fusetune.passes.narrowing.rules import has_weights
from fusetune.passes.narrowing.writer import Constants, Statistics
from fusetune.passes.pipeline import graph_of
from fusetune.runners.steps import reader
from fusetune.sizes import at
from fusetune.spaces.union import family_space
from fusetune.tuning.models.driver import Call
from fusetune.tuning.models.linking import compile_steps, link_model
from fusetune.workloads.graph.fusion import FusedGraph, Fuser
from fusetune.workloads.graph.nodes import Node
from fusetune.workloads.graph.outline import Outline, Variant
from fusetune.workloads.model import Model
from fusetune.workloads.workload import Workload


def calibrate(model: Model, outline: Outline, target: Target) -> dict[str, Statistics]:
    """Return the statistics of each anchor's input. The first worker to ask measures them."""
    folder = Path(model.stored_cases)
    with (folder / "statistics").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if stored := file.read():
            return pickle.loads(stored)
        with tempfile.TemporaryDirectory(dir=folder) as own:
            found = _measure(model, outline, target, Path(own))
        file.write(pickle.dumps(found))
    return found


def _measure(model: Model, outline: Outline, target: Target, own: Path) -> dict[str, Statistics]:
    cache = Path(model.stored_cases)
    graph = graph_of(cache, Variant())
    anchors = [graph.nodes[name] for name in outline.groups.knobs]
    inputs = {
        node.name: graph.nodes[node.inputs[0]] for node in anchors if has_weights(graph, node)
    }
    fuser = Fuser(graph, patterns_for("cpu"), on_gpu=False)
    clusters = (each for each in fuser.clusters if not each.members & inputs.keys())
    program = fuser.program(graph.nodes.keys() - {n.name for n in inputs.values()}, (), clusters)

    if not (isinstance(target, CpuTarget) and _runs_here(target)):
        target, cache = host.host_cpu(1), own  # the cache holds the target's objects
    point, configs = dict(model.point), {}
    for kernel in cast(list[Workload], [*dict.fromkeys(program.main_kernels())]):
        space, _ = family_space(families_for(kernel.op, "cpu"), kernel.at_sizes(point), target, {})
        configs[kernel.name] = space.default
    compiled = compile_steps(program, configs, model_families("cpu"), outline, target, cache)
    library, calls = link_model(program, compiled, model, target, cache, own, Constants(graph))
    watched = {
        n: at(each, dict(model.point)) for n, each in _watched(program, calls, inputs).items()
    }
    seen = _run(model, library, Cpu(replace(target, threads=1)), watched)
    return {name: _summed(parts) for name, parts in seen.items()}


def _runs_here(target: CpuTarget) -> bool:
    lacking = host.missing_features(target.isa) or {*target.extensions} - {*host.extensions()}
    return not (target.cross or lacking)


Watched = dict[int, tuple[Argument, int, int]]


def _watched(program: FusedGraph, calls: Sequence[Call], inputs: Mapping[str, Node]) -> Watched:
    """Return, by step, each anchor's input under the anchor's name, its parameter and offset."""
    return {
        number: (replace(inputs[name].argument, name=name), *call.operands[0][1:])
        for number, (step, call) in enumerate(zip(program.steps, calls, strict=True))
        for name in step.members
        if name in inputs
    }


def _run(model: Model, library: Library, cpu: Cpu, watched: Watched) -> dict[str, list[Array]]:
    """Return each watched input's peaks, means and mean squares, for each tuning sample."""
    assert library.model and model.accuracy
    parts, seen = library.model, dict[str, list[Array]]()
    buffers = [
        cpu.allocate(each, 0, True) for each in (*model.arguments, parts.weights, parts.workspace)
    ]
    weights = np.memmap(library.path.with_name(parts.FILE_NAME), mode="r")
    cpu.write(buffers[-2], weights[: parts.weights.nbytes])
    call = cpu.bind(library, {str(n): each for n, each in enumerate(buffers)})
    read = reader(cpu, buffers, weights)
    for sample in range(model.accuracy.tuning):
        for buffer, content in zip(buffers, model.sample_case(sample)[0], strict=False):
            cpu.write(buffer, content)
        for step in range(parts.steps):
            call(step)
            if step in watched:
                argument, parameter, start = watched[step]
                values = from_bytes(read(parameter)[start : start + argument.nbytes], argument)
                rows = np.nan_to_num(values.reshape(-1, argument.shape[-1]), posinf=0, neginf=0)
                squares = np.square(rows, dtype=np.float64).mean(0)
                found = np.abs(rows).max(0), rows.mean(0, dtype=np.float64), squares
                seen.setdefault(argument.name, []).append(np.array(found))
    return seen


def _summed(samples: Sequence[Array]) -> Statistics:
    peaks, means, squares = np.swapaxes(samples, 0, 1)
    return Statistics(peaks.max(axis=0), means.mean(axis=0), np.sqrt(squares.mean(axis=0)))
