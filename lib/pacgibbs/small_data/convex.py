"""A convex network Δ, and the generic theorem's bound as a differentiable function of it.

With u = 10 (q, p) − 5,  Δ = mean_j exp(s_j) softplus(w_j·u + b_j) + a·u/10.

Training takes I_Δ's supremum over a grid, which is slightly too small. Reported bounds go through
`generic_bound` instead.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pacgibbs.checkpoints import resumable
from pacgibbs.engine import graphs
from pacgibbs.small_data.generic import Comparator
from pacgibbs.small_data.settings import DELTA, Atoms
from pacgibbs.support.validation import Array

LIMIT = 100.0  # a bound may exceed 1 in training, so that a vacuous one keeps its gradient
_NEWTON_STEPS = 12


class ConvexNetwork(nn.Module):
    def __init__(self, width: int, generator: torch.Generator) -> None:
        super().__init__()

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(2))

        self.w, self.b, self.a = uniform(2, width), uniform(width), uniform(2)
        self.s = nn.Parameter(torch.randn(width, generator=generator) * math.sqrt(2 / (width + 1)))

    def _hidden(self, q: Tensor, p: Tensor) -> Tensor:
        return ((10 * q - 5)[..., None] * self.w[0] + self.b) + (10 * p - 5)[..., None] * self.w[1]

    def forward(self, q: Tensor, p: Tensor) -> Tensor:
        # By default softplus turns into the identity at 20, with a tiny jump that is not convex.
        curved = functional.softplus(self._hidden(q, p), threshold=40) @ self.s.exp()
        return curved / len(self.s) + self.a[0] * (q - 0.5) + self.a[1] * (p - 0.5)

    def slope(self, q: Tensor, p: Tensor) -> Tensor:
        """∂Δ/∂p."""
        weights = self.s.exp() * self.w[1] * (10 / len(self.s))
        return self._hidden(q, p).sigmoid() @ weights + self.a[1]

    def values(self) -> list[float]:
        """The parameters, as `comparator` reads them."""
        flat = nn.utils.parameters_to_vector(self.parameters())
        return [float(f"{value:.6g}") for value in flat.tolist()]


def comparator(values: Sequence[float]) -> Comparator:
    """A stored network as a float64 function of arrays, for `generic_bound`."""
    network = ConvexNetwork((len(values) - 2) // 4, torch.Generator()).requires_grad_(False)
    nn.utils.vector_to_parameters(torch.tensor(values, dtype=torch.float64), network.parameters())

    def delta(q: Array, p: Array) -> Array:
        pairs = torch.from_numpy(np.stack([q.ravel(), p.ravel()]))
        parts = [network(*part) for part in pairs.split(2**17 // len(network.s), dim=1)]
        return torch.cat(parts).numpy().reshape(q.shape)

    return delta


@cache
def _binomial_table(n: int, points: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """k/n, the grid of r, and ln Bin(k; n, r) as [r, k]."""
    k = torch.arange(n + 1, dtype=torch.float64)
    r = torch.linspace(1e-6, 1 - 1e-6, points, dtype=torch.float64)[:, None]
    log_chances = torch.distributions.Binomial(n, r).log_prob(k)
    fraction, r, log_chances = (each.float().to(device) for each in (k / n, r, log_chances))
    return fraction, r, log_chances


def grid_log_moment(network: ConvexNetwork, n: int, points: int) -> Tensor:
    """ln I_Δ(n) over a grid of r. The gradient passes through the best r only."""
    fraction, r, log_chances = _binomial_table(n, points, network.s.device)
    with torch.no_grad():
        best = (log_chances + n * network(fraction, r)).logsumexp(1).argmax(0, keepdim=True)
    return (log_chances[best] + n * network(fraction, r[best])).logsumexp(1)[0]


def inverse(network: ConvexNetwork, q: Tensor, level: Tensor) -> Tensor:
    """The largest p ≤ LIMIT with Δ(q, p) ≤ level, with the implicit function's gradient."""

    def newton_step(p: Tensor) -> Tensor:
        with torch.no_grad():
            slope = network.slope(q, p).clamp_min(1e-6)
        return (p + (level - network(q, p)) / slope).clamp(0, LIMIT)

    # From the right of a convex function's last crossing, Newton's method falls straight to it.
    p = torch.full_like(q, LIMIT)
    with torch.no_grad():
        for _ in range(_NEWTON_STEPS):
            p = newton_step(p)
    return newton_step(p)


def training_bounds(atoms: Atoms, network: ConvexNetwork, points: int) -> Tensor:
    q, kl = _atom_tensors(atoms, network.s.device)
    level = (kl + grid_log_moment(network, atoms.n, points) - math.log(DELTA)) / atoms.n
    return inverse(network, q, level)


@cache
def _atom_tensors(atoms: Atoms, device: torch.device) -> Tensor:
    return torch.tensor([atoms.risks, atoms.kls], device=device)


def descend(
    atoms: Atoms, network: ConvexNetwork, steps: int, points: int, anneals: bool, **kept: Any
) -> Iterator[int]:
    """Minimise the mean bound with Adam, in place, and yield the count after each step.

    `kept` is what the caller changes between steps, for a checkpoint to hold too.
    """
    optimiser = graphs.adam(network.parameters(), 0.005)

    def one_step() -> None:
        optimiser.zero_grad()
        training_bounds(atoms, network, points).mean().backward()
        optimiser.step()

    captured = graphs.Captured(one_step, lambda: graphs.state_of(optimiser), network.s.device)
    for step in resumable(steps, network=network, optimiser=optimiser, **kept):
        if anneals:
            graphs.set_rate(optimiser, 0.02 * min(1, 2 * (1 - step / steps)))
        captured()
        yield step + 1


def imitate_catoni(network: ConvexNetwork, beta: float = 2.0) -> None:
    """Five Adam steps towards Catoni's Δ, up to a constant, which no bound depends on."""
    q = torch.linspace(0, 1, 50, device=network.s.device)
    p = q[:, None]
    target = -torch.log1p(p * math.expm1(-beta)) - beta * q
    optimiser = torch.optim.Adam(network.parameters(), 0.05)
    for _ in range(5):
        (network(q, p) - target).var().backward()
        optimiser.step()
        optimiser.zero_grad()
