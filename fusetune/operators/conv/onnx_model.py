"""Write a convolution as an ONNX model, for onnxruntime to be its baseline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fusetune.arrays import Array
from fusetune.operators.conv.workload import Conv

_OPSET, _IR_VERSION = 20, 9


def onnx_model(conv: Conv, weights: Mapping[str, Array]) -> Any:
    """Return a float32 model of x, and of residual if there is one. w and bias are its weights.

    ONNX has only NCHW. onnxruntime merges the transposes for NHWC into its own changes of layout.
    """
    nodes: list[Any] = []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"value{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def channels_first(name: str) -> str:
        order = [0, conv.rank + 1, *range(1, conv.rank + 1)]
        return node("Transpose", name, perm=order) if conv.layout == "nhwc" else name

    constants = {"zero": np.zeros((), "float32"), "six": np.full((), 6, "float32"), **weights}
    steps, operands = [*conv.epilogue], [channels_first("x"), channels_first("w")]
    if steps[:1] == ["bias"]:
        operands.append(steps.pop(0))
    elif "bias" in steps:
        constants["bias"] = weights["bias"].reshape(-1, *[1] * conv.rank)
    window = {"strides": conv.stride, "pads": conv.padding, "dilations": conv.dilation}
    y = node("Conv", *operands, group=conv.groups, kernel_shape=conv.kernel, **window)
    for step in steps:
        if step in ("bias", "residual"):
            y = node("Add", y, channels_first(step) if step == "residual" else step)
        elif step == "relu6":
            y = node("Clip", y, "zero", "six")
        elif step == "silu":
            y = node("Mul", y, node("Sigmoid", y))
        elif step in ("gelu", "gelu_tanh"):
            y = node("Gelu", y, approximate="none" if step == "gelu" else "tanh")
        else:
            y = node({"relu": "Relu", "hardswish": "HardSwish"}[step], y)
    if conv.layout == "nhwc":
        y = node("Transpose", y, perm=[0, *range(2, conv.rank + 2), 1])

    def tensor(name: str, shape: tuple[int, ...]) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    inputs = [tensor(each.name, each.shape) for each in conv.inputs if each.name not in weights]
    held = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, conv.op, inputs, [tensor(y, conv.output.shape)], held)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
