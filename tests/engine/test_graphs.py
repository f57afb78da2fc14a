"""Captured loops give the eager result, and what cannot be captured runs eagerly."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from pacgibbs import certify_annealed
from pacgibbs.engine import graphs
from pacgibbs.engine.neural_training import Training, train_together
from pacgibbs.experiments.small_data_runs import SCALES
from pacgibbs.small_data import convex
from pacgibbs.small_data.learner import Learner, meta_train
from pacgibbs.small_data.settings import SETTINGS, Cnn, Mlp
from pacgibbs.small_data.tasks import draw_tasks
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.randomness import stream
from tests.conftest import blobs

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
CUDA = torch.device("cuda")


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else "stand-in"])
def replays(request, monkeypatch):
    """A function that gives their number so far, on a real GPU if there is one."""
    if request.param == "stand-in":
        counts = request.getfixturevalue("capture")
        return lambda: counts.replays
    record, calls = graphs.record, []
    monkeypatch.setattr(
        graphs, "record", lambda step: partial(lambda f: (calls.append(1), f()), record(step))
    )
    return calls.__len__


def predictors():
    weights = torch.randn(60, 12, generator=stream("weights")).cuda()
    settings = {"width": 4, "batch_size": 8, "val_ratio": 0.2}
    trainings = [
        Training(weights, weights[:, 0].abs(), stream(lr, device=CUDA), [None], lr=lr, **settings)
        for lr in (1e-2, 1e-3)
    ]
    train_together(trainings, 3)
    return [each.errors for each in trainings]


def meta(objective, design):
    recipe = replace(SCALES["smoke"].cnn_recipe, steps=24, batch_size=4, warm_up=0.4)
    learner = Learner(design, recipe, objective, 30, 12, stream(1)).cuda()
    return meta_train(learner, draw_tasks(32, 30, stream(0)).to(CUDA), stream(2))


def learned_delta():
    network = convex.ConvexNetwork(4, stream(0)).cuda()
    list(convex.descend(SETTINGS["stoch2"], network, 20, 50, anneals=True))
    return network.values()


def annealed(**options):
    def factory():
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))

    x, y = blobs(2100, 3)  # more than one batch holds
    found = certify_annealed(
        factory, (x / 64, y), steps=260, device="cuda", progress=False, **options
    )
    return found.bound, found.settings["complexity_parts"], found.rigorous


LOOPS = {
    "predictors": (predictors, 15),
    "meta-learning": (partial(meta, "catoni", Cnn(2, 5, 8, (2,), (2,), 2)), 18),
    "meta-learning a comparator": (partial(meta, "learned_convex", Mlp(4, 3)), 18),
    "a learned comparator": (learned_delta, 17),
    "annealing": (annealed, 200),
    "annealing a measure": (partial(annealed, measure="margin", beta=0.9, alpha=500), 200),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_captured_loop_gives_the_eager_result(name, replays, monkeypatch):
    loop, least = LOOPS[name]
    with warnings.catch_warnings(), exact_float32():
        warnings.simplefilter("error", graphs.EagerWarning)
        captured = loop()
    count = replays()
    assert count >= least
    monkeypatch.setattr(graphs.Captured, "__call__", lambda self: self.step())
    with exact_float32():
        assert loop() == captured and replays() == count


def descent(rate_at, in_slot, peeks=False):
    weights, slot, rate = torch.ones(3, device=CUDA), graphs.Slot(CUDA), [0.0]

    def step():
        if peeks:
            float(weights[0])
        weights.sub_((slot.value if in_slot else rate[0]) * weights)

    captured = graphs.Captured(step, lambda: [weights], CUDA)
    for number in range(20):
        rate[0] = rate_at(number)
        slot.put(rate[0])
        captured()
    return weights.tolist(), captured.eager


def test_a_frozen_rate_or_a_wait_is_caught_and_the_loop_runs_eagerly(replays):
    expected, eager = descent(lambda step: 2.0**-step / 2, in_slot=True)
    assert not eager and replays() == 17
    with pytest.warns(graphs.EagerWarning, match="another result"):
        assert descent(lambda step: 2.0**-step / 2, in_slot=False) == (expected, True)
    with pytest.warns(graphs.EagerWarning, match=r"cannot be captured.*synchroniz"):
        assert descent(lambda step: 2.0**-step / 2, in_slot=True, peeks=True) == (expected, True)
    with pytest.warns(graphs.EagerWarning, match="another result"):  # which changes only later
        assert descent(lambda step: 0.1 if step < 10 else 0.2, in_slot=False)[1]


def test_a_measure_that_waits_for_the_host_still_gets_its_certificate(replays):
    def peeking(h):
        return h.risk() * (1 + 0 * float(h.weights.detach().sum()))

    with pytest.warns(graphs.EagerWarning, match="cannot be captured"):
        assert annealed(measure=peeking, alpha=500)[2] and not replays()
