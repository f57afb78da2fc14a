"""Training NEURAL on snapshots of networks and their gaps (Appendix D.3.1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs import graphs
from pacgibbs.backends.dense import linear
from pacgibbs.checkpoints import resumable
from pacgibbs.predictor import (
    Predictor,
    balancing_weights,
    hidden_pairs,
    initial_layers,
    perceptron,
)

_SCORED_AT_ONCE = 512
_EPSILON = 1e-30  # stands for the paper's 0, which torch refuses

Snapshots = Tensor | Sequence[Tensor]  # the weights of many networks, a row for each


@dataclass(frozen=True)
class TrainedPredictor:
    predictor: Predictor  # as it was after the best epoch
    best_epoch: int
    validation_errors: list[float]  # the mean absolute error after each epoch


class Training:
    """One predictor, which minimises the mean absolute error with Adam on rebalanced batches.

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
        lr: float,
    ) -> None:
        self.weights, self.gaps, self.generator, self.batch_size = (
            weights,
            gaps,
            generator,
            batch_size,
        )
        order = torch.randperm(len(gaps), generator=generator, device=gaps.device)
        cut = round(val_ratio * len(gaps))
        self.validation, self.training = order[:cut], order[cut:]
        if cut < 1 or len(self.training) < 2:
            raise ValueError(
                f"{len(gaps)} snapshots are too few to split with val_ratio {val_ratio}"
            )
        self.chances, balance = (
            balancing_weights(gaps[i]) for i in (self.training, self.validation)
        )
        self.compared = [
            slice(None) if each is None else torch.multinomial(balance, cut, True, generator=each)
            for each in stoppings
        ]
        self.mean, self.variance = torch.zeros_like(weights[0]), torch.ones_like(weights[0])
        layers = initial_layers((len(self.mean), width, width, width, 1), generator)
        self.trained = nn.ParameterList([self.variance.clone(), self.mean.clone(), *layers])
        self.gain, self.offset, *self.layers = self.trained
        self.hidden = [partial(linear, matrix=m, bias=b) for m, b in hidden_pairs(self.layers)]
        self.optimiser, self.batch = graphs.adam(self.trained, lr), graphs.Slot(gaps.device)
        self.errors: list[float] = []
        self.best: dict[
            int, tuple[float, int, list[Tensor]]
        ] = {}  # each rule's error, epoch, layers

    def batches(self) -> Sequence[Tensor]:
        # Whole batches only: a last batch of one repeated snapshot would have no variance.
        draws = self.batch_size * math.ceil(len(self.training) / self.batch_size)
        chosen = torch.multinomial(self.chances, draws, True, generator=self.generator)
        return self.training[chosen].split(self.batch_size)

    def step(self) -> None:
        inputs, norm = _unit_rows(self.weights, self.batch.value), (self.gain, self.offset)
        features = functional.batch_norm(
            inputs, self.mean, self.variance, *norm, True, 0.1, _EPSILON
        )
        self.optimiser.zero_grad()
        predicted = perceptron(features, self.hidden, self.layers)
        functional.l1_loss(predicted, self.gaps[self.batch.value]).backward()
        self.optimiser.step()

    def tensors(self) -> list[Tensor]:
        """All that a step changes."""
        return [self.mean, self.variance, *graphs.state_of(self.optimiser)]

    @torch.no_grad()
    def validate(self) -> None:
        scale = self.gain / (self.variance + _EPSILON).sqrt()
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
        chosen = (self.best[rule] for rule in range(len(self.compared)))
        return [
            TrainedPredictor(Predictor(k[0], k[1], k[2:]), epoch, self.errors)
            for _, epoch, k in chosen
        ]


def train_together(trainings: Sequence[Training], epochs: int) -> None:
    """One training's steps are too small to fill a GPU, so each has a lane and they take turns."""
    device = trainings[0].gaps.device
    lanes = [graphs.lane(device) for _ in trainings]
    steps = [graphs.Captured(each.step, each.tensors, device) for each in trainings]
    names = "trained", "mean", "variance", "optimiser", "generator", "errors", "best"
    state = {
        f"{name} {i}": getattr(each, name) for i, each in enumerate(trainings) for name in names
    }
    for _ in resumable(epochs, **state):
        orders = [each.batches() for each in trainings]
        graphs.join_lanes(device)
        for batches in zip_longest(*orders):
            for each, lane, step, batch in zip(trainings, lanes, steps, batches, strict=True):
                if batch is not None:
                    with lane:
                        each.batch.put(batch)
                        step()
        graphs.join_lanes(device)
        for each in trainings:
            each.validate()


def _unit_rows(weights: Snapshots, index: Tensor) -> Tensor:
    """Normalised a batch at a time, so that the zoo is never copied."""
    if isinstance(weights, Tensor):
        return functional.normalize(weights[index], dim=1)
    return functional.normalize(torch.stack([weights[row] for row in index.tolist()]), dim=1)
