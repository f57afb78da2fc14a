"""One-dimensional classification tasks, labelled by the sign of a Gaussian process."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

LENGTHSCALE = 0.7
_SPACING = 0.25
_CENTRES = torch.arange(-5, 5 + _SPACING, _SPACING, dtype=torch.float64)
_BLOCK = 1024


@dataclass(frozen=True)
class Tasks:
    """One row for each task."""

    x: Tensor  # [tasks, points], in [−2, 2]
    y: Tensor  # ±1

    def __len__(self) -> int:
        return len(self.x)

    def rows(self, index: Tensor | slice) -> "Tasks":
        return Tasks(self.x[index], self.y[index])

    def points(self, start: int, stop: int | None = None) -> "Tasks":
        return Tasks(self.x[:, start:stop], self.y[:, start:stop])

    def to(self, device: torch.device) -> "Tasks":
        return Tasks(self.x.to(device), self.y.to(device))


def basis(x: Tensor) -> Tensor:
    """Bumps whose products sum to the kernel exp(−(x − x′)²/(2 × 0.7²)), to double precision.

    So standard normal coefficients give an exact draw of the process, at any points.
    """
    height = math.sqrt(_SPACING / LENGTHSCALE * math.sqrt(2 / math.pi))
    return height * torch.exp(-(((x[..., None] - _CENTRES) / LENGTHSCALE) ** 2))


def balanced_functions(count: int, generator: torch.Generator) -> Tensor:
    """The coefficients of functions that are positive on 45% to 55% of an even grid."""
    grid = basis(torch.linspace(-2, 2, 300, dtype=torch.float64))
    # Filled in place: a list of small results between large temporaries fragments the heap.
    kept, found = torch.empty(count + _BLOCK, len(_CENTRES), dtype=torch.float64), 0
    while found < count:
        drawn = torch.randn(_BLOCK, len(_CENTRES), generator=generator).double()
        positive = (drawn @ grid.T > 0).sum(1)
        balanced = drawn[(positive >= 135) & (positive <= 165)]
        kept[found : found + len(balanced)] = balanced
        found += len(balanced)
    return kept[:count]


def draw_tasks(count: int, points: int, generator: torch.Generator) -> Tasks:
    coefficients = balanced_functions(count, generator)
    x = 4 * torch.rand(count, points, generator=generator) - 2
    y = torch.empty_like(x)
    for at, labels, each in zip(x.split(64), y.split(64), coefficients.split(64), strict=True):
        labels.copy_(torch.where((basis(at.double()) @ each[..., None])[..., 0] > 0, 1.0, -1.0))
    return Tasks(x, y)
