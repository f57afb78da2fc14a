"""Matching labels with a model's outputs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Labels = tuple[Any, ...] | None
_SIGNS = (-1, 1)
_REMEDY = "Or pass classes=[...], the labels in the order of the model's outputs."


def class_names(classes: Iterable[Any] | None) -> Labels:
    """The argument `classes`, as values that JSON can hold."""
    if classes is None:
        return None
    listed = classes.tolist() if hasattr(classes, "tolist") else classes
    if isinstance(listed, str | set | frozenset) or not isinstance(listed, Iterable):
        raise ValueError(f"classes must be a list of the labels in order, not {classes!r}")
    names = tuple(each.item() if hasattr(each, "item") else each for each in listed)
    if not all(isinstance(each, str | int | float) and each == each for each in names):
        raise ValueError(f"classes must be words or numbers, not {names!r}")
    if len(set(names)) != len(names) or len(names) < 2:
        raise ValueError(f"classes must name two or more labels, each once, not {names!r}")
    return names


def one_each(labels: NDArray[Any], first: int) -> NDArray[Any]:
    """A flat array with no missing label. `first` is the number of its first example."""
    if labels.size != len(labels):
        raise ValueError(
            f"labels must be one class for each input, not of shape {labels.shape}. "
            "For one-hot labels, take the argmax."
        )
    labels = labels.reshape(-1)
    if labels.dtype == object:
        values = labels.tolist()
        for place, value in enumerate(values):
            if not isinstance(value, str | int | float | np.generic) or value != value:
                raise ValueError(f"a label is missing: example {first + place} has {value}")
        return np.array(values) if not any(isinstance(v, str) for v in values) else labels
    if labels.dtype.kind == "f" and (missing := np.isnan(labels)).any():
        raise ValueError(f"a label is missing: example {first + missing.argmax()} has nan")
    return labels


def is_numbers(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind in "biuf"


def looked_up(values: NDArray[Any], names: tuple[Any, ...]) -> NDArray[np.int64]:
    """The position of each value among `names`, or −1."""
    places = {name: place for place, name in enumerate(names)}
    return np.array([places.get(value, -1) for value in values.tolist()], np.int64)


class Classes:
    """Turns labels into positions, by what the user or the model declares.

    `given` is the argument `classes`, `declared` the model's own list, and `categories` that of the
    labels' column, which counts only if the model has as many. Where there are two readings, it
    asks.
    """

    def __init__(self, given: Labels, declared: Labels = None, categories: Labels = None) -> None:
        self.given, self.declared, self.categories = given, declared, categories
        self.names = given  # None while labels are numbers from 0
        self._seen: set[Any] = set()  # while the labels may be −1 and +1
        self._pairs: Counter[tuple[Any, Any]] = Counter()  # of a prediction and its label

    def positions(self, labels: NDArray[Any], first: int, outputs: int | None) -> NDArray[np.int64]:
        """`outputs` is the number of classes that the model scores, if it gives scores."""
        labels = one_each(labels, first)
        self.names = self._names_of_scores(outputs) or self.names
        if self.names is None and not is_numbers(labels):
            labels = _from_digits(labels, outputs, self.categories)
        if outputs == 2 and self.names in (None, _SIGNS) and not (self.given or self.declared):
            self._seen |= set(np.unique(labels).tolist()[:3])
            if -1 in self._seen and self._seen <= set(_SIGNS):
                self.names = _SIGNS
        if self.names is None:
            return _numbers(labels, first, outputs)
        if outputs not in (None, len(self.names)):
            raise ValueError(
                f"the model scores {outputs} classes, but there are {len(self.names)}: "
                f"{list(self.names)}. Pass classes=[...], with one label for each output."
            )
        return _among(labels, first, self.names)

    def compared(
        self, predicted: NDArray[Any], labels: NDArray[Any], first: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """For a model that predicts labels: those and the true ones, in a form that compares."""
        labels, predicted = one_each(labels, first), one_each(predicted, first)
        own = self.declared
        if not self.given and own:
            numbered = _is_count(own) and len(self.categories or ()) == len(own)
            self.names = self._ordered_categories(len(own)) if numbered else own
        if self.names is None:
            if labels.dtype.kind == "f" and (labels != labels.round()).any():
                raise ValueError("the labels are not classes. For regression, pass a loss.")
            if is_numbers(labels) != is_numbers(predicted):
                raise ValueError(
                    f"the model predicts such as {predicted.tolist()[0]!r}, but the labels are "
                    f"such as {labels.tolist()[0]!r}. If it predicts their numbers, pass classes."
                )
            self._pairs.update(zip(predicted.tolist(), labels.tolist(), strict=True))
            return predicted, labels
        return self._read(predicted, self.names), _among(labels, first, self.names)

    def finish(self) -> None:
        """After the last example: ask, if the labels could mean something else."""
        if self._seen == {-1}:
            raise ValueError(
                "every label is -1, which may mean that the labels are withheld, or be the first "
                "of the classes -1 and +1. For the second, pass classes=[-1, 1]."
            )
        predicted, labels = (sorted({pair[side] for pair in self._pairs}) for side in (0, 1))
        if not (strange := [each for each in predicted if each not in set(labels)]):
            return
        others = (
            [dict(zip(predicted, labels, strict=True))] if len(predicted) == len(labels) else []
        )
        if not isinstance(strange[0], str):
            others += [{each: each + shift for each in predicted} for shift in (-1, 1)]
        if strange == predicted:  # it is never right, so try each one's commonest label
            others.append(dict(pair for pair, _ in reversed(self._pairs.most_common())))
        right = sum(n for (guess, label), n in self._pairs.items() if guess == label)
        for other in others:
            if sum(n for (guess, label), n in self._pairs.items() if other[guess] == label) > right:
                raise ValueError(
                    f"the model predicts {strange[0]!r}, which is never a label, so it may mean "
                    f"{other[strange[0]]!r}: the labels are {labels[:10]}, and its predictions "
                    f"{predicted[:10]}. If so, make it return the labels themselves. If these are "
                    "its errors, pass classes=[...] with every label and prediction."
                )

    def _names_of_scores(self, outputs: int | None) -> Labels:
        own = self.declared if self.declared and not _is_count(self.declared) else None
        if own and self.given and own != self.given and set(own) == set(self.given):
            raise ValueError(f"classes is {list(self.given)}, but the model's are {list(own)}")
        if self.given or own:
            return self.given or own
        fits = self.categories and len(self.categories) == outputs
        return self._ordered_categories(outputs or 0) if fits else None

    def _ordered_categories(self, count: int) -> Labels:
        digits = tuple(map(str, range(count)))
        if self.categories != digits and set(self.categories or ()) == set(digits):
            raise _two_orders()
        return self.categories

    def _read(self, predicted: NDArray[Any], names: tuple[Any, ...]) -> NDArray[np.int64]:
        """A prediction is a label, or a label's position. Any other is an error."""
        places, own = tuple(range(len(names))), self.declared
        if own and not set(own) <= set(names):
            if len(own) != len(names):
                raise ValueError(
                    f"the model's classes are {list(own)}, but classes is {list(names)}. Pass one "
                    "label for each of the model's."
                )
            return looked_up(predicted, own)
        if not is_numbers(predicted):
            return looked_up(predicted, names)
        if all(isinstance(name, str) for name in names):
            return looked_up(predicted, places)
        found = looked_up(predicted, names)
        shuffled = self.given and names != places and set(names) == set(places)
        if shuffled or (looked_up(predicted[found < 0], places) >= 0).any():
            raise ValueError(
                f"the model's predictions may be labels, or positions in classes={list(names)}. "
                "Make it return the labels themselves, and list those in rising order."
            )
        return found


def declared_classes(model: Any) -> Labels:
    """scikit-learn's `classes_`, also through a bound method such as `predict_proba`."""
    try:
        return class_names(getattr(getattr(model, "__self__", model), "classes_", None))
    except ValueError:  # it has several outputs, say
        return None


def _is_count(names: tuple[Any, ...]) -> bool:
    return names == tuple(range(len(names)))


def _among(labels: NDArray[Any], first: int, names: tuple[Any, ...]) -> NDArray[np.int64]:
    positions = looked_up(labels, names)
    if (unknown := positions < 0).any():
        raise ValueError(
            f"example {first + unknown.argmax()} has the label {labels[unknown].tolist()[0]!r}, "
            f"which is not among the classes {list(names[:20])}, so the model could never predict "
            "it. Pass classes=[...] with every label, in the order of the model's outputs."
        )
    return positions


def _from_digits(labels: NDArray[Any], outputs: int | None, categories: Labels) -> NDArray[Any]:
    """Up to ten numbers as text sort as the numbers do, so they have one reading."""
    if not all(isinstance(each, str) and each.isdecimal() for each in labels.tolist()):
        some = f"their column has {len(categories)} categories" if categories else "they are words"
        raise ValueError(
            f"labels must be numbers, not such as {labels.tolist()[0]!r}: {some}, and the model "
            f"scores {outputs or 'an unknown number of'} classes. {_REMEDY}"
        )
    if outputs is None or outputs > 10:
        raise _two_orders()
    return labels.astype(np.int64)


def _two_orders() -> ValueError:
    return ValueError(
        "the labels are numbers as text, and the model's outputs may follow their order as numbers "
        "or as text. Convert them to numbers, or pass classes=[...] in the outputs' order."
    )


def _numbers(labels: NDArray[Any], first: int, outputs: int | None) -> NDArray[np.int64]:
    y = labels.astype(np.float64)
    if (bad := ~((y == np.floor(y)) & (y >= 0) & (y < 2**31))).any():
        raise ValueError(
            f"labels must be whole numbers in the range from 0 up, but example "
            f"{first + bad.argmax()} has {y[bad][0]:g}. For regression, pass a loss. {_REMEDY}"
        )
    if outputs is not None and (largest := int(y.max())) >= outputs:
        raise ValueError(
            f"label {largest} is out of range: the model has {outputs} classes, 0 to "
            f"{outputs - 1}. Number the labels from 0. {_REMEDY}"
        )
    return y.astype(np.int64)
