"""Showing each of many chains to a user's measure, which reads one network."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pacgibbs.engine.chains import Batch
from pacgibbs.engine.slopes import misses_a_slope
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.engine.task import Evaluation, Task, twice_differentiable, value_of
from pacgibbs.measures import Measure, risk
from pacgibbs.protocols import Protocol
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.randomness import seeded, stream


def one_at_a_time(
    task: Task,
    measure: Measure,
    start: Tensor,
    reference: Tensor,
    index: Tensor,
    protocol: Protocol,
) -> Evaluation:
    """The quickest of three ways that suits this measure, which is first checked at `start`."""
    streams = OwnStreams([stream("trial", device=index.device)])
    trial = Batch(index[:1] * 0, index[None, :BATCH_SIZE], streams)
    differentiates = _differentiates(task, measure, start, reference, trial, protocol)
    _require_whole_gradient(task, measure, start, reference, trial, protocol)
    if differentiates:
        return partial(_apart, task, measure, protocol)
    looped = partial(_looped, task, measure, protocol)
    if not task.model.together:
        return looped
    # The user's code may do anything that vmap refuses, such as to branch on a value.
    with suppress(Exception), seeded(stream("trial")), torch.no_grad():
        given = start[None], reference[None], trial
        for with_logits in (False, True):
            mapped = partial(_mapped, task, measure, protocol, with_logits)
            with suppress(_NeedsLogitsError):
                return mapped if torch.allclose(mapped(*given), looped(*given), 1e-4) else looped
    return looped


class _NeedsLogitsError(Exception):
    pass


def _mapped(
    task: Task,
    measure: Measure,
    protocol: Protocol,
    with_logits: bool,
    weights: Tensor,
    references: Tensor,
    batch: Batch,
) -> Tensor:
    """One call for all the chains, by vmap. To the measure it looks like a single network."""
    count, index = len(weights), batch.examples
    if count == 1:  # alone, a product adds in another order, and so rounds differently
        weights = torch.cat([weights, weights.detach()])
        references, index = references.expand(2, -1), index.expand(2, -1)
    model, weights = task.model, task.model.in_use(weights)
    known = {"labels": task.train.labels[index]}
    if with_logits:
        known["logits"] = model.logits(weights, task.train.inputs, index)

    def no_test_set() -> Tensor:
        raise LookupError("a test batch is drawn for each chain apart")

    def one(row: Tensor, reference: Tensor, own_index: Tensor, own: dict[str, Tensor]) -> Tensor:
        def logits() -> Tensor:
            if not with_logits:
                raise _NeedsLogitsError
            return own["logits"][None]

        def own_risk() -> Tensor:
            return model.mean_loss(logits(), own["labels"][None], None)

        h = task.hypotheses(
            row[None], reference[None], own_index[None], protocol, no_test_set, own_risk, logits
        )
        return value_of(measure, replace(h, _labels=lambda: own["labels"]))[0]

    return torch.vmap(one)(weights, references, index, known)[:count]


def _looped(
    task: Task,
    measure: Measure,
    protocol: Protocol,
    weights: Tensor,
    references: Tensor,
    batch: Batch,
) -> Tensor:
    """A call for each chain. Their risks and logits are still computed together."""
    every = task.on_batch(weights, references, batch, protocol)
    risks = cache(lambda: every.risk().split(1))
    tested = cache(lambda: every.test_risk().split(1))
    logits = cache(
        lambda: task.model.logits(every.weights, task.train.inputs, batch.examples).split(1)
    )
    values = []
    for i, chain in enumerate(_rows(every.weights, references, batch)):
        h = task.hypotheses(
            *chain, protocol, _part(tested, i), risk=_part(risks, i), logits=_part(logits, i)
        )
        values.append(value_of(measure, h))
    return torch.cat(values)


def _apart(
    task: Task,
    measure: Measure,
    protocol: Protocol,
    weights: Tensor,
    references: Tensor,
    batch: Batch,
) -> Tensor:
    """For a measure that takes derivatives of its own, nothing is shared."""
    tested, values = cache(lambda: task.test_batch(batch).split(1)), []
    with torch.enable_grad(), twice_differentiable():
        weights = weights if weights.requires_grad else weights.detach().requires_grad_()
        for i, chain in enumerate(_rows(task.model.in_use(weights), references, batch)):
            h, _ = task.alone(*chain, _part(tested, i), protocol)
            values.append(value_of(measure, h))
        return torch.cat(values)


def _rows(weights: Tensor, references: Tensor, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
    return list(zip(weights.split(1), references.split(1), batch.examples.split(1), strict=True))


def _part(parts: Callable[[], Any], chain: int) -> Callable[[], Tensor]:
    return lambda: parts()[chain]


def _differentiates(
    task: Task, measure: Measure, start: Tensor, reference: Tensor, batch: Batch, protocol: Protocol
) -> bool:
    """Whether it takes derivatives itself. A measure that cannot be sampled is refused."""
    row, taken = start.detach()[None].requires_grad_(), list[Tensor]()
    test_index = partial(task.test_batch, batch)
    with torch.enable_grad(), twice_differentiable():
        h, through = task.alone(row, reference[None], batch.examples, test_index, protocol)
        for each in (row, through):
            each.register_hook(taken.append)
        value = value_of(measure, h)
        differentiates = bool(taken)
    if not value.isfinite().all():
        raise ValueError(f"the measure must be finite, but starts at {float(value.detach())}")
    found = value.requires_grad and torch.autograd.grad(value, row, allow_unused=True)
    if not found or found[0] is None:
        raise ValueError("the measure must be differentiable in the weights, but is detached")
    if not found[0].isfinite().all():
        raise ValueError("the measure must be differentiable, but its gradient is not finite")
    return differentiates


def _require_whole_gradient(
    task: Task, measure: Measure, start: Tensor, reference: Tensor, batch: Batch, protocol: Protocol
) -> None:
    """A part of the value that has no gradient would be counted in the bound, but not sampled."""
    test_index = cache(partial(task.test_batch, batch))

    def value(function: Measure, weights: Tensor) -> Tensor:
        with seeded(stream("trial")), torch.enable_grad(), twice_differentiable():
            row = task.model.in_use(weights)[None]
            h, _ = task.alone(row, reference[None], batch.examples, test_index, protocol)
            return value_of(function, h)

    # If the risk fails too, the model means it: a straight-through estimator does so.
    if misses_a_slope(partial(value, measure), start) and not misses_a_slope(
        partial(value, risk), start
    ):
        raise ValueError(
            "a part of the measure's value has no gradient, so a chain would not follow it. Look "
            "for item(), float(), numpy() or detach(), and keep to torch's own operations."
        )
