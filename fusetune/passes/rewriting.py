"""Read and rewrite a Relax function as one flat list of named calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from fusetune.errors import InputError
from fusetune.passes.extents import as_expression, size_of
from fusetune.sizes import Symbol, Undecided, symbols_of
from fusetune.workloads.graph.layout import Shape

Expr = Any
Constant = tvm.ir.expr.GenericConst

_USUAL_TYPES: dict[int, tuple[Any, Any]] = {}  # by hash, each type with its usual spelling


def op_of(value: Expr) -> str:
    """Return a call's short operator name, such as matmul, or "" for any other value."""
    is_op = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name.rpartition(".")[2] if is_op else ""


def shape_of(value: Expr) -> Shape:
    return tuple(map(size_of, value.ty.shape.values))


def is_ranged(value: Expr) -> bool:
    """Return whether a value is a tensor with a size that isn't a number."""
    sizes = getattr(getattr(value.ty, "shape", None), "values", ())
    return not all(isinstance(each, tvm.tirx.IntImm) for each in sizes)


def usual_type(value: Expr) -> Any:
    """Return a value's type with each size in one spelling, so that TVM sees which are equal."""
    given = value.ty
    seen, usual = _USUAL_TYPES.get(key := tvm_ffi.structural_hash(given), (None, given))
    if seen is None or not tvm_ffi.structural_equal(seen, given):
        usual = given
        with contextlib.suppress(Undecided):
            if is_ranged(value):
                usual = relax.TensorType([*map(as_expression, shape_of(value))], dtype_of(value))
        _USUAL_TYPES[key] = given, usual
    return usual


def symbols_in(value: Expr) -> tuple[Symbol, ...]:
    """Return the named sizes in a call's settings, such as a slice's bounds or a new shape."""

    def sizes(part: Expr) -> Iterator[int]:
        if isinstance(part, relax.ShapeExpr):
            yield from map(size_of, part.values)
        elif tvm.ir.is_prim_expr(part):
            yield from [size_of(part)] if "int" in str(part.ty.dtype) else []
        elif isinstance(part, relax.Call | relax.Tuple):
            for each in part.args if isinstance(part, relax.Call) else part.fields:
                yield from sizes(each)

    return symbols_of([*sizes(value)])


def _is_leaf(value: Expr) -> bool:
    """Return whether a value is a constant or a variable. TVM's sizes are variables too."""
    return isinstance(value, relax.Var | Constant) and not isinstance(value.ty, tvm.ir.PrimType)


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def is_tensor(value: Expr) -> bool:
    return isinstance(value.ty, relax.TensorType)


def scalar_of(value: Expr) -> float | None:
    """Return the number that a constant of one element holds, or None for any other value."""
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm):
        return float(value.value)
    if isinstance(value, Constant) and set(shape_of(value)) <= {1}:
        return float(value.value.numpy().item())
    return None


def bindings(function: Any) -> Iterator[tuple[Any, Expr]]:
    return ((each.var, each.value) for block in function.body.blocks for each in block.bindings)


def tensors_in(value: Expr) -> list[Expr]:
    """Return the variables and constants that a call or a tuple reads, in order."""
    if isinstance(value, relax.Call | relax.Tuple):
        parts = value.args if isinstance(value, relax.Call) else value.fields
        return [tensor for part in parts for tensor in tensors_in(part)]
    if isinstance(value, relax.TupleGetItem):
        return [value.tuple_value]
    return [value] if _is_leaf(value) else []


def outputs_of(function: Any) -> list[Expr]:
    """Return the output tensors of a function that `Writer` made."""
    return tensors_in(function.body.blocks[-1].bindings[-1].value)


def substitute(value: Expr, leaf: Callable[[Expr], Expr]) -> Expr:
    """Rebuild a value with `leaf` applied to each variable and constant.

    A call's type is dropped, to be inferred anew.
    """
    if isinstance(value, relax.Call):
        arguments = [substitute(each, leaf) for each in value.args]
        return relax.Call(value.op, arguments, value.attrs, value.ty_args)
    if isinstance(value, relax.Tuple):
        return relax.Tuple([substitute(each, leaf) for each in value.fields])
    if isinstance(value, relax.TupleGetItem):
        whole = substitute(value.tuple_value, leaf)
        selected = isinstance(whole, relax.Tuple)
        return whole.fields[value.index] if selected else relax.TupleGetItem(whole, value.index)
    return leaf(value) if _is_leaf(value) else value


def with_attributes(call: Expr, **changes: Any) -> Expr:
    kind = type(call.attrs).__tvm_ffi_type_info__
    settings = {field.name: getattr(call.attrs, field.name) for field in kind.fields}
    return relax.Call(call.op, call.args, tvm.ir.make_node(kind.type_key, **settings | changes))


class Writer:
    """Writes a function of one dataflow block, and keeps the names that it is given."""

    def __init__(self, params: Sequence[Any]) -> None:
        self.params = list(params)
        self._builder = relax.BlockBuilder()
        self._values: dict[Any, Expr] = {}
        self.is_ranged = any(map(is_ranged, self.params))

    def emit(self, value: Expr, name: str = "new") -> Expr:
        """Bind a call or a tuple's item to a new variable. Return any other value unbound."""
        value = self._builder.normalize(value)
        if not isinstance(value, relax.Call | relax.TupleGetItem):
            return value
        kind = usual_type(value) if self.is_ranged else value.ty
        self._values[variable := relax.DataflowVar(name, kind)] = value
        return variable

    def gives(self, variable: Expr, op: str) -> bool:
        """Return whether this variable is the result of a call of `op`."""
        return self.source(variable, op) is not None

    def source(self, variable: Expr, *ops: str) -> Expr:
        """Return the call that gives this variable if it is one of `ops`, else None."""
        return value if op_of(value := self.call_of(variable)) in ops else None

    def call_of(self, variable: Expr) -> Expr:
        """Return the value that this variable is bound to, or None if it isn't one of those."""
        return self._values.get(variable) if isinstance(variable, relax.Var) else None

    def finish(self, outputs: list[Expr] | Expr) -> Any:
        """Return the function, without the bindings that it doesn't need. A list gives a tuple."""
        result = relax.Tuple(outputs) if isinstance(outputs, list) else outputs
        result = self._builder.normalize(result)
        needed, kept = set(tensors_in(result)), []
        for variable, value in reversed(self._values.items()):
            if variable in needed:
                needed.update(tensors_in(value))
                kept.append(relax.VarBinding(variable, value))
        output = relax.Var("outputs", result.ty)
        block = relax.DataflowBlock([*reversed(kept), relax.VarBinding(output, result)])
        function = relax.Function(self.params, relax.SeqExpr([block], output), result.ty)
        return self._builder.normalize(function).with_attr("global_symbol", "main")


# A rule takes the writer, a binding's old variable, and its value in terms of the new variables.
# It returns the value to bind in its place.
Rule = Callable[[Writer, Any, Expr], Expr]


def rewrite(
    module: Any, rule: Rule = lambda _, __, value: value, params: Mapping[Any, Any] | None = None
) -> Any:
    """Return `module` with its main function rebuilt by `rule`, and with `params` replaced."""
    function, new = module["main"], dict(params or {})
    writer = Writer([new.get(param, param) for param in function.params])

    def current(value: Expr) -> Expr:
        return substitute(value, lambda leaf: new.get(leaf, leaf))

    for variable, value in bindings(function):
        if isinstance(value, relax.If | relax.Function | relax.SeqExpr):
            raise InputError("The model has control flow (If). Export the branch that you run.")
        new[variable] = writer.emit(rule(writer, variable, current(value)), variable.name)
    return with_main(module, writer.finish(_flattened(writer, current(function.body.body))))


def _flattened(writer: Writer, result: Expr) -> list[Expr]:
    """Flatten a function's result, which may be nested tuples, to a list of tensors."""
    if is_tensor(result):
        return [result]
    if not isinstance(result.ty, relax.TupleType):
        raise InputError(
            f"One of the model's outputs is {result.ty}, and each must be a tensor. "
            "Convert it to one, or leave it out."
        )
    if isinstance(result, relax.Tuple):
        fields = [*result.fields]
    else:
        fields = [writer.emit(relax.TupleGetItem(result, n)) for n in range(len(result.ty.fields))]
    return [tensor for field in fields for tensor in _flattened(writer, field)]


def with_main(module: Any, function: Any) -> Any:
    others = {name: each for name, each in module.functions.items() if name.name_hint != "main"}
    return tvm.IRModule({**others, tvm.ir.GlobalVar("main"): function})


def users_of(function: Any) -> dict[Any, list[Any]]:
    """Map each variable to the variables that are computed directly from it."""
    users: dict[Any, list[Any]] = {param: [] for param in function.params}
    for variable, value in bindings(function):
        users[variable] = []
        for tensor in tensors_in(value):
            users.get(tensor, []).append(variable)
    return users


def alone(call: Expr) -> Any:
    """Return a function that makes just this call, with a parameter for each of its variables."""
    variables = (each for each in tensors_in(call) if isinstance(each, relax.Var))
    params = {each: relax.Var(each.name, each.ty) for each in variables}
    writer = Writer([*params.values()])
    result = writer.emit(substitute(call, lambda leaf: params.get(leaf, leaf)))
    return writer.finish(_flattened(writer, result))
