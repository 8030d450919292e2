"""Keep every index within its array. TVM's operators read and write wherever one points."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from fusetune.passes.extents import size_tensor
from fusetune.passes.rewriting import Expr, Writer, dtype_of, op_of, shape_of
from fusetune.sizes import symbols_of

_BY_AXIS = ("index_tensor", "index_put")  # these take a tensor of indices for each axis


def clip_indices(writer: Writer, variable: Any, value: Expr) -> Expr:
    """Rewrite a take, gather or scatter so that its indices are clipped to the array."""
    op = op_of(value)
    if op == "take" and value.attrs.mode == "fast":
        return R.take(*value.args, value.attrs.axis, mode="clip")
    if op not in ("gather_elements", "scatter_elements", "gather_nd", "scatter_nd", *_BY_AXIS):
        return value
    data, indices, *rest = value.args
    shape = shape_of(data)
    if op in _BY_AXIS:
        pairs = zip(indices.fields, shape, strict=False)
        clipped = relax.Tuple([_within(writer, each, size) for each, size in pairs])
    elif op.endswith("_elements"):
        clipped = _within(writer, indices, shape[int(value.attrs.axis)])
    else:
        first = int(value.attrs.batch_dims) if op == "gather_nd" else 0
        clipped = _within(writer, indices, shape[first : first + shape_of(indices)[-1]])
    return relax.Call(value.op, [data, clipped, *rest], value.attrs)


def _within(writer: Writer, indices: Expr, sizes: int | tuple[int, ...]) -> Expr:
    """Clip indices to `sizes`, after counting negative ones back from the end."""
    emit, dtype = writer.emit, dtype_of(indices)

    def tensor(numbers: Any) -> Expr:
        numbers = np.array(numbers, object)
        if not symbols_of([*numbers.flat]):
            return relax.const(numbers.astype(dtype), dtype)
        vector = emit(R.astype(size_tensor(emit, [*numbers.flat]), dtype))
        return emit(R.reshape(vector, numbers.shape))

    zero, count, last = map(tensor, (0, sizes, np.array(sizes, object) - 1))
    wrapped = emit(R.where(emit(R.less(indices, zero)), emit(R.add(indices, count)), indices))
    return emit(R.minimum(emit(R.maximum(wrapped, zero)), last))
