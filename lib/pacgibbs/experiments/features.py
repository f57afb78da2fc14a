"""Fixed features for 28 × 28 images: a wavelet scattering transform, under a linear model.

The features owe nothing to the data, but the choice among them does. So a certificate pays for a
whole family, whose members are each a `Design`, with or without one of the `PREPARATIONS`.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs.data import Data, load
from pacgibbs.experiments.feature_family import DESIGNS, USUAL_DESIGN, Design, Preparation

# The paper's network reads x/64 − 1. The others that it might have: x/64, x/128 − 1 and x/255.
PIXEL_SCALES = 4
_ANGLES, _SIDE = 8, 32


FAMILY = len(DESIGNS) + PIXEL_SCALES  # the paper's network is a member too


def upright(images: Tensor, resizing: float) -> Tensor:
    """Each image centred on its ink, and sheared until it has no slant.

    With `resizing` above 0, its width and height are also drawn towards those of a usual digit.
    """
    axis = torch.linspace(-1, 1, images.shape[-1])
    ink = images / images.sum((1, 2), keepdim=True).clamp_min(1e-6)

    def mean(values: Tensor) -> Tensor:
        return (ink * values).sum((1, 2), keepdim=True)

    u, v = axis[None, :], axis[:, None]  # across and down
    centre_u, centre_v = mean(u), mean(v)
    across, down = u - centre_u, v - centre_v
    variance_v = mean(down**2) + 1e-6  # a blank image or a level line has none
    slant = mean(across * down) / variance_v
    variance_u = mean((across - slant * down) ** 2) + 1e-6
    width = (variance_u.sqrt() / 0.3) ** resizing
    height = (variance_v.sqrt() / 0.42) ** (2 * resizing)
    # Where each pixel of the new image lies in the old one.
    source_v = centre_v + height * v
    source_u = centre_u + width * u + slant * height * v
    grid = torch.stack(torch.broadcast_tensors(source_u, source_v), -1)
    moved = functional.grid_sample(images[:, None], grid, "bicubic", align_corners=True)
    return moved[:, 0].clamp_min(0)  # bicubic weights can overshoot


def toned(images: Tensor, tone: str) -> Tensor:
    """Each of the other tones brings out what is faint, such as the outline of a dark garment."""
    if tone == "square root":
        return images.sqrt()
    if tone == "fourth root":
        return images**0.25
    if tone == "local contrast":
        nearby = functional.avg_pool2d(images[:, None] ** 2, 5, stride=1, padding=2)[:, 0].sqrt()
        return images / (2 * nearby + 0.05)
    return images


def _wavelets() -> Tensor:
    """Morlet filters [scale, angle, 32, 32], as their Fourier transforms."""
    frequencies = 2 * math.pi * torch.fft.fftfreq(_SIDE)
    rows, columns = torch.meshgrid(frequencies, frequencies, indexing="ij")
    angles = (math.pi * torch.arange(_ANGLES) / _ANGLES)[:, None, None]
    along = rows * angles.cos() + columns * angles.sin()
    across = columns * angles.cos() - rows * angles.sin()

    def filters(scale: int) -> Tensor:
        width, peak = 0.8 * 2**scale, 0.75 * math.pi / 2**scale

        def bump(centre: float) -> Tensor:
            return (-(width**2) * ((along - centre) ** 2 + (2 * across) ** 2) / 2).exp()

        return bump(peak) - bump(peak)[:, :1, :1] * bump(0)  # blind to a constant image

    return torch.stack([filters(0), filters(1)])


def scattering(images: Tensor) -> tuple[Tensor, Tensor]:
    """Local averages of the image and of |image ∗ ψ|, and of ||image ∗ ψ| ∗ ψ′|, on 8 × 8 grids."""
    wavelets, padded = _wavelets(), functional.pad(images, (2, 2, 2, 2))[:, None]

    def modulus(values: Tensor, filters: Tensor) -> Tensor:
        found = torch.fft.ifft2(torch.fft.fft2(values)[:, :, None] * filters).flatten(1, 2)
        return (found.real.square() + found.imag.square()).sqrt()

    first = modulus(padded, wavelets.flatten(0, 1))
    # The second order varies slowly, so it is computed at half the resolution.
    low = [*range(_SIDE // 4), *range(-_SIDE // 4, 0)]
    halved = functional.avg_pool2d(first[:, :_ANGLES], 2)
    second = modulus(halved, wavelets[1][:, low][:, :, low])
    return functional.avg_pool2d(torch.cat([padded, first], 1), 4), functional.avg_pool2d(second, 2)


def arranged(orders: tuple[Tensor, Tensor], design: Design) -> Tensor:
    """One row for each image. No step looks at any other image."""
    parts = []
    for maps, cells, gain in zip(orders, design.cells, (1, design.gain), strict=True):
        if cells:
            maps = functional.adaptive_avg_pool2d(maps, cells).flatten(2) ** design.power
            if design.normalised == "channel":
                maps = maps / (maps.square().mean(2, keepdim=True).sqrt() + 1e-3).sqrt()
            parts.append(gain * maps.flatten(1))
    rows = torch.cat(parts, 1)
    return rows if design.normalised == "never" else 20 * functional.normalize(rows, dim=1)


def head(design: Design = USUAL_DESIGN) -> nn.Module:
    first, second = design.cells
    return nn.Linear((1 + 2 * _ANGLES) * first**2 + _ANGLES**2 * second**2, 10)


def of_images(images: Tensor, preparation: Preparation, design: Design) -> Tensor:
    """A row of features for each image, whose pixels lie in [0, 1]."""
    if preparation.upright is not None:
        images = upright(images, preparation.upright)
    images = toned(images, preparation.tone)
    rows = arranged(scattering(images), design)
    if preparation.mirrored:
        return (rows + arranged(scattering(images.flip(2)), design)) / 2
    return rows


@lru_cache(maxsize=1)
def of_data(data: Data, preparation: Preparation, design: Design) -> list[tuple[Tensor, Tensor]]:
    """The features and labels of the training set and of the test set."""

    def features(images: Tensor) -> Tensor:
        return torch.cat(
            [of_images((part + 1) / 4, preparation, design) for part in images.split(32)]
        )

    parts = load(data, fixed_scale=True)
    return [(features(torch.from_numpy(p.images)), torch.from_numpy(p.labels)) for p in parts]
