"""Turning a budget of seconds into steps.

The certified chain gets its length beforehand, since one that stopped by the clock would break the
proof. What comes before it is free to read the clock.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pacgibbs.annealing.fitting import ROTATIONS, Fit, fit_gaussians
from pacgibbs.annealing.path import Path, run_path
from pacgibbs.annealing.start import WIDEST, Axes, plain_basis
from pacgibbs.annealing.target import Target
from pacgibbs.intake.copying import private_copy
from pacgibbs.intake.problem import Problem
from pacgibbs.support.randomness import seeded, stream

PRIOR_SHARE = 0.3  # of the budget, at most, for the prior's training
_ROTATING = 0.4  # of the fit's time, at most, for its rotations
_CHECKED = 700  # examples and probes that the checks add to the scoring
_TUNING = 60  # steps' worth of work that set the chain's step size


def pace(job: Callable[[int], object], seconds: float) -> float:
    """The seconds that a step of `job(steps)` takes, from ever longer trials."""
    steps, began = 2, time.monotonic()
    while True:
        start = time.monotonic()
        job(steps)
        if (now := time.monotonic()) - began > seconds / 2:
            return (now - start) / steps
        steps *= 2


@torch.no_grad()
def scoring_seconds(problem: Problem) -> float:
    block = max(problem.examples.blocks(problem.readable[:64]), key=len)
    module = private_copy(problem.fresh.module).to(problem.task.device)
    with seeded(stream("timing")):
        each = pace(lambda n: [problem.fresh.call(module, block.inputs) for _ in range(n)], 0.02)
    return 0.2 + each / len(block) * (2 * len(problem.sample) + _CHECKED)


def fit_within(target: Target, start: Tensor, centre: Tensor, seconds: float) -> tuple[int, int]:
    """How many steps of the fit take about this long, and the widest side that it can rotate."""
    began, generator = time.monotonic(), stream("timing", device=start.device)
    basis = plain_basis(target.task.model.shapes, start.device)
    sides = sorted(side for axes in basis.layers for side in axes.shape if 1 < side <= WIDEST)
    trial = torch.randn(256, 256, generator=generator, device=start.device).double()
    each = pace(lambda n: [float(torch.linalg.eigh(trial)[0][0]) for _ in range(n)], 0.01)

    def rotating(widest: int) -> float:
        return len(ROTATIONS) * each * sum((side / 256) ** 2.5 for side in sides if side <= widest)

    widest = max((side for side in sides if rotating(side) <= _ROTATING * seconds), default=1)

    def turned_axes(axes: Axes) -> Axes:
        left, right = (torch.eye(n).to(start) if 1 < n <= widest else None for n in axes.shape)
        return replace(axes, sides=(left, right))

    turned = replace(basis, layers=[*map(turned_axes, basis.layers)])
    # A short fit rotates nothing, so the products that a long one adds are timed apart.
    step = pace(
        lambda n: [float(turned.coordinates(turned.weights(start))[0]) for _ in range(n)],
        seconds / 50,
    )
    unrotated = partial(fit_gaussians, target, start, centre, widest_rotated=1)
    step += pace(lambda n: unrotated(n, 0, generator), min(seconds / 10, 3))
    left = seconds - (time.monotonic() - began) - rotating(widest)
    return max(int(left / step), 0), widest


def chain_within(target: Target, fit: Fit, seconds: float) -> int:
    """How many steps of the pilots and the chain take about this long. No trial is kept."""
    began, generator = time.monotonic(), stream("timing", device=fit.gaussians.mean.device)
    alpha, size = (fit.gaussians.mean.new_full((1, 1), value) for value in (fit.alpha, 1e-3))

    def trial(steps: int) -> float:
        return float(run_path(target, fit, Path(alpha, size, steps), generator, generator)[1])

    step = pace(trial, min(seconds / 15, 3))
    return max(int((seconds - (time.monotonic() - began)) / step) - _TUNING, 0)
