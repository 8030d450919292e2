"""TIR for running sums and for top-k. TVM's own call libraries that an export doesn't have.

Each works along the middle axis of (outer, length, inner), and the other two are parallel.
"""

from typing import Any

from tvm import relax, tirx
from tvm.relax import op as R
from tvm.script import tirx as T

from fusetune.passes.reshaping import reshape
from fusetune.passes.rewriting import Expr, dtype_of

_OPAQUE = 8  # the `op_pattern` of a function that FuseOps leaves alone


def legalise(module: Any, is_ranged: bool = False) -> Any:
    """Run LegalizeOps, with definitions of the operators that it lacks."""
    own = {"relax.cumsum": _running, "relax.cumprod": _running, "relax.topk": _top_k}
    if is_ranged:
        own["relax.reshape"] = reshape
    return relax.transform.LegalizeOps(own)(module)


def _call(builder: Any, function: Any, call: Expr, results: Any) -> Expr:
    function = function.with_attr("op_pattern", _OPAQUE)
    return R.call_tir(builder.add_func(function, "scan"), relax.Tuple(call.args), results)


def _own_shape(tensor: Expr) -> list[Expr]:
    """Return a tensor's shape, with a new variable for each axis that varies."""
    sizes = tensor.ty.shape.values
    return [int(e) if isinstance(e, tirx.IntImm) else tirx.Var("length", "int64") for e in sizes]


def _running(builder: Any, call: Expr) -> Expr:
    shape, dtype, exclusive = _own_shape(call), dtype_of(call), bool(call.attrs.exclusive)
    outer, length, inner = shape
    is_sum = call.op.name == "relax.cumsum"
    start, lag = tirx.const(0 if is_sum else 1, dtype), int(exclusive)
    has_steps = length > 0

    def joined(total: Expr, item: Expr) -> Expr:
        return total + item if is_sum else total * item

    @T.prim_func(s_tir=True, private=True)  # type: ignore[untyped-decorator]
    def scan(given: T.handle, result: T.handle) -> None:
        x, y = T.match_buffer(given, shape, dtype), T.match_buffer(result, shape, dtype)
        for row, column in T.grid(outer, inner):
            with T.sblock("scan"):
                i, j = T.axis.remap("SS", [row, column])
                if has_steps:
                    y[i, 0, j] = start if exclusive else x[i, 0, j]
                for n in range(length - 1):
                    y[i, n + 1, j] = joined(y[i, n, j], x[i, n + 1 - lag, j])

    return _call(builder, scan, call, call.ty)


def _top_k(builder: Any, call: Expr) -> Expr:
    """Insert each element among the best so far, which stay sorted. Of equals, the first wins."""
    shape, dtype, k = _own_shape(call.args[0]), dtype_of(call.args[0]), int(call.attrs.k)
    outer, length, inner = shape
    k = k if isinstance(length, int) else tirx.const(k, "int64")  # as the loop's variable then is

    def precedes(new: Expr, old: Expr) -> Expr:
        low, high = (old, new) if call.attrs.largest else (new, old)
        if "float" not in dtype:
            return low < high
        nans = [tirx.isnan(each.astype("float32")) for each in (low, high)]  # NaN is the largest
        return tirx.any(low < high, tirx.all(tirx.Not(nans[0]), nans[1]))

    @T.prim_func(s_tir=True, private=True)  # type: ignore[untyped-decorator]
    def top_k(given: T.handle, first: T.handle, second: T.handle) -> None:
        x = T.match_buffer(given, shape, dtype)
        best = T.match_buffer(first, (outer, k, inner), dtype)
        places = T.match_buffer(second, (outer, k, inner), "int64")
        for row, column in T.grid(outer, inner):
            with T.sblock("top_k"):
                i, j = T.axis.remap("SS", [row, column])
                for n in range(length):
                    if n < k or precedes(x[i, n, j], best[i, k - 1, j]):
                        best[i, T.min(n, k - 1), j] = x[i, n, j]
                        places[i, T.min(n, k - 1), j] = T.int64(n)
                        for step in range(k - 1):
                            at: T.let = k - 1 - step
                            if at <= n and precedes(best[i, at, j], best[i, at - 1, j]):
                                best[i, at, j] = best[i, at - 1, j]
                                places[i, at, j] = places[i, at - 1, j]
                                best[i, at - 1, j] = x[i, n, j]
                                places[i, at - 1, j] = T.int64(n)

    return _call(builder, top_k, call, [*call.ty.fields])
