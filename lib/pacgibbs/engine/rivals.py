"""Simple predictors of the gap, against which NEURAL is judged."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]
_MOST_BINS, _LEAST_IN_A_BIN = 32, 10


def layer_statistics(weights: Numbers, layer_sizes: Sequence[int]) -> Numbers:
    """Each layer's mean, deviation, least, quartiles and greatest; and a constant."""
    layers = np.split(weights, np.cumsum(layer_sizes)[:-1], axis=1)
    columns = [[w.mean(1), w.std(1), *np.percentile(w, [0, 25, 50, 75, 100], 1)] for w in layers]
    return np.column_stack([*np.concatenate(columns), np.ones(len(weights))])


def linear_rival(
    weights: Sequence[Numbers], gaps: Numbers, layer_sizes: Sequence[int]
) -> Callable[[Numbers], Numbers]:
    """Least squares on `layer_statistics`. `weights` has the snapshots of each training."""
    x = np.concatenate([layer_statistics(each, layer_sizes) for each in weights])
    slopes = np.linalg.lstsq(x, gaps)[0]
    return lambda new: (layer_statistics(new, layer_sizes) @ slopes).clip(0, 1)


def by_size(
    sizes: Numbers, errors: Numbers, gaps: Numbers, new_sizes: Numbers, new_errors: Numbers
) -> dict[str, Numbers]:
    """Two guesses that read no weights: the median gap of the snapshots with as many training
    examples, and that of those among them with a like training error.
    """
    alone, with_error = np.zeros(len(new_sizes)), np.zeros(len(new_sizes))
    for size in np.unique(new_sizes):
        nearest = sizes[np.abs(sizes - size).argmin()]
        known, asked = sizes == nearest, new_sizes == size
        count = int(np.clip(known.sum() // _LEAST_IN_A_BIN, 1, _MOST_BINS))
        edges = np.unique(np.quantile(errors[known], np.linspace(0, 1, count + 1)))
        bins = np.searchsorted(edges, errors[known])
        medians = [
            (np.median(errors[known][bins == each]), np.median(gaps[known][bins == each]))
            for each in np.unique(bins)
        ]
        alone[asked] = np.median(gaps[known])
        with_error[asked] = np.interp(new_errors[asked], *np.transpose(medians))
    return {"size": alone, "size_and_error": with_error}
