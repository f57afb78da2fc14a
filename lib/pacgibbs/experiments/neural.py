"""Carrying out the zoo's trainings, and fitting predictors to their snapshots."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pacgibbs import network
from pacgibbs.campaign.run import Arrays, Outcome, Run
from pacgibbs.engine.neural import InBlocks, arrays_of
from pacgibbs.engine.neural_training import Snapshots, TrainedPredictor, Training, train_together
from pacgibbs.engine.objective import summary
from pacgibbs.engine.zoo import train_zoo, training_size
from pacgibbs.predictor import balancing_weights
from pacgibbs.protocols import PROTOCOLS
from pacgibbs.support.randomness import stream

if TYPE_CHECKING:
    from pacgibbs.experiments.runs import PredictorRun, ZooRun


def run_zoo(runs: Sequence["ZooRun"], device: torch.device) -> list[Outcome]:
    first, keys, outcomes = runs[0], [run.key for run in runs], []
    size = training_size(first.validation_ratio, first.data.examples)
    protocol = PROTOCOLS[first.protocol]
    for each in train_zoo(keys, size, first.iterations, first.task(device), protocol):
        values = {
            "snapshot_epochs": each.epochs,
            "train_errors": each.train_errors,
            "validation_errors": each.validation_errors,
        }
        measurements = summary(each.draw, values)
        usable = 0 if measurements["diverged"] else len(each.epochs)
        arrays = {"weights": each.weights[:usable].numpy(), "gaps": each.gaps[:usable]}
        outcomes.append(Outcome(measurements, arrays))
    return outcomes


def run_predictors(
    runs: Sequence["PredictorRun"], inputs: Mapping[Run, Arrays], device: torch.device
) -> list[Outcome]:
    """Fit predictors to one zoo, and compare each with the best constant on unseen trainings."""

    def joined(trainings: Sequence[Arrays], name: str) -> Tensor:
        return torch.cat([torch.from_numpy(each[name]) for each in trainings]).to(device)

    seen = [inputs[need] for need in runs[0].needs if not need.held_out]
    unseen = [inputs[need] for need in runs[0].needs if need.held_out]
    weights, gaps = _snapshots(seen, device), joined(seen, "gaps")
    families: dict[
        PredictorRun, list[PredictorRun]
    ] = {}  # both ways of stopping share one training
    for run in runs:
        families.setdefault(run.family, []).append(run)
    trainings = [
        Training(
            weights,
            gaps,
            stream(first.key, device=device),
            [stream(run.key, device=device) if run.stopping else None for run in own],
            width=first.width,
            batch_size=first.batch_size,
            val_ratio=first.val_ratio,
            lr=first.lr,
        )
        for first, own in families.items()
    ]
    train_together(trainings, runs[0].epochs)
    fits: dict[Run, TrainedPredictor] = {}
    for own, training in zip(families.values(), trainings, strict=True):
        fits |= dict(zip(own, training.results(), strict=True))
    new_weights, new_gaps = joined(unseen, "weights"), joined(unseen, "gaps")
    return [_scored(fits[run], gaps, new_weights, new_gaps) for run in runs]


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
    misses = (InBlocks(**vars(fit.predictor)).predict(new_weights) - new_gaps).abs()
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
    return Outcome(measurements, arrays_of(fit.predictor))


def _weighted_median(values: Tensor, probabilities: Tensor) -> Tensor:
    order = values.argsort()
    return values[order][probabilities[order].cumsum(0) >= 0.5][0]
