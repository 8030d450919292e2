"""A model's pooling kernel, with its pattern and its family."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np

from fusetune.arrays import Argument, Array, Bounds, widen
from fusetune.devices.target import CpuTarget
from fusetune.sizes import symbols_of
from fusetune.spaces.family import Family, Program, no_knobs
from fusetune.spaces.space import Config
from fusetune.workloads.graph.bounds import formula_bounds, product_error
from fusetune.workloads.graph.formula import Formula, Operand
from fusetune.workloads.graph.kernels import Place, Step, flat_arguments
from fusetune.workloads.graph.layout import Inexpressible, Layout, Shape
from fusetune.workloads.graph.nodes import Graph, Node
from fusetune.workloads.graph.patterns import behind_views, channel_epilogue, sole_anchor
from fusetune.workloads.workload import Kernel


@dataclass(frozen=True)
class Pool(Kernel):
    """y = epilogue(pool(x)), with both dense and channels last. It has nothing to tune."""

    op: ClassVar[str] = "pool"
    function: ClassVar[str] = "pool"
    always_tuned: ClassVar[bool] = False

    x: Shape
    y: Shape
    dtype: str
    averages: bool  # or else takes the maximum
    counts_padding: bool  # in an average
    window: Shape
    stride: Shape
    padding: Shape  # before each axis, then after each
    epilogue: Formula
    out_dtype: str = field(default="", metadata={"added_later": True})  # if it isn't x's

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        x = Operand(self.dtype, Layout.dense(self.x))
        y = Operand(self.out_dtype or self.dtype, Layout.dense(self.y))
        return flat_arguments(x, *self.epilogue.operands, y)

    def takes_its_ranges(self, on_gpu: bool) -> bool:
        return not symbols_of(self.x[-1])

    def bounds(self, inputs: Sequence[Array]) -> Bounds:
        x, error = widen(inputs[0], "float64").reshape(self.x), np.zeros(())
        with np.errstate(all="ignore"):
            if self.averages:
                counted = np.ones((*self.x[:-1], 1))
                counts = self._joined(np.add, counted, self.counts_padding, 0)
                values, sizes = (self._joined(np.add, each, 0, 0) / counts for each in (x, abs(x)))
                error = product_error(sizes, math.prod(self.window))
            else:
                values = self._joined(np.maximum, x, -np.inf, -np.inf)
        y = Operand(self.out_dtype or self.dtype, Layout.dense(self.y))
        return formula_bounds(self.epilogue, inputs[1:], y, values, error)

    def _joined(self, join: np.ufunc, x: Array, padding: float, beyond: float) -> Array:
        """Join each window, as (pixel, channel). The last ones may reach `beyond` the padding."""
        rank = len(self.window)
        around = (self.padding[axis::rank] for axis in range(rank))
        x = np.pad(x, [(0, 0), *around, (0, 0)], constant_values=padding)
        for axis, (window, step) in enumerate(zip(self.window, self.stride, strict=True)):
            x, others = np.moveaxis(x, 1 + axis, 0), [(0, 0)] * (rank + 1)
            x = np.pad(x, [(0, window + step), *others], constant_values=beyond)
            taps = (x[tap::step][: self.y[1 + axis]] for tap in range(window))
            x = np.moveaxis(reduce(join, taps), 0, 1 + axis)
        return x.reshape(-1, x.shape[-1])


def match_pool(graph: Graph, group: Sequence[Node], on_gpu: bool) -> Step | None:
    """Match one pooling operator, with elementwise operators after it."""
    if not (node := sole_anchor(group)) or not ("_pool" in node.op and node.numbers):
        return None
    rank = len(node.shape) - 2
    source, x = behind_views(graph, group, node.inputs[0])
    y, epilogue, reads = channel_epilogue(graph, group, node)
    if not (x.is_dense and y.is_dense):
        raise Inexpressible
    counts_padding, *numbers = map(int, node.numbers)
    window, stride, padding = map(
        tuple, (numbers[:rank], numbers[rank : 2 * rank], numbers[2 * rank :])
    )
    kinds = node.op.startswith("avg"), bool(counts_padding)
    out_dtype = "" if group[-1].dtype == node.dtype else group[-1].dtype
    windows = window, stride, padding
    pool = Pool(x.shape, node.shape, node.dtype, *kinds, *windows, epilogue, out_dtype)
    return Step(pool, (Place(source.name, x.offset), *reads), tuple(each.name for each in group))


def _lower(pool: Pool, target: CpuTarget, config: Config) -> Program:
    from fusetune.operators.pooling.cpu import pool_module

    return Program(pool_module(pool, target), "tirx")


POOL = Family("pool", 1, Pool.op, ("cpu",), no_knobs, _lower, in_models=True)
