"""Make a TIR workload of the operators that no pattern takes, from TVM's definitions of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from fusetune.devices.target import Target
from fusetune.operators.tir.describing import describe
from fusetune.operators.tir.varying import is_named_size, sizes_last, with_own_variables
from fusetune.operators.tir.workload import Tir
from fusetune.passes.corrections import correct
from fusetune.passes.rewriting import Constant, Expr, Writer, bindings, substitute, with_main
from fusetune.passes.scans import legalise
from fusetune.sizes import is_varying, symbol_named, variable_of
from fusetune.spaces.codegen.extremes import start_at_infinity
from fusetune.workloads.graph.kernels import Fallback, digest_of


@lru_cache(4)
def _load(file: str) -> Any:
    return tvm.ir.load_json(Path(file).read_text())


def as_workload(kernel: Fallback, target: Target) -> Tir:
    """Return the kernel as a workload of the same name."""
    workload = describe(start_at_infinity(_fused(kernel)), kernel.slug, kernel.arguments, target)
    return replace(workload, digest=digest_of(kernel)[:8], keeps_nan=True)


def _fused(kernel: Fallback) -> Any:
    """Fuse the kernel's member nodes into one TIR function, by LegalizeOps and FuseTIR."""
    module = _load(kernel.module_file)
    values = dict(bindings(module["main"]))
    by_name = {each.name: each for each in (*module["main"].params, *values)}
    own = with_own_variables if kernel.named else lambda node: node
    new = {
        by_name[n]: relax.Var(f"array{at}", own(by_name[n].ty))
        for at, n in enumerate(kernel.sources)
    }
    inner = Writer(list(new.values()))
    inner.is_ranged = bool(kernel.named)  # though it may have no inputs

    def computed(variable: Any) -> Expr:
        if isinstance(variable, Constant):
            return variable
        if variable not in new:
            value = own(substitute(values[variable], computed))
            new[variable] = inner.emit(correct(inner, variable, value))
        return new[variable]

    last = computed(by_name[kernel.members[-1]])
    # A shape defines every named size, though no array may have it as an axis.
    if sizes := [variable_of(symbol_named(name)) for name, _ in kernel.named]:
        inner.params.append(relax.Var("sizes", relax.ShapeType(sizes)))
    body = inner.finish([last]).without_attr("global_symbol")
    builder = relax.BlockBuilder(with_main(module, body))
    group = builder.add_func(body.with_attr("Primitive", True), "group")
    params = [relax.Var(each.name, each.ty) for each in inner.params]
    with builder.function("caller", params):
        with builder.dataflow():
            result = builder.emit_output(relax.Call(group, params))
        builder.emit_func_output(result)
    whole = builder.get()
    del whole["main"]
    function = relax.transform.FuseTIR()(legalise(whole, bool(sizes)))["group"]
    return _at_point(sizes_last(function), dict(kernel.named)) if sizes else function


def _at_point(function: Any, named: Mapping[str, int]) -> Any:
    """Fill in those of the function's named sizes that have values."""
    values = {each: named[each.name] for each in filter(is_named_size, function.params)}
    fixed = {e: tirx.const(value, "int64") for e, value in values.items() if not is_varying(value)}
    return function.specialize(fixed) if fixed else function
