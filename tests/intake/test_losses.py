"""Losses other than the error rate, and the bound by betting."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, logit, logsumexp
from scipy.stats import binom, norm
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from torch import nn

from pacgibbs import certify_annealed, certify_gaussian, certify_holdout, sweep
from pacgibbs.small_data.holdout_bounds import betting_bound, level_counts, level_sums
from pacgibbs.support.randomness import stream
from tests.conftest import Function, blobs

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
CERTIFIERS = {
    "gaussian": partial(certify_gaussian, epochs=40, lr=0.05, posterior_steps=5, device="cpu"),
    "by layer": partial(certify_gaussian, prior_ratio=0, posterior_steps=300, device="cpu"),
    "annealed": partial(certify_annealed, steps=500, device="cpu"),
}
each_certifier = pytest.mark.parametrize("certify", CERTIFIERS.values(), ids=CERTIFIERS)


def bound_of(losses, delta=0.05):
    return betting_bound(level_counts(level_sums(np.asarray(losses, float))), len(losses), delta)


def unrounded(losses, delta=0.05):
    """The mixture as its definition has it, on the losses themselves."""
    least = min(math.sqrt((1 - math.log(delta)) / len(losses)), 0.5)
    stakes = expit(np.linspace(logit(least), logit(0.99), 8))[:, None]

    def excess(mean):
        wealth = np.log1p(stakes * (mean - np.asarray(losses)) / (1 - mean)).sum(1)
        return logsumexp(wealth) - math.log(8 / delta)

    return brentq(excess, 0, 1 - 1e-12) if excess(1 - 1e-12) > 0 else 1


@given(st.lists(st.floats(0, 1), min_size=1, max_size=60), st.randoms())
def test_the_bound_is_never_below_the_mixtures_and_ignores_the_order(losses, random):
    found = bound_of(losses)
    assert max(np.mean(losses), unrounded(losses)) - 1e-9 <= found <= 1
    random.shuffle(losses)
    assert bound_of(losses) == found


def test_rounding_to_levels_costs_little():
    losses = np.random.default_rng(0).beta(2, 10, 2000)
    assert 0 < bound_of(losses) - unrounded(losses) < 0.001


@pytest.mark.parametrize("n", [1, 10, 60])
def test_for_a_coin_the_failure_rate_is_at_most_delta_by_enumeration(n):
    bounds = np.array([bound_of([1] * k + [0] * (n - k), 0.1) for k in range(n + 1)])
    assert max(binom.pmf(range(n + 1), n, p) @ (bounds < p) for p in np.linspace(0, 1, 401)) <= 0.1


SKEWED = {
    "rare disasters": (lambda random, n: np.where(random.random(n) < 0.02, 1, 0.01), 0.0298),
    "a long tail": (lambda random, n: random.beta(0.1, 2, n), 0.1 / 2.1),
    "rare successes": (lambda random, n: random.beta(3, 0.2, n), 3 / 3.2),
}


@pytest.mark.parametrize("name", SKEWED)
def test_skewed_and_sorted_losses_keep_the_failure_rate_and_a_control_does_not(name):
    (draw, mean), random = SKEWED[name], np.random.default_rng(0)
    samples = [np.sort(draw(random, 50)) for _ in range(300)]
    assert np.mean([bound_of(each, 0.1) < mean for each in samples]) <= 0.1
    by_the_normal_law = [each.mean() + norm.ppf(0.9) * each.std() / 50**0.5 for each in samples]
    assert np.mean(np.less(by_the_normal_law, mean)) > 0.15 or name == "rare successes"


def over_321(predictions, targets):
    return (abs(predictions - targets) / 321).clip(0, 1)


def test_a_ridge_model_on_the_diabetes_table():
    (x, y), bounds = load_diabetes(return_X_y=True), []
    for seed in range(5):
        train, held, known, truth = train_test_split(x, y, test_size=0.5, random_state=seed)
        model, order = Ridge(alpha=0.1).fit(train, known), truth.argsort()
        bounds.append(certify_holdout(model, (held, truth), loss=over_321).bound)
        assert (
            certify_holdout(model, (held[order], truth[order]), loss=over_321).bound == bounds[-1]
        )
    assert np.mean(bounds) <= 0.17


@each_certifier
def test_a_linear_model_learns_the_diabetes_table_in_its_own_units(certify):
    x, y = load_diabetes(return_X_y=True)
    found = certify(lambda: nn.Linear(10, 1), (x, y), loss=over_321)
    assert found.rigorous and found.empirical_risk < 0.2 and found.bound < 0.4
    assert found.verify((x, y)) is None and "mean loss at most" in repr(found)


def regression(count, seed):
    x = torch.randn(count, 4, generator=stream("x", seed))
    return x, x[:, 0] - x[:, 1] + 0.3 * torch.randn(count, generator=stream("noise", seed))


def rare_class_costs_more(scores, labels):
    return (scores.argmax(1) != labels) * torch.where(labels == 1, 1, 0.05)


LOSSES = {
    "clipped": (1, regression, lambda p, y: (p - y).abs().clamp_max(1), 0.4),
    "a step": (1, regression, lambda p, y: (p - y).abs() > 1, 0.1),
    "in numpy": (1, regression, lambda p, y: np.minimum(np.abs(p.numpy() - y.numpy()), 1), 0.4),
    "two targets": (
        2,
        lambda n, seed: (x := regression(n, seed)[0], x[:, :2]),
        lambda p, y: (p - y).square().mean(1).clamp_max(1),
        0.15,
    ),
    "one logit": (1, lambda n, seed: blobs(n, 2, seed), lambda z, y: (z > 0) != y, 0.08),
}


@pytest.mark.parametrize("name", LOSSES)
def test_training_learns_any_loss_and_its_bound_holds_on_new_examples(name):
    outputs, draw, loss, reached = LOSSES[name]
    for certify in (CERTIFIERS["gaussian"], CERTIFIERS["annealed"]):
        found = certify(lambda: nn.Linear(4, outputs), draw(600, 0), loss=loss)
        risk = certify_holdout(found.model, draw(5000, 1), loss=loss).empirical_risk
        assert found.rigorous and risk < min(found.bound, reached)


def test_unequal_costs_move_the_boundary():
    def draw(count, seed):
        y = (torch.rand(count, generator=stream("y", seed)) < 0.2).long()
        return torch.randn(count, 1, generator=stream("x", seed)) + y[:, None], y

    plain, weighed = (
        CERTIFIERS["gaussian"](lambda: nn.Linear(1, 2), draw(1000, 0), loss=loss).model
        for loss in (None, rare_class_costs_more)
    )
    costs = [
        rare_class_costs_more(m(draw(5000, 1)[0]), draw(5000, 1)[1]).mean()
        for m in (plain, weighed)
    ]
    assert costs[1] < 0.045 and costs[0] > 0.12  # always saying 1 costs 0.04, and the best 0.036


def test_the_bounds_that_train_hold_for_a_skewed_loss_where_the_training_loss_does_not():
    """The targets are noise, and the true loss of a linear model has a closed form."""
    failures = []
    for seed in range(10):
        x, y = (
            torch.randn(40, 30, generator=stream("x", seed)),
            torch.randn(40, generator=stream(seed)),
        )
        x, y = x[y.argsort()], y.sort().values
        options = {"prior_ratio": 0, "prior_scales": [0.3], "posterior_steps": 150, "seed": seed}
        loss = {"loss": lambda p, y: 1 - (-((p - y) ** 2) / 8).exp(), "delta": 0.1}
        certify = (
            partial(certify_annealed, steps=120, alpha=4000, seed=seed)
            if seed % 2
            else partial(certify_gaussian, **options)
        )
        found = certify(lambda: nn.Linear(30, 1, bias=False), (x, y), **loss)
        true = 1 - (1 + (1 + found.model.weight.detach().square().sum()) / 4) ** -0.5
        failures.append([true > found.bound, true > found.empirical_risk])
    assert np.mean(failures, 0)[0] <= 0.1 and np.mean(failures, 0)[1] > 0.5


def test_a_sweep_takes_a_loss(tmp_path, workers_here):
    loss, data = LOSSES["clipped"][2], regression(200, 0)
    call = partial(
        sweep, lambda: nn.Linear(4, 1), data, data, alphas=[2000], seeds=1, records=tmp_path
    )
    for method in ({"epochs": 20}, {"method": "annealed", "steps": 200}):
        found = call(loss=loss, **method)
        risk = certify_holdout(found.model(0), data, loss=loss).empirical_risk
        assert [found.table.empirical_risk[0], found.table.test_risk[0]] == pytest.approx(
            [risk] * 2
        )
        assert risk < 0.5 and call(loss=loss, **method).computed == 0
        assert call(loss=lambda p, y: loss(p, y) / 2, **method).computed == 1
    with pytest.raises(ValueError, match="needs classes"):
        call(loss=loss, measures=["margin"])


def test_a_loss_that_reads_its_batch_or_leaves_the_range_is_refused():
    data = regression(200, 0)
    calls = (
        partial(certify_holdout, Function(lambda x: x[:, 0])),
        partial(CERTIFIERS["gaussian"], lambda: nn.Linear(4, 1)),
    )
    for call in calls:
        with pytest.raises(ValueError, match="depends on the others in its batch"):
            call(data, loss=lambda p, y: ((p - y).abs() / y.abs().max()).clamp_max(1))
        with pytest.raises(ValueError, match=r"lie in \[0, 1\]"):
            call(data, loss=lambda p, y: (p - y).abs() + 0.9)
