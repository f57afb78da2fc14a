"""Looking into a user's functions: whose code is it, and which names does it use?"""

import dis
import importlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any


def is_users(value: Any) -> bool:
    """Whether a function or a class is the user's own, and not an installed library's."""
    function = isinstance(value, FunctionType)
    return is_users_module(str(value.__globals__.get("__name__") if function else value.__module__))


@cache
def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in (*sys.stdlib_module_names, "pacgibbs", "torch"):
        return False
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    installed = path.startswith(sysconfig.get_path("purelib")) or "-packages" in path
    return name == "__main__" or not (installed or hasattr(sys.modules.get(package), "__version__"))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_code(each)


@cache
def global_names(code: CodeType) -> frozenset[str]:
    """The global names that the code loads, and not its attribute names."""
    steps = (step for each in nested_code(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def imported_inside(function: Any) -> list[Any]:
    """What a function takes from the user's own modules, by imports in its body."""
    codes = list(nested_code(function.__code__)) if isinstance(function, FunctionType) else []
    steps = [step for code in codes for step in dis.get_instructions(code)]
    names, found = sorted({name for code in codes for name in code.co_names}), []
    for wanted in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        with suppress(ImportError, ValueError):  # it may be optional, or relative
            members = vars(importlib.import_module(wanted))
            if is_users_module(wanted):
                found += [members[name] for name in names if name in members]
    return found
