"""The keys of `op: attention`, and their parsers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from fusetune.parsing import choose, same_but_for_case, switch
from fusetune.workloads.graph.nodes import FLOATS
from fusetune.workloads.keys import Key, Read, Sizes, one_of, one_or_list, one_or_more_of

AXES = ("batch", "head", "query", "key")  # of the scores
TOP_LEFT, BOTTOM_RIGHT = ALIGNMENTS = ("top_left", "bottom_right")
UNALIGNED = "true"  # causal, for lengths that are equal
COMPUTE_DTYPES = ("bfloat16", "int8")
_SCALES = 1e-6, 1e6


def _causal(value: Any) -> str:
    if (is_on := switch(value)) is not None:
        return UNALIGNED if is_on else ""
    return choose(same_but_for_case(str(value), ALIGNMENTS), (*ALIGNMENTS, "true", "false"))


def _mask(value: Any) -> tuple[str, ...]:
    """Parse the axes that a mask varies along. A 1 may stand in the place of each other axis."""
    if not isinstance(value, list) and (is_on := switch(value)) is not None:
        return AXES[2:] if is_on else ()
    words = map(str, value) if isinstance(value, list) else re.findall(r"[^\s,+]+", str(value))
    names = [word for word in words if word not in ("1", "none")]
    if "causal" in names:
        raise ValueError(f"can't be {value!r}. That is a key of its own: causal: true.")
    if any(name.isdigit() for name in names):
        raise ValueError(
            f"can't be {value!r}. Name the axes that it has, such as [query, key] or [batch, key]."
        )
    axes = tuple(choose(name, AXES) for name in names)
    if axes != tuple(axis for axis in AXES if axis in axes) or (axes and "key" not in axes):
        raise ValueError(
            f"can't be {value!r}. Give some of batch, head and query, in that order, and then key."
        )
    return axes


def _scale(value: Any) -> float:
    least, most = _SCALES
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and least <= float(value) <= most:
            return float(value)
    raise ValueError(f"can't be {value!r}. Give a number from {least:g} to {most:g}.")


_BOOLEAN = {"type": "boolean"}
_Causal = Annotated[str, Read(_causal, anyOf=[_BOOLEAN, {"enum": [*ALIGNMENTS]}])]
_Mask = Annotated[tuple[str, ...], Read(_mask, **one_or_list({"enum": [*AXES, 1]}, [_BOOLEAN]))]
_Scale = Annotated[float, Read(_scale, type="number", minimum=_SCALES[0], maximum=_SCALES[1])]
_ComputeDtype = Annotated[str, one_of("float32", *COMPUTE_DTYPES)]
_Dtypes = Annotated[tuple[str, ...], one_or_more_of(*FLOATS, int8="compute_dtype")]

_each = partial(Key, each=True)
_ranged = partial(_each, may_vary=True)
KEYS: Mapping[str, Key] = {
    "batch": _ranged(Sizes, "The number of sequences. Lists tune every combination.", (1,)),
    "heads": _each(Sizes, "The heads of q.", example=12),
    "kv_heads": _each(Sizes | None, "The heads of k and v. The default is heads.", None),
    "length": _ranged(Sizes, "The number of queries.", example=512),
    "kv_length": _ranged(Sizes | None, "The number of keys. The default is length.", None),
    "head_size": _each(Sizes, "The size of each query, key and value.", example=64),
    "dtype": _each(_Dtypes | None, "float16 on CUDA, else float32. A list tunes each.", None),
    "causal": Key(_Causal, "Hide later keys. For unequal lengths, name the corner to align.", ""),
    "mask": Key(_Mask, "The axes of a mask that is added to the scores, as in [batch, key].", ()),
    "scale": Key(_Scale | None, "The factor of q·k. The default is 1 / sqrt(head_size).", None),
    "compute_dtype": Key(_ComputeDtype | None, "The type that both matmuls round to.", None),
}
