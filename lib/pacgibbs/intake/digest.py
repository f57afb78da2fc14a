"""Keys for a user's code. They follow its text and its values, so an edit starts new records."""

import ast
import hashlib
import inspect
import logging
import pickle
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from pacgibbs.intake.usercode import global_names, is_users, is_users_module, nested_code

_LIBRARIES = ("builtins", "math", "numpy", "pacgibbs", "scipy", "torch")


@dataclass(frozen=True)
class CustomMeasure:
    name: str
    digest: str
    function: Callable[..., Any] = field(compare=False, repr=False)


def custom_measure(function: Callable[..., Any], thorough: bool = False) -> CustomMeasure:
    return CustomMeasure(name_of(function), digest(function, thorough), function)


def name_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    named = function.func if isinstance(function, partial) else function
    return getattr(named, "__name__", type(named).__name__)


def digest(value: Any, thorough: bool = True) -> str:
    """Covers a function's code, and the values and helpers that it refers to.

    `thorough` adds class attributes and what is reached through the user's own modules, and stops
    at any installed library. The paper's grid leaves it off, so that its records keep their keys.
    """
    parts = _Fingerprint(thorough).of(value, frozenset())
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:20]


@dataclass(frozen=True)
class _Fingerprint:
    thorough: bool

    def of(self, value: Any, seen: frozenset[int]) -> Iterator[str]:
        if value is None or isinstance(value, int | float | complex | str | bytes):
            yield repr(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, set | frozenset):
            yield from sorted("\n".join(self.of(each, seen)) for each in value)
        elif isinstance(value, tuple | list | Mapping):
            yield f"{len(value)} items"
            for each in value.items() if isinstance(value, Mapping) else value:
                yield from self.of(each, seen)
        elif hasattr(value, "__array__") and not isinstance(value, type):
            yield from self._array(value, seen)
        elif id(value) not in seen:  # a function may refer to itself
            yield from self._object(value, seen | {id(value)})

    def _array(self, value: Any, seen: frozenset[int]) -> Iterator[str]:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        array = np.asarray(value)
        if self.thorough and array.dtype != object:
            content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            yield f"{array.dtype} {array.shape} {content.hexdigest()}"
        else:
            yield from self.of(array.tolist(), seen)

    def _object(self, value: Any, seen: frozenset[int]) -> Iterator[str]:
        if isinstance(value, partial):
            yield from self.of((value.func, value.args, value.keywords), seen)
        elif inspect.ismethod(value):
            yield from self.of((value.__func__, value.__self__), seen)
        elif isinstance(value, FunctionType):
            yield from self._function(value, seen)
        elif isinstance(value, type) or inspect.isbuiltin(value):
            yield value.__qualname__
            if isinstance(value, type) and not self._is_library(value):
                yield from self.of((self._members(value), value.__bases__), seen)
        elif isinstance(value, logging.Logger):  # it reaches every handler, and changes no result
            yield value.name
        elif hasattr(value, "__dict__"):
            yield from self.of((type(value), vars(value)), seen)
        else:
            try:
                yield pickle.dumps(value, protocol=4).hex()
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                if not self.thorough:
                    raise ValueError(f"the code refers to {value!r}, which has no key") from error
                yield type(value).__name__  # a sweep checks its records by running them

    def _function(self, function: FunctionType, seen: frozenset[int]) -> Iterator[str]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        library, names = self._is_library(function), function.__globals__
        yield function.__qualname__ if library else _code(function)
        used = (
            []
            if library
            else [names[n] for n in sorted(global_names(function.__code__) & names.keys())]
        )
        if self.thorough:
            attributes = sorted(
                {n for code in nested_code(function.__code__) for n in code.co_names}
            )
            own = [
                m for m in used + cells if isinstance(m, ModuleType) and is_users_module(m.__name__)
            ]
            used += [
                vars(module)[name] for module in own for name in attributes if name in vars(module)
            ]
        yield from self.of(((cells, function.__defaults__, function.__kwdefaults__), used), seen)

    def _members(self, kind: type) -> list[Any]:
        if not self.thorough:
            return [each for each in vars(kind).values() if isinstance(each, FunctionType)]
        members = (getattr(m, "__func__", getattr(m, "fget", m)) for m in vars(kind).values())
        return [
            member
            for name, member in zip(vars(kind), members, strict=True)
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc"))
        ]

    def _is_library(self, value: Any) -> bool:
        if self.thorough:
            return not is_users(value)
        return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


def _code(function: FunctionType) -> str:
    """The source without comments or layout. Failing that the bytecode, which varies by version."""
    if function.__name__ != "<lambda>":  # a lambda's source is the whole line around it
        with suppress(OSError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    return _bytecode(function.__code__)


def _bytecode(code: CodeType) -> str:
    constants = [
        _bytecode(each)
        if isinstance(each, CodeType)
        else list(_Fingerprint(False).of(each, frozenset()))
        for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))
