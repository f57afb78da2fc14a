"""Minibatches that favour the examples whose gradients are large, and correct for that.

Most examples are easy and add nothing to the gradient, so this removes much of its noise. A bound
never depends on how its gradients were estimated.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pacgibbs.engine.task import Scores

_EVEN_SHARE = 0.2  # of the chances, so that no example's factor exceeds 5
_AT_ONCE = 2**16  # examples drawn in one call


def pulls(scores: Scores) -> Tensor:
    """The size of each example's gradient in its logits, under the bounded cross-entropy."""
    floor, squeezed = math.exp(-4), (-4 * scores.loss).exp()
    right = ((squeezed - floor) / (1 - 2 * floor)).clamp(0, 1)
    return (right * (1 - right) / squeezed).nan_to_num(1)


def batches(
    index: Tensor, hardness: Tensor | None, shape: tuple[int, int], generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Endless batches [chains, size] of `index`, each with the factors that make it unbiased."""
    chains, size = shape
    while size >= len(index):
        yield index.expand(chains, -1), None
    chances = torch.ones(len(index), dtype=torch.float64, device=index.device)
    if hardness is not None:
        relative = (hardness + 1e-12) / (hardness + 1e-12).mean()
        chances = _EVEN_SHARE + (1 - _EVEN_SHARE) * relative.double()
    edges, factors = chances.cumsum(0)[:-1] / len(index), chances.reciprocal().float()
    while True:
        count = max(_AT_ONCE // (chains * size), 1)
        points = torch.rand(
            count, *shape, generator=generator, dtype=torch.float64, device=index.device
        )
        chosen = torch.searchsorted(edges, points)
        yield from zip(index[chosen], factors[chosen], strict=True)
