"""Compile a model's kernels, and link them into a library with its weights. Runs in a worker."""

from __future__ import annotations

import pickle
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fusetune.arrays import ITEM_BYTES, Argument
from fusetune.devices.library import Library, ModelParts
from fusetune.devices.linker import link
from fusetune.devices.target import Target
from fusetune.errors import CandidateError, Status, frames_of
from fusetune.passes.narrowing.writer import Constants
from fusetune.runners import stub
from fusetune.runners.steps import StepCheck
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config
from fusetune.tuning.models.driver import Call, driver_source
from fusetune.tuning.models.objects import Object, compile_kernel
from fusetune.tuning.models.weights import Weights
from fusetune.workloads.graph.arena import plan_workspace
from fusetune.workloads.graph.fusion import FusedGraph
from fusetune.workloads.graph.kernels import Place, Step, digest_of
from fusetune.workloads.graph.nodes import Kind
from fusetune.workloads.graph.outline import Outline
from fusetune.workloads.model import Model


def compile_steps(
    program: FusedGraph,
    configs: Mapping[str, Config],
    families: Sequence[Family],
    outline: Outline,
    target: Target,
    cache: Path,
) -> list[Object]:
    """Return each call's compiled kernel. `configs` has those of the tuned kernels, by name."""
    objects = []
    for step in program.steps:
        kernel = step.kernel
        tuned = configs.get(kernel.tuned_as.name, {}) if kernel.tuned_as else {}
        with _naming_nodes(step, outline):
            objects.append(compile_kernel(kernel, tuned, families, target, cache))
    return objects


@contextmanager
def _naming_nodes(step: Step, outline: Outline) -> Iterator[None]:
    """Report TVM's failure to build a kernel with the ONNX nodes that the kernel comes from."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not (nodes := dict.fromkeys(filter(None, map(outline.origins.get, step.members)))):
            raise
        message = f"TVM can't build {', '.join(nodes)}: {str(error).strip()}"
        raise CandidateError(Status.BUILD_ERROR, message, frames_of(error)) from None


def link_model(
    program: FusedGraph,
    objects: Sequence[Object],
    model: Model,
    target: Target,
    cache: Path,
    folder: Path,
    constants: Constants,
) -> tuple[Library, list[Call]]:
    """Lay out the weights and workspace, generate the driver, and link it with the kernels."""
    graph, weights = program.graph, Weights()
    parameter = {name: n for n, name in enumerate((*graph.inputs, *graph.outputs))}
    offsets, workspace_bytes = plan_workspace(program)

    def locate(place: Place, packer: Object | None) -> tuple[int, int]:
        """Return the index of the parameter that holds a value, and the byte offset in it."""
        node = graph.nodes[place.value]
        if node.kind is Kind.CONSTANT:
            constants.make(node)
            return len(parameter), weights.add(node, place, packer.packing if packer else None)
        within = place.offset * ITEM_BYTES[node.dtype]
        if node.name in parameter:
            return parameter[node.name], within
        return len(parameter) + 1, offsets[node.name] + within

    calls = []
    for step, built in zip(program.steps, objects, strict=True):
        places = enumerate((*step.reads, Place(step.writes)))
        operands = [
            (built.arguments[n], *locate(at, built if n == 1 else None)) for n, at in places
        ]
        calls.append(Call(f"{step.writes}: {program.label(step)}", built.function, operands))
    used = weights.argument  # the unpacked weights that the checks read come after these
    checks: dict[str, StepCheck] = {}
    for number, (step, call) in enumerate(zip(program.steps, calls, strict=True)):
        if graph.is_narrowed and call.function not in checks:
            each_place = zip(step.kernel.arguments, (*step.reads, Place(step.writes)), strict=True)
            unpacked = [(each, *locate(at, None)) for each, at in each_place]
            label = f"{step.writes.partition('#')[0]} ({program.label(step)})"
            checks[call.function] = StepCheck(number, label, call.function, step.kernel, unpacked)
    pickled = pickle.dumps([*checks.values()]) if checks else b""
    workspace = Argument("workspace", (workspace_bytes,), "uint8")
    parts = ModelParts(used, workspace, weights.digest, len(calls), pickled)
    weights.write(folder / parts.FILE_NAME, cache)

    source = driver_source((*model.arguments, used, workspace), calls, target.kind)
    (folder / "model.c").write_text(source, "utf-8")
    distinct = {each.function: each for each in objects}
    inputs = [Path(shutil.copy(cache / name / "host.o", folder / f"{name}.o")) for name in distinct]
    if target.kind == "cuda":
        cubins = [
            (each.kernel_table, cache / name / "kernel.cubin") for name, each in distinct.items()
        ]
        inputs.append(stub.write_imports(cubins, folder))
    link(folder / "kernel.so", inputs, target.cross, "-O1", "-fPIC", "model.c")
    (folder / "imports.bin").unlink(missing_ok=True)
    digest = digest_of([(call.function, call.operands) for call in calls])
    extensions = tuple(sorted({name for each in objects for name in each.extensions}))
    return Library(folder / "kernel.so", digest, None, model.function, parts, extensions), calls
