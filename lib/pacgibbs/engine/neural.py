"""A trained NEURAL at scale: quick layers, many predictors side by side, and its arrays."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.engine.backends.dense import Layer, frozen_linear
from pacgibbs.predictor import Predictor
from pacgibbs.support.files import Arrays

_BLOCK = 16


class InBlocks(Predictor):
    """A product's rounding depends on its shape, so fixed blocks keep a chain's result independent
    of its neighbours. Padding is cheap: the real cost is reading the layers.
    """

    def from_features(self, features: Tensor) -> Tensor:
        padded = functional.pad(features, (0, 0, 0, -len(features) % _BLOCK))
        gaps = [Predictor.from_features(self, block) for block in padded.split(_BLOCK)]
        return torch.cat(gaps)[: len(features)]

    def affine(self, number: int, features: Tensor) -> Tensor:
        return self._hidden[number](features)

    @cached_property
    def _hidden(self) -> list[Layer]:
        return [frozen_linear(matrix, bias, _BLOCK) for matrix, bias in self.pairs[:-1]]


class _Stacked(Predictor):
    def affine(self, number: int, features: Tensor) -> Tensor:
        matrices, biases = self.pairs[number]
        return torch.baddbmm(biases[:, None], features, matrices.mT)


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
