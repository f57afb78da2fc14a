"""The annealed certificate: its identity, its coverage, and the rules that its proof needs."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

from pacgibbs import (
    Certificate,
    PaperNetwork,
    certify_annealed,
    certify_gaussian,
    certify_holdout,
    kl,
    kl_inverse,
    sweep,
)
from pacgibbs.annealing import batches
from pacgibbs.annealing.fitting import Fit, fit_gaussians
from pacgibbs.annealing.path import Path, run_path
from pacgibbs.annealing.start import PriorAndStart, plain_basis
from pacgibbs.annealing.target import Target
from pacgibbs.certificates import annealed
from pacgibbs.data import Data, load
from pacgibbs.engine.task import Split, Task
from pacgibbs.intake.calling import Call
from pacgibbs.intake.module import ModuleModel
from pacgibbs.support.prices import SCALES, price
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import DEVICES, blobs, global_state

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
X, Y = blobs(200, 3)
quick = partial(certify_annealed, steps=300, device="cpu", progress=False)


def linear():
    return nn.Linear(4, 3)


def target_for(x, y, module, batch_size=None, **rest):
    model = ModuleModel(module, Call())
    model.together = True
    target = Target(Task(model, Split(x, y)), torch.arange(len(y)), **rest)
    vars(target)["batch_size"] = batch_size or len(y)
    return target


def prior_of(target, scale):
    basis = plain_basis(target.task.model.shapes, torch.device("cpu"))
    zero = torch.zeros(len(basis.order), dtype=torch.float64)
    return PriorAndStart(
        zero, basis, torch.tensor([scale], dtype=torch.float64), zero, zero + scale
    )


def paths(target, fit, count, steps, step_size):
    column = torch.ones(count, 1, dtype=torch.float64)
    path = Path(fit.alpha * column, step_size * column, steps)
    return run_path(target, fit, path, stream("noise"), stream("batches"))


def swirl(weights, references, batch):
    """Its "gradient" turns in circles, so it is the gradient of nothing."""
    return (weights * weights.detach().roll(1, 1) * torch.tensor([0.1, -0.1, 0.05])).sum(1)


@pytest.mark.parametrize(
    ("steps", "batch_size", "fitted", "wrong"),
    [
        (0, 0, True, False),
        (1, 0, False, False),
        (40, 0, False, False),
        (40, 4, True, False),
        (20, 4, True, True),
    ],
    ids=["no steps", "short", "long", "minibatches and a fitted start", "a wrong gradient"],
)
def test_weighted_by_exp_minus_c_the_chains_end_follows_the_prior(steps, batch_size, fitted, wrong):
    rest = {"beta": 0.5, "measure": swirl, "reference": torch.zeros(3)} if wrong else {}
    with seeded(stream(0)):
        target = target_for(
            X[:12, :2] / 2, (Y[:12] == 0).long(), nn.Linear(2, 1), batch_size, **rest
        )
    fit = Fit(prior_of(target, 1.0), 4.0, None)
    if fitted:
        start = target.task.model.weights()
        fit = fit_gaussians(target, start, 0 * start, 300, 5, stream("fit"), alpha=30.0)
        q = fit.gaussians  # no narrower than the prior, or the weights would have no variance
        fit = replace(fit, alpha=4.0, gaussians=replace(q, sd=q.sd.clamp_min(0.9 * q.scale)))
        assert q.basis.layers[0].sides[1] is not None and q.mean.abs().max() > 0.1 * q.scales
    h, work, log_ratio = paths(target, fit, 40_000, steps, 0.15)
    h = h / fit.gaussians.scales
    functions = torch.cat([h**0, h, h**2, h[:, :1] * h[:, 1:]], 1)
    truth = torch.tensor([1, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0])

    def standard_errors_off(c):
        values = (-c).exp()[:, None] * functions
        return ((values.mean(0) - truth) / (values.std(0) / len(h) ** 0.5 + 1e-12)).abs().max()

    assert standard_errors_off(work + log_ratio) < 4
    assert standard_errors_off(log_ratio if steps > 1 else 0 * work) > 5 or steps == 1


class Many(Target):
    """Every chain has coin flips of its own, so that 2,000 trials run as one batch."""

    def gradients(self, hardness, chains, generator, shared=False):
        x, y = self.reference

        def gradient(weights):
            return -(x * (y * torch.sigmoid(-y * (x @ weights[..., None])))).mean(1)

        return Whole(gradient)


class Whole:
    def __init__(self, gradient):
        self.at = gradient

    def draw(self):
        """There are no minibatches."""


def test_on_coin_flips_the_bound_holds_and_fails_without_the_work():
    trials, n, delta = 2000, 30, 0.05
    x = torch.randn(trials, n, 40, generator=stream("x"))
    y = 2.0 * torch.randint(2, (trials, n, 1), generator=stream("y")) - 1
    own = target_for(x[0], y[0, :, 0].long(), nn.Linear(40, 1, bias=False))
    target = Many(own.task, own.index, reference=(x, y))
    h, work, log_ratio = paths(target, Fit(prior_of(target, 1.0), 4.0 * n, None), trials, 120, 0.05)
    risk = (y * (x @ h.float()[..., None]) <= 0).double().mean((1, 2))

    def failure_rate(c):
        return (kl_inverse(risk, (c.clamp_min(0) + price(n, delta)) / n) < 0.5).mean()

    assert risk.mean() < 0.1 and failure_rate(work + log_ratio) <= delta < 0.5 < failure_rate(
        log_ratio
    )


def test_the_rotated_posterior_has_the_density_that_is_paid_for():
    with seeded(stream(0)):
        module = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 3))
    target = target_for(X, Y, module)
    start = target.task.model.weights()
    q = fit_gaussians(target, start, start / 2, 200, 5, stream(1)).gaussians
    size, z = len(start), torch.randn(5, len(start), generator=stream(2)).double()
    mean = q.weights(0 * z[0])
    factor = q.weights(torch.eye(size).double()) - mean
    posterior, prior = (
        MultivariateNormal(mean, factor.T @ factor),
        Normal(q.centre, q.scale[q.basis.inverse]),
    )
    h = q.weights(z)
    assert torch.allclose(q.log_ratio(z), posterior.log_prob(h) - prior.log_prob(h).sum(1))
    assert q.divergence() == pytest.approx(
        kl_divergence(posterior, MultivariateNormal(q.centre, prior.variance.diag()))
    )
    assert set(q.scales.tolist()) <= set(SCALES) and q.choices == pytest.approx(math.log(8 * 32**4))


def test_batches_that_favour_hard_examples_are_unbiased():
    hardness, index = torch.tensor([0.0, 0, 0, 1, 9]), torch.tensor([5, 6, 7, 8, 9])
    drawn, factors = next(batches.batches(index, hardness, (30_000, 4), stream(0)))
    shares = torch.zeros(10).index_add(0, drawn.flatten(), factors.flatten()) / drawn.numel()
    assert (
        shares[5:].tolist() == pytest.approx([0.2] * 5, abs=0.01)
        and (drawn == 9).float().mean() > 0.7
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prior_ratio": 0.5, "standardise": True},
        {"measure": "par_norm", "beta": 0.999},
        {
            "measure": lambda h: h.risk() + 1e-3 * (h.weights - h.reference).abs().sum(),
            "alpha": 500,
        },
        {"measure": "margin", "alternatives": 100},
    ],
)
def test_the_certificate_is_the_lemmas_bound_on_the_returned_model(options, device):
    state, found = global_state(), quick(linear, (X, Y), 0.01, **options | {"device": device})
    budget = (found.complexity + math.log(2 * math.sqrt(found.n) / 0.01)) / found.n
    parts = found.settings["complexity_parts"]
    assert found.rigorous and found.method == "annealed" and global_state() == state
    assert kl(found.empirical_risk, found.bound) == pytest.approx(budget, abs=1e-7)
    assert sum(parts.values()) == pytest.approx(found.complexity) and "work" in found.explain()
    assert parts["choices"] == pytest.approx(math.log(8 * 32 * options.get("alternatives", 1)))
    assert certify_holdout(found.model, blobs(2000, 3, seed=1)).empirical_risk < found.bound < 0.5
    assert Certificate.from_json(found.to_json(), linear()) == found
    assert (
        found.n == 100
        or found.empirical_risk == certify_holdout(found.model, (X, Y)).empirical_risk
    )


def test_one_chain_is_certified_and_its_random_numbers_are_its_own(monkeypatch):
    calls, run = [], annealed.run_path

    def watched(target, fit, path, noise, batches, *rest):
        calls.append(
            (path, noise.get_state(), target.reference, run(target, fit, path, noise, batches))
        )
        return calls[-1][-1]

    monkeypatch.setattr(annealed, "run_path", watched)
    found = quick(linear, (X, Y), measure="dist_l2", beta=0.99)
    quick(linear, (X[:150], Y[:150]), measure="dist_l2", beta=0.99, steps=90)
    (path, state, reference, (h, work, log_ratio)), other = calls
    assert torch.equal(state, stream(0, "the path").get_state()) and torch.equal(
        reference, other[2]
    )
    assert torch.equal(nn.utils.parameters_to_vector(found.model.parameters()), h[0].float())
    assert len(path.alpha) == 1 and h.dtype == work.dtype == log_ratio.dtype == torch.float64
    assert found.complexity == pytest.approx(float(work + log_ratio) + math.log(8 * 32))


def test_a_measure_with_a_memory_is_not_rigorous():
    class Trailing:
        last = 0

        def __call__(self, h):
            value, self.last = (
                h.risk() + (h.weights - self.last).square().mean(),
                h.weights.detach(),
            )
            return value

    assert "remembers" in quick(linear, (X, Y), measure=Trailing()).warnings[0]
    assert quick(
        linear, (X, Y), measure=lambda h: h.risk(h.weights + 0.01 * torch.randn(15))
    ).rigorous


def test_a_chain_that_diverges_is_not_drawn_again(monkeypatch):
    monkeypatch.setattr(
        "pacgibbs.annealing.path.anneal",
        lambda f, shape, *_: (torch.full(shape, math.nan).double(), torch.zeros(1)),
    )
    found = quick(linear, (X, Y), alpha=100)
    assert found.bound == 1 and "diverged" in " ".join(found.warnings)


def test_batch_normalisation_reads_no_scored_example():
    found = quick(lambda: nn.Sequential(nn.BatchNorm1d(4), linear()), (X, Y))
    assert not found.model[0].running_mean.any() and found.rigorous


def test_seconds_become_steps_at_the_pace_of_the_trials(monkeypatch):
    monkeypatch.setattr("pacgibbs.certificates.timing.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("pacgibbs.certificates.timing.pace", lambda job, _: [job(2), 0.01][1])
    monkeypatch.setattr("pacgibbs.certificates.timing.scoring_seconds", lambda _: 0)
    monkeypatch.setattr("pacgibbs.certificates.annealed.Plan.seconds_left", lambda p: p.seconds)
    short, long = (quick(linear, (X, Y), steps=None, seconds=each) for each in (1, 3))
    # Two more seconds are 200 steps of the chain, and 40 of the fit, whose step is timed in two
    # parts.
    assert long.settings["steps"] - short.settings["steps"] == pytest.approx(240, abs=2)
    assert short.rigorous and long.rigorous


@pytest.mark.parametrize(
    "change",
    [
        {"steps": -1},
        {"seconds": 1},
        {"alpha": 0},
        {"alternatives": 0},
        {"measure": "gap"},
        {"beta": 2},
    ],
)
def test_bad_arguments_are_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        quick(linear, (X, Y), **change)


def test_a_gaussian_with_no_prior_data_learns_and_pays_for_its_scales():
    found = certify_gaussian(linear, (X, Y), prior_ratio=0, posterior_steps=300)
    budget = (found.complexity + math.log(2 * math.sqrt(200) * 8 * 32 / 0.05)) / 200
    assert kl(found.empirical_risk, found.bound) == pytest.approx(budget, abs=1e-7)
    assert found.rigorous and found.bound < 0.35


@pytest.mark.slow
def test_the_defaults_reach_their_target_on_digits():
    x, y = load_digits(return_X_y=True)
    assert certify_annealed(lambda: nn.Linear(64, 10), (x / 8 - 0.5, y)).bound <= 0.25


@pytest.mark.slow
def test_a_short_fit_does_not_erase_the_network_before_it_has_learned():
    train, _ = load(Data("mnist", "sample"), fixed_scale=True)
    data = train.images, train.labels
    assert certify_annealed(PaperNetwork, data, steps=600, device="cpu").bound < 0.5  # chance: 0.9


def test_a_sweep_of_certificates(tmp_path):
    grid = {"measures": ["risk", "dist_l2"], "betas": [0.99], "alphas": [300], "seeds": 1}
    test, options = blobs(300, 3, seed=1), {"method": "annealed", "steps": 300, "device": "cpu"}
    found = sweep(linear, (X, Y), test, delta=0.01, records=tmp_path, jobs=1, **grid, **options)
    alone = quick(linear, (X, Y), 0.01, alpha=300, measure="dist_l2", beta=0.99)
    assert found.table.rigorous.all() and found.table.bound[1] == pytest.approx(alone.bound)
    assert found.table.test_risk[1] == certify_holdout(found.model(1), test).empirical_risk
