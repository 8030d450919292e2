"""Write a config's fusion groups as Relax, in the form that FuseOps gives. Runs in a worker."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm import relax

from fusetune.passes.extents import load_module
from fusetune.passes.rewriting import Expr, Writer, bindings, substitute, tensors_in
from fusetune.workloads.graph.fusion import FusedGraph


def fused_module(program: FusedGraph, files: Sequence[str]) -> Any:
    """Return a module with a primitive function for each kernel, which `main` calls in order.

    Constants are parameters of `main`. A view that costs no kernel stays in `main`. `files` has the
    name of each call's source, which its function gets as an attribute.
    """
    module = load_module(Path(program.graph.module_file).read_text())
    main = module["main"]
    del module["main"]
    builder, values = relax.BlockBuilder(module), dict(bindings(main))
    by_name = {variable.name: variable for variable in values}
    outer = Writer([*main.params])
    new: dict[Any, Expr] = {param: param for param in main.params}

    def in_main(variable: Any) -> Expr:
        if variable not in new:
            new[variable] = outer.emit(substitute(values[variable], in_main), variable.name)
        return new[variable]

    for step, file in zip(program.steps, files, strict=True):
        members = [by_name[name] for name in step.members]
        tuples = [values[each].tuple_value for each in members if _is_item(values[each])]
        members = [*dict.fromkeys((*tuples, *members))]
        read = (
            x for each in members if not _is_item(values[each]) for x in tensors_in(values[each])
        )
        sources = [each for each in dict.fromkeys(read) if each not in members]
        inside = {each: relax.Var(f"x{n}", each.ty) for n, each in enumerate(sources)}
        inner = Writer([*inside.values()])
        for member in members:
            inside[member] = inner.emit(substitute(values[member], inside.__getitem__))
        body = inner.finish(inside[members[-1]]).without_attr("global_symbol")
        ops, _, sizes = program.label(step).partition(" ")
        name = re.sub(r"\W+", "_", f"fused_{sizes.replace('×', 'x')}_{ops}")
        function = builder.add_func(body.with_attr({"Primitive": True, "source": file}), name)
        call = relax.Call(function, [*map(in_main, sources)])
        new[members[-1]] = outer.emit(call, step.writes)
    whole = builder.get()
    whole["main"] = outer.finish([in_main(by_name[name]) for name in program.graph.outputs])
    return whole


def _is_item(value: Expr) -> bool:
    return isinstance(value, relax.TupleGetItem)
