"""Compile a model's kernels, and link them into a library with its weights. Runs in a worker."""

from __future__ import annotations

import pickle
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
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
from fusetune.tuning.models.objects import Compiled, Object, compile_pieces
from fusetune.tuning.models.weights import Weights
from fusetune.workloads.graph.arena import plan_workspace
from fusetune.workloads.graph.fusion import FusedGraph
from fusetune.workloads.graph.kernels import Place, Step, digest_of
from fusetune.workloads.graph.nodes import Kind
from fusetune.workloads.graph.outline import Outline
from fusetune.workloads.model import Model
from fusetune.workloads.pieces import Piece
from fusetune.workloads.workload import Kernel


def compile_steps(
    program: FusedGraph,
    configs: Mapping[str, Config],
    families: Sequence[Family],
    outline: Outline,
    target: Target,
    cache: Path,
) -> list[Compiled]:
    """Return each step's compiled kernels. `configs` has those of the tuned kernels, by name."""
    compiled = []
    for step in program.steps:
        kernel = step.kernel
        tuned = configs.get(kernel.tuned_as.name, {}) if kernel.tuned_as else {}
        with _naming_nodes(step, outline):
            compiled.append(compile_pieces(kernel, tuned, families, target, cache))
    return compiled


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
    compiled: Sequence[Compiled],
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
    for number, (step, pieces) in enumerate(zip(program.steps, compiled, strict=True)):
        for piece, built in pieces:
            places = enumerate((*step.reads, Place(step.writes)))
            operands = [
                (built.arguments[n], *locate(at, built if n == 1 else None)) for n, at in places
            ]
            call = Call(number, f"{step.writes}: {program.label(step)}", built.function, operands)
            calls.append(within_piece(call, step.kernel, piece, built))
    used = weights.argument  # the unpacked weights that the checks read come after these
    checks: dict[str, StepCheck] = {}
    for number, (step, pieces) in enumerate(zip(program.steps, compiled, strict=True)):
        functions = " ".join(built.function for _, built in pieces)
        if graph.is_narrowed and functions not in checks:
            each_place = zip(step.kernel.arguments, (*step.reads, Place(step.writes)), strict=True)
            unpacked = [(each, *locate(at, None)) for each, at in each_place]
            label = f"{step.writes.partition('#')[0]} ({program.label(step)})"
            checks[functions] = StepCheck(number, label, functions, step.kernel, unpacked)
    pickled = pickle.dumps([*checks.values()]) if checks else b""
    workspace = Argument("workspace", (workspace_bytes,), "uint8")
    parts = ModelParts(used, workspace, weights.digest, len(compiled), pickled)
    weights.write(folder / parts.FILE_NAME, cache)

    source = driver_source(
        model.function,
        (*model.signature, used, workspace),
        calls,
        target.kind,
        model.alignment_bytes(target),
        range(len(model.inputs), len(model.signature)),
        model.limits,
    )
    objects = [built for pieces in compiled for _, built in pieces]
    library = link_calls(model.function, source, calls, objects, target, cache, folder)
    return replace(library, model=parts), calls


def within_piece(call: Call, kernel: Kernel, piece: Piece, built: Object) -> Call:
    """Return the call with the sizes that its kernel takes, and those at which it runs."""
    size = (kernel.tuned_as or kernel).deciding_size if built.symbols else 0
    return replace(
        call, symbols=built.symbols, deciding_size=size, least=piece.least, most=piece.most
    )


def link_calls(
    function: str,
    source: str,
    calls: Sequence[Call],
    objects: Sequence[Object],
    target: Target,
    cache: Path,
    folder: Path,
) -> Library:
    """Link a driver's source with the kernels that it calls."""
    (folder / "model.c").write_text(source, "utf-8")
    distinct = {each.function: each for each in objects}
    inputs = [Path(shutil.copy(cache / name / "host.o", folder / f"{name}.o")) for name in distinct]
    if target.kind == "cuda":
        cubins = [
            (each.kernel_table, cache / name / "kernel.cubin") for name, each in distinct.items()
        ]
        inputs.append(stub.write_imports(cubins, folder))
    link(folder / "kernel.so", inputs, target.cross, "-O1", "-fPIC", "model.c")
    thresholds = [call.least for call in calls if call.least]
    digest = digest_of([*((call.function, call.operands) for call in calls), *thresholds])
    extensions = tuple(sorted({name for each in objects for name in each.extensions}))
    return Library(folder / "kernel.so", digest, None, function, extensions=extensions)
