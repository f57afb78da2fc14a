"""Every plain value that a model holds, by name: numbers, text, arrays and its own code.

Names let a certificate outlive an upgrade of a library, which may add a setting of its own.
"""

import copyreg
import hashlib
import inspect
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pacgibbs.certificates import syntax, weights
from pacgibbs.intake.returned import AsCertified
from pacgibbs.intake.usercode import global_names, is_users, is_users_module, nested_code

Name = tuple[str, str]  # the library that owns the value, or "" for the user; and the attribute
_OF_TORCH = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# What a library notes of how or where it runs, or what the weights' shapes say already.
_IDLE = re.compile(
    r"version|path|jobs|thread|verbos|device|estimator_params|^(in|num)_(features|channels)$"
)
_MOST_NAMED_KEYS = 32


class IncomparableError(ValueError):
    """The model may well be the certified one, but that cannot be told here."""


@dataclass
class Holdings:
    """Filled by `holdings_of`."""

    stored: set[int]  # the tensors that a certificate has as weights
    values: dict[Name, Any] = field(default_factory=lambda: defaultdict(hashlib.sha256))
    blobs: set[Name] = field(default_factory=set)  # whole models as bytes, as a booster has
    codes: list[CodeType] = field(default_factory=list)
    _seen: dict[int, Any] = field(default_factory=dict)
    _used: set[str] = field(default_factory=lambda: {"forward", "__call__", "predict"})

    def add(self, name: Name, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int | float | complex | str | np.dtype | torch.dtype):
            self._note(name, ascii(value))
        elif isinstance(value, bytes | bytearray):
            self.values[name].update(value)
            self.blobs.add(name)
        elif isinstance(value, Tensor):
            if id(value) not in self.stored and not nn.parameter.is_lazy(value):
                self._note(name, str(weights.encode(value)))
        elif isinstance(value, np.ndarray):
            self._array(name, value)
        elif isinstance(value, tuple | frozenset):  # which equal models may or may not share
            self._container(name, value)
        elif id(value) not in self._seen and not isinstance(value, logging.Logger | torch.device):
            self._seen[id(value)] = value  # kept alive, so that its id is not used again
            self._other(name, value)

    def _note(self, name: Name, text: str) -> None:
        self.values[name].update(text.encode() + b"\n")

    def _array(self, name: Name, array: Any) -> None:
        for part in array.dtype.names or ():
            self._array((name[0], f"{name[1]}.{part}"), array[part])
        if array.dtype == object:
            self._container(name, array.ravel().tolist())
        elif not array.dtype.names:
            self._note(name, f"{array.dtype} {array.shape}")
            self.values[name].update(array.tobytes())

    def _container(self, name: Name, items: Any) -> None:
        if isinstance(items, Mapping):
            if len(items) <= _MOST_NAMED_KEYS and all(isinstance(key, str) for key in items):
                self._attributes(name, items)
                return
            items = list(items.items())
        self._note(name, f"{len(items)} items")
        for each in sorted(items, key=repr) if isinstance(items, set | frozenset) else items:
            self.add(name, each)

    def _attributes(self, owner: Name, attributes: Mapping[str, Any]) -> None:
        for key, value in sorted(attributes.items()):
            if not (_IDLE.search(key) if owner[0] else key == "device"):
                self.add((owner[0], f"{owner[1]}.{key}".lstrip(".")), value)

    def _other(self, name: Name, value: Any) -> None:
        if isinstance(value, Mapping | list | set):
            self._container(name, value)
        elif isinstance(value, FunctionType):
            self._function(name, value)
        elif isinstance(value, MethodType):
            self.add(name, (value.__func__, value.__self__))
        elif isinstance(value, BuiltinMethodType):
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            self.add(name, (value.__name__, owner))
        elif isinstance(value, type | ModuleType):
            self._namespace(name, value)
        elif hasattr(value, "cache_clear") and hasattr(value, "__wrapped__"):
            self.add(name, value.__wrapped__)
        elif hasattr(value, "iloc"):  # pandas' insides change with its version
            self.add(name, (value.to_numpy(), *(axis.to_numpy() for axis in value.axes)))
        else:
            self._object(name, value)

    def _function(self, name: Name, function: FunctionType) -> None:
        code, own = function.__code__, is_users(function)
        reached = dict(function.__kwdefaults__ or {})
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                reached[variable] = cell.cell_contents
        if not own:
            self.add(name, (function.__name__, *filter(callable, reached.values())))
            return
        self.codes.append(code)
        self._used |= {used for each in nested_code(code) for used in each.co_names}
        for variable in global_names(code) & function.__globals__.keys():
            reached[variable] = function.__globals__[variable]
        self._attributes(("", ""), reached | {"a default": function.__defaults__})

    def _namespace(self, name: Name, space: type | ModuleType, hidden: Iterable[str] = ()) -> None:
        """Of the user's class or module, the members that their code names."""
        if isinstance(space, ModuleType):
            spaces: list[Any] = [space] if is_users_module(space.__name__) else []
        else:
            spaces = [each for each in space.__mro__ if is_users(each)]
        if not spaces:
            self._note(name, space.__name__)
        for own in spaces:
            done = set(hidden)
            while left := (self._used & vars(own).keys()) - done:
                done |= left
                members = {key: inspect.getattr_static(own, key) for key in left}
                self._attributes(("", ""), {key: _inner(each) for key, each in members.items()})

    def _object(self, name: Name, value: Any) -> None:
        kind = type(value)
        owner = ("", "") if is_users(kind) else (kind.__module__.partition(".")[0], kind.__name__)
        if isinstance(value, nn.Module):
            self._module(owner, value)
        else:
            with suppress(Exception):  # what cannot be pickled shows nothing
                self._pickled(name, owner, value)
        self._namespace(name, kind, getattr(value, "__dict__", ()))

    def _module(self, owner: Name, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self._note(owner, str(getattr(module, "original_name", "")))
            return
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        own = {key: each for key, each in vars(module).items() if key not in _OF_TORCH}
        if hasattr(module, "_orig_mod"):  # compiled, which changes only its speed
            own = {}
        own["_modules"] = tuple(module.children())
        own["hooks"] = tuple(each for each in hooks if not isinstance(each, AsCertified))
        self._attributes(owner, own)

    def _pickled(self, name: Name, owner: Name, value: Any) -> None:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(parts, str):
            self._note(name, parts)
            return
        self._attributes(owner, {f"argument {i}": each for i, each in enumerate(parts[1])})
        for part in parts[2:5]:  # its state, and the items of a list or a dict
            if isinstance(part, tuple):
                self._attributes(owner, {f"state {i}": each for i, each in enumerate(part)})
            elif isinstance(part, dict):
                self._attributes(owner, part)
            elif part is not None:
                self.add(owner, list(part) if hasattr(part, "__next__") else part)


def _inner(member: Any) -> Any:
    """The function inside a property, a static method or a class method."""
    return getattr(member, "fget", None) or getattr(member, "__func__", member)


def holdings_of(model: Any) -> Holdings:
    state = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else {}
    holdings = Holdings({id(each) for each in state.values()})
    holdings.add(("", "the model"), model)
    return holdings


def description(before: Holdings, after: Holdings, secret: str) -> dict[str, Any]:
    """What a certificate keeps, of a model's holdings before and after it has run.

    One number's hash could be searched for it. So each includes a `secret` that needs the model.
    """
    values: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in sorted(before.values.keys() | after.values.keys()):
        hashes = _hashes(name, before, after, secret)
        values[name[0]][_hash(name[1], secret)] = (
            None if _is_scratch(name, hashes, after) else hashes
        )
    versions = {library: _version(library) for library in values if library}
    return {"values": dict(values), "versions": versions, "code": syntax.code_digests(after.codes)}


def compare(
    stored: Mapping[str, Any], before: Holdings, after: Holdings, secret: str
) -> tuple[str, list[str]]:
    """How the model differs from the one described, if it does; and what could not be compared."""
    found = syntax.code_digests(after.codes)
    same, python = syntax.same_code(stored["code"], found), stored["code"]["python"]
    if same is False:
        return "it has other code", []
    gaps = []
    if same is None:
        gaps.append(
            f"The certificate is from Python {python}, and the model's source is not at hand on "
            "both. So of its code only the constants and names were compared."
        )
    left = {library: dict(own) for library, own in stored["values"].items()}
    versions = stored["versions"].items()
    upgraded = {
        name: f"{name} {version}" for name, version in versions if version != _version(name)
    }
    for name in sorted(before.values.keys() | after.values.keys()):
        (library, label), hashes = name, _hashes(name, before, after, secret)
        expected = left.get(library, {}).pop(_hash(label, secret), [])
        if expected is None or _is_scratch(name, hashes, after) or set(expected) & set(hashes):
            continue
        if library not in upgraded:
            return f"it holds another value in {label!r}", []
        if expected:  # otherwise the newer library has added it
            raise IncomparableError(
                f"the model cannot be compared with the certificate, which was made with "
                f"{upgraded[library]}. {label!r} differs, and the library may be the cause. Open "
                "it with that version, or certify the model again."
            )
    for library in (each for each, own in left.items() if any(own.values())):
        if library not in upgraded:
            return "it lacks a value that the certified model holds", []
        gaps.append(f"Some values that {upgraded[library]} kept are gone, and were not compared.")
    return "", gaps


def _hash(text: str, secret: str) -> str:
    return hashlib.sha256(f"{secret} {text}".encode(errors="replace")).hexdigest()[:12]


def _hashes(name: Name, before: Holdings, after: Holdings, secret: str) -> list[str]:
    found = (
        each.values[name].hexdigest() if name in each.values else "" for each in (before, after)
    )
    return sorted({_hash(each, secret) for each in found})


def _is_scratch(name: Name, hashes: list[str], after: Holdings) -> bool:
    """A counter or a cache changes as the model runs. So may a booster's one blob, which counts."""
    return len(hashes) > 1 and name not in after.blobs


def _version(library: str) -> str:
    module = sys.modules.get(library)
    return str(getattr(module, "__version__", "of Python {}.{}".format(*sys.version_info)))
