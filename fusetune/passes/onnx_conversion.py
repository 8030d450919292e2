"""Run TVM's ONNX importer with our converters, and keep track of each value's node."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from warnings import catch_warnings

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from fusetune.errors import InputError
from fusetune.passes.importing import Origin
from fusetune.passes.onnx_operators import CONVERTERS, Node
from fusetune.passes.onnx_recurrent import RECURRENT
from fusetune.passes.quantised.integers import INTEGER_CONVERTERS
from fusetune.passes.rewriting import Expr, Writer, bindings, rewrite, tensors_in
from fusetune.workloads.graph.layout import Shape

_OURS = CONVERTERS | RECURRENT | INTEGER_CONVERTERS
_tvm_converters = cache(onnx_frontend._get_convert_map)


def converts(node: Any, shapes: Sequence[Shape | None]) -> bool:
    """Return whether a converter takes this node. If not, ONNX's definition of it may serve."""
    if node.op_type == "Attention":  # TVM's is Microsoft's operator of that name
        return bool(node.domain)
    if node.op_type == "RMSNormalization":  # TVM's is right over the last axis only
        axis = next((each.i for each in node.attribute if each.name == "axis"), -1)
        return axis in (-1, len(shapes[0] or ()) - 1)
    return node.op_type in _OURS or node.op_type in _tvm_converters()


class Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    """TVM's importer, for a graph whose nodes are named by their positions."""

    def __init__(self, origins: list[Origin]) -> None:
        super().__init__({}, None)
        self.origins, self.current = origins, 0
        self.sources: dict[Expr, int] = {}  # the position of the node that gave each expression

    def _check_for_unsupported_ops(self, graph: Any) -> None:
        """Leave that to `_convert_operator`, where the node is known."""

    def _convert_operator(self, op: str, inputs: Any, attributes: Any, opset: int) -> Expr:
        self.current = int(attributes["tvm_custom"]["name"])
        tvms = partial(super()._convert_operator, op, inputs, attributes, opset)
        if op in _OURS:
            result = self.bb.normalize(_OURS[op](Node(inputs, attributes, self.bb, tvms)))
        elif op in _tvm_converters():
            result = tvms()
        else:
            raise NotImplementedError(f"it has no operator {op}")
        self.note_source(result)
        return result

    def note_source(self, result: Expr) -> None:
        if isinstance(result, tvm.ir.Expr | relax.Expr):
            for each in (result, *getattr(result, "fields", ())):
                self.sources.setdefault(each, self.current)


def convert(model: Any, importer: Importer) -> tuple[Any, dict[str, Origin]]:
    """Return the model in Relax, with the origins of its values by name."""
    graph, origins = model.graph, importer.origins
    standard = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    try:
        with contextlib.redirect_stdout(io.StringIO()), catch_warnings(action="ignore"):
            module = importer.from_onnx(graph, next(standard, 1))
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
        raise InputError(
            f"The importer can't take {origins[importer.current] if origins else 'the graph'} "
            f"({cause}). It takes the common standard operators, in their usual types and with "
            "constant settings. Write this one with others, or tune the model up to it."
        ) from None

    function, places = module["main"], dict[Expr, int]()
    values = dict(bindings(function))
    for variable, value in reversed(values.items()):
        whole = getattr(value, "tuple_value", None)  # an item comes from its tuple's node
        given = (variable, value, whole, values.get(whole))
        known = next((importer.sources[each] for each in given if each in importer.sources), None)
        places[variable] = places.get(variable, len(origins) - 1) if known is None else known
        places |= dict.fromkeys(tensors_in(value), places[variable])

    def named(writer: Writer, variable: Any, value: Expr) -> Expr:
        return writer.emit(value, f"node{places[variable]}")

    params = zip(function.params, graph.input, strict=True)
    module = rewrite(module, named, {p: relax.Var(given.name, p.ty) for p, given in params})
    return module, {f"node{place}": origin for place, origin in enumerate(origins)}
