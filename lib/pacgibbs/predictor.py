"""NEURAL: a network that reads another network's weights and predicts its gap (Appendix D.3.1).

Weights are scaled to unit norm and batch-normalised, then pass three leaky-ReLU layers. The
output is squared. A trained predictor is plain arrays, so loading one runs no code.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pacgibbs.backends.dense import Layer, frozen_linear, linear
from pacgibbs.measures import Measure

BINS = 50
SMALLEST_BIN = 0.01
_BLOCK = 16
_EPSILON = 1e-30  # stands for the paper's 0, which torch refuses


@dataclass(frozen=True)
class Predictor:
    """Batch normalisation appears as the affine map that it becomes after training."""

    scale: Tensor
    shift: Tensor
    layers: Sequence[Tensor]  # weights [outputs, inputs] and biases [outputs], alternating

    def predict(self, weights: Tensor, normalise: bool = True) -> Tensor:
        """The predicted gap for each row of `weights`."""
        inputs = weights.to(self.scale.dtype)
        inputs = functional.normalize(inputs, dim=1) if normalise else inputs
        # A matrix product's rounding depends on its shape, so fixed blocks keep a chain's result
        # independent of its neighbours. Padding is cheap: the real cost is reading the layers.
        padded = functional.pad(inputs * self.scale + self.shift, (0, 0, 0, -len(inputs) % _BLOCK))
        gaps = [_perceptron(block, self._hidden, self.layers) for block in padded.split(_BLOCK)]
        return torch.cat(gaps)[: len(inputs)].to(weights.dtype)

    @cached_property
    def _hidden(self) -> list[Layer]:
        return [frozen_linear(matrix, bias, _BLOCK) for matrix, bias in _pairs(self.layers)]

    def arrays(self) -> dict[str, NDArray[Any]]:
        layers = {f"layer_{i}": layer for i, layer in enumerate(self.layers)}
        tensors = {"scale": self.scale, "shift": self.shift, **layers}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def predictor_from(
    arrays: Mapping[str, NDArray[Any]], device: torch.device | str = "cpu"
) -> Predictor:
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    layers = [tensors[f"layer_{i}"] for i in range(len(tensors) - 2)]
    return Predictor(tensors["scale"], tensors["shift"], layers)


def neural_measure(predictor: Predictor, normalise: bool) -> Measure:
    return lambda h: predictor.predict(h.weights, normalise)


def _pairs(layers: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The hidden layers' matrices and biases."""
    return list(zip(layers[:-2:2], layers[1:-2:2], strict=True))


def _perceptron(inputs: Tensor, hidden: Sequence[Layer], layers: Sequence[Tensor]) -> Tensor:
    for layer in hidden:
        inputs = functional.leaky_relu(layer(inputs))
    return ((inputs * layers[-2]).sum(1) + layers[-1]).square()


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


@dataclass(frozen=True)
class Fit:
    predictor: Predictor  # as it was after the best epoch
    best_epoch: int
    validation_errors: list[float]  # the mean absolute error after each epoch


def fit_predictor(
    weights: Tensor,
    gaps: Tensor,
    generator: torch.Generator,
    *,
    width: int,
    epochs: int,
    batch_size: int,
    val_ratio: float,
    lr: float,
) -> Fit:
    """Minimise the mean absolute error with Adam on rebalanced batches, and keep the best epoch."""
    order = torch.randperm(len(gaps), generator=generator, device=gaps.device)
    cut = round(val_ratio * len(gaps))
    validation, training = order[:cut], order[cut:]
    if cut < 1 or len(training) < 2:
        raise ValueError(f"{len(gaps)} snapshots are too few to split with val_ratio {val_ratio}")
    inputs, chances = functional.normalize(weights, dim=1), balancing_weights(gaps[training])
    mean, offset = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[0])
    variance, gain = torch.ones_like(inputs[0]), torch.ones_like(inputs[0])
    layers = initial_layers((inputs.shape[1], width, width, width, 1), generator)
    optimiser = torch.optim.Adam(
        [p.requires_grad_() for p in (gain, offset, *layers)], lr, fused=True
    )
    hidden = [partial(linear, matrix=matrix, bias=bias) for matrix, bias in _pairs(layers)]
    best, errors = None, []
    for epoch in range(1, epochs + 1):
        # Whole batches only: a last batch of one repeated snapshot would have no variance.
        draws = batch_size * math.ceil(len(training) / batch_size)
        for batch in training[torch.multinomial(chances, draws, True, generator=generator)].split(
            batch_size
        ):
            features = functional.batch_norm(
                inputs[batch], mean, variance, gain, offset, True, 0.1, _EPSILON
            )
            optimiser.zero_grad()
            functional.l1_loss(_perceptron(features, hidden, layers), gaps[batch]).backward()
            optimiser.step()
        with torch.no_grad():
            scale = gain / (variance + _EPSILON).sqrt()
            shift = offset - mean * scale
            predicted = _perceptron(inputs[validation] * scale + shift, hidden, layers)
            errors.append(float(functional.l1_loss(predicted, gaps[validation])))
        if errors[-1] < (errors[best[0] - 1] if best else math.inf):
            best = (epoch, Predictor(scale, shift, [layer.detach().clone() for layer in layers]))
    if best is None:
        raise ValueError(f"the predictor's validation error was never finite, with lr {lr}")
    return Fit(best[1], best[0], errors)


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
