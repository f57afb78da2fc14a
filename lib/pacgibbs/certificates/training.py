"""Ordinary training, which gives a prior its centre."""

import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from pacgibbs.certificates.units import Units
from pacgibbs.engine.losses import CLASSIFICATION
from pacgibbs.engine.streams import on_device
from pacgibbs.intake.copying import private_copy, registered
from pacgibbs.intake.problem import Problem
from pacgibbs.intake.reads import Reads
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.precision import BLOCK
from pacgibbs.support.progress import Forecast, bar
from pacgibbs.support.randomness import seeded, stream

Decay = tuple[Tensor, Tensor]  # centre and rates: Σ rates × (w − centre)²/2 joins the summed loss
_STRENGTHS = 1.0, 3.0, 10.0, 30.0, 100.0, 300.0  # 1/C, in scikit-learn's terms
_GAINS = tuple(2 ** (power / 4) for power in range(-16, 21))


def default_epochs(count: int, least: int = 10) -> int:
    """Enough passes over `count` examples to make a thousand steps."""
    return max(least, math.ceil(1000 / math.ceil(count / BATCH_SIZE)))


def minibatches(
    index: Tensor, steps: int, generator: torch.Generator, size: int = BATCH_SIZE
) -> Iterator[Tensor]:
    """Shuffled passes, in even batches: batch normalisation cannot train on a last one of 1."""
    generator = on_device(generator, index.device)
    while steps > 0:
        shuffled = index[torch.randperm(len(index), generator=generator, device=index.device)]
        parts = shuffled.tensor_split(math.ceil(len(index) / size))
        yield from parts[:steps]
        steps -= len(parts)


def steps_of(epochs: int, examples: int) -> int:
    return epochs * math.ceil(examples / BATCH_SIZE)


def first_weights(problem: Problem, units: Units) -> Tensor:
    """In `units`. Supplied weights keep their values, and fresh ones take on the units."""
    weights = problem.model.weights()
    return units.remove(weights) if problem.options.independent_weights else weights


def fit(
    problem: Problem,
    index: Tensor,
    epochs: int,
    lr: float,
    generator: torch.Generator,
    units: Units = Units(),  # noqa: B008 (it is frozen)
    forecast: Forecast | None = None,
    seconds: float = math.inf,
    start: Tensor | None = None,
    decay: Decay | None = None,
) -> Tensor:
    """Train with Adam on these examples alone. Only here can batch normalisation learn.

    The weights come back in `units`. If `seconds` are too few for the epochs, the clock sets the
    pace.
    """
    model, train, began = problem.model, problem.task.train, time.monotonic()
    weights = first_weights(problem, units) if start is None else start.clone()
    weights, steps = weights.requires_grad_(), steps_of(epochs, len(index))
    optimiser = torch.optim.Adam([weights], lr, fused=True)
    training = model.training(problem.fresh.needs_eval)
    with training, bar("training", steps, problem.options.progress) as shown:
        if start is None:
            problem.unregistered.extend(_read_in_training(problem, index))
        for step, batch in enumerate(minibatches(index, steps, generator)):
            if (done := max(step, steps * (time.monotonic() - began) / seconds)) >= steps:
                break
            optimiser.param_groups[0]["lr"] = lr * min((done + 1) / (0.1 * steps), 1 - done / steps)
            optimiser.zero_grad()
            own = units.apply(weights)[None]
            descend(model.fitting_loss(own, train.inputs, train.labels, batch[None])[0])
            if decay and weights.grad is not None:
                centre, rates = decay
                weights.grad.addcmul_(rates, weights.detach() - centre, value=1 / len(index))
            optimiser.step()
            shown.update()
            if forecast:
                forecast.tick()
    if not weights.isfinite().all():
        raise ValueError(f"training diverged to NaN. Scale the inputs, or lower lr from {lr}.")
    # Whatever the working module does from now on, with scored examples, cannot reach these.
    learned = registered(model.module)
    with torch.no_grad():
        for name, tensor in registered(problem.fresh.module).items():
            if name not in model.shapes and tensor.shape == learned[name].shape:
                tensor.copy_(learned[name])
    return weights.detach()


def fit_with_decay(
    problem: Problem,
    index: Tensor,
    epochs: int,
    lr: float,
    generator: torch.Generator,
    units: Units,
    forecast: Forecast,
) -> tuple[Tensor, float]:
    """Many epochs learn a small sample by heart. Returns the weights, and the decay that was used.

    A quarter of these examples is set aside to choose how strongly the matrices are pulled back.
    Then all of them train. No other example has a say, so a bound pays nothing for the choice.
    """
    model, train = problem.model, problem.task.train
    aside, rest = index[: len(index) // 4], index[len(index) // 4 :]

    def trained(rows: Tensor, share: float, start: Tensor | None, decay: Decay | None) -> Tensor:
        passes = math.ceil(share * steps_of(epochs, len(index)) / steps_of(1, len(rows)))
        return fit(problem, rows, passes, lr, generator, units, forecast, start=start, decay=decay)

    @torch.no_grad()
    def loss_aside(weights: Tensor) -> float:
        """Scores count at their best temperature: a decay that only shrinks them does no harm."""
        own = units.apply(weights)[None]
        parts = [model.logits(own, train.inputs, part[None]) for part in aside.split(BLOCK)]
        outputs, labels = torch.cat(parts, 1), train.labels[aside[None]]
        gains = _GAINS if model.losses is CLASSIFICATION else (1,)
        return min(float(model.losses.fitting(gain * outputs, labels).mean()) for gain in gains)

    given = first_weights(problem, units)
    matrices = torch.cat(
        [torch.full_like(each, each.ndim > 1).flatten() for each in model.layers(given).values()]
    )
    free = trained(rest, 0.4, None, None)
    least, best = loss_aside(free), (free, 0.0, given)
    # Declared weights may be pretrained, or a new head's random start.
    for centre in [0 * given, given][: 1 + problem.options.independent_weights]:
        weights, before = free, math.inf
        for strength in _STRENGTHS:
            weights = trained(rest, 0.1, weights, (centre, strength * matrices))
            if (loss := loss_aside(weights)) < least:
                least, best = loss, (weights, strength, centre)
            if loss > 1.1 * before:
                break
            before = min(before, loss)
    weights, strength, centre = best
    if not strength:  # then there is nothing to guard against, and it gets all its steps
        return trained(index, 1, None, None), 0.0
    return trained(index, 0.4, weights, (centre, strength * matrices)), strength


def untrained_centre(problem: Problem, start: Tensor) -> Tensor:
    """The centre of a prior that reads no data and has one scale for each layer.

    That is zero, except for declared weights and constant tensors, such as a normalisation's gains.
    """
    if problem.options.independent_weights:
        return start
    layers = start.split(problem.model.sizes)
    return torch.cat([layer * (layer == layer[0]).all() * (len(layer) > 1) for layer in layers])


def descend(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise ValueError(
            "the model's outputs do not depend on its parameters in a way that has a gradient. "
            "Look for detach(), no_grad(), or a cached copy of the weights."
        )
    loss.backward()


def _read_in_training(problem: Problem, index: Tensor) -> list[str]:
    """Training mode may take other branches, such as asking a teacher."""
    if problem.options.independent_weights:
        return []
    module = private_copy(problem.fresh.module).train()
    reads = Reads(module, counts_numbers=False)
    inputs = max(problem.examples.blocks(index[:8]), key=len).inputs
    with torch.no_grad(), seeded(stream("trial")):
        problem.fresh.call(module, inputs, reads)
    return reads.unregistered()
