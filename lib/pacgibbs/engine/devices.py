"""Choosing between the CPU and a GPU, and making the two compute alike."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from pacgibbs.support.validation import one_of


def require_cuda() -> None:
    """This opens no GPU, so that a worker still can."""
    if not torch.cuda.is_available():
        raise ValueError(f"device is cuda, but torch {torch.__version__} finds no CUDA device here")


def choose_device(device: str = "auto") -> torch.device:
    """This also starts CUDA, so that its generators exist to be seeded."""
    one_of("device", device, ("auto", "cpu", "cuda"))
    if device == "cpu":
        return torch.device("cpu")
    if device == "cuda":
        require_cuda()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        float(torch.ones((), device="cuda").add(1))
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = (
            f"torch {torch.__version__} cannot drive this GPU ({first_line}). "
            "An older one, such as a V100, needs a build of torch for an older CUDA."
        )
        if device == "cuda":
            raise ValueError(f"device is cuda, but {reason}") from error
        warnings.warn(f"Using the CPU: {reason}", stacklevel=1)
        return torch.device("cpu")
    return torch.device("cuda")


def following(device: torch.device) -> AbstractContextManager[Any]:
    """Inside this, a tensor that a user's code keeps on the CPU joins those on the GPU."""
    return _Following() if device.type == "cuda" else nullcontext()


_moved = WeakIdKeyDictionary()


class _Following(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kw)) if isinstance(each, Tensor)]
        device = next((each.device for each in tensors if each.is_cuda), None)
        in_place = getattr(function, "__name__", "") in ("copy_", "to", "__setitem__")
        if device and not in_place and any(each.is_cpu and each.ndim for each in tensors):

            def moved(tensor: Tensor) -> Tensor:
                if tensor.is_cuda or tensor.requires_grad:
                    return tensor.to(device)
                if _moved.get(tensor, (None,))[0] != tensor._version:  # copied once, not each step
                    _moved[tensor] = tensor._version, tensor.to(device)
                return _moved[tensor][1]

            args, kw = tree_map_only(Tensor, moved, (args, kw))
        return function(*args, **(kw or {}))
