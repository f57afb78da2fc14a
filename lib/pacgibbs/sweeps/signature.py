"""What a model and a measure compute, as a few numbers.

A key is made by reading code, which misses imports, files and settings. Running the code does not.
So a worker must find the caller's signature before it starts, and a record counts only if it has
today's.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from pacgibbs.engine.chains import Batch
from pacgibbs.engine.objective import TaskNu
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.intake.calling import as_matrix
from pacgibbs.intake.copying import private_copy
from pacgibbs.intake.problem import Problem, training_context
from pacgibbs.support.randomness import seeded, stream

Signature = list[list[float]]  # for each quantity: its size, and two random projections


class OtherCodeError(RuntimeError):
    """A worker's model or measure computes something else than the caller's."""


def signature_of(trial: Problem, nu: TaskNu, seed: int = 0) -> Signature:
    """At an initialisation and at much larger weights: the outputs, losses and gradients."""
    task, index, train = trial.task, trial.task.train.every, trial.task.train
    with training_context(stream("signature")):
        start, reference = (task.model.initial(stream(role)) for role in ("start", "reference"))
        far = 3 * start + 0.3 * torch.rand(len(start), generator=stream("far")).to(start)
        evaluate, found = nu.on_batches(task, start, reference, index), [start]
        for weights in (start, far):
            row = weights[None].clone().requires_grad_()
            scores = task.scores(weights, train)
            with seeded(stream("signature", seed)):  # a measure may be random
                value = evaluate(
                    row, reference[None], Batch(index[:1], index[None], OwnStreams([stream(seed)]))
                )
            slopes = [
                torch.autograd.grad(each, row)[0] for each in (value, task.loss(row, index[None]))
            ]
            found += [scores.logits, scores.loss, scores.error, value, *slopes]
        # A prior's training sees dropout too.
        training, few = private_copy(trial.model.module).train(), trial.examples.some(len(index))
        with suppress(ValueError), seeded(stream("signature")):  # it may not train on a batch of 1
            found.append(as_matrix(trial.fresh.call(training, few.inputs), len(few)))
    return [_sketch(each) for each in found]


def matches(one: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> bool:
    return len(one) == len(other) and all(
        abs(a - b) <= 1e-4 * max(mine[0], theirs[0]) + 1e-12
        for mine, theirs in zip(one, other, strict=True)
        for a, b in zip(mine, theirs, strict=True)
    )


def _sketch(values: Tensor) -> list[float]:
    flat = values.detach().double().flatten().nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
    signs = 2 * torch.randint(2, (2, len(flat)), generator=stream("sketch")).double() - 1
    return [float(f"{each:.7g}") for each in (math.sqrt(flat @ flat), *(signs @ flat).tolist())]
