"""`predictor.train` at scale: many at once, two ways to stop, and a loop that can resume."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs.checkpoints import resumable
from pacgibbs.engine import graphs
from pacgibbs.engine.backends.dense import linear
from pacgibbs.predictor import GapNetwork, Predictor, balancing_weights, rebalanced_batches, split

Snapshots = Tensor | Sequence[Tensor]  # the weights of many networks, a row for each
_SCORED_AT_ONCE = 512


class _QuickLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if self.out_features == 1:
            return (inputs * self.weight).sum(-1, keepdim=True) + self.bias
        return linear(inputs, self.weight, self.bias)


class _QuickNetwork(GapNetwork):
    Linear = _QuickLinear


class _QuickPredictor(Predictor):
    def affine(self, number: int, features: Tensor) -> Tensor:
        return linear(features, *self.pairs[number])


@dataclass(frozen=True)
class TrainedPredictor:
    predictor: Predictor  # as it was after the best epoch
    best_epoch: int
    validation_errors: list[float]  # the mean absolute error after each epoch


class Training:
    """Each of `stoppings` keeps the epoch that it finds best. None goes by the validation error.

    A generator draws a rebalanced resample of the validation set, whose predictions are compared
    with the labels in their original order. That is a slip in the authors' code.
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
        self.weights, self.gaps = weights, gaps
        self.generator, self.batch_size = generator, batch_size
        self.validation, self.training = split(len(gaps), val_ratio, generator)
        self.chances = balancing_weights(gaps[self.training])
        balance, count = balancing_weights(gaps[self.validation]), len(self.validation)
        self.compared = [
            slice(None) if each is None else torch.multinomial(balance, count, True, generator=each)
            for each in stoppings
        ]
        self.network = _QuickNetwork(len(weights[0]), width, generator)
        self.network.norm.num_batches_tracked = None  # which no checkpoint keeps
        self.trained = nn.ParameterList(self.network.parameters())
        self.mean, self.variance = self.network.norm.buffers()
        self.optimiser = graphs.adam(self.trained, lr=lr)  # a GPU can replay its step
        self.errors: list[float] = []
        # For each way of stopping: its least error so far, that epoch, and the predictor then.
        self.best: dict[int, tuple[float, int, list[Tensor]]] = {}

    def batches(self) -> Sequence[Tensor]:
        return rebalanced_batches(self.training, self.chances, self.batch_size, self.generator)

    def step(self, batch: Tensor) -> None:
        self.optimiser.zero_grad()
        self.network.loss(self._rows(batch), self.gaps[batch]).backward()
        self.optimiser.step()

    @torch.no_grad()
    def validate(self) -> None:
        now, labels = _QuickPredictor(**vars(self.network.frozen())), self.gaps[self.validation]
        blocks = self.validation.split(_SCORED_AT_ONCE)
        predicted = torch.cat([now.predict(self._rows(block)) for block in blocks])
        self.errors.append(float(functional.l1_loss(predicted, labels)))
        for rule, rows in enumerate(self.compared):
            error = float(functional.l1_loss(predicted[rows], labels))
            if error < self.best.get(rule, (math.inf,))[0]:
                self.best[rule] = error, len(self.errors), [now.scale, now.shift, *now.layers]

    def results(self) -> list[TrainedPredictor]:
        if len(self.best) < len(self.compared):
            raise ValueError("the predictor's validation error was never finite. Lower its rate.")
        found = []
        for rule in range(len(self.compared)):
            _, epoch, (scale, shift, *layers) = self.best[rule]
            found.append(TrainedPredictor(Predictor(scale, shift, layers), epoch, self.errors))
        return found

    def _rows(self, index: Tensor) -> Tensor:
        """A batch at a time, so that the zoo is never copied."""
        if isinstance(self.weights, Tensor):
            return self.weights[index]
        return torch.stack([self.weights[row] for row in index.tolist()])


def train_together(
    trainings: Sequence[Training], epochs: int, tick: Callable[[], object] = lambda: None
) -> None:
    """One training's steps are too small to fill a GPU, so each has a lane and they take turns."""
    device = trainings[0].gaps.device
    steps = [_in_its_lane(each) for each in trainings]
    names = "trained", "mean", "variance", "optimiser", "generator", "errors", "best"
    state = {
        f"{name} {i}": getattr(each, name) for i, each in enumerate(trainings) for name in names
    }
    for _ in resumable(epochs, **state):
        orders = [each.batches() for each in trainings]
        graphs.join_lanes(device)
        for batches in zip_longest(*orders):
            for step, batch in zip(steps, batches, strict=True):
                if batch is not None:
                    step(batch)
        graphs.join_lanes(device)
        for each in trainings:
            each.validate()
        tick()


def _in_its_lane(training: Training) -> Callable[[Tensor], None]:
    device = training.gaps.device
    lane, slot = graphs.lane(device), graphs.Slot(device)
    captured = graphs.Captured(
        lambda: training.step(slot.value),
        lambda: [training.mean, training.variance, *graphs.state_of(training.optimiser)],
        device,
    )

    def step(batch: Tensor) -> None:
        with lane:
            slot.put(batch)
            captured()

    return step
