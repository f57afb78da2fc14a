"""A Gaussian prior with one scale for each layer, and a Gaussian posterior over the same weights.

Within a layer the prior is the same in every direction. So the posterior may be diagonal in any
rotated coordinates, even ones that were found from the data, at no cost.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pacgibbs.support.prices import FORMS, SCALES

WIDEST = 2048  # a longer side of a matrix is not rotated


@dataclass(frozen=True)
class Axes:
    """The rotations of one layer's matrix. None stands for the identity."""

    shape: tuple[int, int]
    sides: tuple[Tensor | None, Tensor | None] = (None, None)
    widest: int = WIDEST

    @property
    def rotates(self) -> tuple[bool, bool]:
        rows, columns = self.shape
        return 1 < rows <= self.widest, 1 < columns <= self.widest

    def turned(self, values: Tensor, back: bool) -> Tensor:
        left, right = self._factors[back]
        matrix = values.reshape(*values.shape[:-1], *self.shape)
        matrix = matrix if left is None else left @ matrix
        return (matrix if right is None else matrix @ right).flatten(-2)

    @cached_property
    def _factors(self) -> list[tuple[Tensor | None, Tensor | None]]:
        """What multiplies the matrix on either side, on the way there and on the way back."""
        left, right = self.sides
        left_t, right_t = (None if side is None else side.T for side in self.sides)
        return [(left_t, right), (left, right_t)]


@dataclass(frozen=True)
class Basis:
    """An orthogonal map between flat weights and coordinates. A bias is a column of its matrix."""

    layers: Sequence[Axes]
    order: Tensor  # the weights' positions, layer by layer and row by row
    inverse: Tensor
    layer_of: Tensor  # of each coordinate

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(layer.shape) for layer in self.layers]

    def coordinates(self, weights: Tensor) -> Tensor:
        return self._turned(weights.index_select(-1, self.order), back=False)

    def weights(self, coordinates: Tensor) -> Tensor:
        return self._turned(coordinates, back=True).index_select(-1, self.inverse)

    def means(self, values: Tensor) -> Tensor:
        """The mean in each layer."""
        return torch.stack([part.mean() for part in values.split(self.sizes)])

    def to(self, dtype: torch.dtype) -> "Basis":
        def cast(axes: Axes) -> Axes:
            left, right = (None if side is None else side.to(dtype) for side in axes.sides)
            return replace(axes, sides=(left, right))

        return replace(self, layers=[cast(axes) for axes in self.layers])

    def _turned(self, values: Tensor, back: bool) -> Tensor:
        if values.shape[:-1] == (1,):  # torch multiplies plain matrices sooner than stacks of one
            return self._turned(values[0], back)[None]
        parts = zip(self.layers, values.split_with_sizes(self.sizes, -1), strict=True)
        return torch.cat([axes.turned(part, back) for axes, part in parts], -1)


def plain_basis(
    shapes: Mapping[str, tuple[int, ...]], device: torch.device, widest: int = WIDEST
) -> Basis:
    sizes = [math.prod(shape) for shape in shapes.values()]
    places = dict(zip(shapes, torch.arange(sum(sizes), device=device).split(sizes), strict=True))
    matrices = []
    for name, shape in shapes.items():
        if name not in places:
            continue
        matrix = places.pop(name).view(shape[0] if len(shape) > 1 else 1, -1)
        bias = "bias".join(name.rsplit("weight", 1))
        if len(shape) > 1 and bias in places and shapes[bias] == shape[:1]:
            matrix = torch.cat([matrix, places.pop(bias)[:, None]], 1)
        matrices.append(matrix)
    order = torch.cat([matrix.flatten() for matrix in matrices])
    layer_of = torch.cat([torch.full_like(m.flatten(), i) for i, m in enumerate(matrices)])
    layers = [Axes((len(m), m.shape[1]), widest=widest) for m in matrices]
    return Basis(layers, order, order.argsort(), layer_of)


@dataclass(frozen=True)
class PriorAndStart:
    """π = N(centre, scale²), and q, whose coordinates about the centre are N(mean, sd²)."""

    centre: Tensor
    basis: Basis
    scales: Tensor  # one for each layer
    mean: Tensor
    sd: Tensor

    @property
    def choices(self) -> float:
        """The logarithm of the number of priors that this one was chosen from."""
        return len(self.scales) * math.log(len(SCALES)) + math.log(FORMS)

    @cached_property
    def scale(self) -> Tensor:
        """The prior's, for each coordinate."""
        return self.scales.index_select(0, self.basis.layer_of)

    def to(self, dtype: torch.dtype) -> "PriorAndStart":
        centre, scales, mean, sd = (
            t.to(dtype) for t in (self.centre, self.scales, self.mean, self.sd)
        )
        return PriorAndStart(centre, self.basis.to(dtype), scales, mean, sd)

    def weights(self, z: Tensor) -> Tensor:
        """With z standard normal, these follow q."""
        return self.centre + self.basis.weights(torch.addcmul(self.mean, self.sd, z))

    def log_ratio(self, z: Tensor) -> Tensor:
        """ln q(h) − ln π(h) at h = weights(z). π is taken at h itself, and not in coordinates."""
        offset = (self.weights(z) - self.centre).index_select(-1, self.basis.order)
        each = ((offset / self.scale).square() - z.square()) / 2 + (self.scale / self.sd).log()
        return each.sum(-1)

    def divergence(self) -> Tensor:
        """KL(q‖π)."""
        ratio = (self.sd / self.scale).square()
        return ((self.mean / self.scale).square() + ratio - 1 - ratio.log()).sum() / 2
