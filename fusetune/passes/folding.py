"""Fold what is computed from weights alone, such as a transposed or a concatenated weight.

A result's file is named after how it is computed. So it is made once, for all ways of combining.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax

from fusetune.arrays import Array, numpy_dtype
from fusetune.passes.flattening import definition_of
from fusetune.passes.precision import widen_sums
from fusetune.passes.quantised.weights import Quantised, joined
from fusetune.passes.rewriting import (
    Constant,
    Expr,
    Writer,
    dtype_of,
    is_tensor,
    op_of,
    outputs_of,
    rewrite,
    shape_of,
    substitute,
    symbols_in,
    tensors_in,
    with_main,
)
from fusetune.passes.stored import Stored, store
from fusetune.passes.views import moves_of
from fusetune.workloads.graph.kernels import digest_of
from fusetune.workloads.graph.layout import Move
from fusetune.workloads.graph.nodes import FLOATS

# numpy rounds these as TVM does, and needs no kernel compiled for each shape.
_ARITHMETIC = {
    name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "sqrt")
}


@dataclass(frozen=True)
class _Known:
    """A constant that is computed only if it is needed, and its file is missing."""

    name: str
    compute: Callable[[], Array]
    quantised: Quantised | None = None

    @classmethod
    def of(cls, stored: Stored) -> _Known:
        return cls(stored.file.name, stored.read, stored if isinstance(stored, Quantised) else None)


def fold(module: Any, weights: Mapping[str, Stored], folder: Path) -> tuple[Any, dict[str, Stored]]:
    """Return the module with a parameter for each folded value, and every constant parameter.

    A value of one element becomes a Relax constant instead, since kernels compile those in. A
    quantised weight's float32 file is not written.
    """
    function, folded = module["main"], dict(weights)
    known = {
        each: _Known.of(weights[each.name]) for each in function.params if each.name in weights
    }

    def operand(tensor: Expr) -> _Known:
        return known[tensor] if tensor in known else _Known.of(store(tensor.value.numpy(), folder))

    def rule(writer: Writer, variable: Any, value: Expr) -> Expr:
        tensors = tensors_in(value)
        foldable = all(each in known or isinstance(each, Constant) for each in tensors)
        if not (foldable and isinstance(value, relax.Call) and is_tensor(variable)):
            return value
        if writer.is_ranged and symbols_in(value):
            return value
        operands, shape = [*map(operand, tensors)], shape_of(variable)
        described = [
            (e.name, shape_of(t), dtype_of(t)) for e, t in zip(operands, tensors, strict=True)
        ]
        name = digest_of((definition_of(module, value), described))
        result = Stored(folder / name, shape, dtype_of(variable))
        if quantised := _as_quantised(variable, value, operands):
            result, found = quantised, _Known.of(quantised)
        elif in_numpy := _in_numpy(variable, value):
            found = _Known(name, lambda: in_numpy(*(each.compute() for each in operands)))
        else:
            if not result.file.exists():
                arrays = [each.compute() for each in operands]
                if (array := _in_tvm(module, variable, value, arrays)) is None:
                    return value
                store(array, folder, name)
            found = _Known(name, result.read)
        if math.prod(shape) <= 1:
            return relax.const(np.array(found.compute()).reshape(shape), result.dtype)
        writer.params.append(param := relax.Var(f"constant#{len(known)}", variable.ty))
        known[param], folded[param.name] = found, result
        return param

    module = rewrite(module, rule)
    bound = module["main"].body.blocks[0].bindings
    read = {tensor for each in bound for tensor in tensors_in(each.value) if tensor in known}
    for param in read:
        if not (known[param].quantised or folded[param.name].file.exists()):
            store(known[param].compute(), folder, known[param].name)
    return module, {param.name: folded[param.name] for param in read}


def _as_quantised(variable: Any, call: Expr, operands: list[_Known]) -> Quantised | None:
    """Return the call's result as a quantised weight, if it can keep its operands' levels."""
    weights, op = [each.quantised for each in operands if each.quantised], op_of(call)
    if not (operands and (first := operands[0].quantised)):
        return None
    if op == "permute_dims" and (moves := moves_of(call, shape_of(variable))):
        return first.transposed(moves[0][1])
    if op == "concat" and call.attrs.axis is not None and len(weights) == len(operands):
        return joined(weights, int(call.attrs.axis))
    if op in ("multiply", "divide") and shape_of(variable) == first.shape:
        return first.scaled(_ARITHMETIC[op], operands[1].compute())
    return None


def _in_numpy(variable: Any, call: Expr) -> Callable[..., Array] | None:
    """Return a numpy function of the call's tensors that computes it, if there is a simple one."""
    op, dtype = op_of(call), dtype_of(variable)
    if (moves := moves_of(call, shape_of(variable))) is not None:
        return lambda array, *_: _moved(array, moves)
    if op == "concat" and call.attrs.axis is not None:
        return lambda *arrays: np.concatenate(arrays, int(call.attrs.axis))
    if op == "astype" and {dtype, dtype_of(call.args[0])} <= {*FLOATS}:
        return np.errstate(all="ignore")(lambda array: array.astype(numpy_dtype(dtype)))
    if op in _ARITHMETIC and dtype == "float32":
        return np.errstate(all="ignore")(lambda *arrays: np.asarray(_ARITHMETIC[op](*arrays)))
    return None


def _moved(array: Array, moves: tuple[Move, ...]) -> Array:
    for name, *details in moves:
        if name == "slice":
            axis, start, count, step = details
            array = array.take(range(start, start + count * step, step), axis)
        else:
            move = {"reshape": np.reshape, "broadcast": np.broadcast_to, "permute": np.transpose}
            array = move[name](array, *details)  # type: ignore[operator]
    return array


def _in_tvm(module: Any, variable: Any, call: Expr, arrays: list[Array]) -> Array | None:
    """Compute one call by FoldConstant, or return None if that declines it."""
    writer, given = Writer([]), iter(arrays)
    call = substitute(call, lambda tensor: relax.const(next(given), dtype_of(tensor)))
    alone = with_main(module, writer.finish([writer.emit(widen_sums(writer, variable, call))]))
    (result,) = outputs_of(rewrite(relax.transform.FoldConstant()(alone))["main"])
    return result.value.numpy() if isinstance(result, Constant) else None
