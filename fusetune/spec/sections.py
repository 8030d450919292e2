"""The keys of a spec. Each section is checked on its own, so every error shows at once."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fusetune.durations import parse_seconds
from fusetune.errors import suggest
from fusetune.remote.addresses import LAST_PORT, Address, parse_address, parse_host, parse_key
from fusetune.spec.document import Document
from fusetune.target import ARCHS, TARGETS
from fusetune.workload import BINARY, EPILOGUES, OUT_DTYPES, UNARY

_LARGEST = 2**31 - 1
_OTHER_NAMES = {
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
}


def _whole(value: Any, least: int = 1, most: int = _LARGEST) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if not isinstance(value, bool) and number.is_integer() and least <= number <= most:
            return int(number)
    raise ValueError(f"can't be {value!r}. Give a whole number from {least} to {most}.")


def _sizes(value: Any) -> tuple[int, ...]:
    listed = value if isinstance(value, list) and value else [value]
    return tuple(dict.fromkeys(map(_whole, listed)))


def choose(value: Any, known: Iterable[str]) -> str:
    word = _OTHER_NAMES.get(str(value).lower(), str(value).lower())
    if word not in known:
        raise ValueError(f"can't be {value!r}. {suggest(word, known)}")
    return word


def _one_of(*known: str) -> BeforeValidator:
    return BeforeValidator(lambda value: choose(value, known))


def _epilogue(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list) else [value]
    steps = tuple(choose(step, EPILOGUES) for step in listed if step is not None)
    if len(set(steps)) < len(steps):
        raise ValueError("names a step twice. Give each once.")
    return steps


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"can't be {value!r}. Give a file's path.")
    return value


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, bool | None):
        return ("all",) * bool(value)
    return tuple(map(str, value if isinstance(value, list) else [value]))


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(map(_whole, value if isinstance(value, list) else [value]))


def _each(read: Callable[[Any], Any], example: str) -> BeforeValidator:
    def read_all(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict | None):
            raise ValueError(f"can't be {value!r}. Give names and values, such as {example}.")
        return {str(name): read(each) for name, each in (value or {}).items()}

    return BeforeValidator(read_all)


def _fraction(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 1:
            return float(value)
    raise ValueError(f"can't be {value!r}. Give a number between 0 and 1, such as 1e-3.")


def parse_arch(value: Any) -> str:
    if str(value) not in ARCHS:
        known = ", ".join(arch for arch in ARCHS if arch[-1].isdigit() or arch == "sm_90a")
        raise ValueError(f"can't be {value!r}. CUDA 13 builds for: {known}.")
    return str(value)


def _triple(value: Any) -> str:
    if not re.fullmatch(r"(aarch64|arm64|x86_64)(-[\w.]+){1,3}", str(value)):
        known = "aarch64-linux-gnu or x86_64-linux-gnu"
        raise ValueError(f"can't be {value!r}. Give a 64-bit triple such as {known}.")
    return str(value)


Count = Annotated[int, BeforeValidator(_whole)]
Text = Annotated[str, BeforeValidator(_text)]
Sizes = Annotated[tuple[int, ...], BeforeValidator(_sizes)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
TARGET_KINDS = ("auto", *TARGETS)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class GemmSection(Section):
    op: Annotated[str, _one_of("gemm", "elementwise", "graph", "custom")]
    m: Sizes
    n: Sizes
    k: Sizes
    batch: Count = 1
    dtype: Annotated[str, _one_of(*OUT_DTYPES)] | None = None
    out_dtype: Annotated[str, _one_of("float32", "float16", "bfloat16", "int32")] | None = None
    b_transposed: bool = False
    b_constant: bool = False
    epilogue: Annotated[tuple[str, ...], BeforeValidator(_epilogue)] = ()


class ElementwiseSection(Section):
    op: Annotated[str, _one_of("elementwise")]
    fn: Annotated[str, _one_of(*BINARY, *UNARY)]
    n: Sizes
    dtype: Annotated[str, _one_of("float32", "float16")] = "float32"


class TemplateSection(Section):
    op: Annotated[str, _one_of("custom")]
    template: Annotated[str, BeforeValidator(str)]


class GraphSection(Section):
    op: Annotated[str, _one_of("graph")]
    onnx: Text | None = None
    relax: Text | None = None
    params: Text | None = None
    unbound: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    sample: Text | None = None
    inputs: Annotated[dict[str, tuple[int, ...]], _each(_shape, "{x: [1, 64]}")] = Field(default={})
    sizes: Annotated[dict[str, int], _each(_whole, "{batch: 1}")] = Field(default={})
    dtype: Annotated[str, _one_of("float32", "float16", "bfloat16")] | None = None
    tolerance: Annotated[float, BeforeValidator(_fraction)] | None = None
    combine_check: Text | None = None
    share_layers: bool = True


class TargetSection(Section):
    kind: Annotated[str, _one_of(*TARGET_KINDS)] | None = None
    threads: Count | None = None
    arch: Annotated[str, BeforeValidator(parse_arch)] | None = None
    triple: Annotated[str, BeforeValidator(_triple)] | None = None
    cc: Text | None = None


class SearchSection(Section):
    trials: Count | None = None
    total_trials: Count | None = None
    time_budget: Seconds | None = None
    patience: Count | None = None
    transfer: bool = True
    seed: Annotated[int, BeforeValidator(lambda value: _whole(value, least=0))] = 0


class RunnerSection(Section):
    kind: Annotated[str, _one_of("local", "rpc")] | None = None
    host: Annotated[str, BeforeValidator(parse_host)] | None = None
    port: Annotated[int, BeforeValidator(lambda value: _whole(value, most=LAST_PORT))] | None = None
    tracker: Annotated[Address, BeforeValidator(parse_address)] | None = None
    key: Annotated[str, BeforeValidator(parse_key)] | None = None
    device: Annotated[str, BeforeValidator(str)] | None = None
    reconnect_timeout: Seconds | None = None
    dask: Annotated[Address, BeforeValidator(parse_address)] | None = None
    cache: Annotated[str, _one_of("warm", "cold")] | None = None
    timeout: Seconds | None = None
    build_timeout: Seconds = 120


S = TypeVar("S", bound=Section)

_REMEDIES = {
    "op": "Add op: gemm, or op: graph for a model.",
    "template": "Add it, such as template: kernels.py:softmax.",
    "fn": "Add it, such as fn: add.",
    "m": "Add it, such as m: 1024.",
    "n": "Add it, such as n: 1024.",
    "k": "Add it, such as k: 1024.",
}


def read_section(document: Document, name: str, model: type[S]) -> S | None:
    """The section, or None once its errors are noted in the document."""
    given = document.data.get(name)
    if isinstance(given, str) and "kind" in model.model_fields:
        given = {"kind": given}
    if not isinstance(given, dict | None):
        keys = ", ".join(model.model_fields)
        document.report([name], f"{name} can't be {given!r}. Give it keys: {keys}.")
        return None
    try:
        return model.model_validate(given or {})
    except ValidationError as failure:
        for error in failure.errors():
            key = str(error["loc"][0])
            if error["type"] in ("extra_forbidden", "invalid_key"):
                message = f"{name} has no key '{key}'. {suggest(key, model.model_fields)}"
            elif error["type"] == "missing":
                message = f"{name}.{key} is missing. {_REMEDIES[key]}"
            elif error["type"] == "value_error":
                message = f"{name}.{key} {error['ctx']['error']}"
            else:  # only the switches are left to pydantic's own checks
                message = f"{name}.{key} can't be {error['input']!r}. Use true or false."
            document.report([name, key], message)
        return None
