"""Convert a Relax module, with its weights bound and folded, to the plain graph."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op as R

from fusetune.arrays import ITEM_BYTES
from fusetune.operators.gemm.workload import OUT_DTYPES
from fusetune.passes.convolutions import window_numbers
from fusetune.passes.extents import size_of, sliced
from fusetune.passes.normalising import REDUCTIONS, over_last_axis
from fusetune.passes.rewriting import (
    Expr,
    Writer,
    bindings,
    dtype_of,
    is_tensor,
    op_of,
    outputs_of,
    rewrite,
    scalar_of,
    shape_of,
    substitute,
    symbols_in,
    tensors_in,
    with_main,
)
from fusetune.passes.stored import Stored, store
from fusetune.passes.views import moves_of, slice_moves
from fusetune.sizes import most, variable_of
from fusetune.workloads.graph.formula import MAPS, POWERS, ROWS, TESTS
from fusetune.workloads.graph.nodes import BYTES, FLOATS, Graph, Kind, Node

_LARGE_BYTES = 2**18


def simplify(module: Any) -> Any:
    """Replace splits with slices, and put every matmul in the form that our kernels take."""
    return rewrite(rewrite(rewrite(module, _split_to_slices), _rejoin), _regular_matmul)


def _split_to_slices(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite each piece of a split as a slice."""
    whole: Expr = value.tuple_value if isinstance(value, relax.TupleGetItem) else None
    if (split := writer.source(whole, "split")) is None:
        return value
    axis = split.attrs.axis % split.args[0].ty.ndim
    sizes = [size_of(piece.shape.values[axis]) for piece in whole.ty.fields]
    start = sum(sizes[: value.index])
    return sliced(split.args[0], [axis], [start], [start + sizes[value.index]])


def _rejoin(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite a concatenation of neighbouring slices of one array as a single slice."""
    if op_of(value) != "concat" or not isinstance(value.args[0], relax.Tuple):
        return value
    pieces = [writer.source(each, "strided_slice") for each in value.args[0].fields]
    if not all(each is not None and each.args[0].same_as(pieces[0].args[0]) for each in pieces):
        return value
    whole, cuts = pieces[0].args[0], [slice_moves(each) for each in pieces]
    axis = (value.attrs.axis or 0) % whole.ty.ndim
    if any(len(moves) != 1 or (moves[0][1], moves[0][4]) != (axis, 1) for moves in cuts):
        return value
    spans = [(moves[0][2], moves[0][2] + moves[0][3]) for moves in cuts]
    if any(before[1] != after[0] for before, after in itertools.pairwise(spans)):
        return value
    if shape_of(whole) == shape_of(variable):
        return whole
    return sliced(whole, [axis], [spans[0][0]], [spans[-1][1]])


def _regular_matmul(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite a matmul to take matrices, and equal batches if its right operand is batched."""
    if op_of(value) != "matmul":
        return value
    lhs, rhs = value.args
    lhs = writer.emit(R.expand_dims(lhs, 0)) if lhs.ty.ndim == 1 else lhs
    rhs = writer.emit(R.expand_dims(rhs, 1)) if rhs.ty.ndim == 1 else rhs
    batch = shape_of(writer.emit(R.matmul(lhs, rhs)))[:-2]
    if most(math.prod(shape_of(rhs)[:-2])) > 1:
        lhs, rhs = (
            each
            if math.prod(shape_of(each)[:-2]) == math.prod(batch)
            else writer.emit(R.broadcast_to(each, (*batch, *shape_of(each)[-2:])))
            for each in (lhs, rhs)
        )
    matmul = writer.emit(relax.Call(value.op, [lhs, rhs], value.attrs), variable.name)
    return (
        matmul if shape_of(matmul) == shape_of(variable) else R.reshape(matmul, shape_of(variable))
    )


def flatten(
    module: Any,
    inputs: Collection[str],
    constants: Mapping[str, Stored],
    fused_by_tvm: Collection[str],
    folder: Path,
) -> Graph:
    """Build the plain graph. `constants` holds the parameters that aren't inputs."""
    function = module["main"]
    writer = Writer([param for param in function.params if param.name in inputs])
    nodes = {
        p.name: Node(p.name, "input", Kind.INPUT, shape_of(p), dtype_of(p)) for p in writer.params
    }
    new: dict[Any, Any] = {param: param for param in writer.params}
    tuples: dict[Any, Expr] = {}
    taken = set(nodes)

    def unique(name: str) -> str:
        name = name if name not in taken else f"{name}#{len(taken)}"
        taken.add(name)
        return name

    def leaf(tensor: Expr) -> Any:
        if tensor not in new:
            is_param = isinstance(tensor, relax.Var)
            stored = constants[tensor.name] if is_param else store(tensor.value.numpy(), folder)
            node = _constant(stored, unique("constant"))
            nodes[node.name], new[tensor] = node, relax.Var(node.name, tensor.ty)
            writer.params.append(new[tensor])
        return new[tensor]

    def add(value: Expr, name: str) -> Any:
        call = substitute(value, leaf)
        variable = writer.emit(call, unique(name))
        if not is_tensor(variable):
            tuples[variable] = call
            return variable
        item = isinstance(call, relax.TupleGetItem)
        whole = tuples[call.tuple_value] if item else call
        operands = tuple(each.name for each in tensors_in(whole))
        node = Node(
            variable.name, _op(whole), Kind.OTHER, shape_of(variable), dtype_of(variable), operands
        )
        definition = f"{definition_of(module, whole)}{call.index if item else ''}"
        node = replace(node, definition=definition)
        nodes[node.name] = node if item else _classified(node, value)
        return variable

    for variable, value in list(bindings(function))[:-1]:
        new[variable] = add(value, variable.name)
    outputs: list[Any] = []
    for each in outputs_of(function):
        own = nodes[leaf(each).name].computed and not any(map(new[each].same_as, outputs))
        outputs.append(new[each] if own else add(R.reshape(each, shape_of(each)), "output"))

    path = folder / f"{uuid.uuid4().hex}.json"
    path.write_text(tvm.ir.save_json(with_main(module, writer.finish(outputs))))
    graph = Graph(nodes, tuple(each.name for each in outputs), str(path))
    for name, node in reversed(nodes.items()):
        inside = name in fused_by_tvm and graph.users[name] and name not in graph.outputs
        nodes[name] = replace(
            node, tvm_group=nodes[graph.users[name][0]].tvm_group if inside else name
        )
    return graph


def _constant(stored: Stored, name: str) -> Node:
    numbers = (float(stored.read().item()),) if math.prod(stored.shape) == 1 else ()
    shape, dtype, file = stored.shape, stored.dtype, str(stored.file)
    node = Node(name, "constant", Kind.CONSTANT, shape, dtype, numbers=numbers, file=file)
    return replace(node, fits_bfloat16=_fits_bfloat16(stored))


def _fits_bfloat16(stored: Stored) -> bool:
    """Return whether a large weight's low 16 bits are all zero, as if widened from bfloat16."""
    if stored.dtype != "float32" or stored.nbytes < _LARGE_BYTES or not stored.file.exists():
        return False
    low = np.memmap(stored.file, np.uint16, mode="r")[::2]
    return not (low[:1024].any() or low.any())


def _op(call: Expr) -> str:
    return call.args[0].name_hint if op_of(call) == "call_tir" else op_of(call)


def definition_of(module: Any, call: Expr) -> str:
    """Return the call's text with its tensors' names left out."""

    def settings(value: Expr) -> str:
        if isinstance(value, relax.Tuple):
            return str([*map(settings, value.fields)])
        if isinstance(value, tvm.ir.GlobalVar):
            return str(tvm_ffi.structural_hash(module[value]))
        if symbols := symbols_in(value):  # the variables' names tell a Fallback what it takes
            sizes = [*map(size_of, getattr(value, "values", [value]))]
            return f"{sizes} of {[variable_of(each).name for each in symbols]}"
        return "_" if isinstance(value, relax.Var) else str(value)

    return f"{call.op.name}({call.attrs!r}, {[*map(settings, call.args)]})"


def _numbers(node: Node, call: Expr) -> tuple[float | None, ...]:
    """Return the operator's numeric settings for its formula.

    A None among them means that no formula can compute this call.
    """
    op, attrs = node.op, call.attrs
    if op == "power":
        return (exponent if (exponent := scalar_of(call.args[1])) in POWERS else None,)
    if op == "clip":
        return tuple(map(scalar_of, call.args[1:]))
    if op == "leakyrelu":
        return (attrs.alpha,)
    if op == "astype":
        return (FLOATS.index(node.dtype),)
    if op in ("layer_norm", "rms_norm"):
        whole = op == "rms_norm" or (attrs.center and attrs.scale)
        return (attrs.epsilon if whole and over_last_axis(attrs.axes, call.args[0]) else None,)
    if op in ROWS:
        kept = op not in REDUCTIONS or attrs.keepdims
        return () if kept and over_last_axis(attrs.axis, call.args[0]) else (None,)
    return ()


def _classified(node: Node, call: Expr) -> Node:
    """Return the node with its kind set, if one of our own kernels can compute it."""
    operands = tensors_in(call)
    dtypes = [dtype_of(each) for each in operands]
    empty = any(0 in shape for shape in (node.shape, *map(shape_of, operands)))
    if empty or op_of(call) == "call_tir" or not set(dtypes) <= ITEM_BYTES.keys():
        return node
    if (moves := moves_of(call, node.shape)) is not None:
        return replace(node, kind=Kind.VIEW, moves=moves)
    if (
        node.op == "matmul"
        and len(set(dtypes)) == 1
        and node.dtype in OUT_DTYPES.get(dtypes[0], ())
    ):
        return replace(node, kind=Kind.MATMUL)
    windowed = (*FLOATS, *BYTES) if node.op.startswith("max_pool") else FLOATS
    if {node.dtype, *dtypes} in ({each} for each in windowed) and (
        window := window_numbers(call, node.shape)
    ):
        return replace(node, numbers=window)
    # A cast's input and a where's condition may have any type.
    must_be_floats = dtypes[1:] if node.op in ("astype", "where") else dtypes
    in_floats = {node.dtype, *must_be_floats} <= set(FLOATS)
    if node.op in TESTS:  # within a kernel, a bool is a float that is 0 or 1
        in_floats = set(dtypes) <= {*FLOATS, "bool"}
    if in_floats and node.op in MAPS | ROWS and None not in (numbers := _numbers(node, call)):
        kind = Kind.MAP if node.op in MAPS else Kind.ROW
        return replace(node, kind=kind, numbers=tuple(n for n in numbers if n is not None))
    return node
