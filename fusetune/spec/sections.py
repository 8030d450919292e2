"""The keys of a spec. Each section is checked on its own, so every error shows at once."""

from __future__ import annotations

import contextlib
import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from fusetune.devices.target import EXTENSIONS, NO_EXTENSIONS, TARGETS, VECTOR_UNITS
from fusetune.errors import suggest
from fusetune.formatting import show
from fusetune.operators.registry import WORKLOADS as OPERATORS
from fusetune.parsing import choose
from fusetune.runners.rpc.addresses import LAST_PORT, Address, parse_address, parse_host, parse_key
from fusetune.search.samplers import NAMES as SAMPLERS
from fusetune.search.samplers import parse_sampler
from fusetune.spec.document import Document, Place
from fusetune.spec.sizes import NamedSizes, Shapes
from fusetune.workloads import keys
from fusetune.workloads.graph.precisions import PRECISIONS, usual_precision
from fusetune.workloads.keys import (
    Count,
    File,
    Read,
    Seconds,
    Switch,
    Text,
    one_of,
    whole_from,
)
from fusetune.workloads.workload import Workload

TARGET_KINDS = ("auto", *TARGETS)
_FLOATS = ("float32", "float16", "bfloat16")
_PRECISIONS = tuple(dict.fromkeys((*PRECISIONS["cuda"], *PRECISIONS["cpu"])))
_SEARCHED = "precision and max_error"
_ENTRY_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"


def _key(meaning: str, default: Any = None) -> Any:
    """Declare a key, with the meaning that editors show. A default of ... makes it required."""
    return Field(default, description=meaning)


Host = Annotated[str, Read(parse_host, type="string")]
Port = Annotated[int, whole_from(1, LAST_PORT)]
PoolKey = Annotated[str, Read(parse_key, type="string")]
Where = Annotated[Address, Read(parse_address, type="string")]


def _samples(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    return tuple(map(keys.parse_path, value if isinstance(value, list) and value else [value]))


def _precisions(value: Any) -> tuple[str, ...]:
    words = re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value
    listed = words if isinstance(words, list) and words else [words]
    return () if value is None else tuple(choose(usual_precision(w), _PRECISIONS) for w in listed)


def _max_error(value: Any) -> float:
    with contextlib.suppress(ValueError):
        text = str(value).strip()
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= number <= 1:
            return number
    raise ValueError(f"can't be {value!r}. Give a number from 0 to 1, such as 0.02 for 2%.")


def _extensions(value: Any) -> tuple[str, ...]:
    words = re.split(r"[,+\s]+", value.strip()) if isinstance(value, str) else value
    listed = words if isinstance(words, list) else [words]
    names = {choose(word, [*EXTENSIONS, NO_EXTENSIONS]) for word in listed}
    if NO_EXTENSIONS in names and len(names) > 1:
        raise ValueError(f"can't be {value!r}. Give either {NO_EXTENSIONS} or some names.")
    return tuple(name for name in EXTENSIONS if name in names)


Extensions = Annotated[
    tuple[str, ...], Read(_extensions, **keys.one_or_list({"enum": [*EXTENSIONS, NO_EXTENSIONS]}))
]
Samples = Annotated[tuple[str, ...], Read(_samples, **keys.one_or_list({"type": "string"}))]
Precisions = Annotated[
    tuple[str, ...], Read(_precisions, **keys.one_or_list({"enum": [*_PRECISIONS]}))
]
MaxError = Annotated[float, Read(_max_error, type=["number", "string"], minimum=0, maximum=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _entry_name(value: Any) -> str:
    if type(value) not in (str, int) or not re.fullmatch(_ENTRY_NAME, str(value)):
        remedy = "Give up to 64 letters, digits, _, - and dots, such as name: layers.0.qkv."
        raise ValueError(f"can't be {value!r}. {remedy}")
    return str(value)


class OperatorSection(Section):
    """The keys that every built-in operator's entry has."""

    op: Annotated[str, one_of(*OPERATORS, "graph", "tir", "custom")]
    name: Annotated[str, Read(_entry_name, type="string", pattern=f"^{_ENTRY_NAME}$")] | None = (
        _key("The name by which an export finds this entry's kernel.")
    )
    sizes: NamedSizes = _key("A range for some of its sizes, such as {m: {max: 256}}.", {})


def _section_of(kind: type[Workload]) -> type[Section]:
    """Build a built-in operator's `workload` section from the keys that it declares."""
    fields: dict[str, Any] = {n: (k.kind, _key(k.meaning, k.default)) for n, k in kind.keys.items()}
    return create_model(kind.__name__, __base__=OperatorSection, **fields)


class TemplateSection(Section):
    op: Annotated[str, one_of("custom")]
    template: Text = _key("FILE.py:NAME of a fusetune.Template.", ...)
    arguments: keys.Keywords = _key("For a function that makes the template.", {})


class TirSection(Section):
    op: Annotated[str, one_of("tir")]
    tir: Text = _key("FILE.py:NAME of a PrimFunc, or of a function that gives one.", ...)
    arguments: keys.Keywords = _key("For a function that gives the PrimFunc.", {})
    tolerance: keys.Fraction | None = _key("Of the check against the unscheduled function.")


class GraphSection(Section):
    op: Annotated[str, one_of("graph")]
    onnx: File | None = _key("An ONNX file.")
    relax: File | None = _key("FILE.py:NAME of a Relax module, or of a function that gives one.")
    torch: File | None = _key("FILE.py:NAME of a function that gives a module and its inputs.")
    function: Text | None = _key("Which of a Relax module's functions to tune. By default, main.")
    params: File | None = _key("An .npz of weights to bind.")
    unbound: keys.Names = _key("Weights that stay inputs: a list, or all.", ())
    sample: Samples = _key("An .npz of real inputs, or several. Integer inputs need one.", ())
    inputs: Shapes = _key("Shapes, such as {x: [1, 64]}.", {})
    sizes: NamedSizes = _key("The sizes that the model names: each a number or a range.", {})
    dtype: Annotated[str, one_of(*_FLOATS, int8=_SEARCHED, int4=_SEARCHED)] | None = _key(
        "The type to run its matmuls in."
    )
    tolerance: keys.Fraction | None = _key("Of the check against the untransformed model.")
    combine_check: File | None = _key("FILE.py:NAME of a predicate that narrows what is combined.")
    share_layers: Switch = _key("Layers that differ only in number share each decision.", True)
    precision: Precisions = _key("The types that its kernels may compute in.", ())
    max_error: MaxError | None = _key("The relative L2 distance allowed from float32's outputs.")


class TargetSection(Section):
    kind: Annotated[str, one_of(*TARGET_KINDS)] | None = _key("auto is a GPU, or else the CPU.")
    threads: Count | None = _key("The most threads that a CPU kernel may use.")
    isa: Annotated[str, one_of(*VECTOR_UNITS)] | None = _key("A lower level than the CPU's own.")
    extensions: Extensions | None = _key("Those that CPU kernels may use: a list, or none.")
    arch: keys.Arch | None = _key("A GPU's architecture.")
    triple: keys.Triple | None = _key("For another processor than this machine's.")
    cc: File | None = _key("The cross compiler.")


class SearchSection(Section):
    trials: Count | None = _key("For each shape, stored trials included.")
    total_trials: Count | None = _key("For all shapes together, stored trials included.")
    time_budget: Seconds | None = _key("For this run, and all shapes together.")
    patience: Count | None = _key("A shape stops after this many trials with no gain of 1%.")
    transfer: Switch = _key("Learn from other shapes and devices, stored and shipped.", True)
    sampler: Annotated[str, Read(parse_sampler, enum=[*SAMPLERS])] = _key(
        "The Optuna sampler whose proposals are ranked.", "default"
    )
    seed: keys.Seed = _key("The same seed and timings give the same proposals.", 0)


class RunnerSection(Section):
    kind: Annotated[str, one_of("local", "rpc")] | None = _key("This machine, or servers.")
    host: Host | None = _key("One server's.")
    port: Port | None = _key("One server's.")
    tracker: Where | None = _key("A tracker's HOST:PORT.")
    key: PoolKey | None = _key("The tracker's pool to use.")
    device: Text | None = _key("Part of the name of the remote devices to use.")
    reconnect_timeout: Seconds | None = _key("How long to wait once no remote device is left.")
    dask: Where | None = _key("The HOST:PORT of a Dask scheduler to build on.")
    cache: Annotated[str, one_of("warm", "cold")] | None = _key("A CUDA kernel's is cold.")
    launch: Annotated[str, one_of("graph", "stream")] | None = _key(
        "CUDA only: time by replaying a CUDA graph, or launch by launch."
    )
    timeout: Seconds | None = _key("For one check, or one timing sample.")
    build_timeout: Seconds = _key("For one build.", 120)


WORKLOADS: dict[str, type[Section]] = {
    **{op: _section_of(kind) for op, kind in OPERATORS.items()},
    "graph": GraphSection,
    "tir": TirSection,
    "custom": TemplateSection,
}
SECTIONS: dict[str, type[Section]] = {
    "target": TargetSection,
    "search": SearchSection,
    "runner": RunnerSection,
}

S = TypeVar("S", bound=Section)

_REMEDIES = {
    "op": "Add op: gemm, or op: graph for a model.",
    "template": "Add it, such as template: kernels.py:softmax.",
    "tir": "Add it, such as tir: kernels.py:softmax.",
}


def read_section(document: Document, name: str, model: type[S]) -> S | None:
    """Validate and return a section, or record its errors in the document and return None."""
    return read_keys(document, (name,), document.data.get(name), model)


def label_of(place: Place) -> str:
    """Spell a section's place as messages do, such as `workload`, or `workload[2]` in a list."""
    return str(place[0]) + "".join(f"[{position}]" for position in place[1:])


def read_keys(document: Document, place: Place, given: Any, model: type[S]) -> S | None:
    """Validate the keys that are `given` at a place in the document, as `read_section` does."""
    name = label_of(place)
    if isinstance(given, str) and "kind" in model.model_fields:
        given = {"kind": given}
    if not isinstance(given, dict | None):
        keys = ", ".join(model.model_fields)
        spaced = ", with a space after each colon" * (":" in str(given))
        document.report(place, f"{name} can't be {given!r}. Give it keys{spaced}: {keys}.")
        return None
    # A known key that is left blank counts as absent.
    given = {k: v for k, v in (given or {}).items() if v is not None or k not in model.model_fields}
    try:
        return model.model_validate(given)
    except ValidationError as failure:
        for error in failure.errors():
            key = str(error["loc"][0])
            if error["type"] == "missing":
                message = f"{name}.{key} is missing. {_remedy_if_missing(key, model)}"
            elif error["type"] == "value_error":
                message = f"{name}.{key} {error['ctx']['error']}"
            else:
                message = f"{name} has no key '{key}'. {remedy_for(key, [*model.model_fields])}"
            document.report([*place, key], message)
        return None


def _remedy_if_missing(key: str, model: type[Section]) -> str:
    if key in _REMEDIES:
        return _REMEDIES[key]
    (op,) = (op for op, each in WORKLOADS.items() if each is model)
    return f"Add it, such as {key}: {show(OPERATORS[op].keys[key].example)}."


def remedy_for(key: str, known: list[str]) -> str:
    """Suggest a fix for an unknown key, which may be a known one in the wrong place."""
    if key.isdigit():
        return "Write numbers with no comma in them."
    if ":" in key:
        return "Put a space after its colon."
    if key in ("more", "more_trials", "retry_failed"):
        return f"It is for one run: give --{key.removesuffix('_trials').replace('_', '-')}."
    if key in ("bias", "residual", "activation") and "epilogue" in known:
        return "Name it in the epilogue, as in epilogue: [bias, relu]."
    if key == "name":
        return "Only a built-in operator's entry in workload has one."
    homes = [(f"workload, with op: {op}", model) for op, model in WORKLOADS.items()]
    for home, model in (*SECTIONS.items(), *homes):
        if key in model.model_fields:
            return f"It goes under {home}."
    if key == "space" and "op" in known:
        return "It goes at the top level. There, kernel.NAME: {KNOB: VALUE} pins one entry."
    if key in ("workload", "space", "results", *SECTIONS):
        return "It goes at the top level, with no indent."
    return suggest(key, known)
