"""The references that a model is checked against. An ONNX model's never uses TVM's importer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax import op as R

from fusetune.arrays import Array
from fusetune.errors import InputError
from fusetune.passes.importing import Imported
from fusetune.passes.indices import clip_indices
from fusetune.passes.normalising import over_last_axis
from fusetune.passes.precision import summing_in
from fusetune.passes.rewriting import (
    Expr,
    Writer,
    bindings,
    dtype_of,
    is_tensor,
    op_of,
    rewrite,
    shape_of,
    substitute,
    with_main,
)
from fusetune.sizes import defining_axes, variable_of
from fusetune.workloads.onnx_baseline import onnx_session

Arrays = dict[str, Array]
Run = Callable[[Arrays], Sequence[Array]]

_ROW_NORMS = ("layer_norm", "rms_norm")
_HALVES = ("float16", "bfloat16")
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Reference:
    """A trusted way to compute a model's outputs."""

    name: str
    run: Run
    caveat: str = ""  # a warning for the user, if this is not the usual reference
    # Gives a run with noise of a relative size before each rounding, or None if there is none.
    nudged: Callable[[float], Run | None] | None = None


def find_reference(imported: Imported, case: Arrays) -> tuple[Reference, Sequence[Array]]:
    """Return the first reference that can run the model, and its outputs for this case."""
    if not imported.onnx:
        run = in_float64(imported)
        return Reference("TVM's plain build", run), run(case)
    try:
        reference = _in_onnxruntime(imported.onnx, imported.is_quantised)
        return reference, reference.run(case)
    except Exception as error:  # it lacks a type or a version, or the model is invalid
        refusal = f"onnxruntime can't run this model ({_cause(error)})"
    try:
        run = _onnx_reference(str(imported.onnx))
        caveat = f"{refusal}. So it is checked against onnx.reference, and has no baseline."
        return Reference("onnx.reference", run, caveat), run(case)
    except Exception as error:
        raise InputError(
            f"{refusal}, and nor can onnx.reference ({_cause(error)}). Nothing can check it, so "
            "it is not tuned. Export it again with standard operators and an earlier opset."
        ) from None


def _in_onnxruntime(path: Path, is_quantised: bool) -> Reference:
    from fusetune.passes.quantised.drift import exact_copy, nudged_copy

    def opened(path: Path) -> Run:
        return partial(onnx_session(str(path), 1, optimised=False).run, None)

    if not is_quantised:
        return Reference("onnxruntime", opened(path))
    exact = exact_copy(path)

    def nudged(size: float) -> Run | None:
        return opened(copy) if (copy := nudged_copy(exact, size)) else None

    return Reference("onnxruntime", opened(exact), nudged=nudged)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[-_LONGEST_CAUSE:].rstrip(".") or type(error).__name__


def _onnx_reference(path: str) -> Run:
    """Return a function that runs the model with onnx.reference.

    Each operator on 16-bit floats computes in float32, since numpy would round every sum.
    """
    import onnx
    from onnx.reference import ReferenceEvaluator

    def widened(run: Callable[..., Any]) -> Callable[..., Any]:
        def wide_run(*inputs: Any, **settings: Any) -> Any:
            halves = [each.dtype for each in inputs if _dtype(each) in _HALVES]
            if not halves:
                return run(*inputs, **settings)
            outputs = run(
                *(x.astype("float32") if _dtype(x) in _HALVES else x for x in inputs), **settings
            )
            return tuple(y.astype(halves[0]) if _dtype(y) == "float32" else y for y in outputs)

        return wide_run

    evaluator = ReferenceEvaluator(onnx.load(path))
    for node in evaluator.rt_nodes_:
        if "Cast" not in node.op_type and "Quantize" not in node.op_type:
            node.run = widened(node.run)
    return lambda case: evaluator.run(None, case)


def _dtype(value: Any) -> str:
    return str(getattr(value, "dtype", ""))


def _norm(writer: Writer, epsilon: float, x: Expr, scale: Expr, shift: Expr = None) -> Expr:
    """Write out layer norm, or RMS norm if there is no shift.

    TVM's own operators lack float64, or fail on one row.
    """
    emit = writer.emit
    x = x if shift is None else emit(R.subtract(x, emit(R.mean(x, -1, True))))
    square = emit(R.mean(emit(R.multiply(x, x)), -1, True))
    root = emit(R.sqrt(emit(R.add(square, relax.const(epsilon, "float64")))))
    scaled = emit(R.multiply(emit(R.divide(x, root)), scale))
    return scaled if shift is None else R.add(scaled, shift)


def in_float64(imported: Imported) -> Run:
    """Build the model as written, with TVM's defaults and in float64.

    Return a function that runs it on a case.
    """
    params = [*imported.module["main"].params]
    axes = defining_axes([*map(shape_of, params)])
    try:
        return _built_in_float64(imported)
    except Exception:  # some of TVM's definitions need fixed sizes, such as attention's
        if not axes:
            raise

    @cache
    def built_at(*sizes: int) -> Run:
        values = dict(zip(map(variable_of, axes), sizes, strict=True))
        function = imported.module["main"].bind_symbolic_vars(values)
        return _built_in_float64(replace(imported, module=with_main(imported.module, function)))

    return lambda case: built_at(*(case[params[n].name].shape[a] for n, a in axes.values()))(case)


def _built_in_float64(imported: Imported) -> Run:
    written = rewrite(imported.module, clip_indices)
    function = written["main"]

    def is_float(value: Expr) -> bool:
        return is_tensor(value) and "float" in dtype_of(value)

    def widen(writer: Writer, variable: Any, value: Expr) -> Expr:
        def cast(operand: Expr, dtype: str) -> Expr:
            changes = is_float(operand) and dtype_of(operand) != dtype
            return writer.emit(R.astype(operand, dtype)) if changes else operand

        if op_of(value) == "call_tir":  # a TIR kernel takes only its original types
            dtypes = iter(map(dtype_of, originals[variable].args[1].fields))
            return substitute(value, lambda operand: cast(operand, next(dtypes)))
        if op_of(value) in _ROW_NORMS and over_last_axis(value.attrs.axes, value.args[0]):
            return _norm(writer, value.attrs.epsilon, *(cast(x, "float64") for x in value.args))
        # TVM has these norms in no wider type.
        widest = (
            "float32"
            if op_of(value) in ("layer_norm", "group_norm", "instance_norm")
            else "float64"
        )
        return summing_in(widest, substitute(value, lambda operand: cast(operand, widest)))

    originals = dict(bindings(function))
    wide = {
        p: relax.Var(p.name, relax.TensorType(shape_of(p), "float64"))
        for p in function.params
        if is_float(p)
    }
    module = relax.transform.DecomposeOpsForInference()(rewrite(written, widen, wide))
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())

    def run(case: Arrays) -> list[Array]:
        given = (
            case[p.name] if p.name in case else imported.weights[p.name].read()
            for p in function.params
        )
        arrays = (each.astype("float64") if "float" in each.dtype.name else each for each in given)
        return [each.numpy() for each in machine["main"](*map(tvm.runtime.tensor, arrays))]

    return run
