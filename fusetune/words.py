"""Names of types, operators and the like, as people type them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection

from fusetune.errors import suggest
from fusetune.workload import EPILOGUES

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_OTHER_NAMES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("i8", "s8"), "int8"),
    **dict.fromkeys(("i32", "s32"), "int32"),
    "bf16": "bfloat16",
    "matmul": "gemm",
    "model": "graph",
    "swish": "silu",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
}


def _folded(value: object) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def usual_key(key: str) -> str:
    """M is m, and Time-Budget is time_budget."""
    return re.sub(r"[-\s]+", "_", _folded(key))


def usual_name(value: object) -> str:
    word = _folded(value)
    return _OTHER_NAMES.get(word, word)


def choose(value: object, known: Collection[str]) -> str:
    if (word := usual_name(value)) not in known:
        raise ValueError(f"can't be {value!r}. {suggest(word, known)}")
    return word


def parse_epilogue(value: object) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else re.findall(r"[^\s,+]+", str(value))
    steps = tuple(choose(step, EPILOGUES) for step in listed if str(step).lower() != "none")
    if len(set(steps)) < len(steps):
        raise ValueError("names a step twice. Give each once.")
    return steps


def switch(value: object) -> bool | None:
    """None if it is neither."""
    word = _folded(value)
    return True if word in _YES else False if word in _NO else None


def same_but_for_case(word: str, known: Collection[str]) -> str:
    """The one known name that differs only in capitals and hyphens, or else the word."""
    alike = {name for name in known if usual_key(name) == usual_key(word)}
    return alike.pop() if len(alike) == 1 else word
