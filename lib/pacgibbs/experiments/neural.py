"""Carrying out the zoo's trainings, and fitting predictors to their snapshots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pacgibbs import network
from pacgibbs.campaign.run import Arrays, Outcome
from pacgibbs.experiments.chains import risk_objective
from pacgibbs.gibbs import summary
from pacgibbs.predictor import balancing_weights
from pacgibbs.predictor_training import Snapshots, TrainedPredictor, Training, train_together
from pacgibbs.protocols import Protocol
from pacgibbs.randomness import stream
from pacgibbs.sampler import BATCH_SIZE, Chain, sample
from pacgibbs.task import Task, roughened

SNAPSHOTS = 10


def training_size(validation_ratio: float, count: int) -> int:
    return max(1, round((1 - validation_ratio) * count))


def start_and_order(key: str, task: Task) -> tuple[Tensor, Tensor]:
    """A training's first weights, and its shuffle of the examples. It trains on the first ones."""
    order = torch.randperm(len(task.train.labels), generator=stream(key, "split"))
    return task.model.initial(stream(key, "start")), order.to(task.device)


def run_zoo(
    keys: Sequence[str], validation_ratio: float, iterations: int, task: Task, protocol: Protocol
) -> list[Outcome]:
    """Train by SGD, and label evenly spaced snapshots with |validation error − training error|."""
    task = roughened(task)  # neither its weights nor its labels enter a bound
    size = training_size(validation_ratio, len(task.train.labels))
    epochs = math.ceil(iterations / math.ceil(size / BATCH_SIZE))
    kept = {math.ceil(epochs * (i + 1) / SNAPSHOTS) for i in range(SNAPSHOTS)}
    starts, orders = zip(*(start_and_order(key, task) for key in keys), strict=True)
    chains = [
        Chain(start, math.inf, order[:size], key)
        for key, start, order in zip(keys, starts, orders, strict=True)
    ]
    draws = sample(risk_objective(task), chains, protocol.schedule, epochs, snapshots=kept)
    outcomes = []
    for chain, draw, order in zip(chains, draws, orders, strict=True):
        snapshots = ({0: chain.start} if protocol.keeps_initial_snapshot else {}) | draw.snapshots
        stacked = torch.stack([chain.start, *snapshots.values()])[1:]
        wrong = (
            task.errors(stacked, task.train).double()
            if snapshots
            else stacked.new_zeros(0, len(order))
        )
        train, validation = (
            [round(mean, 7) for mean in wrong[:, part].mean(1).tolist()]
            for part in (order[:size], order[size:])
        )
        values = {
            "snapshot_epochs": list(snapshots),
            "train_errors": train,
            "validation_errors": validation,
        }
        measurements = summary(draw, values)
        usable = 0 if measurements["diverged"] else len(snapshots)
        arrays = {
            "weights": stacked[:usable].cpu().numpy(),
            "gaps": np.abs(np.subtract(validation, train)).astype(np.float32)[:usable],
        }
        outcomes.append(Outcome(measurements, arrays))
    return outcomes


@dataclass(frozen=True)
class Plan:
    """One training. `key` names its random stream, and each of `stoppings` a mismatched rule's."""

    key: str
    stoppings: Sequence[str | None]
    epochs: int
    width: int
    batch_size: int
    val_ratio: float
    lr: float


def run_predictors(
    plans: Sequence[Plan], seen: Sequence[Arrays], unseen: Sequence[Arrays], device: torch.device
) -> dict[str, list[Outcome]]:
    """Fit predictors to one zoo, and compare each with the best constant on unseen trainings."""

    def joined(trainings: Sequence[Arrays], name: str) -> Tensor:
        return torch.cat([torch.from_numpy(each[name]) for each in trainings]).to(device)

    def training(plan: Plan) -> Training:
        rules = [None if each is None else stream(each, device=device) for each in plan.stoppings]
        settings = {
            name: getattr(plan, name) for name in ("width", "batch_size", "val_ratio", "lr")
        }
        return Training(weights, gaps, stream(plan.key, device=device), rules, **settings)

    weights, gaps, outcomes = _snapshots(seen, device), joined(seen, "gaps"), {}
    new = joined(unseen, "weights"), joined(unseen, "gaps")
    trainings = [training(plan) for plan in plans]
    train_together(trainings, plans[0].epochs)
    for plan, each in zip(plans, trainings, strict=True):
        outcomes[plan.key] = [_scored(fit, gaps, *new) for fit in each.results()]
    return outcomes


def _snapshots(trainings: Sequence[Arrays], device: torch.device) -> Snapshots:
    """The zoo's weights, as one copy on the device. On a CPU that is the copy that was given."""
    parts = [torch.from_numpy(each["weights"]) for each in trainings]
    if device.type == "cpu":
        return [row for part in parts for row in part]
    sizes = [len(part) for part in parts]
    whole = torch.empty(sum(sizes), network.PARAMETERS, device=device)
    for place, part in zip(whole.split(sizes), parts, strict=True):
        place.copy_(part)
    return whole


def _scored(fit: TrainedPredictor, gaps: Tensor, new_weights: Tensor, new_gaps: Tensor) -> Outcome:
    misses = (fit.predictor.predict(new_weights) - new_gaps).abs()
    # Training is rebalanced, so the plain mean alone would favour the constant.
    balance = balancing_weights(new_gaps)
    balanced_constant = _weighted_median(gaps, balancing_weights(gaps))
    measurements = {
        "diverged": False,
        "snapshots": len(gaps),
        "best_epoch": fit.best_epoch,
        "validation_mae": fit.validation_errors[fit.best_epoch - 1],
        "held_out_mae": float(misses.mean()),
        "constant_mae": float((gaps.median() - new_gaps).abs().mean()),
        "balanced_held_out_mae": float((balance * misses).sum()),
        "balanced_constant_mae": float((balance * (balanced_constant - new_gaps).abs()).sum()),
    }
    return Outcome(measurements, fit.predictor.arrays())


def _weighted_median(values: Tensor, probabilities: Tensor) -> Tensor:
    order = values.argsort()
    return values[order][probabilities[order].cumsum(0) >= 0.5][0]
