"""Copies of a quantised file for onnxruntime: an exact one, and one whose near ties go either way.

A value near a tie may round up in one right evaluation and down in another, and that difference
tips later roundings. How far the outputs then drift apart sets the model's limit on its error.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fusetune.passes.quantised.operators import UNARY

# The places of each integer product's a, a's zero point, b and b's zero point.
_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (0, 2, 1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (0, 2, 3, 5)),
    "MatMulIntegerToFloat": (0, 4, 1, 5),
    "DynamicQuantizeMatMul": (0, 0, 1, 3),
}
# For each operator that rounds, a float input that moves what it rounds.
_ROUNDED = {
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"), 0),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QLinearAdd", "QLinearMul"), 6),
    **{f"QLinear{op}": 3 for op in UNARY},
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    "QLinearConcat": 0,
}
_INT8_NUDGE = 1e-2  # about what rounding a block to int8 does, which MatMulNBits may or may not do

Edit = Callable[[Any, Callable[..., str]], None]


def exact_copy(path: Path) -> Path:
    """Write the model with uint8 weights wherever uint8 values meet int8 ones, and return its path.

    On x86 without VNNI, onnxruntime adds such products in pairs, and saturates at 16 bits. Its own
    option against that is a graph optimisation, and the reference runs with none.
    """
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    types = {each.name: each.data_type for each in graph.initializer}
    types |= {each.name: each.type.tensor_type.elem_type for each in graph.input}
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            types[node.output[0]] = TensorProto.UINT8

    def unsigned(node: Any, add: Callable[..., str]) -> None:
        if not (places := _PRODUCTS.get(node.op_type)):
            return
        node.input.extend([""] * (places[3] + 1 - len(node.input)))
        a, a_zero, b, b_zero = (types.get(node.input[place]) for place in places)
        is_mixed = TensorProto.UINT8 in (a, a_zero) or node.op_type == "DynamicQuantizeMatMul"
        if is_mixed and TensorProto.INT8 in (b, b_zero):
            middle = add("Constant", value=numpy_helper.from_array(np.array(128, "int32")))
            for place in places[2:]:
                given = node.input[place]
                wide = (
                    add("Add", add("Cast", given, to=TensorProto.INT32), middle)
                    if given
                    else middle
                )
                node.input[place] = add("Cast", wide, to=TensorProto.UINT8)

    return _edited(model, unsigned, path.with_name("exact.onnx"))


def nudged_copy(exact: Path, nudge: float) -> Path | None:
    """Write the model with seeded noise of this relative size before each rounding.

    Return its path, or None if the model rounds nothing as it runs.
    """
    model, seeds = onnx.load(exact, load_external_data=False), itertools.count(1)
    constants = {each.name for each in model.graph.initializer}

    def nudged(node: Any, add: Callable[..., str]) -> None:
        place, size = _ROUNDED.get(node.op_type), nudge
        if any(each.name == "accuracy_level" and each.i > 1 for each in node.attribute):
            place, size = 0, _INT8_NUDGE
        if place is None or not any(node.input[place : place + 1]) or {*node.input} <= constants:
            return
        given, noise = node.input[place], {"low": -size, "high": size, "seed": float(next(seeds))}
        change = add("Mul", given, add("RandomUniformLike", given, **noise))
        node.input[place] = add("Add", given, change)

    path = _edited(model, nudged, exact.with_name("nudged.onnx"))
    return path if next(seeds) > 1 else None


def _edited(model: Any, edit: Edit, path: Path) -> Path:
    """Save a model after an edit of each node, which may add nodes before it."""
    nodes: list[Any] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{path.stem}#{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for node in model.graph.node:
        edit(node, add)
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    path.write_bytes(model.SerializeToString())
    return path
