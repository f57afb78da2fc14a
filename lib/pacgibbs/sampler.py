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
from torch.utils._pytree import tree_map_only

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
        alpha: The concentration α. A tensor with an entry for each row gives each chain its own.
        step_size: The step size η, likewise.
        generator: The source of the noise. It may also be an iterator of standard normal tensors.

    Returns:
        The last weights. They are not finite if the steps were too long. Half precision would
        round small steps away, so there the chain is kept, and returned, in float32.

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
    alphas = checked("alpha", _numbers(alpha), "be positive", lambda x: x > 0)
    step_sizes = non_negative("step_size", _numbers(step_size))
    if torch.is_inference_mode_enabled():  # autograd refuses the tensors that were made in it
        batches = (tree_map_only(Tensor, Tensor.clone, batch) for batch in batches)
    with torch.inference_mode(False):
        start = weights.detach().to(torch.promote_types(weights.dtype, torch.float32), copy=True)
        if isinstance(generator, torch.Generator):
            generator = _normals(start, generator)
        return langevin_chain(
            nu if start.dtype == weights.dtype else lambda w, batch: nu(w.to(weights.dtype), batch),
            start,
            batches,
            alpha=_by_chain("alpha", alphas, start),
            step_size=_by_chain("step_size", step_sizes, start),
            noises=generator,
        )


def langevin_chain(
    nu: Callable[[Tensor, Any], Tensor],
    weights: Tensor,
    batches: Iterable[Any],
    alpha: Tensor,
    step_size: Tensor,
    noises: Iterator[Tensor],
) -> Tensor:
    """`sgld`, once its arguments are checked."""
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
        yield torch.empty_like(like, device=generator.device).normal_(generator=generator).to(like)


def _numbers(value: float | Tensor) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def _by_chain(name: str, values: Any, weights: Tensor) -> Tensor:
    """Shaped so that its entries go with the rows of the weights, and not with their columns."""
    given = weights.new_tensor(values)
    sizes = zip(given.shape, weights.shape, strict=False)
    if given.ndim > weights.ndim or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"{name} must be one number, or one for each row of the weights. It has the shape "
            f"{tuple(given.shape)}, and they have {tuple(weights.shape)}."
        )
    return given.reshape(*given.shape, *[1] * (weights.ndim - given.ndim))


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


def later_epochs(
    one_epoch: Callable[[int, Tensor, Tensor], Tensor],
    weights: Tensor,
    step_size: Tensor,
    schedule: Schedule,
    epochs: int,
) -> Iterator[tuple[int, Tensor]]:
    """Section 4.1: after the search, pass over the sample again and again with a shrinking step.

    `one_epoch(number, weights, step_size)` makes one pass. This gives the weights after each.
    """
    for number in range(schedule.first_epoch, epochs + 1):
        decayed = step_size * schedule.decay(number)
        weights = one_epoch(number, weights, decayed.to(weights.dtype))
        yield number, weights
