"""The passes over a model, in order.

`prepare` imports, normalises and names it, once. `graph_of` then combines matmuls, chooses the
layout, binds weights and folds constants, for each variant. Last, it gives a quantised model its
integer products.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import pickle
import re
import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from fusetune.arrays import ITEM_BYTES, Argument
from fusetune.errors import InputError
from fusetune.passes.channels_last import keep_channels_last
from fusetune.passes.checking import CaseWriter, index_limits
from fusetune.passes.combining import Check, combine, find_branches
from fusetune.passes.convolutions import is_convolution, regular_convolutions
from fusetune.passes.extents import load_module
from fusetune.passes.flattening import flatten, simplify
from fusetune.passes.folding import fold
from fusetune.passes.importing import Imported, import_relax
from fusetune.passes.naming import (
    labels_by_weights,
    layers,
    name_values,
    origins_of,
    readable_labels,
)
from fusetune.passes.needs import Refusal
from fusetune.passes.normalising import normalise
from fusetune.passes.padding import raise_pads
from fusetune.passes.precision import narrow_convolutions, narrow_matmuls
from fusetune.passes.quantised.lowering import lower
from fusetune.passes.quantised.sinking import sink_dequantisations
from fusetune.passes.recognising import recognise
from fusetune.passes.rewriting import (
    Expr,
    Writer,
    alone,
    bindings,
    dtype_of,
    is_tensor,
    op_of,
    outputs_of,
    rewrite,
    shape_of,
    with_main,
)
from fusetune.passes.scans import legalise
from fusetune.passes.stored import Stored
from fusetune.sizes import Point, Symbol, Undecided, at, defining_axes, symbols_of
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.graph.nodes import Graph
from fusetune.workloads.graph.outline import CHANNELS_LAST, Aliases, Outline, Source, Variant
from fusetune.workloads.model import Model
from fusetune.workloads.user_files import load_name

# Relative tolerances. A model gets that of the coarsest type that it computes in.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
# Rounding errors grow from layer to layer, and the reference has its own, being float32 too.
_DEEP, _DEEP_TOLERANCE = 100, 1e-3  # beyond this many matmuls in a row
_IMPORTED = "imported"  # the file that `models_at` reads


@dataclass(frozen=True)
class _Prepared:
    """What `prepare` stores for `graph_of`."""

    module_json: str
    inputs: tuple[str, ...]
    weights: Mapping[str, Stored]
    fused_by_tvm: frozenset[str]
    narrow_dtype: str | None  # that of the matmuls and convolutions, if the spec narrows them
    is_quantised: bool
    on_gpu: bool  # which decides the quantised products that keep their integers


def prepare(source: Source, folder: Path, on_gpu: bool = False) -> tuple[Model, Outline]:
    """Read the model, and write into `folder` what `graph_of` and the check need."""
    try:
        return _prepare(source, _import(source, folder), folder, on_gpu)
    except Undecided as error:
        raise Refusal("the model", error) from None


def _prepare(
    source: Source, imported: Imported, folder: Path, on_gpu: bool
) -> tuple[Model, Outline]:
    normal = normalise(imported, folder)
    module, params = normal.module, normal.module["main"].params
    inputs = _arguments([each for each in params if each.name not in normal.weights])
    outputs = _arguments(outputs_of(module["main"]), _output_names(imported, inputs))
    symbols = _defined_symbols(inputs)
    used = {each.name for each in params}
    weights = {name: each for name, each in normal.weights.items() if name in used}
    if narrow_dtype := None if source.dtype == "float32" else source.dtype:
        module = narrow_matmuls(module, narrow_dtype)

    origins = origins_of(module["main"], imported.origins)
    labels = labels_by_weights(module["main"], _weight_like_names(module, weights))
    by_weights = name_values(module, labels)
    named = name_values(module, readable_labels(module["main"], labels, origins), origins)
    old_names, new_names = ([v.name for v, _ in bindings(m["main"])] for m in (by_weights, named))
    origin_of = {name: str(each) for name, each in zip(new_names, origins, strict=True) if each}
    module = recognise(raise_pads(named) if imported.onnx else named)
    fused_by_tvm = _fused_by_tvm(simplify(module), origin_of)

    dtypes = {dtype_of(each) for each, _ in bindings(module["main"]) if is_tensor(each)}
    script, convolves = by_weights.script(), _has_convolutions(module)
    if convolves and narrow_dtype and narrow_dtype not in dtypes:  # they are narrowed only later
        dtypes.add(narrow_dtype)
        script += narrow_dtype
    least = _DEEP_TOLERANCE if _depth(module) > _DEEP else _TOLERANCES["float32"]
    tolerance = source.tolerance or max(
        least, *(_TOLERANCES.get(each, 0) for each in ("", *dtypes))
    )

    cases = CaseWriter(imported, source, inputs, outputs).write_first(tolerance, folder)
    if symbols:
        as_text = replace(imported, module=tvm.ir.save_json(imported.module))
        (folder / _IMPORTED).write_bytes(pickle.dumps((as_text, source)))
    names = tuple(each.name for each in inputs)
    forms = (narrow_dtype, imported.is_quantised, on_gpu)
    prepared = _Prepared(tvm.ir.save_json(module), names, weights, fused_by_tvm, *forms)
    (folder / "prepared").write_bytes(pickle.dumps(prepared))

    described = [Argument(name, each.shape, each.dtype) for name, each in weights.items()]
    if cases.accuracy:  # its stored errors hold only for these weights and samples
        script += digest_of([cases.digest, *(each.file.name for each in weights.values())])
    model = Model(
        slug=re.sub(r"\W+", "_", imported.slug),
        digest=_model_digest(script, described, source.share_layers),
        inputs=at(inputs, source.point),
        outputs=at(outputs, source.point),
        tolerance=tolerance,
        limits=tuple(each for each in index_limits(imported.module["main"]) if each.name in names),
        stored_cases=str(folder),
        onnx=str(imported.onnx or ""),
        allowed=cases.accuracy,
        is_quantised=imported.is_quantised,
        ranged=(*inputs, *outputs) if symbols else (),
        point=tuple((each.name, source.point[each.name]) for each in symbols),
    )
    # A release named every decision by weights, and its specs and results still do.
    aliases = Aliases(
        find_branches(by_weights, None, source.share_layers),
        _fusion_knobs(by_weights, source.share_layers),
        dict(zip(old_names, new_names, strict=True)),
    )
    knobs = _fusion_knobs(named, source.share_layers)
    before, after = (
        {v.name: op_of(call) for v, call in bindings(m["main"])} for m in (named, module)
    )
    # The later passes and patterns for these operators may take away any edge that a release had.
    is_recut = convolves or imported.is_quantised or "concat" in before.values()
    rewritten = [name for name in knobs if is_recut or before[name] != after.get(name)]
    return model, Outline(
        find_branches(module, _user_check(source), source.share_layers),
        knobs,
        sum(each.nbytes for each in weights.values()),
        aliases,
        origin_of,
        frozenset(knobs[name] for name in rewritten),
        convolves,
        cases.reference.caveat,
    )


def models_at(model: Model, points: Sequence[Point]) -> list[Model]:
    """Return a model that `prepare` gave at each of these points, with its cases stored there."""
    folder, count = Path(model.stored_cases), len(model.inputs)
    imported, source = pickle.loads((folder / _IMPORTED).read_bytes())
    imported = replace(imported, module=load_module(imported.module))
    inputs, outputs = model.ranged[:count], model.ranged[count:]
    writer, found = CaseWriter(imported, source, inputs, outputs), []
    for point in points:
        values = tuple((name, point[name]) for name, _ in model.point)
        cases = folder if values == model.point else folder / f"cases-{digest_of(values)}"
        if not cases.exists():
            partial = Path(tempfile.mkdtemp(dir=folder))
            writer.write(point, partial)
            with contextlib.suppress(OSError):  # another worker got there first
                partial.rename(cases)
        found.append(
            replace(
                model,
                inputs=at(inputs, point),
                outputs=at(outputs, point),
                stored_cases=str(cases),
                point=values,
            )
        )
    return found


def _defined_symbols(inputs: Sequence[Argument]) -> tuple[Symbol, ...]:
    """Return the sizes that vary. Raise if a call couldn't read one off its arrays."""
    symbols, defined = symbols_of(inputs), defining_axes([each.shape for each in inputs])
    for symbol in (each for each in symbols if each not in defined):
        raise InputError(
            f"workload.sizes: no input has an axis whose length is {symbol} itself, so a call "
            "couldn't tell its value. Give the range to such an axis, and write the others by it."
        )
    return symbols


def _depth(module: Any) -> int:
    """Return the most matmuls that lie on one path through the model."""
    depths: dict[Any, int] = {}
    for variable, value in bindings(module["main"]):
        before = max((depths.get(each, 0) for each in relax.analysis.free_vars(value)), default=0)
        depths[variable] = before + (op_of(value) == "matmul")
    return max(depths.values(), default=0)


def _has_convolutions(module: Any) -> bool:
    return any(is_convolution(op_of(value)) for _, value in bindings(module["main"]))


def _fusion_knobs(module: Any, share_layers: bool) -> dict[str, str]:
    """Map each value to the name of the knob that says whether it is fused."""
    tensors = (each for each, _ in bindings(module["main"]) if is_tensor(each))
    groups = layers({each.name: (shape_of(each), dtype_of(each)) for each in tensors}, share_layers)
    return {name: f"fuse.{knob}" for knob, names in groups.items() for name in names}


def _model_digest(script: str, weights: Sequence[Argument], share_layers: bool) -> str:
    """Hash what a model computes, for its name.

    The hashed text must never change, since stored results belong to that name.
    """
    listed = (f"Argument(name={w.name!r}, shape={w.shape!r}, dtype={w.dtype!r})" for w in weights)
    text = f"({script!r}, [{', '.join(listed)}], {share_layers})"
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def graph_of(folder: Path, variant: Variant) -> Graph:
    """Return the plain graph with the variant's matmuls combined, and in its layout.

    It is cached in `folder`, where every worker finds it.
    """
    path = folder / f"graph-{digest_of(variant)}"
    if not path.exists():
        prepared = pickle.loads((folder / "prepared").read_bytes())
        module = simplify(combine(load_module(prepared.module_json), variant.groups))
        if _has_convolutions(module):
            module = regular_convolutions(module, prepared.weights)
            module = keep_channels_last(module) if variant.layout == CHANNELS_LAST else module
            if prepared.narrow_dtype:
                module = narrow_convolutions(module, prepared.narrow_dtype, prepared.weights)
        module = sink_dequantisations(module) if prepared.is_quantised else module
        module, constants = fold(module, prepared.weights, folder)
        graph = flatten(module, prepared.inputs, constants, prepared.fused_by_tvm, folder)
        if prepared.is_quantised:
            graph = lower(graph, constants.values(), prepared.on_gpu)
        (partial := folder / uuid.uuid4().hex).write_bytes(pickle.dumps(graph))
        partial.replace(path)
    return _read_graph(path)


@lru_cache(8)
def _read_graph(path: Path) -> Graph:
    return pickle.loads(path.read_bytes())


def _import(source: Source, folder: Path) -> Imported:
    if source.relax:
        return import_relax(source, folder)
    from fusetune.passes.onnx_import import import_onnx

    return import_onnx(source, folder)


def _weight_like_names(module: Any, weights: Collection[str]) -> set[str]:
    """Return the names of the weights, and of inputs that are a matmul's right operand."""
    values = dict(bindings(module["main"]))
    rights = {value.args[1] for value in values.values() if op_of(value) == "matmul"}
    rights |= {
        values[v].args[0] for v in rights if op_of(values.get(v)) in ("permute_dims", "astype")
    }
    return {*weights, *(param.name for param in module["main"].params if param in rights)}


def _arguments(tensors: Sequence[Any], names: Sequence[str] = ()) -> tuple[Argument, ...]:
    """Describe a model's inputs or outputs. Raise if one isn't a tensor that kernels can take."""
    found = []
    for place, tensor in enumerate(tensors):
        name = names[place] if names else tensor.name
        if not is_tensor(tensor) or dtype_of(tensor) not in ITEM_BYTES or 0 in shape_of(tensor):
            raise InputError(
                f"The model's {name} is {tensor.ty}. Inputs and outputs must be tensors with no "
                f"empty axis, of: {', '.join(ITEM_BYTES)}."
            )
        found.append(Argument(name, shape_of(tensor), dtype_of(tensor)))
    return tuple(found)


def _output_names(imported: Imported, inputs: Sequence[Argument]) -> list[str]:
    """Return a name for each output that no input or other output has."""
    count = len(outputs_of(imported.module["main"]))
    if len(imported.output_names) not in (0, count):
        raise InputError(
            f"The model has {len(imported.output_names)} outputs, and TVM's importer gives "
            f"{count}. Each must be one tensor: take sequences out of the model."
        )
    names, taken = [], {each.name for each in inputs}
    for name in imported.output_names or [f"output{n}" for n in range(count)]:
        while name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def _legalised(module: Any, origins: Mapping[str, str]) -> Any:
    """Give every operator its definition in TIR, or raise an error that names one that has none."""

    def attempt(module: Any) -> Any:
        legal = legalise(module)
        for _, value in bindings(legal["main"]):
            if isinstance(value, relax.Call) and op_of(value) != "call_tir":
                raise NotImplementedError("it has no definition")
        return legal

    with contextlib.suppress(Exception):
        return attempt(module)
    for variable, value in bindings(module["main"]):
        if isinstance(value, relax.Call):
            try:
                attempt(with_main(module, alone(value)))
            except Exception as error:
                where = f", from {origins[variable.name]}" if variable.name in origins else ""
                cause = str(error).strip().partition("\n")[0][:200]
                raise InputError(
                    f"TVM has no kernel for the operator {op_of(value) or value.op}{where} "
                    f"({cause}). Write it with other operators, or tune the part of the model "
                    "before it."
                ) from None
    return attempt(module)


def _fused_by_tvm(module: Any, origins: Mapping[str, str]) -> frozenset[str]:
    """Return the names of the values that FuseOps puts inside its groups."""
    legal = _legalised(module, origins)
    legal = relax.transform.AnnotateTIROpPattern()(legal)
    builder, numbers = relax.BlockBuilder(), itertools.count()

    def own_kernel(writer: Writer, variable: Any, value: Expr) -> Expr:
        """Give each call its own copy of its kernel.

        Otherwise FuseOps keeps only the first of equal groups, and the others' names are lost.
        """
        if op_of(value) != "call_tir":
            return value
        kernel = legal[value.args[0]].with_attr("value", next(numbers))
        name = builder.add_func(kernel, f"kernel{next(numbers)}")
        return relax.Call(value.op, [name, *value.args[1:]], value.attrs, value.ty_args)

    main = rewrite(legal, own_kernel)["main"]
    fused = relax.transform.FuseOps()(with_main(builder.get(), main))
    groups = (each for name, each in fused.functions.items() if name.name_hint != "main")
    inside = (bindings(each) for each in groups if isinstance(each, relax.Function))
    return frozenset(variable.name for group in inside for variable, _ in group)


def _user_check(source: Source) -> Check | None:
    """Load the spec's `combine_check` function, if it has one."""
    if not source.combine_check:
        return None
    try:
        check = load_name(source.combine_check, source.folder, "model.py:check")
    except InputError as error:
        raise InputError(f"workload.combine_check {error}") from None
    if not callable(check):
        raise InputError(f"workload.combine_check: {source.combine_check} must be a function.")
    return check
