"""Holding a function's gradient to the differences of its values."""

from collections.abc import Callable

import torch
from torch import Tensor

from pacgibbs.support.randomness import stream

_STEP = 1e-2  # relative to the weights' norm
_SHARE = 0.02  # of the gradient's norm. A smaller slope that it lacks goes unnoticed.


def misses_a_slope(function: Callable[[Tensor], Tensor], near: Tensor) -> bool:
    """Whether the value changes steadily in a direction in which the gradient says it does not."""
    noise = torch.randn(2, len(near), generator=stream("slopes")).to(near)
    size = float(near.square().mean().sqrt()) or 1.0
    at = (near.detach() + 0.1 * size * noise[0]).requires_grad_()  # a start may lie on a kink
    value = function(at)
    if not value.requires_grad:
        return False
    (gradient,) = torch.autograd.grad(value, at, materialize_grads=True)
    at, step, steepest = at.detach(), _STEP * float(at.detach().norm()), float(gradient.norm())

    def slope(direction: Tensor, step: float) -> float:
        up, down = (function((at + s * direction).requires_grad_()).detach() for s in (step, -step))
        return float(up - down) / (2 * step)

    rounding = 100 * torch.finfo(near.dtype).eps * abs(float(value.detach())) / step
    for direction in (at, noise[0] + noise[1]):  # a norm grows along the first
        if steepest:
            direction = direction - gradient * (direction @ gradient) / steepest**2
        if not (length := float(direction.norm())) > 1e-3 * step:
            continue
        coarse = slope(direction / length, step)
        if abs(coarse) > _SHARE * steepest + rounding:
            # Curvature, kinks and chance give another slope with another step.
            finer = (slope(direction / length, step / shrink) for shrink in (3, 10))
            if all(abs(each - coarse) < 0.1 * abs(coarse) for each in finer):
                return True
    return False
