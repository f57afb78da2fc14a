"""Reading a model's outputs as predictions, and adding up its losses."""

import math
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pacgibbs.intake.calling import OutputError, as_matrix, output_parts
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.labels import Classes
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.user_loss import (
    Loss,
    arguments_for,
    checked_losses,
    matched,
    require_own_losses,
)
from pacgibbs.small_data.holdout_bounds import level_sums

CUTS = {"logit": 0.0, "probability": 0.5, "log_probability": math.log(0.5)}  # class 1 lies above


@dataclass
class Count:
    """The totals under one reading of the outputs."""

    n: int = 0
    total: float = 0
    examples: Counter[Any] = field(default_factory=Counter)  # by label
    errors: Counter[Any] = field(default_factory=Counter)  # by label
    predicted: set[Any] = field(default_factory=set)  # the first few that differ

    def add(self, losses: NDArray[Any], labels: NDArray[Any] | None, predicted: Any = None) -> None:
        self.n, self.total = self.n + len(losses), self.total + float(losses.sum(dtype=np.float64))
        if labels is not None:
            self.examples.update(labels.tolist())
            self.errors.update(labels[losses != 0].tolist())
        if predicted is not None and len(self.predicted) < 2:
            self.predicted.update(predicted.tolist())


class Tally:
    """`single_output` says how to read a lone score. With None, both readings are counted."""

    def __init__(
        self,
        classes: Classes,
        single_output: str | None = None,
        loss: Loss | None = None,
        gives_scores: bool = True,
        by_class: bool = False,
    ) -> None:
        self.classes, self.single_output, self.loss = classes, single_output, loss
        self.gives_scores, self.by_class = gives_scores, by_class
        self.gives_labels = False
        self.width: int | None = None  # the number of classes that the model scores
        self.other_widths: set[int] = set()  # of the other arrays that it returns
        self.in_unit_interval = True
        self.levels: dict[Any, Any] = defaultdict(int)  # of a loss: by label, and under None in all
        self.mismatched = 0.0  # the total loss if each example gets another's prediction
        self.first_losses: NDArray[Any] | None = None  # those of the first block
        self.latest: dict[str, NDArray[Any]] = {}  # a block's predictions by reading, or its losses
        self._matched: Loss | None = None
        self._counts: dict[str, Count] = defaultdict(Count)

    @property
    def is_single(self) -> bool:
        return self._counts["probability"].n > 0

    @property
    def reading(self) -> str:
        guess = "probability" if self.in_unit_interval else "logit"
        return (self.single_output or guess) if self.is_single else "logit"

    @property
    def count(self) -> Count:
        return self._counts[self.reading]

    def is_ambiguous(self) -> bool:
        """Whether the result depends on a guess at what a single output means."""
        undeclared = self.is_single and self.single_output is None
        differs = self._counts["logit"].total != self._counts["probability"].total
        return undeclared and self.in_unit_interval and differs

    def add(self, outputs: Any, block: Block) -> None:
        first = self._counts["logit"].n
        main, *others = output_parts(outputs)
        if self.loss:
            self._add_losses(self.loss, *arguments_for(outputs, block), block, first)
            return
        if not self.gives_scores:
            main = self._scores_or_labels(main, len(block))
        if self.gives_labels:
            predictions, labels = self.classes.compared(main, block.labels, first)
            readings = {"logit": predictions}
        else:
            self.other_widths = {each.shape[1] for each in others if each.ndim == 2}
            readings = self._predictions(as_matrix(main, len(block)), block, first)
            labels = self._positions(block, first)
        self.latest = {reading: _numbered(each) for reading, each in readings.items()}
        for reading, predictions in readings.items():
            self._counts[reading].add(np.asarray(predictions != labels), labels, predictions)

    def _positions(self, block: Block, first: int) -> NDArray[np.int64]:
        return self.classes.positions(block.labels, first, self.width)

    def _predictions(self, scores: Tensor, block: Block, first: int) -> dict[str, NDArray[Any]]:
        """The first class that has the highest score. −∞ is a fair log-probability."""
        values = rows.as_numpy(scores)
        if not (usable := (values < math.inf).all(1)).all():
            raise not_finite(block, int(usable.argmin()), first)
        self.width = max(values.shape[1], 2)
        if values.shape[1] > 1:
            return {"logit": values.argmax(1)}
        self.in_unit_interval &= bool(((values >= 0) & (values <= 1)).all())
        if self.single_output == "probability" and not self.in_unit_interval:
            raise ValueError('single_output is "probability", but an output lies outside [0, 1]')
        readings = {"logit", "probability", self.single_output or "logit"}
        return {reading: 1 * (values[:, 0] > CUTS[reading]) for reading in readings}

    def _scores_or_labels(self, output: Any, count: int) -> Any:
        """A function or an estimator may return either. Its first block settles which."""
        values = rows.as_numpy(output)
        if values.shape[:1] != (count,) and not (count == 1 and values.ndim < 2):
            raise OutputError(
                f"the model must return one prediction for each of {count} inputs, "
                f"not the shape {values.shape}"
            )
        values = values.reshape(count, -1)
        whole = values.dtype.kind != "f" or bool((values == values.round()).all())
        if not self._counts["logit"].n and self.width is None:
            self.gives_labels |= values.shape[1] == 1 and whole and not self.single_output
        if not self.gives_labels:
            return torch.tensor(values.astype(np.float64))
        if not whole:
            raise OutputError(
                "the model's predictions were whole numbers at first, but are not all. If they "
                'are scores, pass single_output="probability" or "logit"; for regression, a loss.'
            )
        return values

    def _add_losses(
        self, loss: Loss, predictions: Any, labels: Any, block: Block, first: int
    ) -> None:
        loss = self._matched = self._matched or matched(loss, predictions, labels)
        values = checked_losses(loss, predictions, labels, first)
        self.latest = {"logit": values}
        if not first:
            self.first_losses = values
        if rows.length(predictions) == len(block):
            require_own_losses(loss, predictions, labels, values)
            others = rows.taken(predictions, torch.arange(len(block)).roll(len(block) // 2))
            self.mismatched += float(np.nansum(rows.as_numpy(loss(others, rows.copied(labels)))))
        classes = None
        if self.by_class:
            if np.ndim(predictions) == 2 and predictions.shape[1] > 1:
                self.width = predictions.shape[1]
            self.classes.names = self.classes.names or self.classes.declared
            classes = self._positions(block, first)
        self._counts["logit"].add(values, classes)
        self.levels[None] += level_sums(values)
        for label in () if classes is None else np.unique(classes).tolist():
            self.levels[label] += level_sums(values[classes == label])


def _numbered(predictions: NDArray[Any]) -> NDArray[Any]:
    """A number for each label, which is the same for True, 1 and 1.0."""
    as_given = predictions.astype(float if predictions.dtype.kind in "biuf" else str)
    labels, places = np.unique(as_given, return_inverse=True)
    return np.array([zlib.crc32(ascii(each).encode()) % 997 for each in labels.tolist()])[places]


def not_finite(block: Block, row: int, first: int) -> ValueError:
    inputs = rows.taken(block.inputs, slice(row, row + 1)) if block.has_rows else ()
    tensors = [each for each in map(rows.as_tensor, rows.columns(inputs)) if torch.is_tensor(each)]
    if all(each.isfinite().all() for each in tensors):
        return ValueError(f"the model's outputs contain NaN or infinity, for example {first + row}")
    return ValueError(
        f"example {first + row} has NaN or infinity in its inputs, and the model passes it on"
    )
