"""Find the lookups that pass the end of their table at some sizes, as position ids may.

Our kernels clip an index, so such a model would run and be wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusetune.arrays import Array
from fusetune.passes.needs import require_at_most
from fusetune.passes.ranged.arithmetic import Known
from fusetune.sizes import is_varying, least
from fusetune.workloads.graph.layout import Shape

_KEEP_EVERY_VALUE = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Expand")


class Reach:
    """Follows the values that count up from Range nodes, and the largest that each holds."""

    def __init__(self) -> None:
        self._largest: dict[str, int] = {}
        self._columns: dict[str, list[int | None]] = {}  # of indices that are joined for GatherND

    def follow(
        self,
        node: Any,
        value_of: Callable[[str], Array | Known | None],
        shape_of: Callable[[str], Shape],
    ) -> None:
        """Take the next node. Raise `Unmet` if it is a lookup that may pass the end."""

        def number(name: str) -> int | None:
            value = value_of(name)
            if value is None or "int" not in str(value.dtype):
                return None
            array = value.sizes if isinstance(value, Known) else value
            return np.asarray(array).item() if array.size == 1 else None

        op, settings = node.op_type, {each.name: each.i for each in node.attribute}
        ends = [self._largest.get(name, number(name)) for name in node.input]
        known = [each for each in ends if each is not None]
        if op == "Range" and len(known) == 3 and known[2] == 1:
            self._largest[node.output[0]] = known[1] - 1
        elif not self._largest.keys() & node.input and not self._columns.keys() & node.input:
            return
        elif op in (*_KEEP_EVERY_VALUE, "Transpose", "Tile") and node.input[0] in self._largest:
            self._largest[node.output[0]] = known[0]
        elif op == "Add" and len(known) == 2:
            self._largest[node.output[0]] = sum(known)
        elif op == "Mul" and len(known) == 2 and min(map(least, known)) >= 0:
            self._largest[node.output[0]] = known[0] * known[1]
        elif op == "Concat" and all(shape_of(name)[-1] == 1 for name in node.input):
            if settings["axis"] in (-1, len(shape_of(node.input[0])) - 1):
                self._columns[node.output[0]] = ends
        elif op in ("Gather", "GatherElements", "GatherND"):
            first = settings.get("batch_dims" if op == "GatherND" else "axis", 0)
            columns = self._columns.get(node.input[1], []) if op == "GatherND" else ends[1:]
            for length, end in zip(shape_of(node.input[0])[first:], columns, strict=False):
                if end is not None and (is_varying(end) or is_varying(length)):
                    require_at_most(end + 1, length)
