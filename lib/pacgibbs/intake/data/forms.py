"""Telling which form a user's data has, and parting it into inputs and labels."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.rows import Inputs

LABEL_KEYS = ("labels", "label", "y", "target", "targets")


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _is_example(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(key in item for key in LABEL_KEYS)
    return (
        isinstance(item, tuple) and len(item) >= 2 and shape_of(item[0]) != shape_of(item[-1])
    ) or (isinstance(item, tuple) and len(item) == 2 and type(item[0]) is not type(item[1]))


def is_arrays(data: Any) -> bool:
    """Whether this is (x, y) or (x1, x2, y), and not a few examples or batches."""
    if not isinstance(data, tuple | list) or len(data) < 2 or _is_example(data[-1]):
        return False
    return not is_batches(data) and (len(data) == 2 or hasattr(data[-1], "shape"))


def is_batches(data: Any) -> bool:
    """Whether this is a list of batches, as `list(loader)` is."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    if not isinstance(first, list | tuple | Mapping) or not isinstance(data[-1], type(first)):
        return False
    with suppress(ValueError):
        x, y = parted(first)
        shape = shape_of(rows.columns(x)[0])
        words = isinstance(y, list | tuple) and all(isinstance(each, str) for each in y)
        return (hasattr(y, "shape") or words) and len(shape) > 1 and shape_of(y)[:1] == shape[:1]
    return False


def is_ragged(column: Any) -> bool:
    if isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1:
        column = list(column)
    if not isinstance(column, list) or not column or not shape_of(column[0]):
        return False
    shape = shape_of(column[0])
    return any(shape_of(row) != shape for row in column)


def parted(item: Any) -> tuple[Any, Any]:
    """The inputs and the labels of an example or a batch. The model never sees the labels."""
    if isinstance(item, Mapping):
        keys = [key for key in LABEL_KEYS if key in item]
        if len(keys) != 1:
            raise ValueError(
                f"a dict must hold its labels under exactly one of {', '.join(LABEL_KEYS)}; "
                f"this one has {', '.join(map(str, item))}"
            )
        return {key: value for key, value in item.items() if key != keys[0]}, item[keys[0]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ValueError("each example must be a pair (input, label), or a dict with a label")
    return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]


def labels_of(y: Any) -> NDArray[Any]:
    try:
        labels = rows.as_numpy(y)
    except (TypeError, ValueError) as error:
        raise ValueError(f"labels must make one array: {error}") from error
    if not labels.ndim:
        raise ValueError("in data = (x, y), both must be arrays with one row for each example")
    return labels


def structured(x: Any, count: int, several: bool) -> Inputs:
    """Tuples for several inputs and lists for rows. `several` settles a case that fits both."""
    if isinstance(x, Mapping):
        return {key: structured(value, count, several) for key, value in x.items()}
    if hasattr(x, "_fields"):
        return x
    if isinstance(x, tuple | list):
        parts = all(isinstance(each, Mapping) or shape_of(each)[:1] == (count,) for each in x[:64])
        if (len(x) != count and (parts or several)) or (parts and several):
            return tuple(structured(each, count, several) for each in x)
        return list(x)
    return x.tocsr() if hasattr(x, "tocsr") else x
