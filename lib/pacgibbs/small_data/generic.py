"""The generic PAC-Bayes theorem (Germain et al., 2009), and its case Δ = kl.

Fix a prior P and a convex Δ before seeing n examples. With probability at least 1 − δ, every
posterior Q with empirical Gibbs risk q and true Gibbs risk p has

    Δ(q, p) ≤ (KL(Q‖P) + ln(I_Δ(n)/δ))/n,   I_Δ(n) = sup_r Σ_k Bin(k; n, r) exp(n Δ(k/n, r)).
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, gammaincc, gammaln, logsumexp, xlog1py, xlogy

from pacgibbs.bounds import crossing, kl_inverse
from pacgibbs.support.arguments import explained
from pacgibbs.support.validation import (
    Array,
    confidence,
    non_negative,
    probability,
    sample_size,
    unwrapped,
)

# Δ(q, p), on arrays that broadcast. It may be +∞.
Comparator = Callable[[Array, Array], ArrayLike]

LARGEST_N = 2000
_SLACK = 1e-6  # how far the generic theorem's budget may lie above the exact one
_EDGE = 2.0**-30
_BLOCK = 2**18  # values of Δ asked for at once


def log_kl_moment(n: ArrayLike) -> Array:
    """ln I_kl(n). The sum Σ_k Bin(k; n, k/n) equals eⁿ Γ(n + 1, n)/nⁿ."""
    n = sample_size("n", n)
    # The direct form cancels for large n, where Robbins's upper bound is within 3e-12 of it.
    direct, robbins = n + gammaln(n + 1) - n * np.log(n), np.log(2 * np.pi * n) / 2 + 1 / (12 * n)
    return np.where(n < 1000, direct, robbins) + np.log(gammaincc(n + 1, n))


def _invert_kl(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, log_moment: Array | float
) -> Array | float:
    price = non_negative("kl", kl) - np.log(confidence(delta))
    return kl_inverse(risk, (price + log_moment) / sample_size("n", n))


@explained
def pac_bayes_kl_bound(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, maurer: bool = False
) -> Array | float:
    """The generic PAC-Bayes theorem with Δ = kl, and the exact I_kl(n) or Maurer's larger 2√n.

    Args:
        maurer: Whether to use 2√n.

    Returns:
        The upper limit on the posterior's mean true risk.

    Example:
        >>> round(pac_bayes_kl_bound(0.1, 2, 30, 0.1), 4)
        0.3874
    """
    log_moment = np.log(2 * np.sqrt(sample_size("n", n))) if maurer else log_kl_moment(n)
    return _invert_kl(risk, kl, n, delta, log_moment)


@explained
def unproven_kl_conjecture(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike
) -> Array | float:
    """PAC-Bayes-kl with I_kl deleted. This is **not a proven bound**: never certify with it.

    Foong et al. (2021) show that no Δ can go below it.

    Returns:
        The conjectured limit on the posterior's mean true risk.

    Example:
        >>> round(unproven_kl_conjecture(0.1, 2, 30, 0.1), 4)
        0.3273
    """
    return _invert_kl(risk, kl, n, delta, 0.0)


@explained
def generic_bound(
    risk: ArrayLike, kl: ArrayLike, n: int, delta: ArrayLike, comparator: Comparator
) -> Array | float:
    """The generic PAC-Bayes theorem, for your own convex Δ.

    Δ must be fixed before seeing the examples. Its convexity is spot-checked, not proved.

    Args:
        n: The number of examples: one number, at most 2,000.
        comparator: Δ(q, p), on two arrays. It gives a number or +∞ for each pair in [0, 1]².

    Returns:
        The upper limit on the posterior's mean true risk.

    Example:
        >>> round(generic_bound(0.1, 2, 30, 0.1, lambda q, p: 2 * (q - p) ** 2), 4)
        0.4025
    """
    q, divergence, delta = probability("risk", risk), non_negative("kl", kl), confidence(delta)
    level = (log_moment(comparator, n) + divergence - np.log(delta)) / n
    q, level = np.broadcast_arrays(q, level)
    # The set where Δ(q, ·) ≤ level is an interval, and by Jensen's inequality it contains q.
    return unwrapped(crossing(lambda p: _values(comparator, q, p), level, q, 1.0))


def log_moment(comparator: Comparator, n: int) -> float:
    """ln I_Δ(n), never below it and within n × 1e-6 of it.

    A maximum over a grid of r would be too small, so cells of r are enclosed from above and split
    until none can matter. If Δ is infinite at r = 0 or 1, nothing can enclose the last 1e-9:
    there the sum is probed, and I_Δ is taken as infinite if it is still growing.
    """
    if np.ndim(n) or sample_size("n", n) > LARGEST_N:
        raise ValueError(f"n must be one number, at most {LARGEST_N} for a custom Δ, not {n}")
    n = int(n)
    _spot_check_convexity(comparator)
    inner = np.clip(expit(np.linspace(-21, 21, 85)), _EDGE, 1 - _EDGE)
    nodes = np.unique([0, *inner, 1])
    low, high = nodes[:-1], nodes[1:]
    reached = float(_log_sums(comparator, n, nodes, nodes).max())
    enclosed = reached
    while len(low) and reached < math.inf:
        middle = (low + high) / 2
        upper = np.maximum(*(_log_sums(comparator, n, end, middle) for end in (low, high)))
        unbounded = np.isinf(upper) & ((low == 0) | (high == 1))
        for end in np.round(middle[unbounded]):
            probes = abs(end - _EDGE * 2.0 ** -np.arange(0, 21, 5))
            sums = _log_sums(comparator, n, probes, probes)
            growing = not sums[-1] <= sums[-2] + n * _SLACK / 100
            reached = max(reached, math.inf if growing else float(sums.max()))
        split = ~unbounded & (upper > reached + n * _SLACK) & (high - low > 1e-15)
        enclosed = max(enclosed, upper[~unbounded & ~split].max(initial=-math.inf))
        low, middle, high = low[split], middle[split], high[split]
        reached = max(reached, _log_sums(comparator, n, middle, middle).max(initial=-math.inf))
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    return float(max(enclosed, reached))


def _log_sums(comparator: Comparator, n: int, r: Array, tangent: Array) -> Array:
    """ln Σ_k at each r, with ln Bin(k; n, ·) replaced by its tangent at `tangent`.

    ln Bin is concave in r, so it lies under a tangent; Δ is convex, so the sum is then convex in
    r. Its larger value at a cell's two ends therefore bounds the true sum over the whole cell.
    """
    k = np.arange(n + 1.0)
    log_choices = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    sums, rows = np.empty(len(r)), max(1, _BLOCK // n)
    for first in range(0, len(r), rows):
        at, t = r[first : first + rows, None], tangent[first : first + rows, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            step_up, step_down = (np.where(at == t, 0, (at - t) / side) for side in (t, 1 - t))
            if ((t > 0) & (t < 1)).all():  # far quicker than xlogy, but 0 ln 0 would be NaN
                log_powers = k * np.log(t) + (n - k) * np.log1p(-t)
            else:
                log_powers = xlogy(k, t) + xlog1py(n - k, -t)
            log_chances = log_choices + log_powers + k * step_up - (n - k) * step_down
            terms = log_chances + n * _values(comparator, k / n, at)
            sums[first : first + rows] = logsumexp(
                np.where(np.isneginf(log_chances), -np.inf, terms), axis=1
            )
    return sums


def _values(comparator: Comparator, q: Array, p: Array) -> Array:
    q, p = np.broadcast_arrays(q, p)
    with np.errstate(all="ignore"):
        values = np.asarray(comparator(q, p), dtype=np.float64)
    if values.shape != q.shape:
        raise ValueError(f"comparator must give one value a pair: {q.shape}, not {values.shape}")
    if (bad := ~(values > -np.inf)).any():
        raise ValueError(
            f"comparator gave {values[bad].flat[0]} at q = {q[bad].flat[0]}, p = {p[bad].flat[0]}. "
            "It must be a number or +∞ on all of [0, 1]²; scipy.special.xlogy handles 0 ln 0."
        )
    return values


def _spot_check_convexity(comparator: Comparator) -> None:
    rng = np.random.default_rng(0)
    a, far = rng.random((2, 2, 2000))
    b = a + (far - a) * rng.choice([0.02, 0.2, 1], 2000)
    first, second, between = (_values(comparator, *point) for point in (a, b, (a + b) / 2))
    rounding = 1e-6 * (1 + abs(first) + abs(second))
    if (bent := np.flatnonzero(between > (first + second) / 2 + rounding)).size:
        ends = " and ".join(f"({x[0, bent[0]]:.3f}, {x[1, bent[0]]:.3f})" for x in (a, b))
        raise ValueError(f"comparator must be jointly convex in (q, p), but is not between {ends}")
