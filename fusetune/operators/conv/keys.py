"""The keys of `op: conv2d`, and their parsers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from fusetune.parsing import choose, usual_name
from fusetune.workloads.epilogues import steps_of
from fusetune.workloads.graph.nodes import BYTES, FLOATS
from fusetune.workloads.keys import Key, Read, Sizes, one_of, one_or_more_of, whole_number

EPILOGUES = ("bias", "residual", "relu", "relu6", "gelu", "gelu_tanh", "silu", "hardswish")
COLUMN_SCALE = "column_scale"  # a step for the sums of 8-bit inputs
SAME, DEPTHWISE = "same", "depthwise"


def _numbers(least: int, value: Any) -> tuple[int, ...]:
    """Parse a number, a list of numbers, or text such as "3x3" or "(3, 3)"."""
    parts = re.split(r"\s*[x×X,]\s*", value.strip("() ")) if isinstance(value, str) else value
    return tuple(whole_number(n, least) for n in (parts if isinstance(parts, list) else [parts]))


def _pair(value: Any) -> tuple[int, ...]:
    if len(numbers := _numbers(1, value)) not in (1, 2):
        raise ValueError(
            f"can't be {value!r}. Give one number, or [height, width]. To tune several, make "
            "workload a list."
        )
    return (numbers * 2)[:2]


def _padding(value: Any) -> tuple[int, ...] | str:
    if isinstance(value, str) and value.isalpha():
        return SAME if choose(value, (SAME, "valid")) == SAME else (0,) * 4
    if len(numbers := _numbers(0, value)) not in (1, 2, 4):
        raise ValueError(
            f"can't be {value!r}. Give one number, [height, width], [top, left, bottom, right] "
            "or same."
        )
    return (numbers * 4)[:4]


def _groups(value: Any) -> int | str:
    return DEPTHWISE if usual_name(value) == DEPTHWISE else whole_number(value)


def _schema(least: int, most_items: int, *words: str) -> dict[str, Any]:
    number = {"type": "integer", "minimum": least}
    listed = [{"type": "array", "items": number, "maxItems": most_items}] if most_items else []
    return {"anyOf": [number, *listed, *([{"enum": [*words]}] if words else [])]}


_Pair = Annotated[tuple[int, ...], Read(_pair, **_schema(1, 2))]
_Padding = Annotated[tuple[int, ...] | str, Read(_padding, **_schema(0, 4, SAME, "valid"))]
_Groups = Annotated[int | str, Read(_groups, **_schema(1, 0, DEPTHWISE))]
_Dtypes = Annotated[tuple[str, ...], one_or_more_of(*FLOATS, *BYTES)]
_OutDtype = Annotated[str, one_of(*FLOATS, *BYTES)]
_Layout = Annotated[str, one_of("nhwc", "nchw")]
_Epilogue = Annotated[tuple[str, ...], steps_of(*EPILOGUES, COLUMN_SCALE)]

_each = partial(Key, each=True)
_varying = partial(_each, may_vary=True)
KEYS: Mapping[str, Key] = {
    "batch": _varying(Sizes, "The number of images. Lists tune every combination.", (1,)),
    "height": _varying(Sizes, "The height of x.", example=56),
    "width": _varying(Sizes | None, "The width of x. The default is its height.", None),
    "in_channels": _each(Sizes, "The channels of x.", example=64),
    "out_channels": _each(Sizes, "The channels of y.", example=64),
    "kernel": Key(_Pair, "The window: one number, or [height, width].", example=3),
    "stride": Key(_Pair, "The step between windows.", (1, 1)),
    "padding": Key(_Padding, "Zeros around x: as ONNX's pads, or same.", (0, 0, 0, 0)),
    "dilation": Key(_Pair, "The step within a window.", (1, 1)),
    "groups": Key(_Groups, "The groups of channels. depthwise is one for each of x's.", 1),
    "dtype": _each(_Dtypes | None, "float16 on CUDA, else float32. A list tunes each.", None),
    "layout": Key(_Layout, "The order of the axes of x, w and y.", "nhwc"),
    "epilogue": Key(_Epilogue, "Steps that are applied to y, in order.", ()),
    "out_dtype": Key(_OutDtype | None, "The type of y. float32 for 8-bit x, else x's.", None),
}
