"""The ways to get the network's logits, loss and gradient for a batch of chains."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from pacgibbs.engine.backends import proving, tensor
from pacgibbs.engine.backends.compiler import SlowPathWarning as SlowPathWarning
from pacgibbs.engine.backends.compiler import library_or_warning
from pacgibbs.engine.backends.fused import Fused
from pacgibbs.engine.backends.grouped import Grouped
from pacgibbs.engine.backends.kernel import Kernel
from pacgibbs.engine.devices import choose_device


class Backend(Protocol):
    """Row k of `weights` [chains, D] is applied to the examples that row k of `index` names."""

    name: str
    device: torch.device

    def __hash__(self) -> int: ...

    def logits(self, weights: Tensor, images: Tensor, index: Tensor) -> Tensor:
        """Class scores [chains, examples, 10]."""

    def loss_and_gradient(
        self,
        weights: Tensor,
        images: Tensor,
        labels: Tensor | None,
        index: Tensor,
        factors: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Mean bounded cross-entropy [chains], and its gradient [chains, D].

        With no labels the loss is the sum of the logits, which is what PathNorm needs.
        `factors` multiply the terms: one for each example, or with no labels for each logit.
        """


def choose_backend(device: str = "auto") -> Backend:
    """The fastest back end on `device`, which is "auto", "cpu" or "cuda"."""
    chosen = choose_device(device)
    return _cuda_backend(torch.cuda.current_device()) if chosen.type == "cuda" else _cpu_backend()


@cache
def _cpu_backend() -> Backend:
    library = library_or_warning("kernel.c", "grouped PyTorch")
    return Kernel(library) if library else Grouped(torch.device("cpu"))


@cache
def _cuda_backend(number: int) -> Backend:
    """A kernel belongs to one GPU, so each has its own."""
    device = torch.device("cuda", number)
    return _proven(
        lambda: Fused(device), Grouped(device), "grouped PyTorch instead of the CUDA kernel"
    )


@cache
def rough_backend(exact: Backend) -> Backend:
    """One that may round to bfloat16, for what enters no bound. `exact` if there is none."""
    if not isinstance(exact, Fused) or not tensor.has_room(exact.device):
        return exact
    return _proven(
        lambda: tensor.TensorCores(exact), exact, "float32 instead of tensor cores", True
    )


def _proven(
    make: Callable[[], Backend], rival: Backend, otherwise: str, rough: bool = False
) -> Backend:
    try:
        error = proving.disagreement(kernel := make(), rough)
        if error <= (proving.ROUGH_TOLERANCE if rough else proving.TOLERANCE):
            return kernel
        reason = f"it disagrees with autograd, by {error:.1g}"
    except (RuntimeError, OSError, AssertionError, TypeError, ValueError) as failure:
        reason = f"it cannot run here ({failure})"
    warnings.warn(f"Using {otherwise}: {reason}.", SlowPathWarning, stacklevel=4)
    return rival


def largest_batch(backend: Backend) -> int:
    """How many chains to advance at once. A GPU takes as many as fit in half its free memory."""
    if backend.device.type == "cuda":
        return chains_that_fit(torch.cuda.mem_get_info(backend.device)[0])
    return 5 if backend.name == "kernel" else 8


def chains_that_fit(free_bytes: int) -> int:
    # A chain's feature maps and their gradients take about 10 MB, or twice that for Gap, and its
    # order of examples and its scores a few more. The cap bounds the work that a kill loses.
    return min(max(free_bytes // 2 // 2**25, 1), 256)
