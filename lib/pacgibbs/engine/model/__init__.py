"""A network as a function of one flat vector of weights, for a batch of chains."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.engine.losses import CLASSIFICATION, Losses
from pacgibbs.engine.model.deferred import Term, deferred, is_transformed
from pacgibbs.support.precision import BLOCK

AT_ONCE = 2048  # the most examples for which autograd keeps a graph
_LIGHT_AT_ONCE = 16_384  # the same for a light model


class Model(ABC):
    """Row k of `weights` [chains, D] is applied to the examples that row k of `index` names.

    `model.paper` has the paper's network, and `intake.module` any torch module.
    """

    shapes: Mapping[str, tuple[int, ...]]  # of the trainable tensors, by name
    device: torch.device
    dtype: torch.dtype  # of the flat weights
    reuses_weights: bool  # as a convolution does, so that an example costs more than D products
    losses: Losses = CLASSIFICATION
    together = False  # it runs several chains in one call, by vmap
    is_light = False  # so cheap on one example that a call costs more than a block of them does

    @abstractmethod
    def initial(self, generator: torch.Generator) -> Tensor:
        """A new initialisation."""

    @abstractmethod
    def plain_logits(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        """Scores [chains, examples, classes], by ordinary operations that autograd follows."""

    @abstractmethod
    def response_to_ones(self, weights: Tensor, x: Any, squares_frozen: bool = False) -> Tensor:
        """The summed logits [chains] for an input of ones."""

    def inputs(self, x: Any, index: Tensor) -> Any:
        """These examples, as the network receives them."""
        return x[index]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes.values()))

    def layer_sizes(self, splits_biases: bool) -> tuple[int, ...]:
        if splits_biases:
            return self.sizes
        sizes: Counter[str] = Counter()
        for name, size in zip(self.shapes, self.sizes, strict=True):
            sizes[name.rpartition(".")[0]] += size
        return tuple(sizes.values())

    def in_use(self, weights: Tensor) -> Tensor:
        """With the entries that a layer keeps fixed put back."""
        return weights

    @property
    def plain(self) -> "Model":
        """The model that measures read, whose weights are those that this one uses."""
        return self

    def as_used(self, weights: Tensor) -> Tensor:
        """Rows of this model's weights, as those of `plain`."""
        return self.in_use(weights)

    def layers(self, weights: Tensor) -> dict[str, Tensor]:
        """One network's weights, by name and in their shapes."""
        flat = self.in_use(weights).reshape(-1)
        parts = zip(self.shapes.items(), flat.split(self.sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def logits(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        """Scores [chains, examples, classes] for any number of examples, differentiable twice."""
        if index.shape[1] <= (_LIGHT_AT_ONCE if self.is_light else AT_ONCE) or is_transformed():
            return self.plain_logits(weights, x, index)
        return self.known_logits(self.scores(weights, x, index), weights, x, index)

    def known_logits(self, scores: Tensor, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        """`scores`, already computed at `weights`, with their derivatives."""
        if self.is_light and index.shape[1] <= _LIGHT_AT_ONCE:
            again = self.plain_logits(weights, x, index)  # cheaper than a pass for each derivative
            return scores + (again - again.detach()).nan_to_num()

        def block(start: int, weights: Tensor) -> Tensor:
            found = self.plain_logits(weights, x, index[:, start : start + AT_ONCE])
            return functional.pad(found, (0, 0, start, index.shape[1] - start - found.shape[1]))

        terms = [partial(block, start) for start in range(0, index.shape[1], AT_ONCE)]
        return deferred(scores, terms, weights, self.pullback(x, index))

    def pullback(self, x: Any, index: Tensor) -> Term | None:
        """A quicker way than autograd from a gradient in the logits to one in the weights."""
        return None

    @torch.no_grad()
    def scores(self, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        """The logits with no gradient."""
        parts = index.split(AT_ONCE if self.is_light else BLOCK, 1)
        return torch.cat([self.plain_logits(weights, x, part) for part in parts], 1)

    def loss(
        self, weights: Tensor, x: Any, y: Tensor, index: Tensor, factors: Tensor | None = None
    ) -> Tensor:
        """The mean smooth loss [chains], each example's times its factor."""
        return self.mean_loss(self.logits(weights, x, index), y[index], factors)

    def mean_loss(self, logits: Tensor, labels: Tensor, factors: Tensor | None) -> Tensor:
        losses = self.losses.smooth(logits, labels)
        return (losses if factors is None else losses * factors).mean(1)

    def gradient(
        self, weights: Tensor, x: Any, y: Tensor, index: Tensor, factors: Tensor | None
    ) -> Tensor:
        """That of `loss`, as [chains, D], for a caller that needs no more of it."""
        shares = weights.new_ones(len(weights))
        return derivative(lambda w: self.loss(w, x, y, index, factors), weights, shares)

    def fitting_loss(self, weights: Tensor, x: Any, y: Tensor, index: Tensor) -> Tensor:
        return self.losses.fitting(self.logits(weights, x, index), y[index]).mean(1)


def derivative(values: Term, weights: Tensor, shares: Tensor) -> Tensor:
    """The gradient of each row's value in its own weights, times that row's share."""
    with torch.enable_grad():
        found = values(weights := weights.detach().requires_grad_())
    if not found.requires_grad:
        raise ValueError("the model's outputs have no gradient in its parameters")
    return torch.autograd.grad(found, weights, shares)[0]
