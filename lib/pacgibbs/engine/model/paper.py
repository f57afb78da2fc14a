"""The paper's network, whose loss, gradient and scores come from a fast back end."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pacgibbs import network
from pacgibbs.engine.backends import Backend, rough_backend
from pacgibbs.engine.model import AT_ONCE, Model
from pacgibbs.engine.model.deferred import Term, is_transformed, with_gradient


class PaperModel(Model):
    """`scores` and `loss` can enter a bound, so they use `backend`. Training may use `rough`."""

    def __init__(self, backend: Backend) -> None:
        names = (f"layers.{i}.{kind}" for i in range(4) for kind in ("weight", "bias"))
        self.shapes = dict(zip(names, network.SHAPES, strict=True))
        self.backend, self.device, self.dtype = backend, backend.device, torch.float32
        self.rough, self.reuses_weights = rough_backend(backend), True
        self._ones = torch.ones(1, 28, 28, device=self.device)

    def initial(self, generator: torch.Generator) -> Tensor:
        return network.initial_weights(generator).to(self.device)

    def known_logits(self, scores: Tensor, weights: Tensor, x: Any, index: Tensor) -> Tensor:
        return super().known_logits(scores.float(), weights, x, index)

    def scores(self, weights: Tensor, x: Tensor, index: Tensor) -> Tensor:
        return self.backend.logits(weights.detach().float(), x.view(-1, 28, 28), index)

    def logits(self, weights: Tensor, x: Tensor, index: Tensor) -> Tensor:
        if is_transformed():
            return self.plain_logits(weights, x, index)
        return self.known_logits(self.scores(weights, x, index), weights, x, index)

    def loss(
        self, weights: Tensor, x: Tensor, y: Tensor, index: Tensor, factors: Tensor | None = None
    ) -> Tensor:
        if is_transformed() or not (weights.requires_grad and torch.is_grad_enabled()):
            return super().loss(weights, x, y, index, factors)

        def part(start: int, weights: Tensor) -> Tensor:
            some = slice(start, start + AT_ONCE)
            own = index[:, some], None if factors is None else factors[:, some]
            mean = self.mean_loss(self.plain_logits(weights, x, own[0]), y[own[0]], own[1])
            return mean * own[0].shape[1] / index.shape[1]

        terms = [partial(part, start) for start in range(0, index.shape[1], AT_ONCE)]
        return self._by_backend(weights, terms, x.view(-1, 28, 28), y, index, factors)

    def fitting_loss(self, weights: Tensor, x: Tensor, y: Tensor, index: Tensor) -> Tensor:
        return self._roughened.loss(weights, x, y, index)

    @cached_property
    def _roughened(self) -> "PaperModel":
        return PaperModel(self.rough)

    def gradient(
        self, weights: Tensor, x: Tensor, y: Tensor, index: Tensor, factors: Tensor | None
    ) -> Tensor:
        return self.rough.loss_and_gradient(weights, x.view(-1, 28, 28), y, index, factors)[1]

    def response_to_ones(self, weights: Tensor, x: Any, squares_frozen: bool = False) -> Tensor:
        def plain(weights: Tensor) -> Tensor:
            return torch.cat([network.logits(w, self._ones.to(w.dtype)).sum(1) for w in weights])

        if weights.dtype != torch.float32 or is_transformed():
            return plain(weights)
        first = torch.zeros(len(weights), 1, dtype=torch.long, device=self.device)
        return self._by_backend(weights, [plain], self._ones, None, first)

    def _by_backend(self, weights: Tensor, terms: Sequence[Term], *examples: Any) -> Tensor:
        weights = weights.float()
        return with_gradient(*self.backend.loss_and_gradient(weights, *examples), terms, weights)

    def pullback(self, x: Tensor, index: Tensor) -> Term:
        def pulled_back(weights: Tensor, outer: Tensor) -> Tensor:
            images, factors = x.view(-1, 28, 28), outer * index.shape[1]
            _, gradient = self.backend.loss_and_gradient(
                weights.float(), images, None, index, factors
            )
            return gradient.to(weights.dtype)

        return pulled_back

    def plain_logits(self, weights: Tensor, x: Tensor, index: Tensor) -> Tensor:
        pairs = zip(weights.float(), x.view(-1, 28, 28)[index], strict=True)
        return torch.stack([network.logits(*pair) for pair in pairs])
