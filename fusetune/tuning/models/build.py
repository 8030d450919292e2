"""Turn a model's config into one shared library and its weights. Runs in a worker."""

from __future__ import annotations

import errno
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from fusetune.arrays import ITEM_BYTES, Argument
from fusetune.devices.library import Library, ModelParts
from fusetune.devices.linker import link
from fusetune.devices.target import Target
from fusetune.errors import CandidateError, FusetuneError, Status, frames_of
from fusetune.operators.registry import patterns_for
from fusetune.passes.fused_module import fused_module
from fusetune.passes.pipeline import graph_of
from fusetune.runners import stub
from fusetune.spaces.family import Family
from fusetune.spaces.space import Config
from fusetune.tuning.models.driver import Call, driver_source
from fusetune.tuning.models.objects import Object, compile_kernel
from fusetune.tuning.models.weights import Weights
from fusetune.workloads.graph.arena import plan_workspace
from fusetune.workloads.graph.fusion import FusedGraph, Fuser
from fusetune.workloads.graph.kernels import Place, Step, digest_of
from fusetune.workloads.graph.nodes import Kind
from fusetune.workloads.graph.outline import Outline
from fusetune.workloads.model import Model

_fuser = lru_cache(8)(Fuser)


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
        fuser = _fuser(graph, patterns_for(target.kind), target.kind == "cuda")
        program, objects = outline.program(fuser, config), []
        for step in program.steps:
            kernel = step.kernel
            tuned = config["kernels"].get(kernel.tuned_as.name, {}) if kernel.tuned_as else {}
            with _naming_nodes(step, outline):
                objects.append(compile_kernel(kernel, tuned, families, target, cache))
        library = _link(program, objects, model, target, folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise FusetuneError(
            f"The disk that holds {cache} is full. Every measurement so far is saved. "
            "Make room or set TMPDIR, then run the same command to resume."
        ) from None
    for name in {each.function for each in objects} if sources else ():
        (folder / "kernels").mkdir(exist_ok=True)
        for file in (cache / name).glob("kernel.*"):
            shutil.copy(file, folder / "kernels" / f"{name}{file.suffix}")
    if sources:
        module = fused_module(program, [f"kernels/{each.function}" for each in objects])
        (folder / "model.relax.py").write_text(module.script(), "utf-8")
    return library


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


def _link(
    program: FusedGraph, objects: Sequence[Object], model: Model, target: Target, folder: Path
) -> Library:
    """Lay out the weights and workspace, generate the driver, and link it with the kernels."""
    graph, weights, cache = program.graph, Weights(), Path(model.stored_cases)
    parameter = {name: n for n, name in enumerate((*graph.inputs, *graph.outputs))}
    offsets, workspace_bytes = plan_workspace(program)

    def locate(place: Place, packer: Object | None) -> tuple[int, int]:
        """Return the index of the parameter that holds a value, and the byte offset in it."""
        node = graph.nodes[place.value]
        if node.kind is Kind.CONSTANT:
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
    workspace = Argument("workspace", (workspace_bytes,), "uint8")
    parts = ModelParts(weights.argument, workspace, weights.digest, len(calls))
    weights.write(folder / parts.FILE_NAME, cache)

    source = driver_source((*model.arguments, weights.argument, workspace), calls, target.kind)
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
    return Library(folder / "kernel.so", digest, None, model.function, parts)
