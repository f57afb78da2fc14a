"""Annealing from an exact Gaussian draw, with a running sum that pays for the whole path.

Write the weights as a function of z, which is standard normal under the start q. Then with

    c = work + ln q(h) − ln π(h)

at the chain's end h, E[exp(−c) g(h)] = E_π[g] for every g ≥ 0. That holds for any force that does
not depend on the momentum or on the path so far, whether or not the chain has mixed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pacgibbs.engine import graphs
from pacgibbs.support.randomness import stream

# The positions [chains, D] and the step's number give a force, in any precision.
Force = Callable[[Tensor, int], Tensor]
REFRESH_EVERY = 8


def anneal(
    force: Force,
    shape: tuple[int, int],
    steps: int,
    step_size: Tensor | float,
    generator: torch.Generator,
    prepare: Callable[[int], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """The chains' last positions z, and the work that was done on each. Both are in float64.

    `prepare(step)` comes before each step. With it, `force` must not read the step's number, and
    on a GPU the steps are replayed as a graph.
    """

    def normal(generator: torch.Generator = generator) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device=generator.device)

    z, p = normal(), normal()
    epsilon, step = torch.as_tensor(step_size).to(z), 0
    z, p = (each.expand(torch.broadcast_shapes(shape, epsilon.shape)).clone() for each in (z, p))
    work = z.new_zeros(len(z))
    cos, sin, kept = epsilon.cos(), epsilon.sin(), (-REFRESH_EVERY * epsilon).exp()

    def move() -> None:
        turned = p * cos - z * sin  # rotate: keeps volume and |z|² + |p|²
        z.mul_(cos).add_(p * sin)
        kick = epsilon * force(z, step)  # kick: keeps volume, and its energy is counted
        work.add_((kick * (turned + kick / 2)).sum(1))
        torch.add(turned, kick, out=p)

    advance = graphs.Captured(
        move, lambda: (z, p, work), z.device if prepare else torch.device("cpu")
    )
    if prepare and not advance.eager and steps:
        # Whether to replay is settled on other numbers, since a kick may not depend on the path.
        start, trial = (z.clone(), p.clone()), stream("trial path", device=z.device)
        z.copy_(normal(trial))
        p.copy_(normal(trial))
        for number in range(graphs.SETTLING):
            prepare(number * steps // graphs.SETTLING)
            advance()
        z.copy_(start[0])
        p.copy_(start[1])
        work.zero_()
        advance.checks = False
    for step in range(steps):
        if step % REFRESH_EVERY == 0:  # refresh: leaves the standard normal law as it is
            p.mul_(kept).add_((1 - kept**2).sqrt() * normal())
        if prepare:
            prepare(step)
        advance()
    return z, work
