"""Add the constants of a quantised matmul or convolution to a graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusetune.arrays import Array, ceil_div
from fusetune.passes.narrowing import scales
from fusetune.passes.narrowing.writer import Constants, GraphWriter, Recipe
from fusetune.workloads.graph.nodes import Kind, Node

GROUP_SIZE = 32


class Quantised(NamedTuple):
    """Integer weights, their steps, and an offset that undoes the mean of their rounding error."""

    values: Node
    steps: Node
    offset: Node


class Weights:
    """A matmul's or a convolution's float32 weights, and the anchor that calibrates its input."""

    def __init__(self, writer: GraphWriter, node: Node, weights: Node, anchor: str) -> None:
        self._writer, self._weights, self.anchor = writer, weights, anchor
        self._is_conv = node.kind is not Kind.MATMUL
        self._groups = int(node.numbers[0]) if self._is_conv else 1
        self._outputs = node.shape[-1]
        self._inputs = weights.shape[-1] if self._is_conv else weights.shape[-2]  # of a group
        self.key = (weights, anchor)

    def _read(self, constants: Constants, node: Node) -> Array:
        """Read weights as (tap, input channel of a group, output channel)."""
        values = constants.read(node)
        if self._is_conv:
            return values.reshape(self._outputs, -1, self._inputs).transpose(1, 2, 0)
        return values.reshape(1, self._inputs, self._outputs)

    def _by_output(self, vector: Array) -> Array:
        """Spread a value for each input channel over (input channel of a group, output channel)."""
        if self._groups == 1:
            return vector[:, None]
        return vector.reshape(self._groups, -1).T.repeat(self._outputs // self._groups, axis=1)

    def input_sizes(self, constants: Constants) -> Array:
        groups = np.split(self._read(constants, self._weights), self._groups, axis=2)
        return np.concatenate([*map(scales.input_sizes, groups)])

    def smoothing(self) -> Node:
        """Add the vector that multiplies a matmul's rows before each is given its own scale."""

        def recipe(constants: Constants) -> Array:
            seen = constants.statistics(self.anchor)
            return 1 / scales.balance(seen.rms, self.input_sizes(constants))

        return self._writer.constant(("smoothing", self.key), (self._inputs,), recipe)

    def by_channel(self, multiplier: Node) -> Quantised:
        """Add int8 weights with a step for each output, for inputs times `multiplier`."""
        key, constant = (self.key, multiplier), self._writer.constant

        def divided(constants: Constants) -> Array:
            return self._read(constants, self._weights) / self._by_output(
                constants.read(multiplier)
            )

        def rounded(constants: Constants) -> Array:
            levels = np.rint(divided(constants) / constants.read(steps))
            return levels.transpose(2, 0, 1) if self._is_conv else levels

        def restored(constants: Constants) -> Array:
            factors = constants.read(steps) * self._by_output(constants.read(multiplier))
            return self._read(constants, values) * factors

        steps = constant(
            ("steps", key), (self._outputs,), lambda c: scales.output_steps(divided(c))
        )
        values = constant(("values", key), self._weights.shape, rounded, "int8")
        return Quantised(values, steps, self._offset(key, restored))

    def in_groups(self, bits: int) -> Quantised:
        """Add a matmul's weights with a step for each group of rows and each column."""
        key, constant, most = (self.key, bits), self._writer.constant, 2 ** (bits - 1)

        def fitted(constants: Constants) -> Array:
            squares = np.square(constants.statistics(self.anchor).rms)
            importance = squares / (squares.mean() or 1) + 1
            (weights,) = self._read(constants, self._weights)
            return scales.group_steps(weights, importance, bits, GROUP_SIZE)

        def each_step(constants: Constants) -> Array:
            return constants.read(steps).repeat(GROUP_SIZE, axis=0)[: self._inputs]

        def rounded(constants: Constants) -> Array:
            levels = np.rint(self._read(constants, self._weights) / each_step(constants))
            return levels.clip(-most, most - 1)

        shape = (ceil_div(self._inputs, GROUP_SIZE), self._outputs)
        steps = constant(("steps", key), shape, fitted)
        values = constant(("values", key), self._weights.shape, rounded, "int8")
        offset = self._offset(key, lambda c: self._read(c, values) * each_step(c))
        return Quantised(values, steps, offset)

    def _offset(self, key: object, restored: Recipe) -> Node:
        def recipe(constants: Constants) -> Array:
            lost = (self._read(constants, self._weights) - restored(constants)).sum(axis=0)
            return (lost * self._by_output(constants.statistics(self.anchor).mean)).sum(axis=0)

        return self._writer.constant(("offset", key), (self._outputs,), recipe)
