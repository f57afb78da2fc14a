"""Private copies of a user's model.

`copy.deepcopy` stops at functions, so a lambda or a hook in the copy would still reach the
original's weights. Here a function is copied too, with whatever trainable state it refers to.
cloudpickle cannot serve: reading back a class that a notebook defined cuts the owner's own methods
off from the notebook's variables.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pacgibbs.intake.usercode import global_names, is_users, nested_code

Copied = TypeVar("Copied")
_LEAVES = (Tensor, np.ndarray, np.generic, int, float, str, bytes, bytearray)
CONTAINERS = dict, OrderedDict, list, set
_ENTRIES = ("forward", "__call__", "predict")


def private_copy(model: Copied, replacing: Mapping[int, Tensor] | None = None) -> Copied:
    """A copy whose modules are all flagged as not training. Nothing else about them changes.

    `replacing` gives tensors to use in place of copies, by the `id` of the originals.
    """
    copied, modules = _copy(model, replacing or {})
    for module in modules:
        module.training = False
    return copied


def evaluated_copy(model: Copied) -> Copied:
    """A copy after the model's own `eval()`, which may do more than turn dropout off."""
    copied, modules = _copy(model, {})
    evaluate_all(modules)
    return copied


def copy_on(model: nn.Module, device: torch.device | str) -> nn.Module:
    """An evaluated copy that runs on this device alone."""
    copied = evaluated_copy(model)
    for module in copied.modules():
        if isinstance(module, nn.DataParallel):
            module.device_ids = []  # as where there is no GPU: it just calls what it wraps
    return moved(copied, device)


def moved(model: nn.Module, device: torch.device | str) -> nn.Module:
    """`model.to(device)`, which also moves the tensors that are plain attributes."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                vars(module)[name] = value.to(device)
    return model.to(device)


def view_of(model: nn.Module, views: dict[int, nn.Module] | None = None) -> nn.Module:
    """New modules around the same tensors, flagged as not training. It is quick to make.

    Its parameters can be swapped without touching `model`, which a closure would still reach.
    """
    views = {} if views is None else views
    if id(model) not in views:
        view = views[id(model)] = object.__new__(type(model))
        own = vars(view)
        for name, value in vars(model).items():
            own[name] = value.copy() if type(value) in CONTAINERS else value
        own["training"] = False
        if isinstance(view, nn.DataParallel):
            view.device_ids = []
        for name, child in model._modules.items():
            view._modules[name] = None if child is None else view_of(child, views)
    return views[id(model)]


def evaluate_all(modules: Sequence[nn.Module]) -> None:
    inner = {id(child) for module in modules for child in module.children()}
    for module in (each for each in modules if id(each) not in inner):
        try:
            module.eval()
        except NotImplementedError:  # an exported program, whose mode is fixed
            stop_training(module)


def _copy(model: Copied, replacing: Mapping[int, Tensor]) -> tuple[Copied, list[nn.Module]]:
    copier = _Copier(replacing)
    try:
        with torch.inference_mode(False), _DetachedCopies():
            copied = copier.copy(model)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"a certificate needs a private copy of the model, but it cannot be copied: {error}. "
            "Remove what it holds open, or wrap the call in a function."
        ) from error
    modules = _modules_among([copied, *copier.memo.values()])
    for script in (each for each in modules if isinstance(each, torch.jit.ScriptModule)):
        for parameter in script.parameters(recurse=False):
            if not parameter.is_leaf:  # its copy would pass gradients on to the original
                parameter.detach_().requires_grad_()
    return copied, modules


def stop_training(model: nn.Module) -> None:
    for module in model.modules():
        module.training = False


def overrides_modes(modules: Iterable[nn.Module]) -> bool:
    usual = nn.Module.train, nn.Module.eval
    return any((type(each).train, type(each).eval) != usual for each in modules)


def modules_in(model: Any) -> list[nn.Module]:
    """Every module that `model` is, holds or refers to."""
    seen: dict[int, Any] = {}
    deque(contents(model, seen), 0)
    return _modules_among(seen.values())


def _modules_among(values: Iterable[Any]) -> list[nn.Module]:
    found = (part for each in values if isinstance(each, nn.Module) for part in each.modules())
    return list({id(part): part for part in found}.values())


def registered(model: Any) -> dict[str, Tensor]:
    """The parameters and buffers, each under its first name."""
    if not isinstance(model, nn.Module):
        return {}
    return dict(chain(model.named_parameters(), model.named_buffers()))


def contents(value: Any, seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """Every array, number, text and piece of the user's code that `value` holds or refers to."""
    seen = {} if seen is None else seen
    if isinstance(value, _LEAVES):
        yield value
        return
    if id(value) in seen or isinstance(value, ModuleType | type):
        return
    seen[id(value)] = value  # kept alive, so that its id is not used again
    inner: Any = ()
    if isinstance(value, FunctionType):
        if is_users(value):
            yield value.__code__
        inner = _references(value).values()
    elif isinstance(value, MethodType | BuiltinMethodType):
        inner = (value.__self__, getattr(value, "__func__", None))
    elif isinstance(value, Mapping):  # a version, as scikit-learn notes it, is not content
        inner = [each for item in value.items() if "version" not in str(item[0]) for each in item]
    elif isinstance(value, set | frozenset):
        inner = sorted(value, key=repr)
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, nn.Module):
        inner = (vars(value), *_methods(value).values())
    else:
        with suppress(Exception):  # what cannot be pickled shows nothing
            inner = (*value.__reduce_ex__(4)[1:3], *_methods(value).values())
    for each in inner:
        yield from contents(each, seen)


class _DetachedCopies(TorchFunctionMode):
    """Weight normalisation, pruning and caches keep computed tensors, which deepcopy refuses."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and nn.parameter.is_lazy(args[0]):  # a lazy buffer
            with torch._C.DisableTorchFunction():
                return type(args[0])(device=args[0].device, dtype=args[0].dtype)  # type: ignore[call-arg]
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kw or {}))


class _Copier:
    def __init__(self, replacing: Mapping[int, Tensor]) -> None:
        self.memo: dict[int, Any] = dict(replacing)
        self._mended: dict[int, tuple[Any, Any]] = {}
        self._copies: set[int] = set()

    def copy(self, value: Any) -> Any:
        copied = copy.deepcopy(value, self.memo)
        new = {id(each): each for key, each in self.memo.items() if key != id(each)}
        self._copies |= new.keys()
        self.memo |= new  # a function that was made while copying refers to copies already
        return self._mend(copied)

    def _mend(self, value: Any) -> Any:
        """`value`, with the functions inside it replaced by private ones."""
        if isinstance(value, (*_LEAVES, type, ModuleType)) or value is None:
            return value
        if id(value) in self._mended:
            return self._mended[id(value)][1]
        self._mended[id(value)] = value, value
        mended = self._mended[id(value)] = value, self._rebuilt(value)
        return mended[1]

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self._mend(value.__func__), self._mend(value.__self__))
        if isinstance(value, BuiltinMethodType):
            owner = self._private(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if isinstance(value, partial):
            keywords = {key: self._mend(each) for key, each in value.keywords.items()}
            rebuilt = partial(self._mend(value.func), *map(self._mend, value.args), **keywords)
            vars(rebuilt).update(vars(value))
            return rebuilt
        if type(value) is tuple:
            return tuple(map(self._mend, value))
        if hasattr(value, "cache_clear") and hasattr(value, "__wrapped__"):
            return self._mend(value.__wrapped__)  # without the owner's remembered results
        if id(value) not in self._copies:
            return value
        if isinstance(value, list):
            value[:] = map(self._mend, value)
        elif isinstance(value, dict):
            self._mend_entries(value)
        elif hasattr(value, "__dict__"):
            self._mend_entries(vars(value))
            self._adopt(value)
        return value

    def _mend_entries(self, entries: dict[Any, Any]) -> None:
        for key, each in list(entries.items()):
            if (mended := self._mend(each)) is not each:
                entries[key] = mended

    def _adopt(self, instance: Any) -> None:
        """Give the instance its own version of whatever state its class keeps or refers to."""
        for name, member in _methods(instance).items():
            if name in vars(instance) or name.startswith("__"):
                continue
            if not isinstance(member, FunctionType):
                if (private := self._private(member)) is not member:
                    vars(instance)[name] = private
            elif (private := self._mend(member)) is not member:
                vars(instance)[name] = MethodType(private, instance)

    def _function(self, function: FunctionType) -> Any:
        compiled = function.__globals__.get("__name__", "").startswith("torch._dynamo")
        if compiled and hasattr(function, "__wrapped__"):
            return self._private(function.__wrapped__)  # it changes the speed, and not the result
        references = _references(function)
        if not any(map(self._needs_copy, references.values())):
            return function
        cells = tuple(CellType() for _ in function.__closure__ or ())
        names = dict(function.__globals__) if is_users(function) else function.__globals__
        private = FunctionType(function.__code__, names, function.__name__, None, cells)
        self._mended[id(function)] = function, private  # it may refer to itself
        self._mended[id(private)] = private, private
        private.__qualname__, private.__module__ = function.__qualname__, function.__module__
        vars(private).update(vars(function))
        copies = {key: self._private(value) for key, value in references.items()}
        for (kind, name), value in copies.items():
            if kind == "cell":
                cells[name].cell_contents = value
            elif kind == "global":
                names[name] = value
        private.__defaults__ = tuple(v for (kind, _), v in copies.items() if kind == "default")
        private.__kwdefaults__ = {
            name: v for (kind, name), v in copies.items() if kind == "keyword"
        }
        return private

    def _needs_copy(self, value: Any) -> bool:
        """Whether training could change it. A counter or a log stays shared with its owner."""
        if isinstance(value, int | float | str | bytes | type | ModuleType) or value is None:
            return False
        if id(value) in self.memo or isinstance(getattr(value, "__self__", value), nn.Module):
            return True
        if isinstance(value, FunctionType):
            held = chain.from_iterable(
                contents(each)
                for each in _references(value).values()
                if not isinstance(each, float)
            )
        else:
            held = contents(value)  # type: ignore[assignment]
        return any(isinstance(each, Tensor | np.ndarray | float | bytearray) for each in held)

    def _private(self, value: Any) -> Any:
        if self._needs_copy(value):
            with suppress(TypeError, RuntimeError, copy.Error):  # the checks notice what is shared
                return self.copy(value)
        return value


def _references(function: FunctionType) -> dict[tuple[str, Any], Any]:
    """What the function can reach without being given it. A library's globals do not count."""
    found: dict[tuple[str, Any], Any] = {}
    for place, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            found["cell", place] = cell.cell_contents
    found |= {("default", i): value for i, value in enumerate(function.__defaults__ or ())}
    found |= {("keyword", name): value for name, value in (function.__kwdefaults__ or {}).items()}
    if is_users(function):
        names = sorted(global_names(function.__code__) & function.__globals__.keys())
        found |= {("global", name): function.__globals__[name] for name in names}
    return found


def _methods(instance: Any) -> dict[str, Any]:
    """The members of the user's classes that calling the instance can reach by name."""
    classes = [each for each in reversed(type(instance).__mro__) if is_users(each)]
    members = {name: member for each in classes for name, member in vars(each).items()}
    found: dict[str, Any] = {}
    wanted = list(_ENTRIES) if members else []
    while wanted:
        name = wanted.pop()
        if name in members and name not in found:
            member = members[name]
            if isinstance(member, FunctionType):
                wanted += [n for code in nested_code(member.__code__) for n in code.co_names]
            elif hasattr(type(member), "__get__"):
                continue
            found[name] = member
    return found
