"""What a model and a measure compute, as a few numbers.

A key is made by reading code, which misses imports, files and settings. Running the code does not.
So a stored run of a user's code counts only if it has today's signature.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pacgibbs.engine.chains import Batch
from pacgibbs.engine.objective import TaskNu
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.engine.task import Task
from pacgibbs.support.randomness import seeded, stream

Signature = list[list[float]]  # for each quantity: its size, and two random projections


class OtherCodeError(RuntimeError):
    """A worker's model or measure computes something else than the caller's."""


def signature_of(task: Task, nu: TaskNu, seed: int = 0) -> Signature:
    """At an initialisation and at much larger weights: the outputs, losses and gradients."""
    index, train = task.train.every, task.train
    with seeded(stream("signature")), torch.inference_mode(False):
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
    return [sketch(each) for each in found]


def matches(one: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> bool:
    return len(one) == len(other) and all(
        abs(a - b) <= 1e-4 * max(mine[0], theirs[0]) + 1e-12
        for mine, theirs in zip(one, other, strict=True)
        for a, b in zip(mine, theirs, strict=True)
    )


def sketch(values: Tensor) -> list[float]:
    flat = values.detach().double().flatten().nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
    signs = 2 * torch.randint(2, (2, len(flat)), generator=stream("sketch")).double() - 1
    return [float(f"{each:.7g}") for each in (math.sqrt(flat @ flat), *(signs @ flat).tolist())]
