"""The PAC-Bayes bounds as differentiable functions of (q, KL), for a learner to minimise.

They guide training only. Reported bounds come from the functions that `pacgibbs` exports.
"""

import math

import torch
from torch import Tensor, nn

from pacgibbs.small_data import convex
from pacgibbs.small_data.generic import log_kl_moment
from pacgibbs.small_data.settings import DELTA, Recipe


def differentiable_kl_inverse(q: Tensor, level: Tensor) -> Tensor:
    """The upper inverse of kl, with the implicit function's gradient."""
    q = q.clamp(1e-7, 1 - 1e-4)
    target = level - q * q.log() - (1 - q) * torch.log1p(-q)

    def newton_step(t: Tensor) -> Tensor:
        p = -torch.expm1(-t)
        return t - ((1 - q) * t - q * p.log() - target) / (1 - q / p).detach()

    # kl is convex in t = −ln(1 − p), and this start lies to the right of the root.
    with torch.no_grad():
        t = target / (1 - q)
        for _ in range(7):
            t = newton_step(t)
    return -torch.expm1(-newton_step(t))


class Catoni(nn.Module):
    def __init__(self, n: int) -> None:
        super().__init__()
        self.n, self.log_beta = n, nn.Parameter(torch.zeros(()))

    def forward(self, q: Tensor, kl: Tensor) -> Tensor:
        beta = self.log_beta.exp()
        return torch.expm1(-beta * q - (kl - math.log(DELTA)) / self.n) / torch.expm1(-beta)


class Kl(nn.Module):
    """PAC-Bayes-kl, or with `log_moment` 0 the unproven conjecture."""

    def __init__(self, n: int, log_moment: float, relaxed: bool) -> None:
        super().__init__()
        self.n, self.log_moment, self.relaxed = n, log_moment, relaxed

    def forward(self, q: Tensor, kl: Tensor) -> Tensor:
        c = (kl + self.log_moment - math.log(DELTA)) / self.n
        if self.relaxed:
            return q + torch.minimum((c / 2).sqrt(), c + (c * (c + 2 * q)).sqrt())
        return differentiable_kl_inverse(q, c)


class LearnedConvex(nn.Module):
    def __init__(self, n: int, recipe: Recipe, generator: torch.Generator) -> None:
        super().__init__()
        self.n, self.points = n, recipe.convex_grid
        self.network = convex.ConvexNetwork(recipe.convex_width, generator)
        convex.imitate_catoni(self.network)

    def forward(self, q: Tensor, kl: Tensor) -> Tensor:
        log_moment = convex.grid_log_moment(self.network, self.n, self.points)
        return convex.inverse(self.network, q, (kl + log_moment - math.log(DELTA)) / self.n)


def objective(name: str, n: int, recipe: Recipe, generator: torch.Generator) -> nn.Module:
    """The bound on n examples that `name` stands for."""
    if name == "catoni":
        return Catoni(n)
    if name == "learned_convex":
        return LearnedConvex(n, recipe, generator)
    log_moment = 0.0 if name.startswith("conjectured") else float(log_kl_moment(n))
    return Kl(n, log_moment, relaxed=name.endswith("relaxed"))
