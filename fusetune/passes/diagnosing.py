"""Find the operator that TVM's importer misreads, when an ONNX model fails every check."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from fusetune.arrays import mismatch, numpy_dtype
from fusetune.passes.onnx_folding import origin_of
from fusetune.passes.onnx_import import import_onnx
from fusetune.passes.references import find_reference, in_float64
from fusetune.workloads import cases
from fusetune.workloads.graph.outline import Source
from fusetune.workloads.model import Model

_LEAST_TOLERANCE = 1e-2  # so that rounding is never taken for a misreading


def misread_operator(model: Model) -> str | None:
    """Return a message that names the first misread operator, or None if the outputs agree.

    Every operator's result is made an output, and TVM's plain build is compared with the reference.
    """
    if model.is_quantised:  # a rounding that falls the other way would be taken for a misreading
        return None
    whole, folder = onnx.load(model.onnx), Path(model.stored_cases, "diagnosis")
    results = {each.name for each in whole.graph.output}
    nodes = {name: node for node in whole.graph.node for name in node.output if name}
    del whole.graph.output[:]
    whole.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, nodes))
    folder.mkdir()
    onnx.save_model(whole, folder / "every.onnx", save_as_external_data=True)
    shapes = {each.name: each.shape for each in model.signature[: len(model.inputs)]}
    imported = import_onnx(Source(folder, onnx=folder / "every.onnx", inputs=shapes), folder)

    given = zip(model.inputs, model.case(0)[0], strict=True)
    case = {each.name: array.view(numpy_dtype(each.dtype)) for each, array in given}
    reference, expected = find_reference(imported, case)
    tolerance, wrong = max(model.tolerance, _LEAST_TOLERANCE), dict[str, str]()
    for name, ours, theirs in zip(nodes, in_float64(imported)(case), expected, strict=True):
        ours, theirs = (np.asarray(each).astype("float64") for each in (ours, theirs))
        if ours.shape != theirs.shape:
            wrong[name] = f"{name} has the shape {ours.shape}, not {theirs.shape}"
        elif found := mismatch(ours, theirs, tolerance * cases.typical(theirs), tolerance, name):
            wrong[name] = found
    if not wrong.keys() & results:
        return None
    name, found = next(iter(wrong.items()))
    return (
        f"TVM's importer and {reference.name} disagree on {origin_of(nodes[name])} "
        f"({found}). No kernel can mend that. Write it with other operators or "
        "settings, or tune the part of the model before it."
    )
