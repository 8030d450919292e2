"""The `Imported` model that both importers return, and the importer for Relax."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from fusetune.arrays import Array
from fusetune.errors import InputError, suggest, with_origin
from fusetune.passes.arrays import Declared, fix_sizes, read_npz, require_known, typed
from fusetune.passes.extents import as_expression
from fusetune.passes.rewriting import dtype_of, is_tensor, rewrite, with_main
from fusetune.passes.stored import Stored, store
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.user_files import load_name


@dataclass(frozen=True)
class Origin:
    """The ONNX node that a value came from."""

    text: str
    op: str
    scope: str = ""  # the PyTorch module that the node belongs to, if it says
    by_dynamo: bool = False  # whether PyTorch's newer exporter wrote it

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Imported:
    """A model as it was read.

    Its main function takes the inputs and the weights, by their own names, at the spec's sizes.
    """

    slug: str
    module: Any
    weights: dict[str, Stored]  # to be bound
    sample: dict[str, Array]  # values for the inputs, where there are any
    output_names: tuple[str, ...] = ()
    onnx: Path | None = None  # the same model, for onnxruntime
    origins: dict[str, Origin] = field(default_factory=dict)  # by the names of the module's values
    is_quantised: bool = False  # whether the ONNX file holds a quantised operator


def unbind(source: Source, weights: dict[str, Stored]) -> dict[str, Array]:
    """Remove from `weights` those that the spec leaves as inputs, and return them."""
    every = source.unbound == ("all",) and "all" not in weights
    require_known("unbound", () if every else source.unbound, weights, "a weight")
    return {n: weights.pop(n).read() for n in list(weights) if every or n in source.unbound}


def import_relax(source: Source, folder: Path) -> Imported:
    """Load the user's Relax function, with the spec's sizes and its weights kept apart."""
    assert source.relax
    module = _module(source.relax, source.folder, source.function)
    function = module["main"]
    declared = {param.name: _declared(param) for param in function.params}
    if len(declared) < len(function.params):
        raise InputError("Two of the model's parameters have one name. Give each its own.")
    weights, sample = read_npz(source.params, "params"), read_npz(source.sample, "sample")
    shapes, sizes = fix_sizes(declared, source, params=weights, sample=sample)
    if both := sorted(weights.keys() & sample.keys() - set(source.unbound)):
        raise InputError(
            f"{both[0]} is in both params and sample. Keep one, or list it in unbound."
        )
    for key, arrays in (("params", weights), ("sample", sample)):
        arrays |= {name: typed(key, name, a, declared[name].dtype) for name, a in arrays.items()}
    symbols = relax.analysis.defined_symbolic_vars(function)
    values = {each: as_expression(sizes[each.name]) for each in symbols if each.name in sizes}
    function = function.bind_symbolic_vars(values)
    fixed = {
        param: relax.Var(param.name, relax.TensorType(shapes[param.name], dtype_of(param)))
        for param in function.params
    }
    module = rewrite(with_main(module, function), params=fixed)
    slug = Path(source.relax.rpartition(":")[0]).stem
    if source.function not in (None, "main"):
        slug += f"_{source.function}"
    stored = {name: store(array, folder) for name, array in weights.items()}
    return Imported(slug, module, stored, unbind(source, stored) | sample)


def _module(reference: str, folder: Path, function: str | None) -> Any:
    """Load the user's module, with the chosen function as main and its Relax callees inlined."""
    try:
        given = load_name(reference, folder, "model.py:build")
    except InputError as error:
        raise InputError(f"workload.relax {error}") from None
    if not isinstance(given, tvm.IRModule | relax.Function) and callable(given):
        try:
            given = given()
        except Exception as error:
            raise InputError(f"workload.relax: {reference} raised {with_origin(error)}") from None
    module = tvm.IRModule({"main": given}) if isinstance(given, relax.Function) else given
    if not isinstance(module, tvm.IRModule):
        raise InputError(
            f"workload.relax: {reference} gives a {type(given).__name__}. "
            "It must be an IRModule or a Relax function, or return one."
        )
    functions = {g: f for g, f in module.functions.items() if isinstance(f, relax.Function)}
    names = sorted(name.name_hint for name in functions)
    if not names:
        raise InputError(f"workload.relax: {reference} holds no Relax function.")
    if function and function not in names:
        raise InputError(f"workload.function can't be {function!r}. {suggest(function, names)}")
    mains = [name for name in functions if name.name_hint == (function or "main")] or [*functions]
    if len(mains) != 1:
        raise InputError(
            f"workload.relax: {reference} has no function named main. Choose among "
            f"{', '.join(names)} with a key such as function: {names[0]}."
        )
    main = functions.pop(mains[0])
    kernels = {g: f for g, f in module.functions.items() if not isinstance(f, relax.Function)}
    return with_main(tvm.IRModule(kernels), main.inline_functions(functions) if functions else main)


def _declared(param: Any) -> Declared:
    if not is_tensor(param) or not dtype_of(param):
        raise InputError(f"The model's parameter {param.name} must be a tensor with a dtype.")
    if not isinstance(param.ty.shape, relax.ShapeExpr):
        return Declared([None] * param.ty.ndim if param.ty.ndim >= 0 else None, dtype_of(param))
    return Declared([*map(_declared_size, param.ty.shape.values)], dtype_of(param))


def _declared_size(size: Any) -> int | str:
    """Return a size's number, or else its name or its expression in Python's syntax."""
    if isinstance(size, tvm.tirx.IntImm):
        return int(size)
    text = str(size).strip().rpartition("\n")[2]
    return getattr(size, "name", None) or re.sub(r"T\.int\d+\((\d+)\)", r"\1", text)
