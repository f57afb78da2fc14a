"""NEURAL at scale: quick layers, many predictors side by side, and a training that can resume."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.checkpoints import resumable
from pacgibbs.engine import graphs
from pacgibbs.engine.backends.dense import frozen_linear, linear
from pacgibbs.predictor import Layer, Predictor, Snapshots, Training, hidden_layers, perceptron
from pacgibbs.support.files import Arrays

_BLOCK = 16


class InBlocks(Predictor):
    """A product's rounding depends on its shape, so fixed blocks keep a chain's result independent
    of its neighbours. Padding is cheap: the real cost is reading the layers.
    """

    def from_features(self, features: Tensor) -> Tensor:
        padded = functional.pad(features, (0, 0, 0, -len(features) % _BLOCK))
        gaps = [perceptron(block, self._hidden, self.layers) for block in padded.split(_BLOCK)]
        return torch.cat(gaps)[: len(features)]

    @cached_property
    def _hidden(self) -> list[Layer]:
        pairs = zip(self.layers[:-2:2], self.layers[1:-2:2], strict=True)
        return [frozen_linear(matrix, bias, _BLOCK) for matrix, bias in pairs]


class _Stacked(Predictor):
    def from_features(self, features: Tensor) -> Tensor:
        def stacked_linear(inputs: Tensor, matrices: Tensor, biases: Tensor) -> Tensor:
            return torch.baddbmm(biases[:, None], inputs, matrices.mT)

        return perceptron(features, hidden_layers(self.layers, stacked_linear), self.layers)


def side_by_side(predictors: Sequence[Predictor]) -> Predictor:
    """From weights [predictors, rows, D] to gaps [predictors, rows], in one product a layer."""
    columns = zip(*((each.scale, each.shift, *each.layers) for each in predictors), strict=True)
    scale, shift, *layers = (torch.stack(column) for column in columns)
    return _Stacked(scale[:, None], shift[:, None], layers)


def arrays_of(predictor: Predictor) -> Arrays:
    """Plain arrays, so that loading a predictor runs no code."""
    layers = {f"layer_{i}": layer for i, layer in enumerate(predictor.layers)}
    tensors = {"scale": predictor.scale, "shift": predictor.shift, **layers}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def predictor_from(arrays: Mapping[str, Any], device: torch.device | str = "cpu") -> Predictor:
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    layers = [tensors[f"layer_{i}"] for i in range(len(tensors) - 2)]
    return InBlocks(tensors["scale"], tensors["shift"], layers)


def training_of(
    weights: Snapshots,
    gaps: Tensor,
    generator: torch.Generator,
    stoppings: Sequence[torch.Generator | None],
    *,
    lr: float,
    **shape: Any,
) -> Training:
    """With Adam, in a form whose step a GPU can replay."""
    adam = partial(graphs.adam, lr=lr)
    return Training(weights, gaps, generator, stoppings, optimiser=adam, linear=linear, **shape)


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
