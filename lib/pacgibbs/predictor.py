"""NEURAL: a network that reads another network's weights and predicts its gap (Appendix D.3.1).

Weights are scaled to unit norm and batch-normalised, and then pass three leaky-ReLU layers. The
output is squared. It learns from snapshots of many trainings, whose gaps are known.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs.measures import Measure

BINS = 50
SMALLEST_BIN = 0.01
_EPSILON = 1e-30  # stands for the paper's 0, which torch refuses


class GapNetwork(nn.Module):
    Linear: type[nn.Linear] = nn.Linear

    def __init__(self, inputs: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        sizes = inputs, width, width, width, 1
        self.norm = nn.BatchNorm1d(inputs, eps=_EPSILON, device=generator.device)
        self.layers = nn.ModuleList(self.Linear(*pair, device="meta") for pair in pairwise(sizes))
        drawn = zip(self.layers.state_dict(), initial_layers(sizes, generator), strict=True)
        self.layers.load_state_dict(dict(drawn), assign=True)

    def forward(self, weights: Tensor) -> Tensor:
        features = self.norm(functional.normalize(weights, dim=1))
        *hidden, last = self.layers
        for layer in hidden:
            features = functional.leaky_relu(layer(features))
        return last(features).squeeze(1).square()

    def loss(self, weights: Tensor, gaps: Tensor) -> Tensor:
        """The mean absolute error."""
        return functional.l1_loss(self(weights), gaps)

    @torch.no_grad()
    def frozen(self) -> "Predictor":
        mean, variance = self.norm.running_mean, self.norm.running_var
        assert mean is not None and variance is not None
        scale = self.norm.weight / (variance + _EPSILON).sqrt()
        scale = scale.where(variance > _EPSILON, 0)  # a weight that is always 0 says nothing
        layers = [each.clone() for each in self.layers.parameters()]
        return Predictor(scale, self.norm.bias - mean * scale, layers)


def train(
    weights: Tensor,
    gaps: Tensor,
    generator: torch.Generator,
    *,
    width: int,
    epochs: int,
    batch_size: int,
    val_ratio: float,
    lr: float,
) -> "Predictor":
    """Learn the gaps from a row of weights for each snapshot, and keep the best epoch."""
    validation, training = split(len(gaps), val_ratio, generator)
    network = GapNetwork(weights.shape[1], width, generator)
    optimiser = torch.optim.Adam(network.parameters(), lr)
    chances, best, least = balancing_weights(gaps[training]), network.frozen(), math.inf
    for _ in range(epochs):
        for batch in rebalanced_batches(training, chances, batch_size, generator):
            optimiser.zero_grad()
            network.loss(weights[batch], gaps[batch]).backward()
            optimiser.step()
        predictor = network.frozen()
        error = float(functional.l1_loss(predictor.predict(weights[validation]), gaps[validation]))
        if error < least:
            best, least = predictor, error
    return best


def split(count: int, val_ratio: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The snapshots that validate, and those that train."""
    order = torch.randperm(count, generator=generator, device=generator.device)
    cut = round(val_ratio * count)
    if cut < 1 or count - cut < 2:
        raise ValueError(f"{count} snapshots are too few to split with val_ratio {val_ratio}")
    return order[:cut], order[cut:]


def rebalanced_batches(
    rows: Tensor, chances: Tensor, size: int, generator: torch.Generator
) -> Sequence[Tensor]:
    """One epoch. Whole batches only: a last one of one repeated snapshot has no variance."""
    draws = size * math.ceil(len(rows) / size)
    return rows[torch.multinomial(chances, draws, True, generator=generator)].split(size)


def merged_bins(gaps: Tensor) -> Tensor:
    """The bin of each gap, among 50 even bins merged upwards until each holds 1% of the gaps.

    The top bin has no higher neighbour, so if it is too small it joins the one below.
    """
    edges = torch.linspace(float(gaps.min()), float(gaps.max()), BINS + 1, device=gaps.device)
    fine = torch.bucketize(gaps, edges[1:-1].to(gaps.dtype), right=True)
    merged, current, held = [], 0, 0
    for count in torch.bincount(fine, minlength=BINS).tolist():
        merged.append(current)
        held += count
        if held >= SMALLEST_BIN * len(gaps):
            current, held = current + 1, 0
    return torch.tensor(merged, device=gaps.device).clamp_max(current - 1)[fine]


def balancing_weights(gaps: Tensor) -> Tensor:
    """A probability for each gap, inverse to the size of its bin, so bins weigh the same."""
    bins = merged_bins(gaps)
    inverse = 1 / torch.bincount(bins)[bins].double()
    return inverse / inverse.sum()


def initial_layers(sizes: Sequence[int], generator: torch.Generator) -> list[Tensor]:
    def uniform(limit: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=generator.device).uniform_(
            -limit, limit, generator=generator
        )

    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [
            uniform(math.sqrt(6 / (inputs + outputs)), outputs, inputs),
            uniform(inputs**-0.5, outputs),
        ]
    return layers


@dataclass(frozen=True)
class Predictor:
    """A trained `GapNetwork`. Its batch normalisation has become an affine map."""

    scale: Tensor
    shift: Tensor
    layers: Sequence[Tensor]  # weights [outputs, inputs] and biases [outputs], alternating

    def predict(self, weights: Tensor, normalise: bool = True) -> Tensor:
        """The predicted gap for each row of `weights`. The released code does not `normalise`."""
        inputs = weights.to(self.scale.dtype)
        if normalise:
            inputs = functional.normalize(inputs, dim=-1)
        return self.from_features(inputs * self.scale + self.shift).to(weights.dtype)

    def from_features(self, features: Tensor) -> Tensor:
        *hidden, (last, last_bias) = self.pairs
        for number in range(len(hidden)):
            features = functional.leaky_relu(self.affine(number, features))
        return ((features * last).sum(-1) + last_bias).square()

    def affine(self, number: int, features: Tensor) -> Tensor:
        return functional.linear(features, *self.pairs[number])

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's matrix and bias."""
        return list(zip(self.layers[::2], self.layers[1::2], strict=True))


def neural_measure(predictor: Predictor, normalise: bool) -> Measure:
    return lambda h: predictor.predict(h.weights, normalise)
