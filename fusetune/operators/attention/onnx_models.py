"""Write attention as ONNX models, one for each way that onnxruntime can compute it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from fusetune.arrays import Array
from fusetune.operators.attention.workload import Attention

_OPSET, _IR_VERSION, _MICROSOFT = 23, 10, "com.microsoft"
_HEADS_FIRST = [0, 2, 1, 3]
_MOST_SCORES = 2**28  # beyond this, a way that stores the scores may exhaust the memory


class _Model:
    """A float32 model of the workload's inputs, written one node at a time."""

    def __init__(self, attention: Attention) -> None:
        self.attention, self._nodes, self._constants = attention, list[Any](), list[Any]()

    def node(self, op: str, *inputs: str, more_outputs: int = 0, **attributes: Any) -> str:
        outputs = [f"value{len(self._nodes)}_{n}" for n in range(1 + more_outputs)]
        self._nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs[0]

    def constant(self, value: Array) -> str:
        self._constants.append(numpy_helper.from_array(value, f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)

    def shaped(self, op: str, value: str, *shape: int) -> str:
        return self.node(op, value, self.constant(np.array(shape, "int64")))

    def repeated(self, name: str) -> str:
        """Return k or v with a head for each of q's."""
        each = self.attention
        if each.group == 1:
            return name
        rest = each.kv_length, each.head_size
        spaced = self.shaped("Reshape", name, each.batch, each.kv_heads, 1, *rest)
        spread = self.shaped("Expand", spaced, each.batch, each.kv_heads, each.group, *rest)
        return self.shaped("Reshape", spread, each.batch, each.heads, *rest)

    def bias(self, with_causal: bool) -> str:
        """Return what is added to the scores, with an element for each query and key, or ""."""
        each, parts = self.attention, []
        if each.mask:
            shape = each.length, each.kv_length
            parts.append("mask" if "query" in each.mask else self.shaped("Expand", "mask", *shape))
        if with_causal and each.diagonal is not None:
            is_seen = np.tri(each.length, each.kv_length, each.diagonal, dtype=bool)
            parts.append(self.constant(np.where(is_seen, 0, -np.inf).astype("float32")[None, None]))
        return self.node("Add", *parts) if parts[1:] else "".join(parts)

    def guarded(self, value: str) -> str:
        """Return the value with zeros for NaN, if a query may see no key."""
        if not self.attention.mask and (self.attention.diagonal or 0) >= 0:
            return value
        zero = self.constant(np.zeros((), "float32"))
        return self.node("Where", self.node("IsNaN", value), zero, value)

    def giving(self, result: str) -> bytes:
        def tensor(name: str, shape: tuple[int, ...]) -> Any:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

        inputs = [tensor(each.name, each.shape) for each in self.attention.inputs]
        outputs = [tensor(result, self.attention.output.shape)]
        graph = helper.make_graph(self._nodes, "attention", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_MICROSOFT, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())


def _standard(model: _Model) -> str:
    each = model.attention
    is_causal = each.diagonal == 0
    inputs = filter(None, ("q", "k", "v", model.bias(with_causal=not is_causal)))
    return model.node("Attention", *inputs, is_causal=int(is_causal), scale=each.factor)


def _multi_head(model: _Model) -> str:
    """This operator has a kernel with an online softmax, which it uses if there is no mask."""
    each = model.attention
    is_causal = each.diagonal == 0 and each.length == each.kv_length
    q = model.node("Transpose", "q", perm=_HEADS_FIRST)
    inputs = [model.shaped("Reshape", q, 0, 0, -1), model.repeated("k"), model.repeated("v")]
    if bias := model.bias(with_causal=not is_causal):
        inputs += ["", "", bias]
    settings: dict[str, Any] = {"num_heads": each.heads, "unidirectional": int(is_causal)}
    y = model.node("MultiHeadAttention", *inputs, domain=_MICROSOFT, scale=each.factor, **settings)
    y = model.shaped("Reshape", y, 0, 0, each.heads, -1)
    return model.guarded(model.node("Transpose", y, perm=_HEADS_FIRST))


def _grouped_query(model: _Model) -> str:
    """This operator is always causal, and takes the positions before the heads."""
    each = model.attention
    q, k, v = (
        model.shaped("Reshape", model.node("Transpose", name, perm=_HEADS_FIRST), 0, 0, -1)
        for name in "qkv"
    )
    lasts = model.constant(np.full(each.batch, each.length - 1, "int32"))
    total = model.constant(np.array([each.length], "int32"))
    settings = {"num_heads": each.heads, "kv_num_heads": each.kv_heads, "scale": each.factor}
    inputs = q, k, v, "", "", lasts, total
    y = model.node("GroupQueryAttention", *inputs, domain=_MICROSOFT, more_outputs=2, **settings)
    return model.node(
        "Transpose", model.shaped("Reshape", y, 0, 0, each.heads, -1), perm=_HEADS_FIRST
    )


def _spelled_out(model: _Model) -> str:
    keys = model.node("Transpose", model.repeated("k"), perm=[0, 1, 3, 2])
    factor = model.constant(np.array(model.attention.factor, "float32"))
    scores = model.node("Mul", model.node("MatMul", "q", keys), factor)
    if bias := model.bias(with_causal=True):
        scores = model.node("Add", scores, bias)
    return model.guarded(model.node("MatMul", model.node("Softmax", scores), model.repeated("v")))


def onnx_models(attention: Attention) -> Iterator[tuple[str, bytes]]:
    """Yield the name of each way that applies and fits in memory, with its serialised model."""
    ways: dict[str, Callable[[_Model], str]] = {}
    fits = np.prod(attention.scores_shape, dtype=float) <= _MOST_SCORES
    if fits:
        ways |= {"MatMul and Softmax": _spelled_out, "Attention": _standard}
    if fits or not (attention.mask or attention.causal):
        ways["MultiHeadAttention"] = _multi_head
    if fits and attention.causal and not attention.mask and attention.length == attention.kv_length:
        ways["GroupQueryAttention"] = _grouped_query
    for name, write in ways.items():
        model = _Model(attention)
        yield name, model.giving(write(model))
