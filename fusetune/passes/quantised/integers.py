"""The operators of dynamic quantisation: DynamicQuantizeLinear, MatMulInteger and ConvInteger."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import TensorProto, helper
from tvm import relax
from tvm.relax import op as R

from fusetune.passes.onnx_operators import Node
from fusetune.passes.rewriting import Expr, dtype_of
from fusetune.workloads.graph.layout import Shape

AS_FLOAT = "as_float"  # an attribute of a product whose int32 sums are read only as float32


def join_scales(graph: Any, known: Mapping[str, Shape]) -> None:
    """Mark each integer product that only casts to float32 read, and give it its two scales.

    onnxruntime's tool writes Cast(product) * (a's scale * b's scale). Those become the product's
    fifth and sixth inputs, so that a bias follows it directly, as it does a float32 matmul. `known`
    has the shapes of the constants and the weights.
    """
    sources = {name: node for node in graph.node for name in node.output}
    readers: dict[str, list[Any]] = {
        each.name: [helper.make_node("", [], [])] for each in graph.output
    }
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)

    def only(node: Any, op: str) -> Any:
        found = readers.get(node.output[0], [])
        return found[0] if len(found) == 1 and found[0].op_type == op else None

    for node in (each for each in graph.node if each.op_type in ("MatMulInteger", "ConvInteger")):
        cast = only(node, "Cast")
        if cast is None or helper.get_node_attr_value(cast, "to") != TensorProto.FLOAT:
            continue
        node.attribute.append(helper.make_attribute(AS_FLOAT, 1))
        scaling, rounding = only(cast, "Mul"), sources.get(node.input[0])
        if scaling is None or rounding is None or rounding.op_type != "DynamicQuantizeLinear":
            continue
        both = sources.get(next(name for name in scaling.input if name != cast.output[0]))
        if both is None or both.op_type != "Mul" or node.input[1] not in known:
            continue
        columns = known[node.input[1]][1:][-1:] if node.op_type == "MatMulInteger" else ()
        for first, second in (both.input, both.input[::-1]):
            if first == rounding.output[1] and known.get(second) in ((), (1,), columns):
                node.input[:] = [*[*node.input, "", ""][:4], first, second]
                scaling.op_type, scaling.input[:] = "Identity", cast.output


def _dynamic_quantize(node: Node) -> Expr:
    """Convert DynamicQuantizeLinear with a scale of 1 for an input of zeros, as onnxruntime has."""
    x, emit = node.inputs[0], node.emit
    zero, one, steps = (relax.const(each, "float32") for each in (0, 1, 255))
    least = emit(R.minimum(emit(R.min(x)), zero))
    span = emit(R.subtract(emit(R.maximum(emit(R.max(x)), zero)), least))
    scale = emit(R.where(emit(R.less_equal(span, zero)), one, emit(R.divide(span, steps))))

    def rounded(value: Expr, zero_point: Expr) -> Expr:
        whole = value if value.ty.ndim else emit(R.reshape(value, (1,)))  # TVM needs an axis
        levels = emit(R.quantize(whole, scale, zero_point, 0, "uint8"))
        return levels if value.ty.ndim else emit(R.reshape(levels, ()))

    zero_point = rounded(emit(R.negative(least)), relax.const(0, "uint8"))
    return relax.Tuple([rounded(x, zero_point), scale, zero_point])


def _exact_matmul(node: Node) -> Expr:
    """Convert MatMulInteger to a matmul of int8 by int8, with the zero points' terms in int32."""
    emit = node.emit
    if min(node.inputs[0].ty.ndim, node.inputs[1].ty.ndim) < 2:
        return node.as_tvm_does()

    def signed(levels: Expr, zero: Expr) -> tuple[Expr, Expr]:
        """Return levels and their zero point in int32, both shifted to the range of int8."""
        shift = relax.const(128 if dtype_of(levels) == "uint8" else 0, "int32")
        zero = relax.const(0, "int32") if zero is None else zero
        levels, zero = (emit(R.subtract(emit(R.astype(e, "int32")), shift)) for e in (levels, zero))
        return levels, zero

    (a, a_zero), (b, b_zero) = (signed(node.inputs[n], node.inputs[n + 2]) for n in range(2))
    a_zero = emit(R.expand_dims(a_zero, -1)) if a_zero.ty.ndim == 1 else a_zero  # one for each row
    sums = emit(R.matmul(emit(R.astype(a, "int8")), emit(R.astype(b, "int8")), "int32"))
    rows, columns = emit(R.sum(a, -1, True)), emit(R.sum(emit(R.subtract(b, b_zero)), -2, True))
    sums = emit(R.subtract(sums, emit(R.multiply(rows, b_zero))))
    return R.subtract(sums, emit(R.multiply(columns, a_zero)))


INTEGER_CONVERTERS = {"DynamicQuantizeLinear": _dynamic_quantize, "MatMulInteger": _exact_matmul}
