"""Write each of ONNX's and onnxruntime's quantised operators in the QDQ form.

That is a float operator between DequantizeLinear and QuantizeLinear. A constant's DequantizeLinear
becomes a weight.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from fusetune.arrays import Array, ceil_div, numpy_dtype
from fusetune.passes.quantised.integers import AS_FLOAT
from fusetune.passes.quantised.weights import Blocks, store_blocks
from fusetune.passes.stored import Stored, store

_DOMAINS = ("", "ai.onnx", "com.microsoft")
_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4, "int2": 4, "uint2": 4}  # as they are kept
_SUFFIX = re.compile(r"(_quantized|_Q\d|_DQ_Q\d)$")  # which the tools add to a weight's name
_INT8_LEVEL = 4  # the `accuracy_level` at which MatMulNBits may round its input to int8


class Rewriter:
    """Gives the nodes that replace a quantised one, and adds to the constants and the weights."""

    def __init__(
        self, graph: Any, constants: dict[str, Array], weights: dict[str, Stored], folder: Path
    ) -> None:
        self.graph, self.constants, self.weights, self.folder = graph, constants, weights, folder
        self.has_met_any = False  # quantised operator
        self.names = (f"quantised#{number}" for number in itertools.count())
        others = (node for node in graph.node if node.op_type != "DequantizeLinear")
        self.read_as_integers = {name for node in others for name in node.input}
        self.read_as_integers |= {each.name for each in graph.output}
        self._taken = {each.name for each in graph.input} | constants.keys()
        self._taken |= {name for node in graph.node for name in node.output}

    def __call__(self, node: Any) -> list[Any] | None:
        """Return the nodes that take this one's place, or None if it stays."""
        if node.op_type not in _RULES or node.domain not in _DOMAINS:
            return None
        self.has_met_any = True
        if node.op_type == "DequantizeLinear":  # the tools dequantise a bias to its old name
            self._taken.discard(node.output[0])
        body = _Body(self, node)
        result = _RULES[node.op_type](body)
        self._taken.add(node.output[0])
        if result is None or result == node.output[0]:
            return None if result is None else []
        return [*body.nodes, helper.make_node("Identity", [result], node.output[:1])]

    def add_weight(self, weight: Stored, like: str) -> str:
        """Add a weight, under the name that it had before it was quantised if that is free."""
        name = _SUFFIX.sub("", like)
        while name in self._taken and self.weights.get(name) != weight:
            name += "_"
        if name not in self._taken:
            code = helper.np_dtype_to_tensor_dtype(numpy_dtype(weight.dtype))
            self.graph.input.append(helper.make_tensor_value_info(name, code, weight.shape))
            self._taken.add(name)
            self.weights[name] = weight
        return name


class _Body:
    """The nodes that replace one node. Values are passed by name, and "" is an omitted one."""

    def __init__(self, rewriter: Rewriter, node: Any) -> None:
        self.rewriter, self.node, self.nodes = rewriter, node, list[Any]()
        self.attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}

    def inputs(self, count: int) -> list[str]:
        return [*self.node.input, *[""] * count][:count]

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        given, name = [each for each in inputs if each], next(self.rewriter.names)
        self.nodes.append(helper.make_node(op, given, [name], **attributes))
        return name

    def is_known(self, *names: str) -> bool:
        rewriter = self.rewriter
        return all(not n or n in rewriter.constants or n in rewriter.weights for n in names)

    def read(self, name: str) -> Array:
        """Return a known value, or zero for an omitted one."""
        if name in self.rewriter.weights:
            return self.rewriter.weights[name].read()
        if not self.is_known(name):
            raise ValueError(f"its input {name} must be a constant, and can't be unbound")
        return self.rewriter.constants[name] if name else np.zeros((), "uint8")

    def constant(self, array: Any) -> str:
        self.rewriter.constants[name := next(self.rewriter.names)] = np.asarray(array)
        return name

    def weight(self, blocks: Blocks, bits: int, like: str, compute: str = "") -> str:
        rewriter = self.rewriter
        return rewriter.add_weight(store_blocks(blocks, bits, compute, rewriter.folder), like)

    def scale(self, name: str) -> str:
        """Return a scale in float32. An omitted one is 1."""
        if not self.is_known(name):
            return name
        return self.constant(self.read(name).astype("float32") if name else np.float32(1))

    def dequantised(self, levels: str, scale: str, zero: str, axis: int = 1) -> str:
        return self.op("DequantizeLinear", levels, self.scale(scale), zero, axis=axis)

    def quantised(self, value: str, scale: str, zero: str, like: str = "") -> str:
        """Round a value. With no zero point, it takes the type of the zero point `like`."""
        if not zero and like and self.is_known(like):
            zero = self.constant(np.zeros((), self.read(like).dtype))
        return self.op("QuantizeLinear", value, self.scale(scale), zero)

    def bias(self, levels: str, *scales: str) -> str:
        """Return an int32 bias in the units of its product."""
        if not levels:
            return ""
        if not self.is_known(*scales):
            return self.op("Mul", self.op("Cast", levels, to=1), self.op("Mul", *scales))
        first, second = (self.read(each).astype("float32") for each in scales)
        return self.op("DequantizeLinear", levels, self.constant(first * second), axis=-1)

    def blocks(self, levels: Array, scale: str, zero: str) -> Blocks:
        axis, block = self.attributes.get("axis", 1), self.attributes.get("block_size", 0)
        axis = 0 if levels.ndim == 1 else axis
        return Blocks.of(levels, self.read(scale), self.read(zero), axis, block)

    def result_type(self, usual: np.dtype[Any]) -> np.dtype[Any]:
        code = self.attributes.get("output_dtype")
        return helper.tensor_dtype_to_np_dtype(code) if code else usual


def _with_scalars(body: _Body) -> str | None:
    """Write a conversion in the standard domain, with no axes on a lone scale or zero point."""
    x, *given = body.inputs(3)
    lone = [n for n in given if body.is_known(n) and body.read(n).shape == (1,)]
    if not (lone or body.node.domain):
        return None
    settings = (body.constant(body.read(n).reshape(())) if n in lone else n for n in given)
    return body.op(body.node.op_type, x, *settings, **body.attributes)


def _in_16_bits(body: _Body) -> str | None:
    """Write out a conversion to or from 16-bit levels, which are held as float32."""
    x, scale, zero = body.inputs(3)
    if not body.is_known(scale, zero) or body.read(zero).dtype.name not in ("int16", "uint16"):
        return None
    scales, zeros = body.read(scale), body.read(zero)
    is_quantize = body.node.op_type == "QuantizeLinear"
    is_seen = is_quantize and body.node.output[0] in body.rewriter.read_as_integers
    if is_seen or scales.size > 1 or scales.dtype != "float32":
        return None
    limits = np.iinfo(zeros.dtype)
    numbers = (scales.item(), zeros.item(), limits.min, limits.max)
    scale, zero, least, most = (body.constant(np.float32(each)) for each in numbers)
    if not is_quantize:
        return body.op("Mul", body.op("Sub", body.op("Cast", x, to=1), zero), scale)
    levels = body.op("Add", body.op("Round", body.op("Div", x, scale)), zero)
    return body.op("Clip", levels, least, most)


def _quantize(body: _Body) -> str | None:
    x, scale, zero = body.inputs(3)
    if not body.is_known(x, scale, zero):
        if body.is_known(zero) and body.result_type(body.read(zero).dtype).name.endswith("int4"):
            raise ValueError("only weights may have 4 bits")
        return _in_16_bits(body) or _with_scalars(body)
    dtype = body.result_type(body.read(zero).dtype)
    if "int" not in dtype.name:
        return None
    each, limits = body.blocks(body.read(x), scale, zero).each(), ml_dtypes.iinfo(dtype)
    with np.errstate(all="ignore"):
        levels = np.rint(each.levels / each.scales) + each.zeros
        return body.constant(np.clip(levels, limits.min, limits.max).astype(dtype))


def _dequantize(body: _Body) -> str | None:
    x, scale, zero = body.inputs(3)
    if not body.is_known(x, scale, zero):
        return _in_16_bits(body) or _with_scalars(body)
    levels, dtype = body.read(x), body.result_type(body.read(scale).dtype)
    blocks = body.blocks(levels, scale, zero)
    if levels.size <= 1:
        return body.constant(blocks.values().astype(dtype))
    if levels.dtype.name in _BITS and dtype == "float32":
        return body.weight(blocks, _BITS[levels.dtype.name], x)
    return body.rewriter.add_weight(store(blocks.values().astype(dtype), body.rewriter.folder), x)


def _in_either_layout(body: _Body, x: str, compute: Callable[[str], str]) -> str:
    """Compute an operator on images, which onnxruntime's own may take channels last."""
    if not body.attributes.pop("channels_last", 0):
        return compute(x)
    y = compute(body.op("Transpose", x, perm=[0, 3, 1, 2]))
    return body.op("Transpose", y, perm=[0, 2, 3, 1])


def _unary(body: _Body) -> str:
    x, scale, zero, y_scale, y_zero = body.inputs(5)
    op = body.node.op_type.removeprefix("QLinear")
    if op == "Softmax":
        body.attributes = {"axis": body.attributes.get("axis", -1)}
    x = body.dequantised(x, scale, zero)
    y = _in_either_layout(body, x, lambda x: body.op(op, x, **body.attributes))
    return body.quantised(y, y_scale, y_zero, like=zero)


def _operands(body: _Body, names: Sequence[str]) -> list[str]:
    """Dequantise operands that each come as levels, a scale and a zero point."""
    return [*map(body.dequantised, names[::3], names[1::3], names[2::3])]


def _binary(body: _Body) -> str:
    *operands, scale, zero = body.inputs(8)
    y = body.op(body.node.op_type.removeprefix("QLinear"), *_operands(body, operands))
    return body.quantised(y, scale, zero, like=operands[2])


def _where(body: _Body) -> str:
    condition, *operands, scale, zero = body.inputs(9)
    return body.quantised(body.op("Where", condition, *_operands(body, operands)), scale, zero)


def _concat(body: _Body) -> str:
    scale, zero, *parts = body.node.input
    return body.quantised(
        body.op("Concat", *_operands(body, parts), **body.attributes), scale, zero
    )


def _conv(body: _Body) -> str:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = body.inputs(9)
    x, w = body.dequantised(x, x_scale, x_zero), body.dequantised(w, w_scale, w_zero, 0)
    bias = body.bias(bias, x_scale, w_scale)
    y = _in_either_layout(body, x, lambda x: body.op("Conv", x, w, bias, **body.attributes))
    return body.quantised(y, scale, zero)


def _product(body: _Body, a: Sequence[str], b: Sequence[str], bias: str = "") -> str:
    """Multiply two operands that each come as levels, a scale and a zero point."""
    by_row = any(body.is_known(name) and body.read(name).size > 1 for name in a[1:])
    left = body.dequantised(a[0], a[1], a[2], -2 if by_row else 1)  # a vector has no axis -2
    right = body.dequantised(b[0], b[1], b[2], -1)
    y = body.op("MatMul", left, right)
    return body.op("Add", y, bias) if bias else y


def _matmul(body: _Body) -> str:
    *operands, scale, zero = body.inputs(8)
    return body.quantised(_product(body, operands[:3], operands[3:]), scale, zero)


def _gemm(body: _Body) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = body.inputs(9)
    alpha, axis = body.attributes.pop("alpha", 1), 0 if body.attributes.get("transB") else 1
    a, b = body.dequantised(a, a_scale, a_zero), body.dequantised(b, b_scale, b_zero, axis)
    y = body.op("Gemm", a, b, body.bias(bias, a_scale, b_scale), **body.attributes)
    y = y if alpha == 1 else body.op("Mul", y, body.constant(np.float32(alpha)))
    return body.quantised(y, scale, zero) if scale else y


def _integer_matmul(body: _Body) -> str | None:
    a, b, a_zero, b_zero, a_scale, b_scale = body.inputs(6)
    if AS_FLOAT not in body.attributes:
        return None
    return _product(body, (a, a_scale, a_zero), (b, b_scale, b_zero))


def _integer_conv(body: _Body) -> str:
    x, w, x_zero, w_zero, x_scale, w_scale = body.inputs(6)
    as_float = body.attributes.pop(AS_FLOAT, False)
    operands = [body.dequantised(x, x_scale, x_zero), body.dequantised(w, w_scale, w_zero, 0)]
    if not as_float:  # float32 would round the sums
        operands = [body.op("Cast", each, to=6) for each in operands]
    return body.op("Conv", *operands, **body.attributes)


def _integer_matmul_to_float(body: _Body) -> str:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = body.inputs(7)
    return _product(body, (a, a_scale, a_zero), (b, b_scale, b_zero), bias)


def _dynamic_matmul(body: _Body) -> str:
    a, *b, bias = body.inputs(5)
    rounded = [next(body.rewriter.names) for _ in range(3)]
    body.nodes.append(helper.make_node("DynamicQuantizeLinear", [a], rounded))
    return _product(body, rounded, b, bias)


def _unpacked(packed: Array, bits: int) -> Array:
    """Split each byte along the last axis into numbers of `bits` bits, the lowest first."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


def _packed_zeros(body: _Body, name: str, bits: int, shape: Sequence[int]) -> Array:
    """Read zero points that are floats, or packed row by row. Omitted, they are mid-range."""
    if not name:
        return np.full(shape, 2 ** (bits - 1), "float32")
    zeros = body.read(name).reshape(*shape[:-1], -1)
    zeros = _unpacked(zeros, bits)[..., : shape[-1]] if zeros.dtype == "uint8" else zeros
    return zeros.astype("float32")


def _matmul_n_bits(body: _Body) -> str:
    a, b, scale, zero, order, bias = body.inputs(6)
    k, n, block = (body.attributes[key] for key in ("K", "N", "block_size"))
    bits, shape = body.attributes.get("bits", 4), (n, ceil_div(k, block))
    if 8 % bits or body.attributes.get("weight_prepacked"):
        raise ValueError("its weights must have 2, 4 or 8 bits, and not be packed for a GPU")
    levels, scales = _unpacked(body.read(b).reshape(n, -1), bits)[:, :k], body.read(scale)
    dtype, scales, zeros = (
        scales.dtype,
        scales.reshape(shape),
        _packed_zeros(body, zero, bits, shape),
    )
    if order:  # each row names its block
        scales, zeros, block = scales[:, body.read(order)[:k]], zeros[:, body.read(order)[:k]], 1
    compute = "int8" if body.attributes.get("accuracy_level") == _INT8_LEVEL else ""
    b = body.weight(Blocks.of(levels.T, scales.T, zeros.T, 0, block), max(bits, 4), b, compute)
    if dtype == "float32":
        y = body.op("MatMul", a, b)
    else:
        y = body.op("MatMul", body.op("Cast", a, to=1), b)
        y = body.op("Cast", y, to=helper.np_dtype_to_tensor_dtype(dtype))
    return body.op("Add", y, bias) if bias else y


def _gather_blocks(body: _Body) -> str:
    """Gather from a table that is dequantised ahead of time."""
    table, indices, scale, zero = body.inputs(4)
    levels, scales, zeros = (body.read(each) for each in (table, scale, zero))
    axis, block = body.attributes.get("quantize_axis", 1), body.attributes.get("block_size", 128)
    if levels.dtype == "uint8":
        bits = body.attributes.get("bits", 4)
        levels, zeros = _unpacked(levels, bits), _packed_zeros(body, zero, bits, scales.shape)
    values = Blocks.of(levels, scales, zeros, axis, block).values().astype(scales.dtype)
    table = body.rewriter.add_weight(store(values, body.rewriter.folder), table)
    return body.op("Gather", table, indices, axis=body.attributes.get("gather_axis", 0))


UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_RULES: dict[str, Callable[[_Body], str | None]] = {
    **{f"QLinear{op}": _unary for op in UNARY},
    "ConvInteger": _integer_conv,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda _: None,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulInteger": _integer_matmul,
    "MatMulIntegerToFloat": _integer_matmul_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QLinearMul": _binary,
    "QLinearWhere": _where,
    "QuantizeLinear": _quantize,
}
