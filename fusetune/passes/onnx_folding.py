"""Simplify an ONNX graph for TVM's importer, in one pass over its nodes.

What depends only on shapes and constants is folded, since the importer fails on much of that, such
as the nodes that build masks. An operator that ONNX defines by others is replaced with those.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fusetune.arrays import Array
from fusetune.errors import InputError
from fusetune.passes.importing import Origin
from fusetune.passes.needs import Refusal
from fusetune.sizes import Undecided
from fusetune.workloads.graph.layout import Shape

_SCOPES = "pkg.torch.onnx.name_scopes"
_LARGEST_SETTING = 1024  # a constant of more elements decides no shape


def origin_of(node: Any) -> Origin:
    """Describe a node, with the PyTorch module that either exporter says it came from."""
    scope = node.name.rpartition("/")[0].strip("/").replace("/", ".")
    notes = [each.value for each in node.metadata_props if each.key == _SCOPES]
    with contextlib.suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError):
        scope = str(ast.literal_eval(notes[0])[-2])
    which = repr(node.name) if node.name else f"that gives {next(iter(node.output), '')!r}"
    return Origin(f"the {node.op_type} node {which}", node.op_type, scope, bool(notes))


class Folding:
    """One pass over a model's nodes, with the constants and the types that are known so far.

    `converts` says whether the importer takes a node as it is, given its inputs' shapes. `replaced`
    may give other nodes for one, and add the constants and the graph's inputs that they read.
    """

    def __init__(
        self,
        model: Any,
        constants: dict[str, Array],
        converts: Callable[[Any, Sequence[Any]], bool],
        replaced: Callable[[Any], list[Any] | None],
    ) -> None:
        self.model, self.constants = model, constants
        self._converts, self._replaced = converts, replaced
        self.opsets = {each.domain: each.version for each in model.opset_import}
        self.types = {each.name: each.type for each in model.graph.input}
        self.types |= {name: _type_of(array) for name, array in constants.items()}

    def nodes(self, doubts: Mapping[str, Undecided]) -> Iterator[tuple[Any, Origin]]:
        """Yield the nodes that are left. The caller adds the types of each one's outputs.

        `doubts` says why a value is not constant, if that is because a size varies.
        """
        graph, numbers = self.model.graph, itertools.count()
        types, constants, opsets = self.types, self.constants, self.opsets
        waiting = [(node, origin_of(node)) for node in reversed(graph.node)]
        while waiting:
            node, origin = waiting.pop()
            shapes = [_fixed_shape(types.get(name)) for name in node.input]
            if node.op_type == "If" and node.input[0] in constants:
                taken = "then_branch" if constants[node.input[0]].item() else "else_branch"
                inner = _branch(node, helper.get_node_attr_value(node, taken))
                waiting += [(each, origin) for each in reversed(inner)]
            elif node.op_type == "If" and node.input[0] in doubts:
                raise Refusal(origin, doubts[node.input[0]])
            elif node.op_type in ("If", "Loop", "Scan"):
                raise InputError(
                    f"The model has control flow ({node.op_type}) in {origin}. "
                    "Export the path that you run."
                )
            elif (others := _replacement(self._replaced, node, origin)) is not None:
                read = {name for each in others for name in each.input} - types.keys()
                types |= {name: _type_of(constants[name]) for name in read & constants.keys()}
                types |= {each.name: each.type for each in graph.input[-1:]}
                waiting += [(each, origin) for each in reversed(others)]
            elif (values := evaluate(node, constants, shapes, opsets)) is not None:
                for name, value in zip(filter(None, node.output), values, strict=True):
                    constants[name], types[name] = value, _type_of(value)
            elif not self._converts(node, shapes) and (body := _definition(node, types, opsets)):
                inner = _inlined(node, body, f"{node.op_type}#{next(numbers)}.")
                waiting += [(each, origin) for each in reversed(inner)]
            else:
                yield node, origin

    def in_place(self) -> list[Origin]:
        """Simplify a graph of fixed sizes, and return the origin of each node that is left."""
        graph, constants, kept = self.model.graph, self.constants, []
        for node, origin in self.nodes({}):
            self.types |= _output_types(node, self.types, constants, self.model)
            kept.append((node, origin))
        used = {each.name for each in graph.output} | {n for node, _ in kept for n in node.input}
        graph.initializer.extend(
            numpy_helper.from_array(constants[name], name)
            for name in sorted(used & constants.keys())
        )
        del graph.node[:]
        graph.node.extend(node for node, _ in kept)
        for place, node in enumerate(graph.node):
            node.name = str(place)
        return [origin for _, origin in kept]


def _replacement(
    replaced: Callable[[Any], list[Any] | None], node: Any, origin: Origin
) -> list[Any] | None:
    try:
        return replaced(node)
    except ValueError as error:  # such as operands whose shapes don't fit
        raise InputError(f"The importer can't take {origin} ({error}).") from None


def _type_of(array: Array) -> Any:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _fixed_shape(kind: Any) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    axes = kind.tensor_type.shape.dim
    return tuple(e.dim_value for e in axes) if all(e.HasField("dim_value") for e in axes) else None


def _output_types(
    node: Any, types: Mapping[str, Any], constants: Mapping[str, Array], model: Any
) -> dict[str, Any]:
    """Return the types of a node's outputs, as far as ONNX can infer them."""
    names = [name for name in dict.fromkeys(node.input) if name in types]
    small = [
        name for name in names if name in constants and constants[name].size < _LARGEST_SETTING
    ]
    inputs = [helper.make_value_info(name, types[name]) for name in names if name not in small]
    settings = [numpy_helper.from_array(constants[name], name) for name in small]
    alone = helper.make_model(
        helper.make_graph([node], "", inputs, [], settings), opset_imports=model.opset_import
    )
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        return {e.name: e.type for e in onnx.shape_inference.infer_shapes(alone).graph.value_info}
    return {}


def evaluate(
    node: Any, constants: Mapping[str, Array], shapes: Sequence[Shape | None], opsets: Any
) -> list[Array] | None:
    """Compute a node's outputs from constants and known shapes, or return None if that fails."""
    feeds = {name: constants.get(name) for name in node.input if name}
    if node.op_type in ("Shape", "Size") and shapes[0] is not None:
        feeds[node.input[0]] = np.broadcast_to(np.int8(0), shapes[0])
    if any(each is None for each in feeds.values()) or "Random" in node.op_type:
        return None
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    inputs = [helper.make_empty_tensor_value_info(name) for name in feeds]
    try:
        alone = ReferenceEvaluator(helper.make_graph([node], "", inputs, outputs), opsets)
        values = alone.run(None, feeds)
    except Exception:  # left to TVM's importer, which says what it can't do
        return None
    arrays = all(isinstance(each, np.ndarray | np.generic) for each in values)
    return [np.asarray(each) for each in values] if arrays else None


def _branch(node: Any, taken: Any) -> list[Any]:
    """Return the nodes that compute an If's outputs by the branch that is taken."""
    constants = (helper.make_node("Constant", [], [e.name], value=e) for e in taken.initializer)
    results = zip(taken.output, node.output, strict=True)
    copies = (helper.make_node("Identity", [inner.name], [outer]) for inner, outer in results)
    return [*constants, *taken.node, *copies]


def _definition(node: Any, types: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    """Return the function that ONNX defines a standard node by, with its defaults, or None."""
    if node.domain or not onnx.defs.has(node.op_type, version := opsets.get("", 1)):
        return None
    schema, body = onnx.defs.get_schema(node.op_type, version), onnx.FunctionProto()
    if fitting := [each for each in schema.function_opset_versions if each <= version]:
        body.ParseFromString(schema.get_function_with_opset_version(fitting[-1]))
    elif fitting := [e for e in schema.context_dependent_function_opset_versions if e <= version]:
        given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        body.ParseFromString(
            schema.get_context_dependent_function_with_opset_version(
                fitting[-1], node.SerializeToString(), given
            )
        )
    defaults = (each.default_value for each in schema.attributes.values())
    body.attribute_proto.extend(each for each in defaults if each.name)
    return body if body.node else None


def _inlined(node: Any, body: Any, prefix: str) -> list[Any]:
    """Return a function's nodes, with this node's values and attributes in their places."""
    names = dict(itertools.zip_longest(body.input, node.input, fillvalue=""))
    names |= {inner: outer for inner, outer in zip(body.output, node.output, strict=False) if outer}
    attributes = {each.name: each for each in (*body.attribute_proto, *node.attribute)}
    for inner in body.node:
        for values in (inner.input, inner.output):
            values[:] = [name and names.get(name, prefix + name) for name in values]
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            name, given = attribute.name, attributes.get(attribute.ref_attr_name)
            if given is None:
                inner.attribute.remove(attribute)
            else:
                attribute.CopyFrom(given)
                attribute.name = name
    return [*body.node]
