"""Handle a function whose loops' lengths are known only when it is called. Runs in a worker.

Such a function has an int64 parameter for each named size, after its arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from fusetune.sizes import symbol_named, variable_of


def is_named_size(variable: Any) -> bool:
    return isinstance(variable.ty, tvm.ir.PrimType) and variable.name.startswith("size_")


def with_own_variables(node: Any) -> Any:
    """Put `variable_of` each named size in place of the copies that `load_json` makes."""

    def own(variable: Any) -> Any:
        return variable_of(symbol_named(variable.name)) if is_named_size(variable) else variable

    return tvm_ffi.structural_map(node, (tirx.Var, own), order="post")


def sizes_last(function: Any) -> Any:
    """Move the parameters that are named sizes after the arrays."""
    return _with_parameters(function, sorted(function.params, key=is_named_size))


def with_sizes_free(function: Any) -> Any:
    """Drop the parameters that are named sizes, which leaves them free, as every family does."""
    arrays = [each for each in function.params if not is_named_size(each)]
    return with_own_variables(_with_parameters(function, arrays))


def _with_parameters(function: Any, parameters: list[Any]) -> Any:
    return tirx.PrimFunc(parameters, function.body, function.ret_type, function.attrs)


def by_work(function: Any, steps: Any, enough: int, schedule: Callable[[Any, bool], Any]) -> Any:
    """Return a function that runs one of two schedules, by whether `steps` is `enough`.

    `schedule` takes a copy of the function, and whether that is so.
    """
    analyzer = tvm.sym.Analyzer()
    for variable in filter(is_named_size, function.params):
        symbol = symbol_named(variable.name)
        ends = (tirx.const(each, "int64") for each in (symbol.least, symbol.most + 1))
        analyzer.bind(variable, tvm.ir.Range(*ends))
    bound = analyzer.const_int_bound(steps)
    if bound.min_value >= enough or bound.max_value < enough:
        return schedule(function, bound.min_value >= enough)
    # The two may share no loop's variable and no buffer but the parameters.
    copy = schedule(tvm.ir.load_json(tvm.ir.save_json(function)), True)
    same = dict(zip(copy.params, function.params, strict=True))
    large = tvm_ffi.structural_map(
        copy.body, (tirx.Var, lambda each: same.get(each, each)), order="post"
    )
    either = tirx.IfThenElse(steps < enough, schedule(function, False).body, large)
    root = s_tir.SBlock([], [], [], "either", either)
    return function.with_body(s_tir.SBlockRealize([], True, root))


def without_empty_launches(function: Any) -> Any:
    """Skip each of a GPU's kernels when it has no blocks, since such a launch is an error."""

    def guarded(loop: Any) -> Any:
        axis = "" if loop.thread_binding is None else str(loop.thread_binding.thread_tag)
        if not axis.startswith("blockIdx") or isinstance(loop.extent, tirx.IntImm):
            return loop
        return tirx.IfThenElse(loop.extent > 0, loop, None)

    return tvm_ffi.structural_map(function, (tirx.For, guarded), order="post")
