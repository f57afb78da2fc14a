"""A user's measure as part of a run. Its key follows its code, so an edit starts new records."""

import ast
import dis
import hashlib
import inspect
import pickle
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = ("builtins", "math", "numpy", "pacgibbs", "scipy", "torch")


@dataclass(frozen=True)
class CustomMeasure:
    name: str
    digest: str
    function: Callable[..., Any] = field(compare=False, repr=False)


def custom_measure(function: Callable[..., Any]) -> CustomMeasure:
    """The digest covers the function's code, and the values and helpers that it refers to."""
    digest = hashlib.sha256("\n".join(_fingerprint(function, set())).encode()).hexdigest()
    named = function.func if isinstance(function, partial) else function
    return CustomMeasure(getattr(named, "__name__", type(named).__name__), digest[:20], function)


def _fingerprint(value: Any, seen: set[int]) -> Iterator[str]:
    if value is None or isinstance(value, int | float | complex | str | bytes):
        yield repr(value)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, set | frozenset):
        yield from sorted("\n".join(_fingerprint(each, seen)) for each in value)
    elif isinstance(value, tuple | list | Mapping):
        yield f"{len(value)} items"
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _fingerprint(each, seen)
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        yield from _fingerprint(array.tolist(), seen)
    elif id(value) not in seen:  # a function may refer to itself
        yield from _object_fingerprint(value, seen | {id(value)})


def _object_fingerprint(value: Any, seen: set[int]) -> Iterator[str]:
    from_library = str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES
    if isinstance(value, partial):
        yield from _fingerprint((value.func, value.args, value.keywords), seen)
    elif inspect.ismethod(value):
        yield from _fingerprint((value.__func__, value.__self__), seen)
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        yield value.__qualname__ if from_library else _code(value)
        used = [] if from_library else sorted(_names(value.__code__) & value.__globals__.keys())
        given = (cells, value.__defaults__, value.__kwdefaults__)
        yield from _fingerprint((given, [value.__globals__[name] for name in used]), seen)
    elif isinstance(value, type) or inspect.isbuiltin(value):
        yield value.__qualname__
        if isinstance(value, type) and not from_library:
            methods = [each for each in vars(value).values() if isinstance(each, FunctionType)]
            yield from _fingerprint((methods, value.__bases__), seen)
    elif hasattr(value, "__dict__"):
        yield from _fingerprint((type(value), vars(value)), seen)
    else:
        try:
            yield pickle.dumps(value, protocol=4).hex()
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(f"the measure refers to {value!r}, which cannot be keyed") from error


def _code(function: FunctionType) -> str:
    """The source without comments or layout. Failing that the bytecode, which varies by version."""
    if function.__name__ != "<lambda>":  # a lambda's source is the whole line around it
        with suppress(OSError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    return _bytecode(function.__code__)


def _bytecode(code: CodeType) -> str:
    constants = [
        _bytecode(each) if isinstance(each, CodeType) else list(_fingerprint(each, set()))
        for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def _names(code: CodeType) -> set[str]:
    """The global names that the code loads, and not its attribute names."""
    loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval for each in loads}.union(*inner)
