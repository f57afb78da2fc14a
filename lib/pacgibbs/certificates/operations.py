"""What a module computes, as the operations of one forward pass with their constants.

Two modules with the same list compute the same function, unless Python has looked at a value on
the way, and so might take another branch on other inputs.
"""

import hashlib
import inspect
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from pacgibbs.certificates.weights import raw_bytes
from pacgibbs.intake.calling import Call, output_parts
from pacgibbs.intake.data import rows
from pacgibbs.intake.reads import FunctionWatcher, Watcher, storage_of

# Ways out of torch that are no operation.
_EXITS = ("numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "apply_", "map_")


@dataclass(frozen=True)
class Trace:
    digest: str | None  # of the operations. None if they are not the whole function.
    unused: list[str]  # the parameters and buffers that were not read


def traced(module: nn.Module, call: Call, inputs: Any) -> Trace:
    """`module` is frozen here, since that can change how torch multiplies. So pass a copy."""
    prepared = rows.copied(call.prepared(module, inputs))
    for parameter in module.parameters():
        parameter.requires_grad = False
    operations = _Operations(module, prepared)
    with FunctionWatcher(_EXITS, operations.leave), operations:
        outputs = call.apply(module, prepared)
    operations.note("result", output_parts(outputs)[0])
    held = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    unused = [n for n, x in held if nn.parameter.is_lazy(x) or storage_of(x) not in operations.read]
    return Trace(operations.hasher.hexdigest()[:32] if operations.whole else None, unused)


class _Operations(Watcher):
    def __init__(self, module: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.packages = {type(part).__module__.partition(".")[0] for part in module.modules()}
        self.hasher, self.whole, self.count = hashlib.sha256(), True, 0
        self.names = WeakIdKeyDictionary()  # of tensors
        self.read = WeakIdKeyDictionary()  # storages
        self.varying = WeakIdKeyDictionary()  # storages whose values depend on the inputs
        self._made(rows.columns(inputs), varies=True)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        if function.namespace == "profiler":
            return function(*args, **(kw or {}))
        with torch._C.DisableTorchFunction():
            self.note(str(function), (args, kw))
            result = function(*args, **(kw or {}))
            varies = self.varies((args, kw))
            if varies and _shows_values(function, args):
                self._looked()
            self._made(result, varies)
        return result

    def note(self, what: str, arguments: Any) -> None:
        self.hasher.update(f"{what} {tree_map(self._name, arguments)}\n".encode())

    def leave(self, tensor: Tensor, _: Any) -> None:
        self.note("exit", tensor)
        self.whole &= not self.varies(tensor)

    def varies(self, values: Any) -> bool:
        tensors = filter(torch.is_tensor, tree_leaves(values))
        return any(storage_of(each) in self.varying for each in tensors)

    def _made(self, values: Any, varies: bool) -> None:
        for tensor in filter(torch.is_tensor, tree_leaves(values)):
            self.count += 1
            self.names[tensor] = self.count
            if varies:
                self.varying[storage_of(tensor)] = True

    def _name(self, value: Any) -> Any:
        """A tensor that no operation made goes by its values."""
        if isinstance(value, torch.ScriptObject):  # packed, quantised weights
            return tree_map(self._name, value.__getstate__())
        if not isinstance(value, Tensor):
            return value
        self.read[storage_of(value)] = True
        if value in self.names:
            return f"tensor {self.names[value]}"
        with torch.utils._python_dispatch._disable_current_modes():
            return value.dtype, value.shape, hashlib.sha256(raw_bytes(value)).hexdigest()

    def _looked(self) -> None:
        """A released layer, such as BERT with its mask, branches as its version says."""
        package = _running_package()
        with suppress(metadata.PackageNotFoundError):
            if package in self.packages and not _is_editable(
                found := metadata.distribution(package)
            ):
                self.note("looked", f"{package} {found.version}")
                return
        self.whole = False


def _shows_values(function: Any, args: Any) -> bool:
    """Whether its result is a Python value, as of `item`, or has a shape that values decide."""
    if function is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    telling = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return any(tag in function.tags for tag in telling)


def _running_package() -> str:
    """Whose Python asked for this operation. Scripted code has none."""
    frame = inspect.currentframe()
    while frame and (name := frame.f_globals.get("__name__", "")) != "torch.nn.modules.module":
        package = name.partition(".")[0]
        if package not in ("pacgibbs", "torch") or name.startswith("torch.nn."):
            return package
        frame = frame.f_back
    return ""


def _is_editable(found: metadata.Distribution) -> bool:
    """Or otherwise not from an index, so that its code can change under one version."""
    installer = (found.read_text("INSTALLER") or "").strip()
    return installer != "conda" and (not installer or bool(found.read_text("direct_url.json")))
