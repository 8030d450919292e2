"""Turn the TIR that TVM's importer writes for ONNX's Pad back into a Relax operator.

The importer's form can't change, since a model's name hashes it.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.relax import op as R

from fusetune.passes.rewriting import Expr, Writer, is_ranged, op_of, rewrite, shape_of, tensors_in

# By the name of the TIR function: Relax's mode, and numpy's.
_MODES = {
    "mirror_pad": ("reflect", "reflect"),
    "replicate_pad": ("replicate", "edge"),
    "circular_pad": ("circular", "wrap"),
}


def raise_pads(module: Any) -> Any:
    return rewrite(module, partial(_as_operator, module))


def _as_operator(module: Any, writer: Writer, variable: Any, call: Expr) -> Expr:
    name = call.args[0].name_hint.rstrip("0123456789") if op_of(call) == "call_tir" else ""
    if name not in ("pad", *_MODES) or len(tensors_in(call)) != 1 or is_ranged(variable):
        return call
    (x,), stores, loads = tensors_in(call), list[Any](), list[Any]()
    kinds = [(tirx.BufferStore, stores.append), (tvm.ir.TensorLoad, loads.append)]
    tvm_ffi.structural_walk(module[call.args[0]].body, kinds)
    if len(stores) != 1 or len(loads) != 1:
        return call
    widths = []
    for old, new, written, read in zip(
        shape_of(x), shape_of(variable), stores[0].indices, loads[0].indices, strict=True
    ):
        if name == "pad":
            before = -_value(read, written, 0)
        else:
            sources = [_value(read, written, at) for at in range(new)]
            padded = partial(np.pad, np.arange(old), mode=_MODES[name][1])
            fitting = range(new - old + 1)
            before = next((n for n in fitting if [*padded((n, new - old - n))] == sources), -1)
        widths += [before, new - old - before]
    if min(widths, default=-1) < 0:
        return call
    if not any(widths):
        return x
    if name != "pad":
        return R.nn.pad(x, widths, _MODES[name][0])
    fill = stores[0].value.args[-1]  # of the if_then_else
    is_exact = isinstance(fill, tirx.FloatImm)
    return R.nn.pad(x, widths, "constant", fill.value) if is_exact else call


def _value(index: Any, variable: Any, at: int) -> int:
    """Return the index that a load reads where the store's index is `at`."""
    number = tirx.const(at, variable.ty.dtype)
    given = tvm_ffi.structural_map(index, (tirx.Var, lambda _: number), order="post")
    return int(tvm.sym.Analyzer().simplify(given))
