"""Convert an ONNX graph whose sizes vary.

ONNX's own inference has no arithmetic on sizes. So each node is converted as soon as the folding
reaches it, and takes its shape from Relax.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnx import helper
from tvm import relax
from tvm.relax import op as R
from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

from fusetune.arrays import Array, numpy_dtype
from fusetune.passes.extents import size_tensor
from fusetune.passes.importing import Origin
from fusetune.passes.needs import DATA_DECIDE, Refusal
from fusetune.passes.onnx_conversion import Importer
from fusetune.passes.onnx_folding import Folding
from fusetune.passes.onnx_operators import Node
from fusetune.passes.ranged.agreement import require_agreement
from fusetune.passes.ranged.arithmetic import Known, compute
from fusetune.passes.ranged.indices import Reach
from fusetune.passes.ranged.operators import RANGED, element
from fusetune.passes.ranged.windows import WINDOWS
from fusetune.passes.rewriting import Expr, dtype_of, is_ranged, is_tensor, shape_of, usual_type
from fusetune.sizes import Undecided, is_varying
from fusetune.workloads.graph.layout import Shape

_CONVERTERS = {**RANGED, **WINDOWS}


def tensor_type(shape: Shape, dtype: str) -> Any:
    """Return ONNX's type for a tensor, with the text of each size that varies."""
    sizes = [str(size) if is_varying(size) else size for size in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)), sizes)


class RangedImporter(Importer):
    """A value is a constant, or `Known` from the sizes alone, or else a tensor in Relax."""

    def __init__(self, folding: Folding, shapes: Mapping[str, Shape]) -> None:
        super().__init__([])
        self.folding, self.shapes = folding, shapes
        self.known: dict[str, Known] = {}
        self.doubts: dict[str, Undecided] = {}  # why a value of the sizes alone isn't `Known`
        self.reach = Reach()

    def from_onnx(self, graph: Any, opset: int) -> Any:
        self.opset, params = opset, list[Any]()

        def add_inputs() -> None:  # the folding may add weights as it goes
            for each in graph.input[len(params) :]:
                kind = each.type.tensor_type
                shape = self.shapes.get(each.name, [axis.dim_value for axis in kind.shape.dim])
                dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
                params.append(relax.Var(each.name, relax.TensorType(shape, dtype)))
                self._nodes[each.name] = params[-1]

        with self.bb.function("main"), contextlib.ExitStack() as on_failure:
            on_failure.callback(self.bb._end_block)  # or else TVM warns of it on stderr
            with self.bb.dataflow():
                add_inputs()
                for node, origin in self.folding.nodes(self.doubts):
                    add_inputs()
                    self._take(node, origin)
                add_inputs()
                outputs = relax.Tuple([self._tensor(each.name) for each in graph.output])
                result = self.bb.emit_output(outputs)
            on_failure.pop_all()
            self.bb.emit_func_output(result, params)
        return self.bb.get()

    def _take(self, node: Any, origin: Origin) -> None:
        self.current, node.name = len(self.origins), str(len(self.origins))
        self.origins.append(origin)
        outputs, constants = [name for name in node.output if name], self.folding.constants
        try:
            if (values := self._computed(node)) is None:
                self._convert(node)
        except Undecided as error:
            raise Refusal(origin, error) from None
        except Exception as error:
            tensors = (self._nodes[name] for name in node.input if name in self._nodes)
            if not (ranged := [each for each in tensors if is_ranged(each)]):
                raise
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            failure = f"the importer can't take it for the shape {[*shape_of(ranged[0])]} ({cause})"
            raise Refusal(origin, Undecided(failure)) from None
        for name, value in zip(outputs, values or (), strict=False):
            if (constant := value.as_constant()) is None:
                self.known[name] = value
            else:
                constants[name] = constant
            self.folding.types[name] = tensor_type(value.sizes.shape, value.dtype)

    def _value(self, name: str) -> Array | Known | None:
        return self.known.get(name, self.folding.constants.get(name))

    def _computed(self, node: Any) -> Sequence[Known] | None:
        """Return a node's outputs if they follow from the sizes alone."""
        if node.op_type in ("Shape", "Size"):
            shape = shape_of(self._tensor(node.input[0]))
            ends = {each.name: each.i for each in node.attribute}
            part = [*shape[ends.get("start") : ends.get("end")]]
            return [Known.of(part if node.op_type == "Shape" else math.prod(shape))]
        given = [self._value(name) for name in node.input]
        missing = [n for n, each in zip(node.input, given, strict=True) if n and each is None]
        if missing and all(name in self.doubts for name in missing):
            self.doubts |= dict.fromkeys(node.output, self.doubts[missing[0]])
        sizes = [each for each in given if isinstance(each, Known)]
        if missing or not sizes:
            return None
        try:
            if (values := compute(node, given, self.folding.opsets)) is not None:
                return values
            size = next(filter(is_varying, sizes[0].sizes.flat))
            raise Undecided(f"it depends on the result of {node.op_type} on {size}")
        except Undecided as error:
            self.doubts |= dict.fromkeys(node.output, error)
            return None

    def _tensor(self, name: str) -> Expr:
        """Return a value in Relax. One that the sizes give is computed as the model runs."""
        if name not in self._nodes:
            emit, value = self.bb.normalize, self._value(name)
            assert value is not None, f"nothing gives {name}"
            if isinstance(value, Known):
                flat = size_tensor(emit, [*map(_whole, value.sizes.flat)])
                result = emit(R.astype(emit(R.reshape(flat, value.sizes.shape)), value.dtype))
                if value.divisor != 1:
                    result = emit(R.divide(result, relax.const(value.divisor, value.dtype)))
                self._nodes[name] = self.bb.emit(result)
            else:
                self._nodes[name] = relax.const(value, value.dtype.name)
        return self._nodes[name]

    def _setting(self, name: str) -> list[int]:
        """Return an input that decides a shape, as a flat list."""
        value = self._value(name)
        if value is None:
            raise self.doubts.get(name, Undecided(DATA_DECIDE))
        numbers = [*(value.sizes if isinstance(value, Known) else value).flat]
        if getattr(value, "divisor", 1) != 1 or any(_whole(each) != each for each in numbers):
            raise Undecided("it needs its settings to be whole numbers")
        return [*map(_whole, numbers)]

    def _convert(self, node: Any) -> None:
        names = [name for name in node.input if name]
        self.reach.follow(node, self._value, lambda name: shape_of(self._tensor(name)))
        varies = any(
            name in self.known or (name in self._nodes and is_ranged(self._nodes[name]))
            for name in names
        )
        if (
            node.op_type in _CONVERTERS
            and not node.domain
            and (varies or self.doubts.keys() & names)
        ):
            result = self.bb.normalize(self._by_our_converter(node))
            self.note_source(result)
            results = result.fields if isinstance(result, relax.Tuple) else [result]
            self._nodes |= zip(node.output, results, strict=False)
        else:
            for name in names:
                self._tensor(name)
            self._construct_nodes(SimpleNamespace(node=[node]))
        for name in filter(None, node.output):
            if is_tensor(value := self._nodes[name]):
                require_agreement(value)
                if value.ty.shape is None:
                    raise Undecided(DATA_DECIDE)
                self.folding.types[name] = tensor_type(shape_of(value), dtype_of(value))
                if isinstance(value, relax.Call):
                    self._nodes[name] = relax.DataflowVar("value", usual_type(value))
                    self.bb.emit_normalized(relax.VarBinding(self._nodes[name], value))

    def _by_our_converter(self, node: Any) -> Expr:
        converter, attributes = _CONVERTERS[node.op_type], self._parse_attr(node.attribute)
        attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
        first, *others = (self._value(name) for name in node.input)
        if node.op_type == "Range" and first is not None:
            attributes["dtype"] = str(first.dtype)
        if node.op_type == "Gather" and isinstance(index := others[0], Known):
            x = self._tensor(node.input[0])
            if not index.sizes.ndim:
                axis = attributes.get("axis", 0) % x.ty.ndim
                return element(x, axis, index.sizes.item(), self.bb.normalize)
        inputs = onnx_input(
            (self._setting if place in converter.settings else self._tensor)(name) if name else None
            for place, name in enumerate(node.input)
        )

        def as_tvm_does() -> Expr:
            return self._convert_operator(node.op_type, inputs, attributes, self.opset)

        return converter.convert(Node(inputs, attributes, self.bb, as_tvm_does))


def _whole(number: Any) -> int:
    return int(number) if isinstance(number, np.generic | bool) else number
