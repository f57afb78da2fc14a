"""Gaussian distributions over the linear classifiers sign(w·φ(x)), a batch at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

VARIANCE_FLOOR = 1e-6


@dataclass(frozen=True)
class Gaussians:
    mean: Tensor  # [tasks, K]
    factor: Tensor  # [tasks, K, K], lower triangular; the covariance is factor factorᵀ

    def double(self) -> "Gaussians":
        return Gaussians(self.mean.double(), self.factor.double())


def from_covariance(mean: Tensor, covariance: Tensor) -> Gaussians:
    # Unlike `cholesky`, this does not wait for a GPU. A failure must still not pass unseen.
    factor, failed = torch.linalg.cholesky_ex(covariance)
    return Gaussians(mean, factor * torch.where(failed == 0, 1.0, torch.nan)[:, None, None])


def from_square(mean: Tensor, square: Tensor) -> Gaussians:
    """Read a free matrix as a factor: its lower triangle, with the diagonal exponentiated."""
    return Gaussians(mean, square.tril(-1) + square.diagonal(0, -2, -1).exp().diag_embed())


def to_square(factor: Tensor) -> Tensor:
    return factor.tril(-1) + factor.diagonal(0, -2, -1).log().diag_embed()


def margins(q: Gaussians, features: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """(m·φ + offset) / sqrt(φᵀSφ) at each point. Φ of it is the chance of predicting +1."""
    variance = (features @ q.factor).square().sum(-1).clamp_min(VARIANCE_FLOOR)
    return ((features * q.mean[:, None]).sum(-1) + offset) * variance.rsqrt()


def gibbs_risk(q: Gaussians, features: Tensor, y: Tensor) -> Tensor:
    """For each task, the chance that a drawn classifier errs on one of its points."""
    return torch.special.ndtr(-y * margins(q, features)).mean(-1)


def mean_errors(q: Gaussians, features: Tensor, y: Tensor) -> Tensor:
    """For each task, how many points the one classifier sign(m·φ) gets wrong. A tie is wrong."""
    return (~(y * (features * q.mean[:, None]).sum(-1) > 0)).sum(-1)


def whitened(q: Gaussians, p: Gaussians) -> Gaussians:
    """Q in the coordinates where P is Normal(0, I)."""
    both = torch.cat([(q.mean - p.mean)[..., None], q.factor], -1)
    solved = torch.linalg.solve_triangular(p.factor, both, upper=False)
    return Gaussians(solved[..., 0], solved[..., 1:])


def standard_divergence(q: Gaussians) -> Tensor:
    """KL(Q‖Normal(0, I))."""
    squares = q.mean.square().sum(-1) + q.factor.square().sum((-2, -1))
    return (squares - q.mean.shape[-1]) / 2 - q.factor.diagonal(0, -2, -1).log().sum(-1)


def divergence(q: Gaussians, p: Gaussians) -> Tensor:
    """KL(Q‖P) for each task."""
    return standard_divergence(whitened(q, p))
