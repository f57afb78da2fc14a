"""The convex network, the tasks, the learners and their objectives."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence

from pacgibbs import catoni_bound, generic_bound, pac_bayes_kl_bound, unproven_kl_conjecture
from pacgibbs.campaign.table import tabulate
from pacgibbs.campaign.worker import execute
from pacgibbs.experiments.small_data_runs import SCALES
from pacgibbs.small_data import convex, gaussians, objectives, processes
from pacgibbs.small_data.learner import Learner, meta_train, refine
from pacgibbs.small_data.settings import OBJECTIVES, SETTINGS, Cnn, Mlp, Recipe
from pacgibbs.small_data.tasks import Tasks, balanced_functions, basis, draw_tasks
from pacgibbs.support.randomness import stream
from tests.conftest import DEVICES
from tools.notebooks import drawing

QUICK = SCALES["quick"]
RECIPE = replace(QUICK.cnn_recipe, post_hoc_steps=30)
DESIGNS = {
    "kernel": QUICK.cnn,
    "image": Cnn(4, 19, 24, down=(4, 4), up=(4, 4), first=4),
    "mlp": Mlp(16, 6),
}
TASKS = draw_tasks(16, 40, stream("test tasks"))


def learner(objective="catoni", design="kernel", split=12, recipe=RECIPE):
    return Learner(DESIGNS[design], recipe, objective, 30, split, stream(0))


def test_the_basis_reproduces_the_kernel():
    x = torch.linspace(-2, 2, 57, dtype=torch.float64)
    kernel = torch.exp(-((x[:, None] - x) ** 2) / (2 * 0.7**2))
    assert (basis(x) @ basis(x).T - kernel).abs().max() < 1e-13


def test_tasks_are_balanced_and_labelled_by_their_function():
    functions, tasks = balanced_functions(50, stream(1)), draw_tasks(50, 200, stream(1))
    positive = (functions @ basis(torch.linspace(-2, 2, 300).double()).T > 0).double().mean(1)
    assert positive.min() >= 0.45 and positive.max() <= 0.55
    values = torch.einsum("tpk,tk->tp", basis(tasks.x.double()), functions)
    assert torch.equal(tasks.y, values.sign().float()) and 1.99 < tasks.x.abs().max() <= 2


def random_gaussians(name):
    mean, square = (torch.randn(s, generator=stream(name, s)).double() for s in ((3, 4), (3, 4, 4)))
    return gaussians.from_square(mean, square / 2)


def test_the_divergence_and_the_gibbs_risk_agree_with_torch_and_with_sampling():
    q, p = random_gaussians("q"), random_gaussians("p")
    laws = [MultivariateNormal(each.mean, scale_tril=each.factor) for each in (q, p)]
    assert torch.allclose(gaussians.divergence(q, p), kl_divergence(*laws))
    features = torch.randn(3, 5, 4, generator=stream(2)).double()
    draws = q.mean[..., None] + q.factor @ torch.randn(3, 4, 100_000, generator=stream(3)).double()
    y = TASKS.y[:3, :5]
    sampled = ((features @ draws).sign() != y[..., None]).double().mean((1, 2))
    assert torch.allclose(gaussians.gibbs_risk(q, features, y), sampled, atol=0.005)


def test_a_covariance_that_cannot_be_factorised_gives_nan():
    covariances = torch.stack([torch.eye(2), -torch.eye(2)])
    factor = gaussians.from_covariance(torch.zeros(2, 2), covariances).factor
    assert torch.equal(factor[0], torch.eye(2)) and factor[1].isnan().all()


@pytest.mark.parametrize("name", OBJECTIVES[:1] + OBJECTIVES[2:5])
def test_an_objective_and_its_gradient_are_those_of_the_reported_bound(name):
    bound = objectives.objective(name, 18, Recipe(convex_width=8), stream(0)).double()
    if name == "learned_convex":
        delta = convex.comparator(torch.nn.utils.parameters_to_vector(bound.parameters()).tolist())
    reported = {
        "catoni": lambda q, kl: catoni_bound(q, kl, 18, 0.1, 1),
        "pac_bayes_kl": lambda q, kl: pac_bayes_kl_bound(q, kl, 18, 0.1),
        "conjectured_kl": lambda q, kl: unproven_kl_conjecture(q, kl, 18, 0.1),
        "learned_convex": lambda q, kl: generic_bound(q, kl, 18, 0.1, delta),
    }[name]
    q, kl = np.array([0.002, 0.05, 0.3]), np.array([0.1, 4, 1])
    given = [torch.tensor(each, requires_grad=True) for each in (q, kl)]
    value = bound(*given)
    assert value.tolist() == pytest.approx(reported(q, kl), abs=2e-5)
    by_q, by_kl = torch.autograd.grad(value.sum(), given)
    h = 1e-4
    assert by_q.tolist() == pytest.approx((reported(q + h, kl) - reported(q - h, kl)) / 2 / h, 1e-2)
    assert by_kl.tolist() == pytest.approx(
        (reported(q, kl + h) - reported(q, kl - h)) / 2 / h, 1e-2
    )


def test_the_relaxation_lies_above_the_inverse():
    q, kl = torch.rand(2, 500, generator=stream(0)) * torch.tensor([[1], [20]])
    exact, relaxed = (objectives.Kl(18, 0.0, relaxed)(q, kl) for relaxed in (False, True))
    assert (relaxed >= exact - 1e-4).all()


def test_a_learned_delta_approaches_the_limit_from_above():
    run = replace(SCALES["reduced"].convex_runs()[0], width=32, points=100)
    found, atoms = execute([run], {}, "cpu")[0][0].measurements, SETTINGS[run.setting]
    gaps = np.array(found["bounds"]) - unproven_kl_conjecture(atoms.risks, atoms.kls, 30, 0.1)
    assert gaps.min() > 0 and gaps[0] > 0.03 and gaps[-1] < 0.003


@pytest.mark.parametrize("design", DESIGNS)
def test_the_prior_and_the_test_set_learner_cannot_see_the_scored_points(design):
    changed = Tasks(*(torch.cat([t[:, :12], -t[:, 12:]], 1) for t in (TASKS.x, TASKS.y)))
    bayesian, holder = learner(design=design), learner("test_set", design)

    def reads_them(function):
        a, b = function(TASKS), function(changed)
        return not (torch.equal(a.mean, b.mean) and torch.equal(a.factor, b.factor))

    assert reads_them(bayesian.posterior) and not reads_them(bayesian.prior)
    assert not reads_them(lambda tasks: refine(holder, tasks))


@pytest.mark.parametrize("design", DESIGNS)
def test_a_process_ignores_the_order_of_points_and_the_other_tasks(design):
    model, points = learner(design=design), TASKS.points(0, 30)
    q, alone = (
        model.posterior(points),
        model.posterior(Tasks(points.x[:1].flip(1), points.y[:1].flip(1))),
    )
    assert gaussians.divergence(alone, gaussians.Gaussians(q.mean[:1], q.factor[:1])).abs() < 1e-3


@pytest.mark.parametrize("whitens", [True, False])
def test_refining_lowers_each_tasks_bound_and_reads_no_extra_point(whitens):
    model = learner(recipe=replace(RECIPE, whitens=whitens, post_hoc_lr=0.01))

    def bounds(q):
        return model.bound(
            model.risk(q, TASKS.points(12, 30)), gaussians.divergence(q, model.prior(TASKS))
        )

    refined = refine(model, TASKS)
    assert (bounds(refined) < bounds(model.posterior(TASKS))).all()
    assert torch.equal(refined.mean, refine(model, TASKS.points(0, 30)).mean)


def test_meta_training_learns_to_classify():
    model = learner("test_set", recipe=replace(RECIPE, steps=120))
    meta_train(model, draw_tasks(2000, 60, stream("train")), stream(1))
    assert model.risk(model.posterior(TASKS), TASKS.points(12)).mean() < 0.15


def test_the_papers_sizes():
    grid, cnn = SCALES["paper"].meta_runs(), processes.process(Cnn())
    assert [run.learner for run in grid].count("CNN") == 70 and len(grid) == 90
    assert cnn(TASKS.rows(slice(1))).factor.shape == (1, 74, 74)
    assert (cnn.centres[0], cnn.onto_grid.centres[0]) == (-2.25, -3.9375)
    assert [layer.in_channels for layer in cnn.network.up] == [64, 64, 64, 32, 32, 16]
    with torch.device("meta"):
        assert processes.process(Mlp()).decoder[-1].out_features == 33_152


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("objective", "design", "proportion"),
    [(name, "kernel", 0.4) for name in OBJECTIVES]
    + [(name, design, 0) for name in OBJECTIVES[:2] for design in DESIGNS],
)
def test_every_objective_and_design_gives_bounds(objective, design, proportion, device):
    run = SCALES["smoke"].meta_runs()[0]
    run = replace(run, objective=objective, design=DESIGNS[design], proportion=proportion)
    ((record, _),) = execute([run], {}, device)
    names = {"np": np, "pd": pd, "DELTA": 0.1}
    exec(drawing("small_data_meta").source("tables"), names)
    rows = names["per_task"](tabulate([(run, record)]))
    assert len(rows) == 16 * (1 + (objective == "test_set"))
    assert rows.bound.between(0, 1).all() and rows.risk.between(0, 1).all()


def test_the_authors_learner_has_the_loss_and_gradient_of_plain_torch_in_float64():
    def loss_and_gradient(dtype):
        whole = Learner(Cnn(), Recipe(), "catoni", 30, 12, stream(0)).to(dtype)
        loss = whole.loss(Tasks(TASKS.x[:2].to(dtype), TASKS.y[:2].to(dtype)))
        parts = torch.autograd.grad(loss, [*whole.parameters()])
        return loss.item(), torch.cat([part.flatten() for part in parts])

    (loss, gradient), (truth, slope) = map(loss_and_gradient, (torch.float32, torch.float64))
    assert loss == pytest.approx(truth, abs=1e-5)
    assert (gradient - slope).norm() < 1e-3 * slope.norm()
