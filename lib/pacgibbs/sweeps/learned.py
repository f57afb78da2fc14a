"""`Neural`: a learned measure that can be saved, loaded and asked."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor, nn

from pacgibbs import data
from pacgibbs.engine.neural import predictor_from
from pacgibbs.engine.traits import NEURAL
from pacgibbs.hypotheses import Hypotheses
from pacgibbs.intake.in_use import with_weights_in_use
from pacgibbs.intake.seen import SEEN, Seen
from pacgibbs.intake.selection import with_measured
from pacgibbs.predictor import Predictor
from pacgibbs.support.files import Arrays, NewerFormatError, read_arrays, write_arrays
from pacgibbs.support.validation import one_of

FORMAT = 1
PRETRAINED = Path(data.__file__).with_name("pretrained")
_RIVALS = {
    "constant": "a constant",
    "linear": "a linear model of the weights' statistics",
    "size": "the size of the training set",
    "size_and_error": "that size with the training error",
}


@dataclass(frozen=True, eq=False, repr=False)
class Neural:
    """A measure that predicts a network's generalisation gap from its weights (Section 4.4).

    Pass it wherever a measure goes. It reads networks of the architecture that it learned from.

    Attributes:
        name: What a table or a figure calls it.
        shapes: Those of the trainable tensors that it reads, in order.

    Example:
        >>> neural = Neural.pretrained("mnist")
        >>> 0 <= neural.predict(PaperNetwork()) < 0.05  # an untrained network has hardly a gap
        True
        >>> list(neural.scores.index)
        ['neural', 'constant', 'linear', 'size', 'size_and_error']
    """

    name: str
    shapes: tuple[tuple[int, ...], ...]
    _arrays: Arrays
    _errors: dict[str, list[float]]  # of it and of each rival, on each held-out training
    _sorts: bool = False  # whether it reads each tensor's weights in order of size

    @classmethod
    def pretrained(cls, dataset: str) -> "Neural":
        """One for `PaperNetwork`, which learned from the paper's zoo of 5,000 trainings.

        Those were by SGD, on standardised pixels. It ships with the package.

        Args:
            dataset: "mnist" or "fashion-mnist".

        Returns:
            The measure.
        """
        one_of("dataset", dataset, data.DATASETS)
        return cls.load(PRETRAINED / f"{dataset}.npz")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Neural":
        """Read what `save` wrote. That runs no code.

        Args:
            path: The file.

        Returns:
            The measure.
        """
        try:
            arrays = read_arrays(Path(path).expanduser(), FORMAT)
            outline = json.loads(arrays.pop("outline").tobytes())
            shapes = tuple(tuple(shape) for shape in outline["shapes"])
            errors, sorts = dict(outline["errors"]), bool(outline["sorts"])
            found = cls(str(outline["name"]), shapes, arrays, errors, sorts)
            SEEN[found] = Seen(outline.get("data"))
            if not all(np.isfinite(each).all() for each in arrays.values()):
                raise ValueError("it holds NaN or infinity")
            if sum(map(math.prod, shapes)) != arrays["scale"].size:
                raise ValueError("its shapes are not those of its arrays")
            predictor_from(arrays).predict(torch.ones(1, sum(map(math.prod, shapes))))
        except NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
            raise ValueError(f"{path} is not a saved Neural, or is damaged: {error}") from error
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an .npz of plain arrays, with a format version.

        Args:
            path: The file, which is replaced if it exists.
        """
        own = {"name": self.name, "shapes": self.shapes, "data": SEEN.get(self, Seen(None)).digest}
        outline = json.dumps(own | {"errors": self._errors, "sorts": self._sorts})
        arrays = self._arrays | {"outline": np.frombuffer(outline.encode(), np.uint8)}
        write_arrays(Path(path).expanduser(), arrays, FORMAT)

    @torch.no_grad()
    def predict(self, model: nn.Module) -> float:
        """The gap between the model's test error and its training error, as its weights suggest.

        Args:
            model: A network of this measure's architecture.

        Returns:
            The predicted gap. It is a guess, and no bound.
        """
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        trainable = [
            each
            for each in with_weights_in_use(with_measured(model)).parameters()
            if each.requires_grad
        ]
        self._require_shapes(each.shape for each in trainable)
        weights = torch.cat([each.flatten().float() for each in trainable])
        return float(self._gaps(weights[None]))

    @property
    def scores(self) -> pd.DataFrame:
        """The mean absolute error on held-out trainings, beside that of four simple rivals.

        `lead` is by how much it errs less than each, with its standard error over the trainings.
        """
        errors = pd.DataFrame(self._errors)
        leads = errors.sub(errors.neural, axis=0)
        return pd.DataFrame({"error": errors.mean(), "lead": leads.mean(), "lead_se": leads.sem()})

    @property
    def verdict(self) -> str:
        """What the scores show, by one-sided t-tests at 2.5%."""
        scores = self.scores
        noise = stdtrit(len(self._errors["neural"]) - 1, 0.975) * scores.lead_se
        if scores.lead.constant > noise.constant:
            found = "It predicts the gap better than a constant."
        else:
            found = "It has learned nothing that these trainings can show: a constant does as well."
        if ahead := [words for name, words in _RIVALS.items() if scores.lead[name] < -noise[name]]:
            found += f" It loses to {'; and to '.join(ahead)}."
        return found

    def __call__(self, h: Hypotheses) -> Tensor:
        self._require_shapes(h.shapes.values())
        return self._gaps(h.weights)

    def _gaps(self, weights: Tensor) -> Tensor:
        read = in_order(weights, self.shapes) if self._sorts else weights
        return _predictor(self, weights.device).predict(read)

    _traits = NEURAL

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        heading = f"{self.name}: errors on {len(self._errors['neural'])} held-out trainings"
        return f"{heading}\n{self.scores.round(4).to_string()}\n{self.verdict}"

    def _require_shapes(self, shapes: Iterable[tuple[int, ...]]) -> None:
        if (found := tuple(map(tuple, shapes))) != self.shapes:
            raise ValueError(
                f"the measure {self.name!r} learned from another architecture, with tensors of the "
                f"shapes {list(self.shapes)}, and this model has {list(found)}. learn_measure "
                "trains one for your own."
            )


def in_order(weights: Tensor, shapes: Iterable[tuple[int, ...]]) -> Tensor:
    """Each row, with each tensor's weights sorted. Their places then do not count."""
    parts = weights.split([math.prod(shape) for shape in shapes], 1)
    return torch.cat([part.sort(1).values for part in parts], 1)


@lru_cache(maxsize=4)  # kept apart from the measure, whose contents are a sweep's key
def _predictor(neural: Neural, device: torch.device) -> Predictor:
    with torch.inference_mode(False):
        return predictor_from(neural._arrays, device)
