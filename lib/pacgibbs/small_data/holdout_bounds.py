"""Test-set bounds, for a model that was fixed before seeing the n examples that score it."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainccinv, expit, logit, logsumexp

from pacgibbs.bounds import crossing, kl, kl_inverse
from pacgibbs.support.arguments import explained
from pacgibbs.support.validation import Array, confidence, error_count, sample_size, unwrapped

_MARGIN = 1e-10  # relative; covers the error in scipy's quantile
# scipy's quantile is that accurate only within these limits. Beyond them the tail is summed here.
_QUICK_N, _QUICK_DELTA = 10**5, 1e-30
_LONGEST_SUM = 10**9  # errors. Beyond this Chernoff's bound, a little larger, stands in.
LEVELS = (np.arange(17) / 16) ** 2  # of a loss; closest where a good model's losses lie
_UNIT = 2**24  # sums are whole multiples of its inverse, so that their order cannot matter
_BETS = 8


@explained
def chernoff_bound(errors: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array | float:
    """The largest p with kl(errors/n‖p) ≤ ln(1/δ)/n.

    Returns:
        The upper limit on the true risk.

    Example:
        >>> round(chernoff_bound(3, 100, 0.05), 4)
        0.0913
    """
    n = sample_size("n", n)
    return kl_inverse(error_count(errors, n) / n, -np.log(confidence(delta)) / n)


@explained
def binomial_tail_bound(errors: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array | float:
    """The largest p with Pr[Binomial(n, p) ≤ errors] ≥ δ: the tightest bound for a 0-1 loss.

    It is rounded up, so it is never below the exact value.

    Returns:
        The upper limit on the true risk.

    Example:
        >>> round(binomial_tail_bound(3, 100, 0.05), 4)
        0.0757
    """
    n = sample_size("n", n)
    errors, n, delta = np.broadcast_arrays(error_count(errors, n), n, confidence(delta))
    quantile = betainccinv(errors + 1, np.maximum(n - errors, 1), delta)
    bounds = np.where(errors < n, np.minimum(quantile * (1 + _MARGIN), 1), 1.0)
    hard = (errors < n) & ((n > _QUICK_N) | (delta < _QUICK_DELTA) | np.isnan(quantile))
    bounds[hard] = [_summed(*each) for each in zip(errors[hard], n[hard], delta[hard], strict=True)]
    return unwrapped(bounds)


def level_sums(losses: Array) -> NDArray[np.int64]:
    """What `betting_bound` needs of some losses. The sums of several batches add up.

    Each loss is shared between the two levels around it, so as to keep its mean. Entry j is the
    weight that lies above level j.
    """
    shares = ((losses[:, None] - LEVELS[:-1]) / np.diff(LEVELS)).clip(0, 1)
    return np.ceil(shares * _UNIT).astype(np.int64).sum(0)


def level_counts(sums: NDArray[np.int64]) -> list[int]:
    """Rounded up to whole examples, which tell nothing of any one loss."""
    return [-(-each // _UNIT) for each in sums.tolist()]


def betting_bound(counts: ArrayLike, n: int, delta: float) -> float:
    """A bound on the mean of a loss in [0, 1] that is tighter the less the loss varies.

    After Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting". If the
    mean is R, a stake λ makes the wealth Π(1 + λ(R − loss)/(1 − R)), whose expectation is 1. So is
    that of an equal mixture of stakes that depend on n and δ alone, and by Markov's inequality any
    R at which the mixture exceeds 1/δ is ruled out.

    ln wealth is concave and falling in each loss, so sharing and rounding up only lower it.
    """
    weights = -np.diff(np.concatenate([[n], np.asarray(counts, np.float64), [0]]))
    if (weights < 0).any():
        raise ValueError(f"counts must fall from at most n = {n}, not be {counts!r}")
    # The best stake is about √(2 ln(1/δ)/n) for the most varied loss, and near 1 for a steady one.
    least = min(math.sqrt((1 - math.log(delta)) / n), 0.5)
    stakes = expit(np.linspace(logit(least), logit(0.99), _BETS))[:, None]

    def log_wealth(mean: Array) -> Array:
        each = np.log(1 - stakes + stakes * (1 - LEVELS) / (1 - mean)) @ weights
        return logsumexp(each) - math.log(_BETS)

    return float(crossing(log_wealth, np.array(-math.log(delta)), np.array(0.0), 1.0))


def _summed(errors: float, n: float, delta: float) -> float:
    """By bisection on the tail's logarithm, which neither underflows nor cancels."""
    if not errors:
        return min(-math.expm1(math.log(delta) / n) * (1 + _MARGIN), 1.0)
    if min(errors, n - errors) > _LONGEST_SUM:
        return float(chernoff_bound(errors, n, delta))
    # Terms further below `errors` than this are too small to count, for p from `low` up.
    spread = math.sqrt(errors * (1 - errors / n))
    counts = errors - np.arange(min(errors, 20 * spread + 200))
    ratios = np.concatenate([[0], np.log(counts / (n - counts + 1)).cumsum()])
    stirling = _stirling(n) - _stirling(errors) - _stirling(n - errors)
    level = math.log(delta) - stirling + math.log(math.sqrt(2 * math.pi) * spread) - _MARGIN
    low, high = max(errors - 8 * spread, errors / 2) / n, 1.0
    while high - low > 1e-13 * high:
        p = math.sqrt(low * high)
        tail = logsumexp(ratios + np.arange(len(ratios)) * (math.log1p(-p) - math.log(p)))
        low, high = (p, high) if tail - n * kl(errors / n, p) >= level else (low, p)
    return min(high * (1 + _MARGIN), 1.0)


def _stirling(x: float) -> float:
    """ln x! less Stirling's approximation of it."""
    if x > 100:
        return 1 / (12 * x) - 1 / (360 * x**3) + 1 / (1260 * x**5)
    return math.lgamma(x + 1) - (x + 0.5) * math.log(x) + x - math.log(2 * math.pi) / 2
