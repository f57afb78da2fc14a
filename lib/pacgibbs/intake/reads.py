"""Watching a model run, to learn which values it really reads."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from pacgibbs.intake.copying import contents, registered

# Plain Python numbers are settings, such as a slope or a scale. This many could be a layer.
_SETTINGS = 16
_EXITS = ("numpy", "__array__", "tolist", "item", "__float__")
_KEEPS_VALUES = ("_to_copy", "clone", "clamp")


class Reads:
    """What a model has read, beyond its parameters, its buffers, its inputs and its own results.

    Initialising and training take many rates and limits, so there `counts_numbers` is off.
    """

    def __init__(self, model: Any, counts_numbers: bool = True) -> None:
        self.model, self.counts_numbers = model, counts_numbers
        self.strays: list[Tensor] = []
        self.packed = False  # quantised weights, which are hidden from view
        self.leaves_torch = False
        self._origins = WeakIdKeyDictionary()  # the operation that last wrote each storage
        self._numbers: set[float] = set()
        self._exits, self._exported = 0, list[Any]()

    @contextmanager
    def watching(self, inputs: Any) -> Iterator[None]:
        self._wrote((inputs, registered(self.model)), "given")
        self._numbers, self._exits, self._exported = set(), 0, []
        with FunctionWatcher(_EXITS, self._exit), _Operations(self):
            yield
        self.leaves_torch |= max(len(self._numbers) * self.counts_numbers, self._exits) > _SETTINGS

    def origin(self, tensor: Tensor) -> str:
        """The name of the operation that computed it, such as "sigmoid"."""
        return str(self._origins.get(storage_of(tensor), ""))

    def unregistered(self) -> list[str]:
        """A phrase for each thing that was read and is neither a parameter nor a buffer."""
        found = list(dict.fromkeys(map(self.named, self.strays)))
        if self.packed:
            found.append("packed, quantised weights")
        if self.leaves_torch:
            found.append("numbers that it handles outside torch")
        return found

    def named(self, tensor: Tensor) -> str:
        modules = self.model.named_modules() if isinstance(self.model, nn.Module) else ()
        for prefix, module in modules:
            for name, value in vars(module).items():
                if any(address(each) == address(tensor) for each in _arrays(value)):
                    return f"the plain attribute {f'{prefix}.{name}'.lstrip('.')!r}"
        return f"a tensor of shape {tuple(tensor.shape)}"

    def _wrote(self, values: Any, operation: str) -> None:
        for value in tree_leaves(values):
            if isinstance(value, Tensor):
                self._origins[storage_of(value)] = operation

    def _read(self, values: Any) -> None:
        for value in tree_leaves(values):
            if isinstance(value, float):
                self._numbers.add(value)
            elif isinstance(value, torch.ScriptObject):
                self.packed = True
            elif isinstance(value, Tensor) and value.numel() and not self.origin(value):
                self._wrote(value, "stray")
                if len(self.strays) < 64:  # a model may make one from an array at every call
                    self.strays.append(value)

    def _operation(self, name: str, arguments: Any, result: Any) -> None:
        if name == "lift_fresh" and not self.origin(result):  # made from Python's or numpy's data
            if result.numel() == 1:
                self._numbers.add(result.item())
            elif result.numel() > 1024 or not self._is_harmless(result):
                self._read(result)
        else:
            self._read(arguments)
        source = arguments[0][0] if arguments[0] else None
        if isinstance(source, Tensor) and isinstance(result, Tensor):
            is_view = storage_of(source) is storage_of(result) and not name.endswith("_")
            name = self.origin(source) or name if is_view or name in _KEEPS_VALUES else name
            if name == "log" and self.origin(source) == "sigmoid":
                name = "log_sigmoid_forward"
        self._wrote(result, name.rstrip("_"))

    def _is_harmless(self, made: Tensor) -> bool:
        """Whether the values are written out in the code, or are lengths on their way back."""
        if made.tolist() in self._exported:
            return True
        if made.numel() > _SETTINGS or not self.counts_numbers:
            return made.numel() <= _SETTINGS
        parts = self.model.modules() if isinstance(self.model, nn.Module) else ()
        codes = [getattr(type(part).__dict__.get("forward"), "__code__", None) for part in parts]
        codes += contents(self.model)
        constants = tree_leaves([each.co_consts for each in codes if isinstance(each, CodeType)])
        literals = [0, *(each for each in constants if isinstance(each, int | float))]
        allowed = torch.tensor(literals, dtype=torch.float64).to(made.dtype).tolist()
        return set(made.flatten().tolist()) <= set(allowed)

    def _exit(self, tensor: Tensor, result: Any) -> None:
        self._read(tensor)
        if tensor.is_floating_point() or tensor.ndim > 1:
            self._exits += tensor.numel()
        else:
            self._exported.append(np.asarray(result).tolist())


def address(values: Any) -> int:
    """Where a tensor's or an array's values lie. Equal for two that share them."""
    if isinstance(values, np.ndarray):
        return int(values.ctypes.data)
    return values.untyped_storage().data_ptr() if values.layout == torch.strided else id(values)


def _arrays(value: Any) -> list[Any]:
    leaves = tree_leaves(value)
    held = [p for each in leaves if isinstance(each, nn.Module) for p in each.parameters()]
    own = [each for each in leaves if isinstance(each, Tensor | np.ndarray)]
    return own + (held if isinstance(value, list | tuple) else [])


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler


class _Operations(Watcher):
    """Sees every operation on tensors, in scripted code too."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        result = function(*args, **(kw or {}))
        if function.namespace == "profiler":
            return result
        with torch._C.DisableTorchFunction():
            self.reads._operation(function.__name__.partition(".")[0], (args, kw), result)
        return result


class FunctionWatcher(TorchFunctionMode):
    """Tells `notice` the input and the result of these functions, which need be no operation."""

    def __init__(self, names: Collection[str], notice: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self.names, self.notice = names, notice

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        result = function(*args, **(kw or {}))
        if getattr(function, "__name__", "").removeprefix("special_") in self.names:
            self.notice(args[0] if args else kw["input"], result)
        return result
