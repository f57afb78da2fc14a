"""The test-set bounds and the generic theorem, against enumeration and published values."""

from fractions import Fraction
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize_scalar
from scipy.special import logsumexp, rel_entr
from scipy.stats import binom

from pacgibbs import (
    binomial_tail_bound,
    catoni_bound,
    chernoff_bound,
    generic_bound,
    pac_bayes_kl_bound,
    unproven_kl_conjecture,
)
from pacgibbs.experiments.tables import published
from pacgibbs.small_data.generic import LARGEST_N, log_kl_moment, log_moment
from pacgibbs.small_data.limits import best_catoni
from pacgibbs.small_data.settings import SETTINGS, Atoms


def kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def catoni(beta):
    return lambda q, p: -np.log1p(p * np.expm1(-beta)) - beta * q


def quadratic(q, p):
    return 2 * (q - p) ** 2


@pytest.mark.parametrize(
    "row", list(published("small_data_theory").itertuples()), ids=lambda r: r[1]
)
def test_every_row_of_the_theory_table_is_reproduced(row):
    atoms = Atoms(*(tuple(map(float, str(each).split(";"))) for each in (row.risks, row.KLs)))
    assert SETTINGS.get(row.setting, atoms) == atoms
    given = atoms.risks, atoms.kls, row.N, row.delta
    ours = [
        pac_bayes_kl_bound(*given).mean(),
        pac_bayes_kl_bound(*given, maurer=True).mean(),
        *best_catoni(atoms, capped=False),
        unproven_kl_conjecture(*given).mean(),
        *best_catoni(atoms, capped=True),
    ]
    assert ours == pytest.approx(list(row[7:]), abs=1e-5)


@pytest.mark.parametrize("n", [1, 2, 18, 1000, 10**6])
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.99])
@pytest.mark.parametrize("delta", [0.5, 0.1, 1e-12])
def test_the_binomial_tail_is_the_root_of_the_distribution_function(n, share, delta):
    errors = int(share * n)
    root = brentq(lambda p: binom.cdf(errors, n, p) - delta, 0, 1, xtol=1e-15)
    assert root - 1e-14 <= binomial_tail_bound(errors, n, delta) <= root + 1e-9


def test_known_values_and_the_ends():
    both = [bound(1, 18, 0.1) for bound in (chernoff_bound, binomial_tail_bound)]
    assert both == pytest.approx([0.2439, 0.1995], abs=1e-4)
    for bound in (chernoff_bound, binomial_tail_bound):
        assert bound(0, 30, 0.1) == pytest.approx(1 - 0.1 ** (1 / 30), abs=1e-9)
        assert bound(30, 30, 0.1) == 1 and isinstance(bound(3, 30, 0.1), float)


@given(st.integers(1, 10**6), st.floats(0, 1), st.floats(1e-300, 1))
def test_the_binomial_tail_is_never_looser_than_chernoff(n, share, delta):
    errors = round(share * n)
    assert 0 <= binomial_tail_bound(errors, n, delta) <= chernoff_bound(errors, n, delta) + 1e-9


@pytest.mark.parametrize("n", [1, 7, 30])
def test_exact_coverage_holds_for_every_true_risk(n):
    k, p = np.arange(n + 1), np.linspace(0, 1, 2001)[:, None]

    def worst(bounds):
        return (binom.pmf(k, n, p) * (bounds < p)).sum(1).max()

    assert 0.095 < worst(binomial_tail_bound(k, n, 0.1)) <= 0.1
    others = [
        chernoff_bound(k, n, 0.1),
        pac_bayes_kl_bound(k / n, 0, n, 0.1),
        catoni_bound(k / n, 0, n, 0.1, 2),
        generic_bound(k / n, 0, n, 0.1, quadratic),
    ]
    assert all(worst(bounds) <= 0.1 for bounds in others)


@pytest.mark.parametrize("n", [1, 2, 30, 200])
def test_the_kl_moment_equals_the_sum_in_exact_arithmetic(n):
    total = Fraction(sum(comb(n, k) * k**k * (n - k) ** (n - k) for k in range(n + 1)), n**n)
    assert log_kl_moment(n) == pytest.approx(np.log(float(total)), abs=1e-11)


@pytest.mark.parametrize("n", [999, 1000, 10**6])
def test_the_kl_moment_equals_the_sum_for_large_n(n):
    k = np.arange(n + 1)
    assert log_kl_moment(n) == pytest.approx(np.log(binom.pmf(k, n, k / n).sum()), abs=1e-9)


@pytest.mark.parametrize("n", [1, 30, 100])
def test_the_generic_theorem_gives_its_special_cases_from_above(n):
    given = np.array([0, 0.02, 0.4, 1]), np.array([[0], [3], [np.inf]]), n, 0.1
    for comparator, closed in [
        (kl, pac_bayes_kl_bound(*given)),
        (catoni(0.3), catoni_bound(*given, 0.3)),
        (catoni(5), catoni_bound(*given, 5)),
    ]:
        excess = generic_bound(*given, comparator) - closed
        assert excess.min() > -1e-9 and excess.max() < 1e-5


def test_the_generic_theorem_is_accurate_at_its_limit():
    # For Δ = p − q the sum is (e^r (1 − r + r/e))^n, whose peak is at r = 1/(e − 1).
    peak = 1 / (np.e - 1) + np.log(1 - 1 / np.e)
    exact = 0.1 + peak + (5 - np.log(0.1)) / LARGEST_N
    assert exact <= generic_bound(0.1, 5, LARGEST_N, 0.1, lambda q, p: p - q) < exact + 1.1e-6


@pytest.mark.parametrize("n", [3, 30])
def test_the_moment_is_never_below_a_fine_grids_maximum(n):
    def lopsided(q, p):
        return np.logaddexp(0, 9 * p - 12 * q) / 3 + p**2

    k, r = np.arange(n + 1), np.linspace(0, 1, 20001)[:, None]
    on_grid = logsumexp(binom.logpmf(k, n, r) + n * lopsided(k / n, r), axis=1).max()
    assert on_grid - 1e-12 <= log_moment(lopsided, n) <= on_grid + n * 1.1e-6


@pytest.mark.parametrize("factor", [1.0001, 2])
def test_an_infinite_moment_gives_the_vacuous_bound(factor):
    assert generic_bound(0.1, 0, 30, 0.1, lambda q, p: factor * kl(q, p)) == 1


@given(st.floats(0.01, 0.9), st.floats(0, 20), st.integers(30, 10**6))
def test_the_best_catoni_bound_is_the_conjectured_one(q, divergence, n):
    def bound(log_beta):
        beta = np.exp(log_beta)
        return np.expm1(-beta * q - (divergence + np.log(10)) / n) / np.expm1(-beta)

    best = minimize_scalar(bound, bounds=(-8, 3), options={"xatol": 1e-8}).fun
    assert unproven_kl_conjecture(q, divergence, n, 0.1) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chernoff_bound(31, 30, 0.1), "errors"),
        (lambda: chernoff_bound(1, 0, 0.1), "n must"),
        (lambda: binomial_tail_bound(0.5, 30, 0.1), "errors"),
        (lambda: binomial_tail_bound(np.nan, 30, 0.1), "errors"),
        (lambda: binomial_tail_bound([1, 5], [9, 4], 0.1), "errors"),
        (lambda: binomial_tail_bound(1, 30, 0), "delta"),
        (lambda: pac_bayes_kl_bound(0.1, -1, 30, 0.1), "kl must"),
        (lambda: pac_bayes_kl_bound(1.1, 1, 30, 0.1), "risk"),
        (lambda: unproven_kl_conjecture(0.1, np.nan, 30, 0.1), "kl must"),
        (lambda: generic_bound(0.1, 1, LARGEST_N + 1, 0.1, None), "at most 2000"),
        (lambda: generic_bound(0.1, 1, 30, 0.1, lambda q, p: -quadratic(q, p)), "convex"),
        (lambda: generic_bound(0.1, 1, 30, 0.1, lambda q, p: q * p), "convex"),
        (lambda: generic_bound(0.1, 1, 30, 0.1, lambda q, p: q * np.log(q / p)), "nan at q = 0"),
        (lambda: generic_bound(0.1, 1, 30, 0.1, lambda q, p: 1.0), "one value a pair"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
