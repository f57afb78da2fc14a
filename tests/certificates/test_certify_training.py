"""certify_gaussian and certify_gibbs, which train the model that they certify."""

import copy
import math
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.distributions import Normal, kl_divergence

from pacgibbs import (
    Certificate,
    CertificateWarning,
    PaperNetwork,
    SamplingError,
    certify_annealed,
    certify_gaussian,
    certify_gibbs,
    certify_holdout,
    gibbs_bound,
    kl,
    network,
)
from pacgibbs.certificates import scoring
from pacgibbs.certificates import sgld as gibbs
from pacgibbs.certificates.gaussian import Posterior
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.intake import problem
from pacgibbs.intake.data.examples import gathered, scored_rows
from pacgibbs.intake.module import ModuleModel
from pacgibbs.support.randomness import stream
from tests.conftest import DEVICES, blobs, global_state

X, Y = blobs(200, classes=3)
PARTS = ("inputs", "labels")
gaussian = partial(certify_gaussian, epochs=15, posterior_steps=10, device="cpu")
sgld = partial(certify_gibbs, epochs=10, device="cpu")
both = pytest.mark.parametrize("certify", [gaussian, sgld], ids=["gaussian", "gibbs"])
pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")


def linear():
    return nn.Linear(4, 3)


def regularised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


@pytest.fixture
def scored(monkeypatch):
    """The inputs and labels that the last certificate scored."""
    seen, score = [], scoring.score

    def watched(model, blocks, *rest):
        blocks = list(blocks)
        seen[:] = (torch.cat([torch.as_tensor(getattr(b, part)) for b in blocks]) for part in PARTS)
        return score(model, blocks, *rest)

    monkeypatch.setattr(scoring, "score", watched)
    return seen


def test_the_log_ratio_and_the_divergence_are_the_normal_laws():
    centre, shift, log_spread, noise = torch.randn(4, 50, generator=stream(0)).double()
    posterior = Posterior(centre, 0.3, shift, log_spread)
    pi, rho = Normal(centre, 0.3), Normal(centre + 0.3 * shift, 0.3 * log_spread.exp())
    h = posterior.weights(noise)
    assert torch.allclose(h, rho.mean + rho.stddev * noise)
    assert posterior.log_ratio(noise) == pytest.approx((rho.log_prob(h) - pi.log_prob(h)).sum())
    assert posterior.divergence() == pytest.approx(kl_divergence(rho, pi).sum())


@pytest.mark.parametrize("scales", [(0.5,), (0.1, 0.5, 2.0)])
def test_the_gaussian_bound_is_lemma_14_with_a_union(scales):
    found = gaussian(linear, (X, Y), 0.01, prior_ratio=0, prior_scales=scales, posterior_steps=100)
    assert found.n == 200 and found.complexity > 0 and found.bound < 0.5 and found.rigorous
    budget = (found.complexity + math.log(2 * math.sqrt(200) * len(scales) / 0.01)) / 200
    assert kl(found.empirical_risk, found.bound) == pytest.approx(budget, abs=1e-7)
    assert found.empirical_risk == certify_holdout(found.model, (X, Y)).empirical_risk


def test_the_gaussian_bound_covers_a_known_true_risk_even_where_the_model_overfits():
    gaps = []
    for seed in range(12):
        y = torch.randint(2, (40,), generator=stream("y", seed))
        x = torch.randn(40, 30, generator=stream("x", seed))
        x[:, 0] += 2 * y - 1
        options = dict(prior_ratio=0, prior_scales=(1.0,), posterior_steps=80, seed=seed)
        found = gaussian(lambda: nn.Linear(30, 1), (x, y), **options)
        w, b = found.model.weight[0].detach(), found.model.bias.item()
        true_risk = sum(norm.cdf((side * b - w[0]) / w.norm()) for side in (1, -1)) / 2
        assert true_risk <= found.bound
        gaps.append(true_risk - found.empirical_risk)
    assert sum(gaps) / len(gaps) > 0.02


def test_the_prior_and_batch_normalisation_never_read_a_scored_example(scored):
    first = gaussian(regularised, (X, Y), posterior_steps=0, prior_scales=[0.01])
    is_scored = (X[:, None] == scored[0]).all(2).any(1)
    assert first.n == is_scored.sum() == 100 and first.empirical_risk < 0.2
    changed = torch.where(is_scored[:, None], -X, X), torch.where(is_scored, 2 - Y, Y)
    assert first.covers(
        gaussian(regularised, changed, posterior_steps=0, prior_scales=[0.01]).model
    )
    learned = gaussian(regularised, changed).model
    assert torch.equal(learned[1].running_mean, first.model[1].running_mean)


@both
def test_batch_normalisation_learns_nothing_without_a_prior_split(certify):
    model = certify(regularised, (X, Y), prior_ratio=0).model
    assert not model[1].running_mean.any() and torch.equal(model(X), model(X))


class Bare(nn.Module):
    def __init__(self, value, fixed=None):
        super().__init__()
        self.matrix = nn.Parameter(torch.full((4, 3), value))
        self.gain = nn.Parameter(torch.ones(3))
        self.inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.inner[0].weight.data.fill_(value), self.inner[1].running_mean.fill_(value)
        self.register_buffer("centre", torch.zeros(4) if fixed is None else fixed)

    def forward(self, x):
        return self.inner((x - self.centre) @ self.matrix * self.gain)


@both
def test_supplied_weights_are_ignored_and_nothing_of_the_callers_changes(certify):
    trained = Bare(0.7)
    before, state = copy.deepcopy(trained.state_dict()), global_state()
    with torch.no_grad():
        found = certify(lambda: trained, (X, Y))
    assert global_state() == state and trained.training
    assert all(torch.equal(value, trained.state_dict()[name]) for name, value in before.items())
    assert found == certify(lambda: Bare(-0.2), (X.double().numpy(), Y[:, None].float()))
    assert found != certify(lambda: trained, (X, Y), seed=1)
    assert Certificate.from_json(found.to_json(), trained).covers(found.model)


@both
def test_what_cannot_be_drawn_again_needs_the_declaration(certify):
    frozen = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), linear())
    for factory in (linear(), lambda: frozen, lambda: Bare(0.1, X.mean(0))):
        with pytest.raises(ValueError, match="independent_weights=True"):
            certify(factory, (X, Y))
    found = certify(frozen, (X, Y), independent_weights=True)
    assert torch.equal(found.model[0].weight, frozen[0].weight)
    assert found.settings["independent_weights"] and "declared" in repr(found)


def test_declared_weights_centre_the_prior():
    model = linear()
    found = gaussian(model, (X, Y), prior_ratio=0, prior_scales=[1e-4], independent_weights=True)
    assert 0 < (found.model.weight - model.weight).abs().max() < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@both
@pytest.mark.parametrize("factory", [lambda: nn.LazyLinear(1), lambda: nn.Linear(4, 2).double()])
def test_lazy_single_logit_and_float64_models_learn(certify, factory, device):
    x, y = blobs(400, classes=2)
    found = certify(factory, (x, y), device=device, epochs=30)
    assert certify_holdout(found.model, blobs(900, 2, seed=1)).empirical_risk < min(
        0.2, found.bound
    )


def test_the_papers_network_takes_the_fast_path_and_gets_the_same_gradient(task):
    data = task.train.inputs[:70, None], task.train.labels[:70]

    def model_from(factory):
        with problem.training_context(stream(0)):
            options = problem.Options(device="cpu")
            return problem.prepare(factory, gathered(data), options, stream(1)).task.model

    def hooked():
        module = PaperNetwork()
        module.register_forward_hook(lambda module, inputs, output: -output)
        return module

    fast, index = model_from(PaperNetwork), torch.arange(70)[None]
    plain, weights = ModuleModel(fast.module, fast.call), fast.weights()[None].requires_grad_()
    assert isinstance(fast, PaperModel) and not isinstance(model_from(hooked), PaperModel)
    assert torch.allclose(
        fast.module(data[0]), network.logits(weights[0], data[0][:, 0]), atol=1e-6
    )
    gradients = [
        torch.autograd.grad(m.loss(weights, *data, index), weights)[0] for m in (fast, plain)
    ]
    assert torch.allclose(*gradients, atol=1e-6)


@pytest.mark.parametrize("prior_ratio", [0, 0.5])
def test_the_gibbs_complexity_is_the_corollarys(monkeypatch, scored, prior_ratio):
    def decayed(h):
        return h.risk() + 0.01 * h.weights.square().sum()

    def nu(weights, x, y):
        scores = x.double() @ weights[:12].view(3, 4).T + weights[12:]
        return float(network.bounded_cross_entropy(scores, y).mean() + 0.01 * weights @ weights)

    drawn, whole = [], gibbs._whole
    monkeypatch.setattr(gibbs, "_whole", lambda *given: drawn.append(given[-2]) or whole(*given))
    options = {"prior_ratio": prior_ratio, "prior_alpha": 30} if prior_ratio else {}
    found = sgld(linear, (X, Y), measure=decayed, alpha=80, **options)
    h = nn.utils.parameters_to_vector(found.model.parameters()).detach().double()
    h_prime, rest = drawn[-1].double(), ~(X[:, None] == scored[0]).all(2).any(1)
    expected = 80 * (nu(h_prime, *scored) - nu(h, *scored))
    if prior_ratio:
        expected -= 30 * (nu(h_prime, X[rest], Y[rest]) - nu(h, X[rest], Y[rest]))
    assert found.complexity == pytest.approx(expected, abs=1e-3)
    assert found.bound == gibbs_bound(found.empirical_risk, found.complexity, found.n, 0.05)
    assert not found.rigorous and "NOT A GUARANTEE" in repr(found) and "decayed" in repr(found)


@pytest.mark.parametrize("protocol", ["released", "described"])
@pytest.mark.parametrize("measure", ["dist_fro", "dist_l2", "par_norm", "path_norm", "sum_fro"])
def test_each_built_in_norm_serves_any_model(measure, protocol):
    found = sgld(regularised, (X, Y), measure=measure, beta=0.999, protocol=protocol, epochs=3)
    assert found.empirical_risk < found.bound and found.settings["measure"] == measure


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        ("gap", "measure must be one of"),
        (lambda h: 1.0, "differentiable float tensor"),
        (lambda h: h.weights, "scalar"),
        (lambda h: h.risk() * math.nan, "finite"),
        (lambda h: h.risk().detach(), "differentiable"),
        (lambda h: torch.ones(1, requires_grad=True), "differentiable"),
        (lambda h: (0 * h.weights.sum()).sqrt(), "gradient is not finite"),
        (lambda h: h.test_risk(), "no test set"),
    ],
)
def test_a_bad_measure_is_refused(measure, message):
    with pytest.raises(ValueError, match=message):
        sgld(linear, (X, Y), measure=measure)


def test_a_diverged_chain_and_a_negative_budget_give_no_certificate():
    with pytest.raises(SamplingError, match="diverged"):
        sgld(linear, (X, Y), measure=lambda h: -h.weights.square().sum(), epochs=300)
    # This measure's gradient points uphill, so its chain ends above the prior's draw.
    with pytest.raises(SamplingError, match="negative"):
        sgld(linear, (X, Y), measure=lambda h: h.risk() - 2 * h.risk().detach(), alpha=1e4)


def test_it_warns_of_chains_that_stay_put_or_disagree_and_not_of_good_ones():
    with pytest.warns(CertificateWarning, match="barely moved"):
        assert sgld(linear, (X, Y), measure=lambda h: 0 * h.risk(), alpha=1e12).warnings
    with pytest.warns(CertificateWarning, match="disagree"):
        sgld(linear, (X, Y), measure=lambda h: 1e-3 * h.risk(), alpha=1e9, seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", CertificateWarning)
        sgld(linear, (X, Y), measure="par_norm", beta=0.99, epochs=60)


@both
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"delta": 0}, "delta"),
        ({"prior_ratio": 1}, "prior_ratio"),
        ({"prior_ratio": 0.001}, "too few"),
        ({"epochs": 0}, "epochs"),
        ({"device": "tpu"}, "device"),
        ({"independent_weights": "no"}, "True or False"),
        ({"data": (X, Y + 1)}, "out of range"),
        ({"data": (X * math.nan, Y)}, "NaN"),
        ({"factory": nn.Identity}, "no parameter"),
        ({"factory": lambda: None}, "torch.nn.Module"),
    ],
)
def test_bad_arguments_are_refused(certify, change, message):
    with pytest.raises(ValueError, match=message):
        certify(**{"factory": linear, "data": (X, Y), **change})


@pytest.mark.parametrize(
    "certify",
    [gaussian, sgld, partial(certify_annealed, steps=100, device="cpu")],
    ids=["gaussian", "gibbs", "annealed"],
)
def test_a_warning_names_the_callers_line(certify):
    noise = torch.randint(3, (len(X),), generator=stream("noise"))
    with pytest.warns(CertificateWarning) as caught:
        certify(linear, (X, noise), progress=False)
    assert {each.filename for each in caught if each.category is CertificateWarning} == {__file__}


def test_the_default_prior_does_not_learn_its_share_by_heart_and_reads_no_other_example():
    random = np.random.default_rng(0)
    y = random.integers(10, size=5000)
    x = (random.normal(size=(5000, 128)) + 0.25 * random.normal(size=(10, 128))[y]).astype("f4")
    scored = scored_rows(1000, 500, 0, "gaussian").numpy()
    share = np.setdiff1d(range(1000), scored)
    rivals = (LogisticRegression(C=c).fit(x[share], y[share]) for c in (0.01, 0.1, 1))
    least = min(1 - each.score(x[1000:], y[1000:]) for each in rivals)

    def centre(labels):
        options = {"prior_scales": [1e-9], "posterior_steps": 0}
        return certify_gaussian(lambda: nn.Linear(128, 10), (x[:1000], labels), **options).model

    model, other_labels = centre(y[:1000]), y[:1000].copy()
    assert np.mean(model(x[1000:]).argmax(1).numpy() != y[1000:]) < least + 0.02
    other_labels[scored] = np.roll(other_labels[scored], 1)
    with pytest.warns(CertificateWarning, match="learned nothing"):
        assert torch.equal(centre(other_labels).weight, model.weight)
