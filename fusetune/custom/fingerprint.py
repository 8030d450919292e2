"""A number that changes when a function's behaviour may have, so that old timings stop counting."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parents[1]}/",
    "<frozen",
)
_CONSTANTS = (str, bytes, int, float, type(None), range, np.generic, np.dtype)


def fingerprint(function: Any, stateful: bool = False) -> int:
    """Of its code, and of the user's functions and data that it names. Comments don't count.

    A `stateful` function may change its data as it runs. So lists, dicts, sets, the content of
    arrays and whatever it assigns to are then left out.
    """
    facts = "\0".join(_Reader(stateful).facts(function))
    return int.from_bytes(hashlib.sha256(facts.encode(errors="replace")).digest()[:6])


class _Reader:
    def __init__(self, stateful: bool) -> None:
        self._stateful = stateful
        self._seen: dict[int, Any] = {}  # held, so that no id is used again

    def facts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _CONSTANTS):
            yield repr(value)
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        yield getattr(value, "__qualname__", type(value).__qualname__)
        if isinstance(value, np.ndarray):
            yield f"{value.dtype} {value.shape}"
            yield "" if self._stateful else hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, PurePath):
            yield value.name
        elif isinstance(value, frozenset) or (isinstance(value, set) and not self._stateful):
            yield from sorted(map(repr, value))
        elif type(value).__module__.startswith("tvm") and hasattr(value, "script"):
            yield value.script()
        elif _is_users(value):
            yield _text(value)
        for part in self._parts(value):
            yield from self.facts(part)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, tuple):
            return [*value]
        if isinstance(value, list | dict):
            return (
                [] if self._stateful else [*(value.items() if isinstance(value, dict) else value)]
            )
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.items()]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if _is_users(value):
            return self._named_by(value)
        if isinstance(value, ModuleType):
            return []
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return [wrapped]
        kind = value if isinstance(value, type) else type(value)
        methods = [each for base in kind.__mro__ for each in vars(base).values() if _is_users(each)]
        if not methods or value is kind:
            return methods
        later = [each.__code__ for each in methods if not each.__name__.endswith("init__")]
        assigned = {name for code in later for name in _names(code, "STORE_ATTR")}
        fields = getattr(value, "__dict__", {}).items()
        return [*methods, *(field for name, field in fields if name not in assigned)]

    def _named_by(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        named = {n: function.__globals__.get(n) for n in _names(code, "LOAD_GLOBAL", "LOAD_NAME")}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet set
                named[name] = cell.cell_contents
        assigned = {*_names(code, "STORE_GLOBAL", "STORE_DEREF")}
        parts = [value for name, value in named.items() if name not in assigned]
        for module in [part for part in parts if isinstance(part, ModuleType)]:
            if not (getattr(module, "__file__", None) or "<frozen").startswith(_NOT_THE_USERS):
                parts += map(vars(module).get, _names(code, "LOAD_ATTR", "LOAD_METHOD"))
        return [*parts, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _is_users(value: Any) -> bool:
    is_function = isinstance(value, FunctionType)
    return is_function and not value.__code__.co_filename.startswith(_NOT_THE_USERS)


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner, *operations)


def _text(function: FunctionType) -> str:
    with contextlib.suppress(OSError, SyntaxError, TypeError):
        if function.__name__ != "<lambda>":  # whose source is the whole line that it stands in
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    return _bytecode(function.__code__)


def _bytecode(code: CodeType) -> str:
    constants = [
        _bytecode(each) if isinstance(each, CodeType) else fingerprint(each)
        for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))
