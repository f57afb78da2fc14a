"""A module and its examples, seen as functions of one flat vector of trainable weights."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs import network
from pacgibbs.backends import choose_backend, choose_device, differentiable_loss
from pacgibbs.certificates import examples, models
from pacgibbs.certificates.models import Count, Factory
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.validation import checked


class Flat:
    def __init__(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        self.model, self.x = model, models.as_inputs(model, x)
        self.y, self.device = y.to(self.x.device), self.x.device
        self.classes = models.require_fixed_classifier(model, self.x[: examples.BLOCK])
        models.require_labels(y, self.classes)
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.sizes = tuple(parameter.numel() for parameter in self.trainable.values())

    def layer_sizes(self, splits_biases: bool) -> tuple[int, ...]:
        sizes: Counter[str] = Counter()
        for name, parameter in self.trainable.items():
            sizes[name if splits_biases else name.rpartition(".")[0]] += parameter.numel()
        return tuple(sizes.values())

    def weights(self) -> Tensor:
        flat = torch.cat([parameter.detach().flatten() for parameter in self.trainable.values()])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    def _named(self, weights: Tensor) -> dict[str, Tensor]:
        parts = zip(self.trainable.items(), weights.split(self.sizes), strict=True)
        return {name: part.view(like.shape).to(like.dtype) for (name, like), part in parts}

    def outputs(self, weights: Tensor, x: Tensor) -> Tensor:
        raw = torch.func.functional_call(self.model, self._named(weights), (x,))
        return models.as_scores(raw, len(x))

    def loss(self, weights: Tensor, index: Tensor) -> Tensor:
        """The mean bounded cross-entropy."""
        scores = self.outputs(weights, self.x[index])
        return network.bounded_cross_entropy(scores, self.y[index]).mean()

    def fitting_loss(self, weights: Tensor, index: Tensor) -> Tensor:
        """The loss for ordinary training, which need not be bounded."""
        return functional.cross_entropy(self.outputs(weights, self.x[index]), self.y[index])

    @torch.no_grad()
    def scores(self, weights: Tensor, index: Tensor) -> Tensor:
        return torch.cat([self.outputs(weights, self.x[i]) for i in index.split(examples.BLOCK)])

    @torch.no_grad()
    def count(self, weights: Tensor, index: Tensor) -> tuple[nn.Module, Count]:
        """The model with these weights, and the errors that this very model makes."""
        for name, part in self._named(weights).items():
            self.trainable[name].copy_(part)
        model = models.frozen_copy(self.model)
        blocks = ((self.x[i], self.y[i]) for i in index.split(examples.BLOCK))
        count = models.count_errors(model, blocks)
        return model.cpu(), count


class FastFlat(Flat):
    """The paper's network, on the fast back end."""

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        super().__init__(model, x, y)
        self.backend, self.images = choose_backend(self.device.type), self.x.reshape(-1, 28, 28)

    def loss(self, weights: Tensor, index: Tensor) -> Tensor:
        return differentiable_loss(self.backend, weights[None], self.images, self.y, index[None])[0]

    fitting_loss = loss

    def scores(self, weights: Tensor, index: Tensor) -> Tensor:
        return self.backend.logits(weights.detach().float()[None], self.images, index[None])[0]


@dataclass(frozen=True)
class Problem:
    flat: Flat
    sample: Tensor  # the indices that the bound scores
    prior_sample: Tensor  # the others


def prepare(
    factory: Factory,
    data: Any,
    prior_ratio: float,
    independent_weights: bool,
    device: str,
    generator: torch.Generator,
) -> Problem:
    """Build the model, and split the examples at random. Call this inside `seeded`."""
    checked("prior_ratio", prior_ratio, "lie in [0, 1)", lambda x: (x >= 0) & (x < 1))
    chosen = choose_device(device)
    x, y = examples.gather(data)
    for_prior = round(prior_ratio * len(y))
    if prior_ratio and not 2 <= for_prior < len(y):
        raise ValueError(f"{len(y)} examples are too few to split with prior_ratio {prior_ratio}")
    model = models.build(factory, x, independent_weights).to(chosen)
    usual = all(p.requires_grad and p.dtype == torch.float32 for p in model.parameters())
    flat = (FastFlat if type(model) is network.PaperNetwork and usual else Flat)(model, x, y)
    order = torch.randperm(len(y), generator=generator).to(chosen)
    return Problem(flat, order[for_prior:], order[:for_prior])


def default_epochs(count: int, least: int = 10) -> int:
    """Enough passes over `count` examples to make a thousand steps."""
    return max(least, math.ceil(1000 / math.ceil(count / BATCH_SIZE)))


def minibatches(index: Tensor, steps: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Shuffled passes, in even batches: batch normalisation cannot train on a last one of 1."""
    while steps > 0:
        shuffled = index[torch.randperm(len(index), generator=generator).to(index.device)]
        parts = shuffled.tensor_split(math.ceil(len(index) / BATCH_SIZE))
        yield from parts[:steps]
        steps -= len(parts)


def fit(flat: Flat, index: Tensor, epochs: int, lr: float, generator: torch.Generator) -> Tensor:
    """Train with Adam on these examples alone. Only here can batch normalisation learn."""
    weights = flat.weights().requires_grad_()
    steps = epochs * math.ceil(len(index) / BATCH_SIZE)
    optimiser = torch.optim.Adam([weights], lr, fused=True)
    flat.model.train()
    for step, batch in enumerate(minibatches(index, steps, generator)):
        optimiser.param_groups[0]["lr"] = lr * min((step + 1) / (0.1 * steps), 1 - step / steps)
        optimiser.zero_grad()
        flat.fitting_loss(weights, batch).backward()
        optimiser.step()
    models.stop_training(flat.model)
    if not weights.isfinite().all():
        raise ValueError(f"training diverged to NaN. Scale the inputs, or lower lr from {lr}.")
    return weights.detach()
