"""Argument checks whose errors name the argument."""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


def checked(name: str, value: ArrayLike, must: str, holds: Callable[[Array], ArrayLike]) -> Array:
    """`value` as a float64 array. Write `holds` so that NaN fails it."""
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a number or an array of numbers, not {value!r}"
        ) from error
    valid = np.asarray(holds(array))
    if not valid.all():
        raise ValueError(f"{name} must {must}, not {array[~valid].flat[0]}")
    return array


def probability(name: str, value: ArrayLike) -> Array:
    return checked(name, value, "lie in [0, 1]", lambda x: (x >= 0) & (x <= 1))


def confidence(value: ArrayLike) -> Array:
    return checked("delta", value, "lie in (0, 1]", lambda x: (x > 0) & (x <= 1))


def sample_size(name: str, value: ArrayLike) -> Array:
    must = "be a whole number of at least 1"
    return checked(name, value, must, lambda x: (x >= 1) & (x < np.inf) & (x == np.floor(x)))


def non_negative(name: str, value: ArrayLike) -> Array:
    return checked(name, value, "be at least 0", lambda x: x >= 0)


def positive(name: str, value: ArrayLike) -> Array:
    return checked(name, value, "be positive and finite", lambda x: (x > 0) & (x < np.inf))


def one_confidence(value: float) -> float:
    if (delta := confidence(value)).ndim:
        raise ValueError(f"delta must be one number, not {value!r}")
    return float(delta)


def whole_number(name: str, value: object, least: int = 0) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def error_count(errors: ArrayLike, n: Array) -> Array:
    must = "be a whole number from 0 to n"
    counts = checked("errors", errors, must, lambda x: (x >= 0) & (x == np.floor(x)))
    return checked("errors", np.broadcast_arrays(counts, n)[0], must, lambda x: x <= n)


def unwrapped(values: Array) -> Array | float:
    """A plain float if the arguments were plain numbers."""
    return float(values) if values.ndim == 0 else values


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
