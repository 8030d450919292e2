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
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(function: Any) -> int:
    """Of its code, and of the user's functions and data that it names. Comments don't count."""
    digest = hashlib.sha256("\0".join(_facts(function, set())).encode()).digest()
    return int.from_bytes(digest[:6])


def _facts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | None | np.generic | np.dtype | range):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    yield getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, np.ndarray):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif type(value).__module__.startswith("tvm") and hasattr(value, "script"):
        yield value.script()
    elif isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
        yield _text(value)
    for part in _parts(value):
        yield from _facts(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [*value]
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
        names = _names(value.__code__, "LOAD_GLOBAL", "LOAD_NAME")
        attributes = [*_names(value.__code__, "LOAD_ATTR", "LOAD_METHOD")]
        parts = [value.__globals__[name] for name in names if name in value.__globals__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet set
                parts.append(cell.cell_contents)
        for module in [part for part in parts if isinstance(part, ModuleType)]:
            if _is_users(getattr(module, "__file__", None) or _INSTALLED[0]):
                parts += [vars(module)[name] for name in attributes if name in vars(module)]
        return [*parts, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    kind = value if isinstance(value, type) else type(value)
    methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
    if any(_is_users(method.__code__.co_filename) for method in methods):
        return [*methods, *([] if value is kind else getattr(value, "__dict__", {}).values())]
    return []


def _is_users(file: str) -> bool:
    return not file.startswith((*_INSTALLED, "<frozen"))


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
        _bytecode(each) if isinstance(each, CodeType) else [*_facts(each, set())]
        for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))
