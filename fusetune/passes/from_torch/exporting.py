"""Export a module with torch.export and PyTorch's ONNX exporter, and store its own answers."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import logging
import pickle
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir

from fusetune import sizes
from fusetune.errors import InputError, summary_of
from fusetune.passes.arrays import read_npz, require_known, typed
from fusetune.passes.from_torch.examples import (
    Example,
    Tensors,
    as_array,
    dtype_name,
    resized,
    tensor_like,
)
from fusetune.runners.workers import ForkServer
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.outline import Source

_OPSET = 18  # the exporter's own, so that nothing is converted
_CHECK_LIMIT_S = 3600
_LONGEST_CAUSE = 400
# How far ONNX's answers may be from PyTorch's, by the coarsest type that the module holds.
_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
_GPU_TOLERANCE = 1e-2  # since PyTorch's convolutions use TF32 there


def export_module(example: Example, source: Source, path: Path, fork_server: ForkServer) -> Source:
    """Write the module as the ONNX file `path`, and return the source that names it.

    Raise if the file's outputs differ from the module's, on a sample at the ends of the ranges, or
    where any of the sizes are 0 or 1.
    """
    example = _with_params(example, source.params) if source.params else example
    files = [*filter(None, [source.sample]), *source.more_samples]
    given = [_read(file, "sample", example.inputs) for file in files[:1] + files[1:][-1:]]
    samples = [example.inputs | each for each in given or [{}]]
    shapes = _shapes(samples[0], source)
    symbols = sizes.symbols_of([*shapes.values()])

    def at(point: sizes.Point, sample: Tensors = samples[0]) -> Tensors:
        return {name: resized(t, sizes.at(shapes[name], point)) for name, t in sample.items()}

    samples = [at(_point_of(each, shapes), each) for each in samples]
    if not files:
        files = [path.with_suffix(".npz")]
        arrays: dict[str, Any] = {name: as_array(each) for name, each in samples[0].items()}
        np.savez(files[0], **arrays)
    # torch.export takes a size of 0 or 1 to be fixed, and then doesn't notice a branch on either.
    traced = {s.name: min(max(s.least, 2 + n), s.most) for n, s in enumerate(symbols)}
    if symbols:
        small = (sorted({s.least, max(s.least, 1), traced[s.name]}) for s in symbols)
        samples += [at(dict(zip(traced, each, strict=True))) for each in itertools.product(*small)]
        samples.append(at({s.name: s.most for s in symbols}))
    cases = [(inputs, example.answers(inputs)) for inputs in samples]

    _write_onnx(example, at(traced), shapes, [*cases[0][1]], source, path)
    _require_agreement(example, cases, source.tolerance, path, fork_server)
    varying = {name: size for name, size in source.sizes.items() if sizes.is_varying(size)}
    unbound = tuple(n for n, each in _unbound(example, source).items() if each.numel() > 1)
    changes: dict[str, Any] = {"params": None, "unbound": unbound, "sizes": varying}
    return replace(source, onnx=path, sample=files[0], **changes)


def _read(file: Path, key: str, known: Tensors) -> Tensors:
    """Return the arrays of an .npz as tensors, each of the type of the known one of its name."""
    arrays = read_npz(file, key)
    require_known(key, arrays, known, "an input" if key == "sample" else "a weight")
    for name, array in arrays.items():
        if array.shape != known[name].shape and (key == "params" or array.ndim != known[name].ndim):
            raise InputError(
                f"workload.{key} has {name} as {[*array.shape]}, and the module's is "
                f"{[*known[name].shape]}."
            )
    return {
        name: tensor_like(known[name], typed(key, name, array, dtype_name(known[name])))
        for name, array in arrays.items()
    }


def _with_params(example: Example, file: Path) -> Example:
    """Return the example with a copy of its module, which holds the file's weights."""
    module = copy.deepcopy(example.module)
    module.load_state_dict(_read(file, "params", module.state_dict()), strict=False)
    return replace(example, module=module)


def _point_of(sample: Tensors, shapes: Mapping[str, Shape]) -> sizes.Point:
    """Return the sizes within the ranges that are nearest to a sample's own, and not 0."""
    lengths = [sample[name].shape for name in shapes]
    own = {s: lengths[n][axis] for s, (n, axis) in sizes.defining_axes([*shapes.values()]).items()}
    symbols = sizes.symbols_of([*shapes.values()])
    return {s.name: min(max(own.get(s, 1), s.least, 1), s.most) for s in symbols}


def _shapes(inputs: Tensors, source: Source) -> dict[str, Shape]:
    """Return each input's shape: the spec's, which may vary, or else the example's."""
    require_known("inputs", source.inputs, inputs, "an input of the module")
    for name, shape in source.inputs.items():
        if len(shape) != inputs[name].ndim:
            raise InputError(
                f"workload.inputs gives {name} {len(shape)} axes, and its example is "
                f"{[*inputs[name].shape]}."
            )
    shapes = {name: source.inputs.get(name, tuple(each.shape)) for name, each in inputs.items()}
    used = sizes.symbols_of([*shapes.values()])
    for name, size in source.sizes.items():
        if not source.inputs or not {*sizes.symbols_of(size)} <= {*used}:
            raise InputError(
                f"workload.sizes has '{name}', and a module names no axis. Name them under inputs, "
                f"such as inputs: {{{next(iter(inputs))}: [{name}, …]}}."
            )
    return shapes


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The example's module, as a function from its inputs and unbound weights to a tuple."""

    def __init__(self, example: Example, names: list[str]) -> None:
        super().__init__()
        self.training, self.model = False, example.module
        self._call, self._names = example.call, names

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._call(dict(zip(self._names, tensors, strict=True))).values())


def _unbound(example: Example, source: Source) -> Tensors:
    """Return the weights that the spec leaves as inputs."""
    weights = {name: each.detach() for name, each in example.module.named_parameters()}
    if source.unbound == ("all",) and "all" not in weights:
        return weights
    require_known("unbound", source.unbound, weights, "a parameter of the module")
    return {name: weights[name] for name in source.unbound}


def _write_onnx(
    example: Example,
    inputs: Tensors,
    shapes: Mapping[str, Shape],
    outputs: list[str],
    source: Source,
    path: Path,
) -> None:
    # They are traced as inputs, so that the exporter neither folds nor renames them.
    unbound = _unbound(example, source)
    names = [*inputs, *unbound]
    dims = {
        each.size: torch.export.Dim(f"size_{each.name}", min=each.least, max=each.most)
        for each in sizes.symbols_of([*shapes.values()])
    }
    axes = tuple(
        {
            a: dims.get(s, torch.export.Dim.DYNAMIC)
            for a, s in enumerate(shape)
            if sizes.is_varying(s)
        }
        for shape in shapes.values()
    )
    try:
        with _quietly(), torch.no_grad():
            # Copies, since one tensor that is given twice would become one input.
            tensors = (*(each.clone() for each in inputs.values()), *unbound.values())
            dynamic = ((*axes, *[None] * len(unbound)),) if dims else None
            traced = torch.export.export(_Flat(example, names), tensors, dynamic_shapes=dynamic)
            program = torch.onnx.export(
                traced,
                input_names=names,
                output_names=outputs,
                opset_version=_OPSET,
                verbose=False,
            )
    except Exception as error:
        raise InputError(f"PyTorch can't export the module: {_cause(error)}") from error
    graph, size_names = program.model.graph, {size: name for name, size in source.sizes.items()}
    for value, shape in zip(graph.inputs, shapes.values(), strict=False):
        axis_names = [size_names.get(s, str(s)) if sizes.is_varying(s) else s for s in shape]
        value.shape = ir.Shape(axis_names)
    for weight in reversed(unbound.values()):
        value = graph.inputs.pop()
        value.const_value = ir.tensor(as_array(weight), name=value.name)
        graph.register_initializer(value)
    program.save(path, external_data=True)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporters' warnings, and the graphs that they print as they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _cause(error: BaseException) -> str:
    """Return the start of the deepest cause, which the exporter wraps in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return " ".join(summary_of(error).partition("\n\n")[0].split())[:_LONGEST_CAUSE]


def _require_agreement(
    example: Example,
    cases: list[tuple[Tensors, Tensors]],
    tolerance: float | None,
    path: Path,
    fork_server: ForkServer,
) -> None:
    held = [*example.module.state_dict().values(), *cases[0][0].values(), *cases[0][1].values()]
    tensors = [each for each in held if isinstance(each, torch.Tensor)]
    limits = [_TOLERANCES.get(dtype_name(each), _TOLERANCES["float32"]) for each in tensors]
    limit = max(tolerance or 0, *limits, _GPU_TOLERANCE * any(each.is_cuda for each in tensors))
    arrays = [[{name: as_array(t) for name, t in each.items()} for each in case] for case in cases]
    (stored := path.with_suffix(".cases")).write_bytes(pickle.dumps(arrays))
    function = "fusetune.passes.from_torch.agreement:require_agreement"
    fork_server.call(function, path, stored, limit, limit_s=_CHECK_LIMIT_S)
