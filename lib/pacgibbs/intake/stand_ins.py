"""From a user's loss to what is counted, and to the smooth stand-ins that training descends."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pacgibbs.engine.devices import following
from pacgibbs.engine.losses import EachExample, Losses
from pacgibbs.intake.heads import Head
from pacgibbs.intake.user_loss import Loss, checked_losses, matched, require_own_losses
from pacgibbs.support.randomness import stream

_FLOOR = math.exp(-4)  # as in the bounded cross-entropy
_MOST_TABULATED = 128  # classes. A table of every mistake's cost takes K³ operations.


def are_classes(targets: Tensor, outputs: int) -> bool:
    whole = targets.ndim == 1 and bool((targets == targets.long()).all())
    return whole and 0 <= int(targets.min()) <= int(targets.max()) < max(outputs, 2)


def losses_for(
    loss: Loss, targets: Tensor, as_given: Callable[[Tensor], Any], row: Tensor, head: Head
) -> Losses:
    """These take a task's scores and targets, and show `loss` the outputs and labels behind them.

    `targets` must be ones that the prior may read. `row` is like one example's outputs.
    """
    outputs = row.numel()
    targets, classes = targets[:2048].cpu(), are_classes(targets, outputs)
    regression = not classes and targets[0].numel() == outputs
    spread = (float(targets.double().std(0, correction=0).mean()) or 1.0) if regression else 1.0

    def arguments(scores: Tensor, truth: Tensor) -> tuple[Tensor, Any]:
        found = head.applied(scores.reshape(-1, outputs).to(row.dtype))
        return found.reshape(-1, *row.shape), as_given(truth)

    def counted(scores: Tensor, truth: Tensor) -> Tensor:
        found = scores.detach().cpu()
        each = checked_losses(own_loss, *arguments(found.nan_to_num(0, 0, 0), truth.cpu()), 0)
        values = torch.from_numpy(each).view(scores.shape[:-1])
        return values.where(found.isfinite().all(-1), torch.nan).to(scores)

    def own(scores: Tensor, truth: Tensor) -> Tensor:
        with following(scores.device):
            each = own_loss(*arguments(scores, truth))
        return each.to(scores).view(scores.shape[:-1])

    def distance(scores: Tensor, truth: Tensor) -> Tensor:
        misses = head.applied(scores) - truth.to(scores).view_as(scores)
        return (1 + (misses / spread).square().mean(-1)).sqrt() - 1

    def unstuck(scores: Tensor, truth: Tensor) -> Tensor:
        """Where the loss is clipped at 1 it has no slope, so the distance lends it one."""
        each, far = own(scores, truth), distance(scores, truth)
        return each + (each >= 1) * (far - far.detach()) / 4

    near = torch.randn(len(targets), outputs, generator=stream("loss"))
    if regression and not head.step:
        near = targets.float().view_as(near) + 0.1 * spread * near
    own_loss = matched(loss, *arguments(near, targets))
    # A bad loss is refused before any training. A good model's losses could all be 0, unlike these.
    require_own_losses(own_loss, *arguments(near, targets), counted(near, targets).numpy())
    if _has_gradient(own, near, targets):
        return Losses(counted, unstuck, unstuck) if regression else Losses(counted, own, own)
    if regression:
        return Losses(counted, lambda scores, y: 1 - 1 / (1 + distance(scores, y)), distance)
    if classes:
        return _by_costs(counted, outputs, targets.dtype)
    raise ValueError(
        "loss has no gradient, and the labels are neither classes nor shaped like the outputs, so "
        "there is nothing to train on. Write it with torch's operations, or pass classes=[...]."
    )


def _has_gradient(loss: EachExample, scores: Tensor, targets: Tensor) -> bool:
    with suppress(Exception), torch.enable_grad():  # it may use numpy, or compare
        (gradient,) = torch.autograd.grad(loss(scores.requires_grad_(), targets).sum(), scores)
        return bool(gradient.any())
    return False


def _by_costs(counted: EachExample, outputs: int, dtype: torch.dtype) -> Losses:
    """The cross-entropy, with each class that could be predicted weighed by what that costs."""
    count = max(outputs, 2)
    labels, merits = torch.arange(count), None
    if count <= _MOST_TABULATED:
        sure = 20 * torch.eye(count) if outputs > 1 else torch.tensor([[-20.0], [20.0]])
        costs = torch.stack([counted(sure, label.to(dtype).expand(count)) for label in labels])
        stakes = costs.amax(1) - costs.amin(1)
        merits = (costs.amax(1, keepdim=True) - costs) / stakes.clamp_min(1e-12)[:, None]
    else:  # a label has one stake, whichever class is predicted in its place
        parts = []
        for some in labels.split(256):
            sure = 20.0 * functional.one_hot(some, count)
            parts.append(counted(-sure, some.to(dtype)) - counted(sure, some.to(dtype)))
        stakes = torch.cat(parts).clamp_min(0)

    def weighed(scores: Tensor, truth: Tensor, floor: float) -> Tensor:
        if outputs == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], -1)
        chances, places = scores.softmax(-1), truth.long()
        with following(scores.device):
            if merits is None:
                merit = chances.gather(-1, places[..., None])[..., 0]
            else:
                merit = (chances * merits[places]).sum(-1)
            return -stakes[places] * torch.log(floor + (1 - 2 * floor) * merit)

    return Losses(counted, lambda z, y: weighed(z, y, _FLOOR) / 4, lambda z, y: weighed(z, y, 1e-9))
