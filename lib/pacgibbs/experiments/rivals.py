"""Judging measures and predictors of the gap on the zoo's held-out trainings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pacgibbs import measures, network
from pacgibbs.campaign.run import Arrays, Outcome
from pacgibbs.experiments.neural import start_and_order, training_size
from pacgibbs.measure_names import BUILT_IN
from pacgibbs.predictor import predictor_from
from pacgibbs.protocols import Protocol
from pacgibbs.task import Task

Rival = Callable[[np.ndarray], Any]  # weights [snapshots, parameters] → predicted gaps
# These two take derivatives on every example that they read, so they read at most this many.
_DIFFERENTIATING, _MOST_DIFFERENTIATED = ("gradient_norm", "fisher_rao"), 600


def layer_statistics(weights: np.ndarray, layer_sizes: Sequence[int]) -> np.ndarray:
    """Each layer's mean, deviation, least, quartiles and greatest; and a constant."""
    layers = np.split(weights, np.cumsum(layer_sizes)[:-1], axis=1)
    columns = [[w.mean(1), w.std(1), *np.percentile(w, [0, 25, 50, 75, 100], 1)] for w in layers]
    return np.column_stack([*np.concatenate(columns), np.ones(len(weights))])


def linear_rival(zoo: Sequence[Arrays], layer_sizes: Sequence[int]) -> Rival:
    """The least-squares prediction of the gap from `layer_statistics`."""
    x = np.concatenate([layer_statistics(training["weights"], layer_sizes) for training in zoo])
    slopes = np.linalg.lstsq(x, np.concatenate([training["gaps"] for training in zoo]))[0]
    return lambda weights: (layer_statistics(weights, layer_sizes) @ slopes).clip(0, 1)


def _simple_rivals(seen: Sequence[Arrays]) -> dict[str, Rival]:
    median = np.median(np.concatenate([training["gaps"] for training in seen]))
    return {"constant": lambda weights: median, "linear": linear_rival(seen, network.LAYER_SIZES)}


def _neural(predictor: Arrays) -> dict[str, Rival]:
    learned = predictor_from(predictor)
    return {"neural": lambda weights: learned.predict(torch.from_numpy(weights)).numpy()}


def held_out_errors(
    predictors: Sequence[Arrays], seen: Sequence[Arrays], new: Sequence[Arrays]
) -> list[Outcome]:
    def errors(rivals: Mapping[str, Rival]) -> dict[str, list[float]]:
        return {
            name: [abs(rival(each["weights"]) - each["gaps"]).mean() for each in new]
            for name, rival in rivals.items()
        }

    simple = errors(_simple_rivals(seen))
    return [Outcome(errors(_neural(each)) | simple) for each in predictors]


def held_out_measures(
    predictor: Arrays,
    seen: Sequence[Arrays],
    new: Mapping[tuple[str, float], Arrays],
    task: Task,
    protocol: Protocol,
) -> Outcome:
    """Every measure at every trained snapshot. `new` goes by key and validation ratio."""
    rivals, rows = _neural(predictor) | _simple_rivals(seen), []
    for number, ((key, ratio), arrays) in enumerate(new.items()):
        start, order = start_and_order(key, task)
        sample = order[: training_size(ratio, len(order))]
        trained = slice(int(protocol.keeps_initial_snapshot), None)
        for weights, gap in zip(arrays["weights"][trained], arrays["gaps"][trained], strict=True):
            row = {"training": number, "size": len(sample), "true_gap": gap}
            row |= {name: rivals[name](weights[None])[0] for name in ("neural", "linear")}
            snapshot = torch.from_numpy(weights).to(task.device)
            rows.append(row | _built_in(snapshot, start, sample, task, protocol))
    return Outcome({name: [float(f"{row[name]:.6g}") for row in rows] for name in rows[0]})


def _built_in(
    weights: torch.Tensor, start: torch.Tensor, sample: torch.Tensor, task: Task, protocol: Protocol
) -> dict[str, float]:
    scores, found = task.scores(weights, task.train, sample), {}
    for name in BUILT_IN:
        read = torch.arange(len(sample), device=task.device)
        read = read[:_MOST_DIFFERENTIATED] if name in _DIFFERENTIATING else read
        measure = measures.named(name, protocol)
        found[name] = task.whole(measure, weights, start, sample[read], protocol, scores.on(read))
    return found
