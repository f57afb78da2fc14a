"""The closed-form bounds of Viallard et al. (2024). Every function takes numbers or arrays.

Each bound is an upper limit on the true risk of one hypothesis h, for a loss in [0, 1]. It holds
with probability at least 1 − δ over the sample and the draws, provided that the draws are exact.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import xlog1py

from pacgibbs.support.arguments import explained
from pacgibbs.support.validation import (
    Array,
    checked,
    confidence,
    non_negative,
    positive,
    probability,
    sample_size,
    unwrapped,
)

TOLERANCE = 1e-9
# Covers the rounding in kl, so that an inverse is safe even when the root is a bracket's end.
_MARGIN = 1e-13


class NegativeBudgetWarning(UserWarning):
    """A Gibbs bound's kl budget was negative, which exact draws almost never produce."""


def _kl(q: Array, p: Array) -> Array:
    def term(weight: Array, other: Array, difference: Array) -> Array:
        # weight ln(weight / other). log1p keeps the digits that cancel when q is close to p.
        close = xlog1py(weight, difference / other)
        far = weight * (np.log(weight) - np.log(other))
        return np.where(weight == 0, 0.0, np.where(abs(difference) < other / 2, close, far))

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.maximum(term(q, p, q - p) + term(1 - q, 1 - p, p - q), 0)


@explained
def kl(q: ArrayLike, p: ArrayLike) -> Array | float:
    """kl(q‖p) = q ln(q/p) + (1 − q) ln((1 − q)/(1 − p)), with 0 ln 0 = 0.

    Args:
        q: One coin's chance of heads.
        p: The other's.

    Returns:
        The divergence, in nats.

    Example:
        >>> round(kl(0.1, 0.2), 4)
        0.0367
    """
    return unwrapped(_kl(probability("q", q), probability("p", p)))


def crossing(function: Callable[[Array], Array], level: Array, start: Array, end: float) -> Array:
    """Where `function` passes `level` between `start` and `end`, rounded towards `end`."""
    inside, outside = start, np.full(start.shape, end)
    for _ in range(int(-np.log2(TOLERANCE)) + 2):
        middle = (inside + outside) / 2
        beyond = function(middle) > level
        inside, outside = np.where(beyond, inside, middle), np.where(beyond, middle, outside)
    return outside


def _bisect(risk: ArrayLike, budget: ArrayLike, end: float) -> Array | float:
    """The point between `risk` and `end` where kl(risk‖·) passes `budget`, rounded to `end`."""
    q, level = np.broadcast_arrays(probability("risk", risk), non_negative("budget", budget))
    outside = crossing(lambda p: _kl(q, p), level, q, end)
    safe = np.clip(outside + (_MARGIN if end else -_MARGIN), 0, 1)
    return unwrapped(np.where(level == 0, q, safe))


@explained
def kl_inverse(risk: ArrayLike, budget: ArrayLike) -> Array | float:
    """The largest p with kl(risk‖p) ≤ budget: never below it, and within 1e-9 of it.

    Returns:
        That p.

    Example:
        >>> round(kl_inverse(0.1, 0.05), 4)
        0.2201
    """
    return _bisect(risk, budget, 1.0)


@explained
def kl_inverse_lower(risk: ArrayLike, budget: ArrayLike) -> Array | float:
    """The smallest p with kl(risk‖p) ≤ budget: never above it, and within 1e-9 of it.

    Returns:
        That p.

    Example:
        >>> round(kl_inverse_lower(0.1, 0.05), 4)
        0.0313
    """
    return _bisect(risk, budget, 0.0)


Values = TypeVar("Values", float, NDArray[np.float64])  # a column of a table serves too


def gibbs_complexity(
    *,
    alpha: Values,
    nu: Values,
    nu_prime: Values,
    prior_alpha: Values | float = 0,
    prior_nu: Values | float = 0,
    prior_nu_prime: Values | float = 0,
) -> Values:
    """c = [μ(h′) − ω(h′)] − [μ(h) − ω(h)], for μ = α ν on S and ω = α′ ν on S′.

    `nu` is the value at the draw h, and `nu_prime` at the prior's draw h′. Corollary 4's uniform
    prior has no ω, and takes only the first three.
    """
    return alpha * (nu_prime - nu) - prior_alpha * (prior_nu_prime - prior_nu)


def gibbs_budget(complexity: ArrayLike, m: ArrayLike, delta: ArrayLike) -> Array | float:
    """(c + ln(8√m/δ²))/m, the limit on kl in Corollaries 4 to 6. It may be negative."""
    c = checked("complexity", complexity, "be a number above −∞", lambda x: x > -np.inf)
    m, delta = sample_size("m", m), confidence(delta)
    return unwrapped((c + np.log(8 * np.sqrt(m)) - 2 * np.log(delta)) / m)


def _clipped(budget: Array | float) -> Array:
    if negative := np.count_nonzero(np.less(budget, 0)):
        warnings.warn(
            f"{negative} of {np.size(budget)} kl budgets were negative and are taken as 0. "
            "With exact draws that has probability at most δ²/(8√m), so suspect the sampler "
            "and do not trust the result.",
            NegativeBudgetWarning,
            stacklevel=3,
        )
    return np.maximum(budget, 0)


@explained
def gibbs_bound(
    risk: ArrayLike, complexity: ArrayLike, m: ArrayLike, delta: ArrayLike
) -> Array | float:
    """Corollaries 4 to 6, for h ~ exp(−μ(·, S)) with empirical risk `risk` on m examples.

    With h′ drawn from the prior ∝ exp(−ω), `complexity` is

        c = [μ(h′, S) − ω(h′)] − [μ(h, S) − ω(h)].

    Corollary 4's uniform prior has ω = 0. A negative budget is clipped to 0, with a warning.

    Args:
        complexity: c, in nats.

    Returns:
        The upper limit on the true risk.

    Example:
        >>> round(gibbs_bound(0.05, 300, 60_000, 0.05), 4)
        0.0755
    """
    probability("risk", risk)
    return kl_inverse(risk, _clipped(gibbs_budget(complexity, m, delta)))


def lever_budget(
    alpha: ArrayLike, m: ArrayLike, delta: ArrayLike, as_printed: bool = False
) -> Array | float:
    """The limit on kl in Equation 8. See `lever_bound`."""
    alpha, m, delta = non_negative("alpha", alpha), sample_size("m", m), confidence(delta)
    b, log_term = alpha / np.sqrt(2 * m), np.log(6 * np.sqrt(m)) - np.log(delta)
    return unwrapped(((b / 2 if as_printed else b) + np.sqrt(log_term)) ** 2 / m)


@explained
def lever_bound(
    risk: ArrayLike, alpha: ArrayLike, m: ArrayLike, delta: ArrayLike, as_printed: bool = False
) -> Array | float:
    """Equation 8 (Theorem 12), for h ~ exp(−α R_S) with a loss in [0, 1].

    With b = α/√(2m) and L = ln(6√m/δ), the proof supports a budget of (b + √L)²/m. The paper
    prints (b/2 + √L)²/m, which rests on a sign error and is **unproved**. Use `as_printed`
    only to compare with the paper's figures.

    Args:
        alpha: The concentration α.
        as_printed: Whether to use the paper's unproved budget.

    Returns:
        The upper limit on the true risk.

    Example:
        >>> round(lever_bound(0.05, 1000, 60_000, 0.05), 4)
        0.058
    """
    return kl_inverse(risk, lever_budget(alpha, m, delta, as_printed))


@explained
def private_prior_bound(
    risk: ArrayLike, complexity: ArrayLike, prior_alpha: ArrayLike, m: ArrayLike, delta: ArrayLike
) -> Array | float:
    """Equation 9 (Corollary 18), whose prior ∝ exp(−α′ R_S) reads the sample itself.

    `complexity` is (α − α′)(R_S(h′) − R_S(h)), and privacy costs 2α′/m more. As in the released
    code that is added after clipping, which can only loosen the bound.

    Args:
        complexity: That product, in nats.
        prior_alpha: The prior's concentration α′.

    Returns:
        The upper limit on the true risk.

    Example:
        >>> round(private_prior_bound(0.05, 300, 250, 60_000, 0.05), 4)
        0.0941
    """
    probability("risk", risk)
    price = 2 * non_negative("prior_alpha", prior_alpha) / sample_size("m", m)
    return kl_inverse(risk, _clipped(gibbs_budget(complexity, m, delta)) + price)


@explained
def catoni_bound(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, beta: ArrayLike
) -> Array | float:
    """Catoni's bound, (1 − exp(−β risk − (kl + ln(1/δ))/n))/(1 − e^−β), capped at 1.

    β must be fixed before seeing the n examples. With a KL divergence as `kl` it bounds a
    posterior's mean risk. With ln(ρ(h)/π(h)), which may be negative, it is Lemma 8 for one draw.
    A negative kl + ln(1/δ) is taken as 0, which can only loosen the bound.

    Args:
        beta: β, a positive number that trades the risk against `kl`.

    Returns:
        The upper limit on the true risk.

    Example:
        >>> round(catoni_bound(0.1, 2, 30, 0.1, beta=1.5), 4)
        0.3273
    """
    risk, n, delta = probability("risk", risk), sample_size("n", n), confidence(delta)
    divergence = checked("kl", kl, "be a number above −∞", lambda x: x > -np.inf)
    beta = positive("beta", beta)
    exponent = beta * risk + np.maximum(divergence - np.log(delta), 0) / n
    return unwrapped(np.minimum(np.expm1(-exponent) / np.expm1(-beta), 1))
