"""A GPU's kernel is used only if it agrees with autograd on that GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs import network
from pacgibbs.support.randomness import stream

TOLERANCE = 1e-4
ROUGH_TOLERANCE = 5e-3  # against autograd that rounds alike


def expected(
    weights: Tensor,
    images: Tensor,
    labels: Tensor,
    index: Tensor,
    factors: Any = 1,
    rough: bool = False,
) -> tuple[Tensor, ...]:
    """The logits, loss and gradient by float64 autograd, which may round where tensor.cu does."""
    exact, logits_of = weights.double().requires_grad_(), _rough_logits if rough else network.logits
    with torch.enable_grad():
        logits = torch.stack([*map(logits_of, exact, images.double()[index])])
        loss = (factors * network.bounded_cross_entropy(logits, labels[index])).mean(1)
        return logits.detach(), loss.detach(), *torch.autograd.grad(loss.sum(), exact)


def _rough_logits(weights: Tensor, images: Tensor) -> Tensor:
    def rounded(values: Tensor) -> Tensor:
        return values + (values.bfloat16().double() - values).detach()

    parts, maps = weights.split(network.TENSOR_SIZES), rounded(images[:, None])
    for layer, stride in enumerate(network.STRIDES):
        filters = rounded(parts[2 * layer]).view(network.SHAPES[2 * layer])
        sums = functional.conv2d(maps, filters, parts[2 * layer + 1], stride, 1)
        sums.register_hook(rounded)
        maps = rounded(functional.leaky_relu(sums, network.SLOPE))
    return maps.mean((2, 3))


def disagreement(backend: Any, rough: bool = False) -> float:
    """The largest error, relative to float64 autograd on the CPU, for an odd batch of 2 chains."""
    weights, images, labels, index = example(2, 11, torch.device("cpu"))
    truth = expected(weights, images, labels, index, rough=rough)
    weights, images, labels, index = (
        t.to(backend.device) for t in (weights, images, labels, index)
    )
    found = (
        backend.logits(weights, images, index),
        *backend.loss_and_gradient(weights, images, labels, index),
    )
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(found, truth, strict=True)]
    return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())


def example(chains: int, count: int, device: torch.device) -> list[torch.Tensor]:
    generator = stream("proving")
    weights = torch.stack([2 * network.initial_weights(generator) for _ in range(chains)])
    images = torch.randn(100, 28, 28, generator=generator)
    labels, index = (
        torch.randint(n, s, generator=generator) for n, s in ((10, (100,)), (100, (chains, count)))
    )
    return [each.to(device) for each in (weights, images, labels, index)]
