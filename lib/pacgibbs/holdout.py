"""Test-set bounds, for a model that was fixed before seeing the n examples that score it."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainccinv

from pacgibbs.bounds import kl_inverse
from pacgibbs.validation import Array, confidence, error_count, sample_size, unwrapped

_MARGIN = 1e-10  # relative; covers the error in scipy's quantile


def chernoff_bound(errors: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array | float:
    """The largest p with kl(errors/n‖p) ≤ ln(1/δ)/n."""
    n = sample_size("n", n)
    return kl_inverse(error_count(errors, n) / n, -np.log(confidence(delta)) / n)


def binomial_tail_bound(errors: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array | float:
    """The largest p with Pr[Binomial(n, p) ≤ errors] ≥ δ: the tightest bound for a 0-1 loss."""
    n = sample_size("n", n)
    errors = error_count(errors, n)
    quantile = betainccinv(errors + 1, np.maximum(n - errors, 1), confidence(delta))
    # scipy gives NaN where it cannot solve, which happens only for δ near 1e-300.
    solved = (errors < n) & ~np.isnan(quantile)
    return unwrapped(np.where(solved, np.minimum(quantile * (1 + _MARGIN), 1), 1.0))
