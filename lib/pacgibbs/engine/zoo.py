"""A zoo: many ordinary trainings, with snapshots whose gaps are known (Appendix D.3.1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pacgibbs.engine.chains import Chain, Draw, sample
from pacgibbs.engine.objective import risk_objective
from pacgibbs.engine.task import Task, roughened
from pacgibbs.protocols import Protocol
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.randomness import stream

SNAPSHOTS = 10


@dataclass(frozen=True)
class Trained:
    """One training. The other fields have an entry for each snapshot."""

    draw: Draw
    size: int  # of its training set
    epochs: list[int]
    weights: Tensor
    train_errors: list[float]
    validation_errors: list[float]

    @property
    def gaps(self) -> np.ndarray:
        return np.abs(np.subtract(self.validation_errors, self.train_errors)).astype(np.float32)


def training_size(validation_ratio: float, count: int) -> int:
    return max(1, round((1 - validation_ratio) * count))


def start_and_order(key: str, task: Task) -> tuple[Tensor, Tensor]:
    """A training's first weights, and its shuffle of the examples. It trains on the first ones."""
    order = torch.randperm(len(task.train.labels), generator=stream(key, "split"))
    return task.model.initial(stream(key, "start")), order.to(task.device)


def train_zoo(
    keys: Sequence[str], size: int, iterations: int, task: Task, protocol: Protocol
) -> list[Trained]:
    """Train by SGD on `size` examples, and score evenly spaced snapshots on those and the rest."""
    task = roughened(task)  # neither its weights nor its labels enter a bound
    epochs = math.ceil(iterations / math.ceil(size / BATCH_SIZE))
    kept = {math.ceil(epochs * (i + 1) / SNAPSHOTS) for i in range(SNAPSHOTS)}
    starts, orders = zip(*(start_and_order(key, task) for key in keys), strict=True)
    chains = [
        Chain(start, math.inf, order[:size], key)
        for key, start, order in zip(keys, starts, orders, strict=True)
    ]
    draws = sample(risk_objective(task), chains, protocol.schedule, epochs, snapshots=kept)
    found = []
    for start, draw, order in zip(starts, draws, orders, strict=True):
        snapshots = {0: start} if protocol.keeps_initial_snapshot else {}
        snapshots |= draw.snapshots
        if not snapshots:  # it diverged at once
            found.append(Trained(draw, size, [], start.new_zeros(0, len(start)), [], []))
            continue
        weights = torch.stack(list(snapshots.values()))
        wrong = task.errors(weights, task.train).double()
        train, validation = (
            [round(mean, 7) for mean in wrong[:, part].mean(1).tolist()]
            for part in (order[:size], order[size:])
        )
        found.append(Trained(draw, size, list(snapshots), weights.cpu(), train, validation))
    return found
