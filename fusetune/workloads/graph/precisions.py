"""The precisions that a model's kernels may compute in, and the groups that each get a knob."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fusetune.workloads.graph.nodes import Graph, Kind, Node

PRECISION = "precision."
FLOAT32, HALVES, INT8 = "float32", ("float16", "bfloat16"), "int8"
# For weights that are quantised in groups: their bits, and what the activations are rounded to.
GROUPED = {"int8_weights": (8, ""), "int4_weights": (4, ""), "int4": (4, INT8)}
# For each kind of target, from the most exact to the least.
PRECISIONS = {
    "cpu": (FLOAT32, "bfloat16", "int8_weights", INT8, "int4_weights", "int4"),
    "cuda": (FLOAT32, *HALVES, INT8),
}
USUAL_PRECISIONS = (FLOAT32, *HALVES, INT8)  # those searched if a spec gives only `max_error`
SUMS = "#sums"  # ends the name of a narrow product, whose own name goes to its dequantised value


@dataclass(frozen=True)
class Groups:
    """The knob that sets the precision of each matmul and convolution.

    These *anchors* are named as they are with nothing combined. A combined matmul follows an anchor
    with the same input, which `by_input` gives.
    """

    knobs: Mapping[str, str] = field(default_factory=dict)
    by_input: Mapping[str, str] = field(default_factory=dict)
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of each knob

    def __hash__(self) -> int:
        return hash(tuple(self.knobs))

    def anchor_of(self, node: Node) -> str | None:
        """Return the anchor that a node of any variant of the graph follows, if there is one."""
        if not is_product(node):  # a slice of a combined matmul has its member's name
            return None
        if (name := node.name.removesuffix(SUMS)) in self.knobs:
            return name
        return self.by_input.get(node.inputs[0]) if node.kind is Kind.MATMUL else None


def is_product(node: Node) -> bool:
    """Return whether a node is a matmul or a convolution that our own kernels compute."""
    return node.kind is Kind.MATMUL or bool(node.op.startswith("conv") and node.numbers)


def precision_of(graph: Graph, node: Node) -> str:
    """Return the precision of a narrow matmul or convolution, or "" for any other node."""
    if node.kind is Kind.MATMUL and node.numbers:
        return f"int{node.numbers[0]:.0f}" + ("" if node.compute else "_weights")
    if not is_product(node):
        return ""
    return node.compute or graph.nodes[node.inputs[1]].dtype.replace(FLOAT32, "")


def usual_precision(word: object) -> str:
    """Return a precision's name as the knobs spell it, for one such as BF16 or fp32."""
    name = str(word).strip().lower().replace("-", "_")
    return re.sub(r"^(b?)fp?(?=\d)", r"\1float", name)


def precisions_of(config: Mapping[str, Any]) -> dict[str, str]:
    return {knob: value for knob, value in config.items() if knob.startswith(PRECISION)}


def is_narrowed(config: Mapping[str, Any]) -> bool:
    return any(value != FLOAT32 for value in precisions_of(config).values())


def in_float32(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **dict.fromkeys(precisions_of(config), FLOAT32)}
