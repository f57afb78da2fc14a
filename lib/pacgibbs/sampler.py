"""Stochastic gradient Langevin dynamics (SGLD), and the search for its step size.

One step, with step size η, concentration α and standard normal noise ε, is Equation 2:

    h ← h − η ∇ν(h) + sqrt(2η/α) ε.

As η → 0 and the chain grows long, h follows the Gibbs law ∝ exp(−α ν(h)). A finite chain only
approximates it, by an unknown margin. With α = ∞ there is no noise, and this is SGD.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pacgibbs.protocols import Schedule
from pacgibbs.support.validation import checked, non_negative

BATCH_SIZE = 64


def langevin_step(
    weights: Tensor, gradient: Tensor, step_size: Tensor, alpha: Tensor, noise: Tensor
) -> Tensor:
    """The update above. `step_size` and `alpha` broadcast against the weights."""
    descended = torch.addcmul(weights, step_size, gradient, value=-1)  # h − η ∇ν
    return descended.addcmul_(torch.sqrt(2 * step_size / alpha), noise)  # + sqrt(2η/α) ε


def sgld(
    nu: Callable[[Tensor, Any], Tensor],
    weights: Tensor,
    batches: Iterable[Any],
    *,
    alpha: float | Tensor,
    step_size: float | Tensor,
    generator: torch.Generator | Iterator[Tensor],
) -> Tensor:
    """Take one Langevin step on `nu(weights, batch)` for each batch.

    Args:
        nu: The function ν to descend. If it gives a value for each row of the weights, each row
            is a chain of its own.
        weights: Where the chain starts: a tensor of floats, which is left as it is.
        batches: Whatever `nu` takes as its second argument, such as the indices of examples.
        alpha: The concentration α. A tensor gives each chain its own.
        step_size: The step size η, likewise.
        generator: The source of the noise. It may also be an iterator of standard normal tensors.

    Returns:
        The last weights. They are not finite if the steps were too long.

    Example:
        Under ν(w) = (w − 3)²/2 the Gibbs law is normal, with mean 3 and variance 1/α.

        >>> import torch
        >>> ends = sgld(
        ...     lambda w, batch: (w - 3) ** 2 / 2, torch.zeros(20_000), range(400),
        ...     alpha=4, step_size=0.02, generator=torch.Generator().manual_seed(0),
        ... )
        >>> round(ends.mean().item(), 1), round(ends.var().item(), 2)
        (3.0, 0.25)
    """
    if not (isinstance(weights, Tensor) and weights.is_floating_point()):
        raise ValueError("weights must be one tensor of floats, such as parameters_to_vector gives")
    if not isinstance(alpha, Tensor):
        alpha = weights.new_tensor(checked("alpha", alpha, "be positive", lambda x: x > 0))
    if not isinstance(step_size, Tensor):
        step_size = weights.new_tensor(non_negative("step_size", step_size))
    noises = _normals(weights, generator) if isinstance(generator, torch.Generator) else generator

    for batch in batches:
        gradient = _gradient(nu, weights, batch)
        weights = langevin_step(weights.detach(), gradient, step_size, alpha, next(noises))
    return weights.detach()


def _gradient(nu: Callable[[Tensor, Any], Tensor], weights: Tensor, batch: Any) -> Tensor:
    weights = weights.detach().requires_grad_()
    with torch.enable_grad():
        value = nu(weights, batch)
        if not (isinstance(value, Tensor) and value.requires_grad):
            raise ValueError("the objective is not differentiable in the weights")
        return torch.autograd.grad(value.sum(), weights)[0]


def _normals(like: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        yield torch.empty_like(like).normal_(generator=generator)


@dataclass(frozen=True)
class Search:
    step_size: float  # 0 if the search gave up
    trials: int  # how many step sizes were tried


def search_step_size(
    trial: Callable[[int, float], float], at_start: float, schedule: Schedule
) -> Search:
    """Section 4.1: try an epoch at each step size, from large to small, until one does no harm.

    `trial(number, step_size)` runs that epoch from the start, and gives its mean ν. `at_start` is
    the mean ν before any step.
    """
    for number, step_size in enumerate(schedule.trials):
        if schedule.accepts(trial(number, step_size), at_start):
            return Search(step_size, number + 1)
    if schedule.last_resort is None:
        return Search(0.0, len(schedule.trials))
    trial(len(schedule.trials), schedule.last_resort)
    return Search(schedule.last_resort, len(schedule.trials) + 1)
