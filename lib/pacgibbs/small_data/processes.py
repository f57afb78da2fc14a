"""Neural processes: networks that read a data set and return a Gaussian over classifiers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pacgibbs.engine.backends import unet
from pacgibbs.small_data.gaussians import Gaussians, from_covariance, from_square
from pacgibbs.small_data.settings import Cnn, Mlp
from pacgibbs.small_data.tasks import Tasks


class Bumps(nn.Module):
    """Gaussian weights from any points to evenly spaced centres, with a learned lengthscale."""

    centres: Tensor

    def __init__(self, centres: Tensor, lengthscale: float) -> None:
        super().__init__()
        self.register_buffer("centres", centres)
        self.log_lengthscale = nn.Parameter(torch.tensor(math.log(lengthscale)))

    def forward(self, x: Tensor) -> Tensor:
        exponent = (x[..., None] - self.centres).square() * (-2 * self.log_lengthscale).exp()
        return torch.exp(-0.5 * exponent.clamp_max(60))  # subnormal numbers are slow


def _centres(design: Cnn) -> Tensor:
    return (torch.arange(design.features) - (design.features - 1) // 2) / design.points_per_unit


def _grid(design: Cnn) -> Tensor:
    return (torch.arange(design.grid) - (design.grid - 1) // 2) / design.points_per_unit


def _suits_kernel(design: Cnn, outputs: int) -> bool:
    return outputs == 1 and unet.has_room((*design.down, *design.up))


def _outputs(design: Cnn) -> int:
    """Of the 1D U-Net: a mean, and with an embedding also a scale and a position."""
    return 2 + design.embedding if design.embedding else 1


class UNet(nn.Module):
    """Stride-2 convolutions down and up, each level fed to its mirror."""

    def __init__(self, design: Cnn, inputs: int, outputs: int, dimensions: int) -> None:
        super().__init__()
        plain, transposed = (
            (nn.Conv1d, nn.ConvTranspose1d) if dimensions == 1 else (nn.Conv2d, nn.ConvTranspose2d)
        )
        levels = (design.first, *design.down)
        joined = [levels[-1], *map(sum, zip(design.up[:-1], levels[-2:0:-1], strict=True))]
        self.first = plain(inputs, design.first, 1)
        self.down = nn.ModuleList(
            plain(a, b, 5, 2, 2) for a, b in zip(levels, design.down, strict=False)
        )
        self.up = nn.ModuleList(
            transposed(a, b, 5, 2, 2, 1) for a, b in zip(joined, design.up, strict=True)
        )
        self.last = plain(design.up[-1], outputs, 1)
        self.suits_kernel = _suits_kernel(design, outputs)
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.xavier_normal_(parameter)
            else:
                nn.init.constant_(parameter, 1e-3)

    def forward(self, *planes: Tensor) -> Tensor:
        """From each input channel, which the tasks may share, to [tasks, outputs, ...]."""
        planes = torch.broadcast_tensors(*planes)
        if self.suits_kernel and (kernel := unet.kernel_for(planes[0])):
            return self._in_kernel(kernel, planes)
        levels = [self.first(torch.stack(planes, 1))]
        for layer in self.down:
            levels.append(layer(levels[-1]).relu_())
        maps = self.up[0](levels.pop()).relu_()
        for layer in self.up[1:]:
            maps = layer(torch.cat([maps, levels.pop()], 1)).relu_()
        return self.last(maps)

    def _in_kernel(self, kernel: unet.Kernel, planes: Sequence[Tensor]) -> Tensor:
        filters, *rest = *self.down.parameters(), *self.up.parameters()
        # No ReLU parts the first two layers, so they are one, with a channel of ones for the bias.
        pointwise = torch.cat([self.first.bias[:, None], self.first.weight.flatten(1)], 1)  # type: ignore[index]
        merged = torch.einsum("om...,mi->oi...", filters, pointwise)
        ones = torch.ones_like(planes[0][0]).expand_as(planes[0])
        image = unet.run(kernel, [ones, *planes], [merged, *rest, self.last.weight])
        return image[:, None] + self.last.bias  # type: ignore[operator]


def _density_and_labels(density: Tensor, labelled: Tensor) -> list[Tensor]:
    return [density, labelled / (density + 1e-8)]


class GridProcess(nn.Module):
    """The part that both convolutional processes share: data → grid → 1D U-Net → features."""

    def __init__(self, design: Cnn) -> None:
        super().__init__()
        self.onto_grid = Bumps(_grid(design), 2 / design.points_per_unit)
        self.off_grid = Bumps(_grid(design), 2 / design.points_per_unit)
        self.network = UNet(design, 2, _outputs(design), dimensions=1)
        self.log_jitter = nn.Parameter(torch.tensor(math.log(0.1)))
        self.register_buffer("centres", _centres(design))
        self.register_buffer("identity", torch.eye(design.features))

    centres: Tensor
    identity: Tensor

    def channels(self, data: Tasks) -> Tensor:
        """[tasks, outputs, features]"""
        weights = self.onto_grid(data.x)
        inputs = _density_and_labels(weights.sum(1), (weights * data.y[..., None]).sum(1))
        return self.network(*inputs) @ self.off_grid(self.centres).T

    def gaussians(self, mean: Tensor, covariance: Tensor) -> Gaussians:
        return from_covariance(mean, covariance + self.log_jitter.exp() * self.identity)


class ImageProcess(GridProcess):
    """The paper's Gaussian neural process, whose covariance comes from a 2D U-Net."""

    def __init__(self, design: Cnn) -> None:
        super().__init__(design)
        self.onto_image = Bumps(_grid(design), 2 / design.points_per_unit)
        self.off_image = Bumps(_grid(design), 2 / design.points_per_unit)
        self.image_network = UNet(design, 3, 1, dimensions=2)

    def forward(self, data: Tasks) -> Gaussians:
        weights = self.onto_image(data.x)
        density, labelled = weights.mT @ weights, (weights * data.y[..., None]).mT @ weights
        identity = torch.eye(weights.shape[-1], dtype=weights.dtype, device=weights.device)
        image = self.image_network(identity, *_density_and_labels(density, labelled)).squeeze(1)
        # Weights below float32's rounding become 0, and the kernel skips rows with no gradient.
        smoothing = nn.functional.threshold(self.off_image(self.centres), 1e-9, 0)
        root = smoothing.expand(len(image), -1, -1) @ image
        return self.gaussians(self.channels(data)[:, 0], root @ root.mT)


class KernelProcess(GridProcess):
    """A cheaper process: S_ij = v_i v_j exp(−‖g_i − g_j‖²/2), with v and g from the 1D U-Net."""

    def __init__(self, design: Cnn) -> None:
        super().__init__(design)
        self.stretch = nn.Parameter(torch.tensor(1.5))
        with torch.no_grad():
            self.network.last.weight.mul_(0.1)
            self.log_jitter.fill_(math.log(0.01))
            for bumps in (self.onto_grid, self.off_grid):
                bumps.log_lengthscale.fill_(math.log(0.7 / design.points_per_unit))

    def forward(self, data: Tasks) -> Gaussians:
        channels = self.channels(data)
        mean, scale, position = channels[:, 0], channels[:, 1].tanh().exp(), channels[:, 2:]
        # Position enters through differences alone, so the process stays convolutional.
        position = torch.cat([position[:, :1] + self.stretch * self.centres, position[:, 1:]], 1)
        distance = (position[..., None] - position[..., None, :]).square().sum(1)
        kernel = torch.exp(-0.5 * distance.clamp_max(60))
        return self.gaussians(mean, kernel * scale[..., None] * scale[:, None])

    def gaussians(self, mean: Tensor, covariance: Tensor) -> Gaussians:
        # The floor keeps float32's Cholesky factorisation safe.
        return super().gaussians(mean, covariance + 1e-4 * self.identity)


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class MlpProcess(nn.Module):
    """Encode each point, average, and decode the mean and a Cholesky factor."""

    triangle: Tensor

    def __init__(self, design: Mlp) -> None:
        super().__init__()
        self.size, self.width = design.features, design.width
        rows, columns = torch.tril_indices(self.size, self.size)
        self.register_buffer("triangle", rows * self.size + columns)
        self.encoder = _perceptron(2, self.width, self.width)
        self.decoder = _perceptron(self.width, self.width, self.size + len(rows))

    def forward(self, data: Tasks) -> Gaussians:
        if data.x.shape[1]:
            code = self.encoder(torch.stack([data.x, data.y], -1)).mean(1)
        else:
            code = data.x.new_full((len(data), self.width), self.width**-0.5)
        decoded = self.decoder(code)
        square = decoded.new_zeros(len(data), self.size**2)
        square = square.index_copy(1, self.triangle, decoded[:, self.size :])
        return from_square(decoded[:, : self.size], square.view(-1, self.size, self.size))


class FixedGaussian(nn.Module):
    """The prior that reads no data: one learned Gaussian, starting at Normal(0, I)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(1, size))
        self.square = nn.Parameter(torch.zeros(1, size, size))

    def forward(self, data: Tasks) -> Gaussians:
        one = from_square(self.mean, self.square)
        return Gaussians(one.mean.expand(len(data), -1), one.factor.expand(len(data), -1, -1))


def process(design: Cnn | Mlp) -> nn.Module:
    if isinstance(design, Mlp):
        return MlpProcess(design)
    return KernelProcess(design) if design.embedding else ImageProcess(design)


def uses_kernel(design: Cnn | Mlp, device: torch.device) -> bool:
    if isinstance(design, Mlp) or not _suits_kernel(design, _outputs(design)):
        return False
    return unet.kernel_for(torch.empty(0, device=device)) is not None


def feature_map(design: Cnn | Mlp) -> nn.Module:
    """φ, from points [tasks, n] to features [tasks, n, K]."""
    if isinstance(design, Cnn):
        spacing = 1 / design.points_per_unit
        return Bumps(_centres(design), spacing if design.embedding else 2 / design.features)
    return nn.Sequential(nn.Unflatten(1, (-1, 1)), _perceptron(1, design.width, design.features))
