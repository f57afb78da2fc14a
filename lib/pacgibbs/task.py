"""A data set on a back end: what it takes to show networks to a measure, and to score them."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from pacgibbs import network
from pacgibbs.backends import Backend, differentiable_loss
from pacgibbs.data import Data, load
from pacgibbs.measures import Hypotheses
from pacgibbs.protocols import Protocol
from pacgibbs.sampler import Batch


@dataclass(frozen=True)
class Split:
    images: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Scores:
    """One network's bounded cross-entropy and 0-1 loss on each example, in float64."""

    loss: Tensor
    error: Tensor


@dataclass(frozen=True, eq=False)
class Task:
    backend: Backend
    train: Split
    test: Split

    def scores(self, weights: Tensor, split: Split) -> Scores:
        index = torch.arange(len(split.labels), device=weights.device).unsqueeze(0)
        logits = self.backend.logits(weights.unsqueeze(0), split.images, index)[0].double()
        # Overflowed logits predict nothing, so they must not count as right or as wrong.
        error = (
            (logits.argmax(1) != split.labels).double().where(logits.isfinite().all(1), torch.nan)
        )
        return Scores(network.bounded_cross_entropy(logits, split.labels), error)

    def on_batch(
        self, weights: Tensor, reference: Tensor, batch: Batch, protocol: Protocol
    ) -> Hypotheses:
        """The chains as a measure sees them at one step of sampling."""

        def loss(split: Split, index: Tensor) -> Tensor:
            return differentiable_loss(self.backend, weights, split.images, split.labels, index)

        def test_risk() -> Tensor:
            count, shape = len(self.test.labels), batch.examples.shape[1:]
            rows = [
                torch.randint(count, shape, generator=g, device=g.device) for g in batch.generators
            ]
            return loss(self.test, torch.stack(rows))

        def response_to_ones(values: Tensor) -> Tensor:
            first = torch.zeros_like(batch.examples[:, :1])
            return differentiable_loss(self.backend, values, self._ones, None, first)

        risk = cache(lambda: loss(self.train, batch.examples))
        return Hypotheses(
            weights, reference, _layer_sizes(protocol), risk, cache(test_risk), response_to_ones
        )

    def on_whole_sets(
        self,
        weights: Tensor,
        reference: Tensor,
        risk: Tensor,
        test_risk: Tensor,
        protocol: Protocol,
    ) -> Hypotheses:
        """One network as a measure sees it in a bound, given its risks on whole sets."""
        h = weights_only(weights, reference, protocol)
        return replace(h, risk=lambda: risk.reshape(1), test_risk=lambda: test_risk.reshape(1))

    @cached_property
    def _ones(self) -> Tensor:
        return torch.ones_like(self.train.images[:1])


def weights_only(weights: Tensor, reference: Tensor, protocol: Protocol) -> Hypotheses:
    """One network, for measures that read no data. In float64, since α multiplies the result."""

    def no_data() -> Tensor:
        raise ValueError("this measure reads a risk, so it needs Task.on_whole_sets")

    def response_to_ones(values: Tensor) -> Tensor:
        return network.logits(values[0], values.new_ones(1, 28, 28)).sum(1)

    rows = weights.double().unsqueeze(0), reference.double().unsqueeze(0)
    return Hypotheses(*rows, _layer_sizes(protocol), no_data, no_data, response_to_ones)


def load_task(data: Data, backend: Backend) -> Task:
    train, test = (
        Split(*(torch.from_numpy(array).to(backend.device) for array in (part.images, part.labels)))
        for part in load(data)
    )
    return Task(backend, train, test)


def _layer_sizes(protocol: Protocol) -> tuple[int, ...]:
    return network.TENSOR_SIZES if protocol.splits_biases else network.LAYER_SIZES
