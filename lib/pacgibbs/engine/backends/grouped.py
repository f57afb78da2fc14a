"""The PyTorch back end, for where neither kernel can be used.

Each chain is one group of a grouped convolution, so a batch of chains takes four calls. The
memory layouts are chosen so that a chain's result does not depend on how many run beside it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.network import CLASSES, SHAPES, SLOPE, STRIDES, TENSOR_SIZES, bounded_cross_entropy
from pacgibbs.support.precision import exact_float32


def grouped_logits(weights: Tensor, images: Tensor) -> Tensor:
    """Scores [chains, examples, 10] for weights [chains, D], images [chains, examples, 28, 28]."""
    chains, examples = images.shape[:2]
    # With one group, and with three on AVX2, torch adds in another order and so rounds differently.
    if chains in (1, 3):
        padded = torch.cat([weights, weights[:1].detach()]), torch.cat([images, images[:1]])
        return grouped_logits(*padded)[:chains]
    parts = weights.split(TENSOR_SIZES, dim=1)
    maps = images.transpose(0, 1).contiguous(memory_format=torch.channels_last)
    for layer, stride in enumerate(STRIDES):
        filters = parts[2 * layer].reshape(-1, *SHAPES[2 * layer][1:])
        bias = parts[2 * layer + 1].reshape(-1)
        maps = functional.conv2d(maps, filters, bias, stride, padding=1, groups=chains)
        maps = functional.leaky_relu(maps, SLOPE)
    pooled = maps.contiguous().mean((2, 3))
    return pooled.view(examples, chains, CLASSES).transpose(0, 1).contiguous()


class Grouped:
    name = "grouped"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def logits(self, weights: Tensor, images: Tensor, index: Tensor) -> Tensor:
        size = max(4096 // len(weights), 64) if weights.is_cuda else 256  # bounds the maps' memory
        with torch.no_grad(), exact_float32():
            return torch.cat([grouped_logits(weights, images[i]) for i in index.split(size, 1)], 1)

    def loss_and_gradient(
        self,
        weights: Tensor,
        images: Tensor,
        labels: Tensor | None,
        index: Tensor,
        factors: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), exact_float32():
            weights = weights.detach().requires_grad_()
            scores = grouped_logits(weights, images[index])
            each = scores if labels is None else bounded_cross_entropy(scores, labels[index])
            each = each if factors is None else each * factors
            loss = (each.sum(2) if labels is None else each).mean(1)
            return loss.detach(), torch.autograd.grad(loss.sum(), weights)[0]
