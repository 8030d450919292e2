"""Compute a formula with numpy, in float64, to check a row kernel that is tuned alone."""

from __future__ import annotations

from functools import partial

import numpy as np

from fusetune.arrays import narrow, widen
from fusetune.errors import InputError
from fusetune.workloads.graph.bounds import addresses, evaluate
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.workload import Case


def draw_case(formula: Formula, output: Operand, seed: int) -> Case:
    """Return inputs on which the formula gives no NaN: of any sign, or else positive."""
    rng = np.random.default_rng(seed)
    for draw in (rng.standard_normal, partial(rng.uniform, 0.5, 1.5)):
        inputs = [
            narrow(values if "float" in each.dtype else values > 0, each.dtype)
            for each in formula.operands
            for values in [np.asarray(draw(each.layout.span))]
        ]
        expected = np.zeros(output.layout.span)
        expected[addresses(output.layout)] = evaluate(formula, inputs, output.layout.shape)
        with np.errstate(over="ignore"):
            stored = widen(narrow(expected, output.dtype), "float64")
        if not np.isnan(expected).any() and (np.isinf(stored) == np.isinf(expected)).all():
            return inputs, [expected]
    raise InputError("The kernel gives NaN or overflows on random inputs.")
