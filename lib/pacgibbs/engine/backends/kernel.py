"""The CPU back end: a checked wrapper around kernel.c."""

import ctypes
import threading
from typing import Any

import torch
from torch import Tensor

from pacgibbs.network import CLASSES, PARAMETERS


class Kernel:
    name = "kernel"
    device = torch.device("cpu")

    def __init__(self, library: ctypes.CDLL) -> None:
        pointer, size = ctypes.c_void_p, ctypes.c_int64
        library.workspace_bytes.restype = size
        library.in_range.argtypes = [size, size, pointer, pointer]
        library.logits.argtypes = (pointer, size, size, *[pointer] * 4)
        library.loss_and_gradient.argtypes = (pointer, size, size, *[pointer] * 7)
        self._library = library
        self._thread = threading.local()

    def logits(self, weights: Tensor, images: Tensor, index: Tensor) -> Tensor:
        inputs = self._checked(weights, images, index)[:3]
        scores = torch.empty(*index.shape, CLASSES, dtype=torch.float32)
        self._library.logits(self._workspace(), *index.shape, *_pointers(*inputs, scores))
        return scores

    def loss_and_gradient(
        self,
        weights: Tensor,
        images: Tensor,
        labels: Tensor | None,
        index: Tensor,
        factors: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = self._checked(weights, images, index, labels, factors)
        loss = torch.empty(len(weights), dtype=torch.float32)
        gradient = torch.empty(weights.shape, dtype=torch.float32)
        pointers = _pointers(*inputs, loss, gradient)
        self._library.loss_and_gradient(self._workspace(), *index.shape, *pointers)
        return loss, gradient

    def _workspace(self) -> int:
        if not hasattr(self._thread, "workspace"):  # torch aligns its storage to 64 bytes
            size = self._library.workspace_bytes()
            self._thread.workspace = torch.zeros(size, dtype=torch.uint8)
        return int(self._thread.workspace.data_ptr())

    def _checked(self, weights: Tensor, images: Tensor, *rest: Any) -> list[Tensor | None]:
        given = checked_arguments("cpu", weights, images, *rest)
        if not self._library.in_range(rest[0].numel(), len(images), *_pointers(*given[2:4])):
            limits = f"0..{len(images) - 1}, and labels in 0..{CLASSES - 1}"
            raise ValueError(f"index must lie in {limits}")
        return given


def checked_arguments(
    device: str,
    weights: Tensor,
    images: Tensor,
    index: Tensor,
    labels: Tensor | None = None,
    factors: Tensor | None = None,
) -> list[Tensor | None]:
    """A kernel trusts its pointers, so every shape, type and device is checked first."""

    def require(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device.type != device:
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name} must be {dtype} of shape {shape} on {device}, not {found}")
        return tensor.contiguous()

    chains, examples, count = weights.shape[0], images.shape[0], index.shape[-1]
    return [
        require("weights", weights, torch.float32, chains, PARAMETERS),
        require("images", images, torch.float32, examples, 28, 28),
        require("index", index, torch.int64, chains, count),
        require("labels", labels, torch.int64, examples),
        require("factors", factors, torch.float32, chains, count, *[CLASSES] * (labels is None)),
    ]


def _pointers(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
