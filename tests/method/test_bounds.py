import math
import subprocess
import sys
import warnings

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr
from scipy.stats import binom

from pacgibbs import (
    NegativeBudgetWarning,
    binomial_tail_bound,
    catoni_bound,
    gibbs_bound,
    kl,
    kl_inverse,
    kl_inverse_lower,
    lever_bound,
    private_prior_bound,
)
from pacgibbs.bounds import gibbs_budget, lever_budget
from pacgibbs.experiments.tables import published

risks = st.floats(0, 1)
budgets = st.floats(0, 50)


def exact_kl(q, p):
    with mpmath.workdps(400):
        q, p = mpmath.mpf(q), mpmath.mpf(p)
        terms = [(a, b) for a, b in ((q, p), (1 - q, 1 - p)) if a]
        return (
            mpmath.inf
            if any(b == 0 for _, b in terms)
            else sum(a * mpmath.log(a / b) for a, b in terms)
        )


@given(risks, risks)
def test_kl_agrees_with_scipy(q, p):
    assert kl(q, p) == pytest.approx(rel_entr(q, p) + rel_entr(1 - q, 1 - p), rel=1e-9, abs=1e-14)


@given(risks, budgets)
def test_upper_inverse_is_never_below_the_root_and_within_tolerance(risk, budget):
    upper = kl_inverse(risk, budget)
    assert risk <= upper <= 1
    assert upper == 1 or exact_kl(risk, upper) >= budget
    assert exact_kl(risk, max(risk, upper - 1e-9)) <= budget


@given(risks, budgets)
def test_lower_inverse_is_never_above_the_root_and_within_tolerance(risk, budget):
    lower = kl_inverse_lower(risk, budget)
    assert 0 <= lower <= risk
    assert lower == 0 or exact_kl(risk, lower) >= budget
    assert exact_kl(risk, min(risk, lower + 1e-9)) <= budget


@pytest.mark.parametrize("budget", [1e-20, 1e-17, 1e-14])
def test_a_tiny_budget_is_not_lost_to_rounding(budget):
    assert 0 <= kl_inverse(0.3, budget) - (0.3 + math.sqrt(2 * 0.21 * budget)) < 1e-9


def test_inverses_at_the_edges():
    assert kl_inverse(0, 0.7) == pytest.approx(1 - math.exp(-0.7), abs=1e-9)
    assert kl_inverse_lower(1, 0.7) == pytest.approx(math.exp(-0.7), abs=1e-9)
    assert kl_inverse([1, 1, 0, 0.3], [0, 5, math.inf, math.inf]).tolist() == [1, 1, 1, 1]
    assert kl_inverse_lower([0, 0, 1, 0.3], [0, 5, math.inf, math.inf]).tolist() == [0, 0, 0, 0]
    assert kl_inverse(0.3, 0) == kl_inverse_lower(0.3, 0) == 0.3
    assert gibbs_bound(0.1, math.inf, 10, 0.05) == 1


def test_arrays_broadcast_and_numbers_stay_numbers():
    table = kl_inverse([[0.1], [0.2]], [0.01, 0.1, 1])
    assert table.shape == (2, 3) and table[1, 1] == kl_inverse(0.2, 0.1)
    assert type(kl_inverse(0.2, 0.1)) is float
    assert kl_inverse([], []).shape == (0,)


@pytest.mark.filterwarnings("ignore::pacgibbs.NegativeBudgetWarning")
@pytest.mark.parametrize("row", range(24))
def test_published_bound(row):
    case = published("bound_cases").iloc[row]
    if case.bound == "eq8":
        value = lever_bound(case.risk, case.alpha, case.m, case.delta, as_printed=True)
    elif case.bound == "eq9":
        value = private_prior_bound(
            case.risk, case.complexity, case.prior_alpha, case.m, case.delta
        )
    else:
        value = gibbs_bound(case.risk, case.complexity, case.m, case.delta)
        assert max(0, gibbs_budget(case.complexity, case.m, case.delta)) == pytest.approx(
            case.budget, abs=1e-6
        )
    assert value == pytest.approx(case.value, abs=1e-5)


@given(st.floats(0, 1e6), st.integers(1, 10**6), st.floats(1e-6, 1))
def test_equation_8_solves_its_proofs_quadratic(alpha, m, delta):
    b, log_term = alpha / math.sqrt(2 * m), math.log(6 * math.sqrt(m) / delta)
    root = np.roots([1, -b, -log_term - b * math.sqrt(log_term)]).max()
    printed = alpha**2 / (8 * m) + math.sqrt(alpha**2 / (2 * m) * log_term) + log_term
    assert lever_budget(alpha, m, delta) == pytest.approx(root**2 / m)
    assert lever_budget(alpha, m, delta, as_printed=True) == pytest.approx(printed / m)


def test_equation_8_defaults_to_the_proved_form():
    assert kl(0.03, lever_bound(0.03, 60000, 60000, 0.05)) == pytest.approx(0.519, abs=1e-3)


def test_a_negative_budget_warns_and_a_negative_complexity_alone_does_not():
    with pytest.warns(NegativeBudgetWarning, match="1 of 2"):
        assert gibbs_bound(0.2, [-100, 0], 1000, 0.05)[0] == 0.2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gibbs_bound(0.2, -5, 1000, 0.05) > 0.2


def test_the_best_catoni_bound_is_the_kl_inverse():
    best = minimize_scalar(lambda beta: catoni_bound(0.05, 2, 30, 0.1, beta), bounds=(0.01, 10))
    assert best.fun == pytest.approx(kl_inverse(0.05, (2 + math.log(10)) / 30), abs=1e-8)
    assert catoni_bound(0.4, 50, 30, 0.1, 1) == 1


@pytest.mark.parametrize("true_risk", [0.05, 0.3, 0.7])
def test_catoni_covers_by_enumeration(true_risk):
    errors = np.arange(31)
    fails = catoni_bound(errors / 30, 0, 30, 0.1, 1.5) < true_risk
    assert binom.pmf(errors, 30, true_risk)[fails].sum() <= 0.1


GOOD = {
    "risk": 0.1,
    "budget": 1,
    "complexity": 1,
    "m": 9,
    "n": 9,
    "delta": 0.1,
    "alpha": 1,
    "prior_alpha": 1,
    "kl": 1,
    "beta": 1,
}
BAD = {
    "risk": [-0.1, 1.1, [0.1, math.nan], "high"],
    "budget": [-1],
    "complexity": [-math.inf],
    "m": [0, 0.5, 2.5, math.inf],
    "n": [0],
    "delta": [0, 1.5, -1],
    "alpha": [-1],
    "prior_alpha": [-1],
    "kl": [],
    "beta": [0, math.inf],
}
SIGNATURES = {
    kl_inverse: "risk budget",
    kl_inverse_lower: "risk budget",
    gibbs_bound: "risk complexity m delta",
    lever_bound: "risk alpha m delta",
    private_prior_bound: "risk complexity prior_alpha m delta",
    catoni_bound: "risk kl n delta beta",
}


@pytest.mark.parametrize("function", SIGNATURES)
def test_bad_input_is_refused_by_name(function):
    good = {name: GOOD[name] for name in SIGNATURES[function].split()}
    for name in good:
        for value in [math.nan, None, *BAD[name]]:
            with pytest.raises(ValueError, match=f"^{name} must"):
                function(**good | {name: value})


def test_the_bounds_and_planning_do_not_load_torch():
    code = "import sys, pacgibbs.experiments.gallery; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def exact_log_tail(errors, n, p):
    """ln Pr[Binomial(n, p) ≤ errors], term by term in 60 digits."""
    with mpmath.workdps(60):
        p = mpmath.mpf(p)
        term = total = mpmath.binomial(n, errors) * p**errors * (1 - p) ** (n - errors)
        for k in range(errors, 0, -1):
            term *= k * (1 - p) / ((n - k + 1) * p)
            total += term
            if term < total * 1e-30:
                break
        return mpmath.log(total)


@pytest.mark.parametrize("delta", [0.9, 0.05, 1e-29, 1e-100, 1e-300])
@pytest.mark.parametrize("n", [50, 10**4, 10**5, 10**7, 10**9, 10**13])
def test_the_binomial_tail_is_never_below_the_exact_value(n, delta):
    for errors in (0, 1, 38, min(n // 3, 10**5)):
        bound = binomial_tail_bound(errors, n, delta)
        assert bound == 1 or exact_log_tail(errors, n, bound) <= math.log(delta)
        assert exact_log_tail(errors, n, bound * (1 - 1e-8)) > math.log(delta)
