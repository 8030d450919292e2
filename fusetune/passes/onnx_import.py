"""Read an ONNX file into Relax, with the spec's sizes and its weights kept apart."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from fusetune.arrays import ITEM_BYTES, Array, numpy_dtype
from fusetune.errors import InputError
from fusetune.passes.arrays import Declared, fix_sizes, read_npz, require_known, typed
from fusetune.passes.importing import Imported, unbind
from fusetune.passes.onnx_conversion import Importer, convert, converts
from fusetune.passes.onnx_folding import Folding
from fusetune.passes.quantised.integers import join_scales
from fusetune.passes.quantised.operators import Rewriter
from fusetune.passes.ranged.importer import RangedImporter, tensor_type
from fusetune.passes.ranged.ties import with_ties
from fusetune.passes.stored import Stored, store
from fusetune.sizes import symbols_of
from fusetune.workloads.graph.layout import Shape
from fusetune.workloads.graph.nodes import BYTES
from fusetune.workloads.graph.outline import Source

_SAFE_OPSET = 21  # every supported onnxruntime can run and optimise this one
_LARGEST_INLINE = 65_536  # of quantised weights, since a file may hold only 2 GB
# TVM's importer needs every input of these but the first to be a constant.
_NEED_CONSTANTS = ("Resize", "Upsample", "OneHot")


def import_onnx(source: Source, folder: Path) -> Imported:
    """Read the model, and put its weights and a copy for onnxruntime into `folder`."""
    assert source.onnx
    model, weights, constants = _without_initializers(_load(source.onnx), source, folder)
    slug, graph, given = source.onnx.stem, model.graph, {*weights, *constants}
    unbound = unbind(source, weights)
    declared = {each.name: _declared(each) for each in graph.input if each.name not in given}
    declared |= {name: Declared(array.shape, array.dtype.name) for name, array in unbound.items()}
    sample = read_npz(source.sample, "sample")
    _, named = fix_sizes(declared, source, sample=sample)
    sample = {name: typed("sample", name, a, declared[name].dtype) for name, a in sample.items()}
    dtypes = {name: each.dtype for name, each in (declared | weights).items()}
    for output in graph.output:  # sizes that were named or guessed at export
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    del graph.value_info[:]

    def imported(source: Source) -> Imported:
        shapes, _ = fix_sizes(declared, source, sample=sample)
        own, own_weights, own_constants = copy.deepcopy(model), {**weights}, {**constants}
        _set_inputs(own.graph, shapes, dtypes)
        for_onnxruntime = _write_for_onnxruntime(own, weights, constants, folder)
        _set_inputs(own.graph, shapes | {n: each.shape for n, each in weights.items()}, dtypes)
        if own.functions:
            own = onnx.inliner.inline_local_functions(own)
        join_scales(own.graph, {name: each.shape for name, each in (constants | weights).items()})
        rewriter = Rewriter(own.graph, own_constants, own_weights, folder)
        folding = Folding(own, own_constants, converts, rewriter)
        is_ranged = symbols_of([*shapes.values()])
        importer = RangedImporter(folding, shapes) if is_ranged else Importer(folding.in_place())
        module, origins = convert(own, importer)
        outputs = tuple(each.name for each in graph.output)
        found = (module, own_weights, unbound | sample, outputs, for_onnxruntime, origins)
        return Imported(slug, *found, rewriter.has_met_any)

    return with_ties(source, named, imported)


def _set_inputs(graph: Any, shapes: Mapping[str, Shape], dtypes: Mapping[str, str]) -> None:
    del graph.input[:]
    for name, shape in shapes.items():
        graph.input.append(helper.make_value_info(name, tensor_type(shape, dtypes[name])))


def _code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype))


def _load(path: Path) -> Any:
    """Load an ONNX file without its external data, and refuse one that is partial."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"workload.onnx: {error.strerror}: {path}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(
            f"{path} is not a whole ONNX model: it may be truncated, or a Git LFS pointer. "
            "Download or export it again."
        )
    for tensor in model.graph.initializer:
        where = {entry.key: entry.value for entry in tensor.external_data}
        file, size = path.parent / where.get("location", ""), int(where.get("length", 0))
        if where and not (
            file.is_file() and file.stat().st_size >= int(where.get("offset", 0)) + size
        ):
            state = "is truncated" if file.is_file() else "is missing"
            raise InputError(
                f"{path.name} keeps its weight {tensor.name} in {file}, which {state}. "
                "Copy that file, whole, beside the model."
            )
    return model


def _without_initializers(
    model: Any, source: Source, folder: Path
) -> tuple[Any, dict[str, Stored], dict[str, Array]]:
    """Return a copy of the model with no initializers, and those as weights and as constants.

    Constants are scalars, indices and settings, whose values TVM's importer has to see. The spec's
    `params` override both kinds.
    """
    assert source.onnx
    graph, weights, constants = model.graph, dict[str, Stored](), dict[str, Array]()
    settings = {n for node in graph.node if node.op_type in _NEED_CONSTANTS for n in node.input[1:]}
    known = {each.name: _declared(each) for each in graph.input}

    def keep(name: str, array: Array) -> None:
        known[name] = Declared(array.shape, dtype := array.dtype.name)
        if "float" in dtype and dtype in ITEM_BYTES and array.size > 1 and name not in settings:
            weights[name] = store(array, folder)
        else:
            constants[name] = array

    for each in graph.initializer:
        own = onnx.TensorProto()  # reading external data would keep it in the model's own
        own.CopyFrom(each)
        keep(each.name, numpy_helper.to_array(own, str(source.onnx.parent)))
    params = read_npz(source.params, "params")
    require_known("params", params, known, "a weight or an input of the model")
    fix_sizes({name: known[name] for name in params}, Source(source.folder), params=params)
    for name, array in params.items():
        keep(name, typed("params", name, array, known[name].dtype))
    del graph.initializer[:]  # which frees nothing until the whole message goes
    return onnx.load_model_from_string(model.SerializeToString()), weights, constants


def _declared(value: Any) -> Declared:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise InputError(f"The model's input {value.name} must be a tensor.")
    sizes = [
        each.dim_value if each.dim_value > 0 else each.dim_param or None
        for each in tensor.shape.dim
    ]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return Declared(sizes if tensor.HasField("shape") else None, dtype)


def _write_for_onnxruntime(
    model: Any, weights: Mapping[str, Stored], constants: Mapping[str, Array], folder: Path
) -> Path:
    """Save the user's own nodes at the spec's sizes, with references to the weights' files."""
    whole, path = onnx.ModelProto(), folder / "model.onnx"
    whole.CopyFrom(model)
    _declare_oldest_versions(whole)
    external = {**weights}
    for name, array in constants.items():
        if array.dtype.name in BYTES and array.size > _LARGEST_INLINE:
            external[name] = store(array, folder)
        else:
            whole.graph.initializer.append(numpy_helper.from_array(array, name))
    for name, each in external.items():
        tensor = whole.graph.initializer.add(
            name=name, dims=each.shape, data_type=_code(each.dtype)
        )
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=each.file.name)
    path.write_bytes(whole.SerializeToString())
    return path


def _declare_oldest_versions(model: Any) -> None:
    """Lower the model's opset and IR versions, where that doesn't change its meaning.

    onnx writes its newest versions by default, and onnxruntime refuses any newer than it knows. An
    operator means the same in every opset since its last change.
    """
    for opset in (each for each in model.opset_import if not each.domain and not model.functions):
        names = {node.op_type for node in model.graph.node if not node.domain}
        with contextlib.suppress(onnx.defs.SchemaError):  # an operator that the opset lacks
            changes = (onnx.defs.get_schema(name, opset.version).since_version for name in names)
            opset.version = min(opset.version, max(_SAFE_OPSET, *changes, 0))
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(needed, 4)  # before 4, weights had to be inputs too
