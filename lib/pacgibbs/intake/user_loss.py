"""Calling a user's `loss(predictions, labels)`, on their own outputs and their own labels."""

import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pacgibbs.intake.calling import output_parts
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.labels import is_numbers
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.digest import name_of

Loss = Callable[[Any, Any], Any]  # predictions and labels → a value in [0, 1] for each example
_PREDICTIONS = re.compile(
    r"y?(pred\w*|hat|p|prob\w*|scores?|logits?|out|outputs?|guess\w*|estimate\w*|forecasts?)"
)
_LABELS = re.compile(r"y?(true|truths?|t|labels?|targets?|actuals?|gt|gold|observed|real|test)")


def in_our_order(loss: Any) -> Loss | None:
    """A loss that names its arguments as scikit-learn does, (y_true, y_pred), gets that order."""
    if loss is not None and not callable(loss):
        raise ValueError(f"loss must be a function of predictions and labels, not {loss!r}")
    try:
        first, second, *_ = inspect.signature(getattr(loss, "forward", loss)).parameters
    except (TypeError, ValueError):  # it has no names to read
        return loss
    roles = _role(first), _role(second)
    if roles == ("labels", "predictions") or (first, roles[1]) == ("y", "predictions"):
        return _LabelsFirst(loss)
    if roles in (("labels", None), (None, "predictions")):
        return _EitherOrder(loss, f"({first}, {second})")
    return loss


def _role(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if any(_PREDICTIONS.fullmatch(word) for word in words):
        return "predictions"
    return "labels" if any(_LABELS.fullmatch(word) for word in words) else None


@dataclass(frozen=True)
class _LabelsFirst:
    loss: Loss

    @property
    def __name__(self) -> str:
        return name_of(self.loss)

    def __call__(self, predictions: Any, labels: Any) -> Any:
        return self.loss(labels, predictions)


@dataclass(frozen=True)
class _EitherOrder(_LabelsFirst):
    """Only one name speaks for the other order, so the order must not matter."""

    names: str

    def __call__(self, predictions: Any, labels: Any) -> Any:
        found = self.loss(predictions, labels)
        try:
            values, others = rows.as_numpy(found), rows.as_numpy(self.loss(labels, predictions))
        except Exception:  # so it was not written for that order
            return found
        if values.shape == others.shape and not np.allclose(values, others, equal_nan=True):
            raise ValueError(
                f"the order of the loss's arguments matters, and their names {self.names} leave it "
                "open. Name them (predictions, labels) or (labels, predictions)."
            )
        return found


def arguments_for(outputs: Any, block: Block) -> tuple[Any, Any]:
    """The model's prediction, and the block's labels: a tensor beside a tensor, unless words."""
    predictions, labels = output_parts(outputs)[0], block.labels
    if labels.dtype == object and not any(isinstance(each, str) for each in labels.flat):
        labels = np.array(labels.tolist())
    if isinstance(predictions, list):
        return np.asarray(predictions), labels
    if not isinstance(predictions, Tensor):
        return predictions, labels
    if len(block) == 1 and predictions.shape[:1] != (1,):  # the model squeezed the batch away
        predictions = predictions[None]
    return predictions.detach().cpu(), rows.as_tensor(labels) if is_numbers(labels) else labels


def matched(loss: Loss, predictions: Any, labels: Any) -> Loss:
    """`loss` itself, if it gives a value for each example from arguments of these shapes.

    A column beside a flat array broadcasts to a square. Only then is that column flattened.
    """
    ways: list[Loss] = [loss]
    if labels.shape[1:] == (1,):
        ways.append(lambda predictions, labels: loss(predictions, labels[:, 0]))
    if getattr(predictions, "shape", ())[1:] == (1,) and labels.ndim == 1:
        ways.append(lambda predictions, labels: loss(predictions[:, 0], labels))
    for way in ways if len(ways) > 1 else ():
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            three = rows.taken((predictions, labels), torch.zeros(3, dtype=torch.long))
            if rows.as_numpy(way(*three)).size == 3:
                return way
    return loss


def checked_losses(loss: Loss, predictions: Any, labels: Any, first: int) -> NDArray[np.float64]:
    """`first` is the number of the first example."""
    try:
        found = loss(rows.copied(predictions), rows.copied(labels))
    except (TypeError, IndexError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"loss raised {type(error).__name__}: {error}. It is given the model's outputs, and "
            f"the labels as you have them, such as {labels[:1].tolist()[0]!r}: never their "
            "positions in `classes`."
        ) from error
    values = rows.as_numpy(found).astype(np.float64)
    if values.size != len(labels) or not values.ndim:
        raise ValueError(
            f"loss must return one value for each of {len(labels)} examples, not the shape "
            f"{values.shape}. Do not take the mean."
        )
    values = values.reshape(-1)
    if (bad := ~((values >= 0) & (values <= 1))).any():
        raise ValueError(
            f"loss must lie in [0, 1], but is {values[bad][0]:g} for example "
            f"{first + bad.argmax()}. Scale and clip it, by constants chosen in advance."
        )
    return values


def require_own_losses(loss: Loss, predictions: Any, labels: Any, values: NDArray[Any]) -> None:
    """The direct comparison: a batch's losses must be those of its examples in other company.

    It is cut into two unequal parts. The rows of the largest and the least loss are also tried
    alone, each beside a copy of itself, since a loss may squeeze a batch of one away.
    """
    every, cut = np.arange(len(values)), max(len(values) // 3, 2)
    groups = [np.array([row, row]) for row in (values.argmax(), values.argmin())]
    groups += [part for part in (every[:cut], every[cut:]) if len(part) > 1]
    for group in groups:
        with np.errstate(all="ignore"):
            found = rows.as_numpy(loss(*rows.taken((predictions, labels), torch.from_numpy(group))))
        if found.size != len(group) or not np.allclose(found.ravel(), values[group], 1e-3, 1e-6):
            raise ValueError(
                "an example's loss depends on the others in its batch. Scale it by constants that "
                "were chosen in advance, and not by the batch's size, spread or largest. Check "
                "too that no column is broadcast against a flat array."
            )


def require_same_losses(loss: Loss, outputs: Any, block: Block, counted: NDArray[Any]) -> None:
    """The direct comparison: the user's loss, on their own outputs and labels, gives `counted`."""
    predictions, labels = arguments_for(outputs, block)
    loss = matched(loss, predictions, labels)
    own = checked_losses(loss, predictions, labels, 0)
    if rows.length(predictions) == len(block):
        require_own_losses(loss, predictions, labels, own)
    # Rounding may carry an output over a step of the loss.
    if (abs(own - counted) > 1e-2).sum() > len(block) // 50:
        raise ValueError(
            "the loss, on the model's own outputs and the labels as given, is not what was "
            "counted. It must be a function of its two arguments alone, with no memory or chance."
        )
