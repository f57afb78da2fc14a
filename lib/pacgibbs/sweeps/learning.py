"""`learn_measure`: the zoo and the predictor of Section 4.4, for a user's own problem."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pacgibbs.engine.chains import Draw
from pacgibbs.engine.model import Model
from pacgibbs.engine.neural import arrays_of
from pacgibbs.engine.neural_training import Training, train_together
from pacgibbs.engine.rivals import by_size, linear_rival
from pacgibbs.engine.task import Task
from pacgibbs.engine.zoo import SNAPSHOTS, Trained, train_zoo, training_size
from pacgibbs.intake.data.examples import gathered
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, prepare, suits_gpu, training_context
from pacgibbs.intake.seen import SEEN, seen_in
from pacgibbs.intake.user_loss import Loss
from pacgibbs.predictor import Predictor
from pacgibbs.protocols import RELEASED, zoo_order
from pacgibbs.support.arguments import explained
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.progress import bar
from pacgibbs.support.randomness import stream
from pacgibbs.support.validation import whole_number
from pacgibbs.sweeps.learned import Neural, in_order

_LEAST = 13  # trainings, which is one for each size of training set
_AT_ONCE = 64
_AT_ONCE_STORED = 2**21  # numbers in the snapshots of the trainings that run together
_SNAPSHOTS = SNAPSHOTS + 1  # with the start
_MOST_STORED = 2**31  # numbers in a zoo's snapshots, which take 8 GB


@explained
def learn_measure(
    factory: Factory,
    data: Any,
    *,
    trainings: int = 300,
    steps: int = 1000,
    width: int = 64,
    epochs: int = 100,
    seed: int = 0,
    name: str = "learned",
    loss: Loss | None = None,
    device: str = "auto",
    classes: Iterable[Any] | None = None,
    single_output: str | None = None,
    independent_weights: bool = False,
    progress: bool = True,
) -> Neural:
    """Train many networks on parts of `data`, and learn to predict their gaps from their weights.

    As in the paper, the parts run from 1% of the examples to 90%. Expect the result to lose to a
    rival that knows the part's size. A warning says so if it does.

    Unlike the paper's, this predictor reads each tensor's weights in order of size. From a zoo
    this small it would otherwise learn each network's random start by heart, and nothing else.

    Args:
        trainings: How many to learn from, up to 5,000. A fifth as many again are held out.
        steps: Of SGD, in each training, which leaves eleven snapshots.
        width: Of the predictor's three hidden layers.
        epochs: Of the predictor's training, which keeps its best.
        name: What a table or a figure calls the measure.

    Returns:
        A `Neural`, whose `scores` compare it with simple rivals.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> short = {"trainings": 20, "steps": 20, "epochs": 5}
        >>> neural = learn_measure(lambda: torch.nn.Linear(3, 2), (x, x[:, 0] > 0), **short)
        >>> neural.predict(torch.nn.Linear(3, 2)) >= 0
        True
    """
    seed = whole_number("seed", seed)
    options = Options(
        independent_weights=independent_weights,
        classes=classes,
        single_output=single_output,
        device=device,
        progress=progress,
        loss=loss,
    )
    for label, value in (("steps", steps), ("width", width), ("epochs", epochs)):
        whole_number(label, value, least=1)
    orders = {"seen": zoo_order(whole_number("trainings", trainings, _LEAST))}
    orders["held out"] = zoo_order(max(trainings // 5, _LEAST))
    examples = gathered(data, True, progress)
    if len(examples.labels) < 20:
        raise ValueError(f"{len(examples.labels)} examples are too few to split into many parts")
    if device == "auto" and not suits_gpu(factory, examples, options, _AT_ONCE):
        options = replace(options, device="cpu")

    with training_context(stream(seed, "learning")):
        task = prepare(factory, examples, options, stream(seed, "split"), together=True).task
        size, shapes = sum(task.model.plain.sizes), tuple(task.model.plain.shapes.values())
        # The held-out trainings have snapshots too, and the predictor five numbers for a weight.
        if size * (_SNAPSHOTS * sum(map(len, orders.values())) + 5 * width) > _MOST_STORED:
            raise ValueError(
                f"the snapshots of {trainings} trainings of {size:,} weights would take over 8 GB. "
                "Lower `trainings`, or freeze part of the model."
            )
        with exact_float32():
            seen, new = _zoos(task, orders, steps, seed, progress)
            predictor = _fitted(seen, width, epochs, seed, progress)
    errors = _held_out_errors(
        predictor, seen, new, task.model.plain.layer_sizes(splits_biases=False)
    )
    found = Neural(str(name), shapes, arrays_of(predictor), errors, _sorts=True)
    SEEN[found] = seen_in(examples)
    if "nothing" in found.verdict or "loses" in found.verdict:
        warnings.warn(f"The measure {found.name!r}: {found.verdict}", stacklevel=2)
    return found


def _zoos(
    task: Task, orders: dict[str, list[tuple[float, int]]], steps: int, seed: int, progress: bool
) -> list[list[Trained]]:
    """The trainings on each side, without those that diverged. Those of one size run together."""
    by_ratio: dict[float, list[tuple[str, str]]] = {}
    for side, order in orders.items():
        for ratio, number in order:
            by_ratio.setdefault(ratio, []).append((side, f"{seed} {side} {ratio} {number}"))
    found: dict[str, list[Trained]] = {side: [] for side in orders}
    model = task.model
    at_once = min(max(_AT_ONCE_STORED // (_SNAPSHOTS * sum(model.sizes)), 4), _AT_ONCE)
    with bar("the zoo", sum(map(len, orders.values())), progress, "training") as shown:
        for ratio, members in by_ratio.items():
            size = training_size(ratio, len(task.train.labels))
            for first in range(0, len(members), at_once):
                sides, keys = zip(*members[first : first + at_once], strict=True)
                trained = train_zoo(keys, size, steps, task, RELEASED)
                for side, each in zip(sides, trained, strict=True):
                    if not each.draw.diverged_in and np.isfinite(each.gaps).all():
                        found[side].append(_as_read(each, model))
                shown.update(len(keys))
    if min(map(len, found.values())) < 3:
        raise ValueError("nearly every training diverged. Scale the inputs to about unit size.")
    return list(found.values())


@torch.no_grad()
def _as_read(trained: Trained, model: Model) -> Trained:
    """With its snapshots as the measure will read them, and held once."""
    used = model.as_used(trained.weights.to(model.device)).float()
    weights = in_order(used, model.plain.shapes.values()).cpu()
    return replace(trained, draw=Draw(weights[-1]), weights=weights)


def _fitted(
    seen: Sequence[Trained], width: int, epochs: int, seed: int, progress: bool
) -> Predictor:
    """With the setting that does best on the paper's zoo, and sound stopping."""
    weights = [row for each in seen for row in each.weights]
    gaps = torch.from_numpy(np.concatenate([each.gaps for each in seen]))
    generator = stream(seed, "predictor")
    training = Training(
        weights, gaps, generator, [None], width=width, batch_size=64, val_ratio=0.1, lr=1e-3
    )
    with bar("the predictor", epochs, progress, "epoch") as shown:
        train_together([training], epochs, shown.update)
    return training.results()[0].predictor


def _held_out_errors(
    predictor: Predictor, seen: Sequence[Trained], new: Sequence[Trained], layers: Sequence[int]
) -> dict[str, list[float]]:
    gaps = np.concatenate([each.gaps for each in seen])
    sizes = np.concatenate([np.full(len(each.epochs), each.size) for each in seen])
    train_errors = np.concatenate([each.train_errors for each in seen])
    linear = linear_rival([each.weights.numpy() for each in seen], gaps, layers)
    errors: dict[str, list[float]] = {}
    for each in new:
        own_sizes = np.full(len(each.epochs), each.size)
        guesses = {
            "neural": predictor.predict(each.weights).numpy(),
            "constant": np.median(gaps),
            "linear": linear(each.weights.numpy()),
            **by_size(sizes, train_errors, gaps, own_sizes, np.array(each.train_errors)),
        }
        for rival, guess in guesses.items():
            errors.setdefault(rival, []).append(float(np.abs(guess - each.gaps).mean()))
    return errors
