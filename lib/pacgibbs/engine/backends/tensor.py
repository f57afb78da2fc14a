"""The rough back end: tensor.cu, whose products are in bfloat16. Nothing in a bound may use it."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.engine.backends.fused import Fused, Program
from pacgibbs.engine.backends.kernel import checked_arguments
from pacgibbs.network import CLASSES, PARAMETERS, SHAPES, TENSOR_SIZES

SOURCE = Path(__file__).with_name("tensor.cu")
THREADS, SHARED_BYTES = 256, 162_560
_SHARE = 32  # examples a block: a multiple of 8 that does not depend on the number of chains
_MOST_PARTS = 256


def has_room(device: torch.device) -> bool:
    """An A100 and an H100 have the instructions and the shared memory. Smaller GPUs do not."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return bool(gpu.major >= 8 and gpu.shared_memory_per_block_optin >= SHARED_BYTES)


class TensorCores:
    name = "tensor"

    def __init__(self, exact: Fused) -> None:
        shared = {"pack": 0, "logits": SHARED_BYTES, "loss_and_gradient": SHARED_BYTES}
        self.device, self._exact = exact.device, exact
        self._program, self._order = (
            Program(SOURCE, THREADS, shared, exact.device),
            _order().to(exact.device),
        )

    def logits(self, weights: Tensor, images: Tensor, index: Tensor) -> Tensor:
        own, *examples = checked_arguments("cuda", weights, images, index)[:3]
        (chains, count), scores = index.shape, weights.new_empty(*index.shape, CLASSES)
        tensors, share = (own, self._packed(own, chains), *examples, scores), 2 * _SHARE
        self._program.launch(
            "logits", (math.ceil(count / share), chains), tensors, len(images), count, share
        )
        return scores

    def loss_and_gradient(
        self,
        weights: Tensor,
        images: Tensor,
        labels: Tensor | None,
        index: Tensor,
        factors: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if labels is None:  # PathNorm, and the measures that read logits
            return self._exact.loss_and_gradient(weights, images, labels, index, factors)
        own, *examples = checked_arguments("cuda", weights, images, index, labels, factors)
        chains, count = index.shape
        share = max(_SHARE, 8 * math.ceil(count / (8 * _MOST_PARTS)))
        parts = weights.new_empty(chains, math.ceil(count / share), PARAMETERS + 1)
        tensors = own, self._packed(own, chains), *examples, parts
        self._program.launch(
            "loss_and_gradient", (parts.shape[1], chains), tensors, len(images), count, share
        )
        return self._exact.total(parts)

    def _packed(self, weights: Tensor | None, chains: int) -> Tensor:
        """Each chain's filters, two to a word."""
        packed = self._order.new_empty(chains, len(self._order) // 2)
        self._program.launch(
            "pack", (packed.shape[1] // THREADS, chains), (weights, self._order, packed)
        )
        return packed


def _order() -> Tensor:
    """The number of the weight at each place in the packed filters, or −1 for a zero.

    The four layers come first. Then the last two, turned for the way back, and the second layer's
    four phases, since it has a stride.
    """
    numbers = torch.arange(PARAMETERS, dtype=torch.int32).split(TENSOR_SIZES)
    there = [part.view(shape) for part, shape in zip(numbers[::2], SHAPES[::2], strict=True)]
    _, strided, third, fourth = (each.transpose(0, 1).flip(2, 3) for each in there)
    phases = [strided[:, :, y::2, x::2] for y in (1, 0) for x in (1, 0)]
    return torch.cat([_fragments(each) for each in (*there, fourth, third, *phases)])


def _fragments(filters: Tensor) -> Tensor:
    """[row, channel, dy, dx] as the left operands of mma.m16n8k16, in pairs of them."""
    matrix = filters.permute(0, 2, 3, 1).flatten(1)
    matrix = functional.pad(matrix, (0, -matrix.shape[1] % 32, 0, 16 - CLASSES), value=-1)
    # From (half of the rows, lane / 4, step, half of K, lane % 4, pair) to (step, lane, register,
    # pair).
    return matrix.view(2, 8, -1, 2, 4, 2).permute(2, 1, 4, 3, 0, 5).flatten()
