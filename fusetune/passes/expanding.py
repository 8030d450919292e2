"""Write out the operators that hide matmuls, so that those go through the GEMM families."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from fusetune.passes.extents import as_expression
from fusetune.passes.needs import require_at_most
from fusetune.passes.rewriting import Expr, Writer, dtype_of, op_of, shape_of
from fusetune.sizes import symbols_of

_HEADS_FIRST, _HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)


def expand(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite attention and einsum as matmuls, and some others in the forms that have kernels."""
    op = op_of(value)
    if op in ("attention", "attention_bias") and value.attrs.window_size is None:
        return _attention(writer, value)
    if op == "einsum" and (labels := _contraction(value)):
        return _einsum(writer, value, *labels)
    if op == "rms_norm" and value.args[0].ty.ndim == 1:  # TVM's definition fails on a vector
        row = writer.emit(R.expand_dims(value.args[0], 0))
        normed = writer.emit(R.nn.rms_norm(row, value.args[1], -1, value.attrs.epsilon))
        return R.reshape(normed, shape_of(variable))
    if op in ("cumsum", "cumprod", "topk", "sort", "argsort"):
        return _along_middle_axis(writer, variable, value)
    return value


def _along_middle_axis(writer: Writer, variable: Any, call: Expr) -> Expr:
    """Rewrite a running sum or a sort in the one form that `scans` defines."""
    op, attrs, emit, shape = op_of(call), call.attrs, writer.emit, shape_of(call.args[0])
    shape, axis = (
        ((math.prod(shape),), 0) if attrs.axis is None else (shape, attrs.axis % len(shape))
    )
    inner = math.prod(shape[axis + 1 :]) if symbols_of(shape) else -1
    x = emit(R.reshape(call.args[0], (math.prod(shape[:axis]), shape[axis], inner)))
    if op.startswith("cum"):
        dtype = dtype_of(variable)
        x = emit(R.astype(x, "float32" if dtype in ("float16", "bfloat16") else dtype))
        totals = emit(getattr(R, op)(x, 1, exclusive=bool(attrs.exclusive)))
        return R.reshape(emit(R.astype(totals, dtype)), shape)
    k = int(attrs.k if op == "topk" and attrs.k > 0 else shape[axis])
    if symbols_of(shape[axis]):
        require_at_most(k, shape[axis])
    both = emit(
        R.topk(x, k, 1, "both", attrs.largest if op == "topk" else attrs.descending, "int64")
    )
    kept = (*shape[:axis], k, *shape[axis + 1 :])
    values, places = (emit(R.reshape(emit(relax.TupleGetItem(both, n)), kept)) for n in range(2))
    wanted = attrs.ret_type if op == "topk" else {"sort": "values", "argsort": "indices"}[op]
    if wanted == "values":
        return values
    places = emit(R.astype(places, attrs.dtype))
    return places if wanted == "indices" else relax.Tuple([values, places])


def _attention(writer: Writer, call: Expr) -> Expr:
    emit, (query, key, value, *biases) = writer.emit, call.args
    dtype, scale, causal = dtype_of(query), call.attrs.scale, call.attrs.causal_mask
    query, value = (emit(R.permute_dims(each, _HEADS_FIRST)) for each in (query, value))
    scores = emit(R.matmul(query, emit(R.permute_dims(key, _HEADS_FIRST_TRANSPOSED))))
    factor = shape_of(query)[-1] ** -0.5 if scale is None else scale.value
    scores = emit(R.multiply(scores, relax.const(factor, dtype)))
    if causal:
        queries, keys = shape_of(scores)[-2:]
        ahead = (
            0 if causal != "BottomRight" else keys - queries if keys >= queries else queries - keys
        )
        if symbols_of((queries, keys)):
            hidden = emit(R.broadcast_to(relax.const(-np.inf, dtype), (queries, keys)))
            biases.append(emit(R.triu(hidden, as_expression(ahead + 1))))
        else:
            hidden = np.full((queries, keys), -np.inf)
            biases.append(relax.const(np.triu(hidden, ahead + 1), dtype))
    for bias in biases:
        scores = emit(R.add(scores, bias))
    return R.permute_dims(emit(R.matmul(emit(R.nn.softmax(scores)), value)), _HEADS_FIRST)


def _contraction(call: Expr) -> tuple[str, ...] | None:
    """Return an einsum's left, right and result labels if it is a batched matmul, else None."""
    found = re.fullmatch(r"(\w+),(\w+)->(\w+)", call.attrs.subscripts.replace(" ", ""))
    if not found or not isinstance(call.args[0], relax.Tuple):
        return None
    left, right, result = labels = found.groups()
    sizes = [*map(shape_of, call.args[0].fields)]
    broadcasts = len({*zip(left + right, sizes[0] + sizes[1], strict=True)}) > len({*left, *right})
    repeats = any(len(set(each)) < len(each) for each in labels)
    sums_alone = not set(left) ^ set(right) <= set(result)
    return None if broadcasts or repeats or sums_alone else labels


def _einsum(writer: Writer, call: Expr, left: str, right: str, result: str) -> Expr:
    """Write an einsum as one batched matmul, with transposes and reshapes around it."""
    a, b = call.args[0].fields
    size = dict(zip(left + right, shape_of(a) + shape_of(b), strict=True))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    summed = [label for label in left if label not in result]

    def matrices(operand: Expr, labels: str, *groups: list[str]) -> Expr:
        order = [labels.index(label) for group in groups for label in group]
        shape = [math.prod(size[label] for label in group) for group in groups]
        return writer.emit(R.reshape(writer.emit(R.permute_dims(operand, order)), shape))

    a, b = matrices(a, left, batch, rows, summed), matrices(b, right, batch, summed, columns)
    labels = batch + rows + columns
    matmul = writer.emit(R.reshape(writer.emit(R.matmul(a, b)), [size[each] for each in labels]))
    return R.permute_dims(matmul, [labels.index(label) for label in result])
