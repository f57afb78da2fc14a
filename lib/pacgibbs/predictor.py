"""NEURAL: a network that reads another network's weights and predicts its gap (Appendix D.3.1).

Weights are scaled to unit norm and batch-normalised, and then pass three leaky-ReLU layers. The
output is squared. It learns from snapshots of many trainings, whose gaps are known.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs.measures import Measure

BINS = 50
SMALLEST_BIN = 0.01
_SCORED_AT_ONCE = 512
_EPSILON = 1e-30  # stands for the paper's 0, which torch refuses

Layer = Callable[[Tensor], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor], Tensor]  # as `functional.linear`
Snapshots = Tensor | Sequence[Tensor]  # the weights of many networks, a row for each


@dataclass(frozen=True)
class Predictor:
    """Batch normalisation appears as the affine map that it becomes after training."""

    scale: Tensor
    shift: Tensor
    layers: Sequence[Tensor]  # weights [outputs, inputs] and biases [outputs], alternating

    def predict(self, weights: Tensor, normalise: bool = True) -> Tensor:
        """The predicted gap for each row of `weights`."""
        inputs = weights.to(self.scale.dtype)
        if normalise:
            inputs = functional.normalize(inputs, dim=-1)
        return self.from_features(inputs * self.scale + self.shift).to(weights.dtype)

    def from_features(self, features: Tensor) -> Tensor:
        return perceptron(features, hidden_layers(self.layers), self.layers)


def neural_measure(predictor: Predictor, normalise: bool) -> Measure:
    return lambda h: predictor.predict(h.weights, normalise)


def hidden_layers(layers: Sequence[Tensor], linear: Linear = functional.linear) -> list[Layer]:
    def layer(matrix: Tensor, bias: Tensor, inputs: Tensor) -> Tensor:
        return linear(inputs, matrix, bias)

    pairs = zip(layers[:-2:2], layers[1:-2:2], strict=True)
    return [partial(layer, matrix, bias) for matrix, bias in pairs]


def perceptron(inputs: Tensor, hidden: Sequence[Layer], layers: Sequence[Tensor]) -> Tensor:
    for layer in hidden:
        inputs = functional.leaky_relu(layer(inputs))
    return ((inputs * layers[-2]).sum(-1) + layers[-1]).square()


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
class TrainedPredictor:
    predictor: Predictor  # as it was after the best epoch
    best_epoch: int
    validation_errors: list[float]  # the mean absolute error after each epoch


class Training:
    """One predictor, which minimises the mean absolute error on rebalanced batches.

    Each of `stoppings` keeps the epoch that it finds best. None goes by the validation error. A
    generator draws a rebalanced resample of the validation set, whose predictions are compared with
    the labels in their original order. That is a slip in the authors' code.
    """

    def __init__(
        self,
        weights: Snapshots,
        gaps: Tensor,
        generator: torch.Generator,
        stoppings: Sequence[torch.Generator | None],
        *,
        width: int,
        batch_size: int,
        val_ratio: float,
        optimiser: Callable[[nn.ParameterList], torch.optim.Optimizer],
        linear: Linear = functional.linear,
    ) -> None:
        self.weights, self.gaps = weights, gaps
        self.generator, self.batch_size = generator, batch_size
        order = torch.randperm(len(gaps), generator=generator, device=gaps.device)
        cut = round(val_ratio * len(gaps))
        self.validation, self.training = order[:cut], order[cut:]
        if cut < 1 or len(self.training) < 2:
            raise ValueError(
                f"{len(gaps)} snapshots are too few to split with val_ratio {val_ratio}"
            )
        self.chances = balancing_weights(gaps[self.training])
        balance = balancing_weights(gaps[self.validation])
        self.compared = [
            slice(None) if each is None else torch.multinomial(balance, cut, True, generator=each)
            for each in stoppings
        ]
        self.mean, self.variance = torch.zeros_like(weights[0]), torch.ones_like(weights[0])
        layers = initial_layers((len(self.mean), width, width, width, 1), generator)
        self.trained = nn.ParameterList([self.variance.clone(), self.mean.clone(), *layers])
        self.gain, self.offset, *self.layers = self.trained
        self.hidden, self.optimiser = hidden_layers(self.layers, linear), optimiser(self.trained)
        self.errors: list[float] = []
        # For each way of stopping: its least error so far, that epoch, and the predictor then.
        self.best: dict[int, tuple[float, int, list[Tensor]]] = {}

    def batches(self) -> Sequence[Tensor]:
        # Whole batches only: a last batch of one repeated snapshot would have no variance.
        draws = self.batch_size * math.ceil(len(self.training) / self.batch_size)
        chosen = torch.multinomial(self.chances, draws, True, generator=self.generator)
        return self.training[chosen].split(self.batch_size)

    def step(self, batch: Tensor) -> None:
        features = functional.batch_norm(
            _unit_rows(self.weights, batch),
            running_mean=self.mean,
            running_var=self.variance,
            weight=self.gain,
            bias=self.offset,
            training=True,
            eps=_EPSILON,
        )
        self.optimiser.zero_grad()
        predicted = perceptron(features, self.hidden, self.layers)
        functional.l1_loss(predicted, self.gaps[batch]).backward()
        self.optimiser.step()

    @torch.no_grad()
    def validate(self) -> None:
        scale = self.gain / (self.variance + _EPSILON).sqrt()
        scale = scale.where(self.variance > _EPSILON, 0)  # a weight that is always 0 says nothing
        shift, labels = self.offset - self.mean * scale, self.gaps[self.validation]
        blocks = (_unit_rows(self.weights, i) for i in self.validation.split(_SCORED_AT_ONCE))
        predicted = torch.cat(
            [perceptron(x * scale + shift, self.hidden, self.layers) for x in blocks]
        )
        self.errors.append(float(functional.l1_loss(predicted, labels)))
        for rule, rows in enumerate(self.compared):
            error = float(functional.l1_loss(predicted[rows], labels))
            if error < self.best.get(rule, (math.inf,))[0]:
                kept = [scale, shift, *(layer.detach().clone() for layer in self.layers)]
                self.best[rule] = error, len(self.errors), kept

    def results(self) -> list[TrainedPredictor]:
        if len(self.best) < len(self.compared):
            raise ValueError("the predictor's validation error was never finite. Lower its rate.")
        found = []
        for rule in range(len(self.compared)):
            _, epoch, (scale, shift, *layers) = self.best[rule]
            found.append(TrainedPredictor(Predictor(scale, shift, layers), epoch, self.errors))
        return found


def _unit_rows(weights: Snapshots, index: Tensor) -> Tensor:
    """Normalised a batch at a time, so that the zoo is never copied."""
    if isinstance(weights, Tensor):
        return functional.normalize(weights[index], dim=1)
    return functional.normalize(torch.stack([weights[row] for row in index.tolist()]), dim=1)
