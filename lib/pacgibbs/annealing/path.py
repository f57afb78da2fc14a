"""The force that leads from the fitted Gaussian to the Gibbs law, and the pilots that tune it.

Pilots use their own random numbers and are thrown away, so whatever they choose is free.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pacgibbs.annealing.chain import anneal
from pacgibbs.annealing.fitting import Fit
from pacgibbs.annealing.target import Target
from pacgibbs.bounds import kl_inverse
from pacgibbs.engine.graphs import Slot

Tick = Callable[[], object]
PILOT_FACTORS = (0.9, 1.1, 1.3)  # on the fit's α. A Gibbs law affords more than a Gaussian does.
_WASTE = 0.08  # the share of the KL that the minibatches' noise may add to the work
_RAMP = 0.9  # λ stops rising after this share of the steps
_LONGEST_STEP = 0.025  # even with no noise, a refresh wastes work that grows as its cube
_TRIALS = 12


@dataclass(frozen=True)
class Path:
    """All that is settled before a chain starts. Each row is one chain."""

    alpha: Tensor  # [chains, 1]
    step_size: Tensor  # [chains, 1]
    steps: int
    reach: float = 1.0  # where λ ends


def field(
    target: Target, fit: Fit, alpha: Tensor, gradient: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """z → −∇_z [α ν(h) − ln π(h) + ln q(h)], with `gradient` for ∇ν."""
    q = fit.gaussians.to(target.dtype)
    alpha, precision = alpha.to(target.dtype), q.scale**-2

    def at(z: Tensor) -> Tensor:
        z = z.to(target.dtype)
        pull = alpha * q.basis.coordinates(gradient(q.weights(z)))
        force = z - q.sd * torch.addcmul(pull, precision, torch.addcmul(q.mean, q.sd, z))
        return force.nan_to_num(0, 0, 0)  # this reads the present position alone, so it is free

    return at


def run_path(
    target: Target,
    fit: Fit,
    path: Path,
    noise: torch.Generator,
    batches: torch.Generator,
    tick: Tick = lambda: None,
    shared: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each chain's last weights, its work, and ln q − ln π there. All are in float64.

    With `shared`, the chains get the same random numbers, which makes them easy to compare.
    """
    gradients, q = target.gradients(fit.hardness, len(path.alpha), batches, shared), fit.gaussians
    full, strength = field(target, fit, path.alpha, gradients.at), Slot(q.mean.device)

    def prepare(step: int) -> None:
        tick()
        gradients.draw()
        strength.put(path.reach * min((step + 1) / (_RAMP * path.steps), 1))

    shape = 1 if shared else len(path.alpha), len(q.mean)
    z, work = anneal(
        lambda z, _: strength.value * full(z), shape, path.steps, path.step_size, noise, prepare
    )
    return q.weights(z), work, q.log_ratio(z)


def tuned_path(
    target: Target,
    fit: Fit,
    steps: int,
    pilot_steps: int,
    price: float,
    generator: torch.Generator,
    tick: Tick,
) -> Path:
    """With `pilot_steps`, short chains choose among a few α. Otherwise it is the fit's."""
    device, q = fit.gaussians.mean.device, fit.gaussians
    noise, stiffness = _noise_and_stiffness(target, fit, generator)
    allowed = _WASTE * float(q.divergence()) + 2

    def path(factors: tuple[float, ...], steps: int) -> Path:
        # A kick of noise f adds |f|²/2 of work, and λ² has the mean 0.4 over the path.
        quiet = math.sqrt(2 * allowed / (0.4 * max(steps * noise, 1e-30)))
        # A path that is short in time cannot get far from q without much work, so it stops early.
        duration = steps * min(quiet, 0.3 / math.sqrt(stiffness), _LONGEST_STEP)
        reach = max(duration / (duration + 1.5), 0.1)
        sizes = [
            [min(quiet / (f * reach), 0.3 / math.sqrt(f * stiffness), _LONGEST_STEP)]
            for f in factors
        ]
        columns = [[f * fit.alpha] for f in factors], sizes
        alpha, step_size = (torch.tensor(c, dtype=torch.float64, device=device) for c in columns)
        return Path(alpha, step_size, steps, reach)

    if not pilot_steps:
        return path((1.0,), steps)
    pilots = path(PILOT_FACTORS, pilot_steps)
    ends, work, log_ratio = run_path(target, fit, pilots, generator, generator, tick, shared=True)
    index, n = target.some(10_000, generator), len(target.index)
    bounds = [
        float(kl_inverse(target.error(weights, index), max(c + price + q.choices, 0) / n))
        if math.isfinite(c)
        else 1.0
        for weights, c in zip(ends, (work + log_ratio).tolist(), strict=True)
    ]
    return path((PILOT_FACTORS[bounds.index(min(bounds))],), steps)


def _noise_and_stiffness(
    target: Target, fit: Fit, generator: torch.Generator
) -> tuple[float, float]:
    """The force's variance over minibatches, and its steepest slope, at draws from q."""
    device, size = fit.gaussians.mean.device, len(fit.gaussians.mean)
    alpha = torch.full((2, 1), fit.alpha, device=device)
    apart, alike = (
        field(target, fit, alpha, target.gradients(fit.hardness, 2, generator, shared))
        for shared in (False, True)
    )

    def normal() -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    z, direction, noises, slopes = normal(), normal(), [], []
    for _ in range(_TRIALS):
        noises.append(apart(normal().expand(2, -1)).diff(dim=0).square().sum() / 2)
        direction = direction / direction.norm().clamp_min(1e-30)  # the power method
        direction = alike(torch.stack([z, z + direction])).diff(dim=0)[0].to(z)
        slopes.append(direction.norm())
    noise, stiffness = torch.stack(noises).mean(), torch.stack(slopes[_TRIALS // 2 :]).median()
    return float(noise.nan_to_num(1e30, 1e30)), max(float(stiffness.nan_to_num(1e30, 1e30)), 1.0)
