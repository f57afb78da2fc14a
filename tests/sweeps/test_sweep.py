"""sweep, and the measures that see the network."""

import math
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from pacgibbs import (
    PaperNetwork,
    certify_gibbs,
    certify_holdout,
    gibbs_bound,
    measures,
    network,
    sweep,
)
from pacgibbs.data import load
from pacgibbs.engine.chains import Batch
from pacgibbs.engine.one_at_a_time import one_at_a_time
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.engine.task import Split, Task
from pacgibbs.engine.traits import BUILT_IN
from pacgibbs.experiments import grids, tables
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.study import Study
from pacgibbs.intake.calling import Call
from pacgibbs.intake.module import ModuleModel
from pacgibbs.protocols import RELEASED
from pacgibbs.support.randomness import seeded, stream
from tests.conftest import TINY, blobs, compute_here, global_state, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
DATA, TEST = blobs(150, 3), blobs(90, 3, seed=1)


def small():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


@pytest.fixture
def run(tmp_path):
    usual = {"alphas": [50, 500], "seeds": 2, "epochs": 3, "records": tmp_path, "device": "cpu"}
    return partial(sweep, jobs=1, progress=False, **usual)


@pytest.mark.parametrize("method", [{"epochs": 3}, {"method": "annealed", "steps": 40}])
def test_one_job_starts_no_worker_and_leaves_the_callers_state_alone(tmp_path, monkeypatch, method):
    monkeypatch.delattr("pacgibbs.campaign.scheduling.local_workers")
    before = global_state(), torch.get_num_threads()
    grid = {"alphas": [50], "seeds": 1, "records": tmp_path, "progress": False}
    found = sweep(lambda: nn.Sequential(nn.Dropout(), small()), DATA, jobs=1, **grid, **method)
    assert found.computed == 1 and (global_state(), torch.get_num_threads()) == before


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def test_each_row_is_a_bound_on_the_network_behind_it(run):
    found = run(small, DATA, TEST, measures=["risk", "par_norm", "margin"], betas=[0.9, 0.99])
    assert (
        len(found.table) == 3 * 2 * 2 * 2
        and found.computed == 20
        and not found.table.rigorous.any()
    )
    for row in found.table.iloc[::5].itertuples():
        model = found.model(row)
        risks = [certify_holdout(model, part).empirical_risk for part in (DATA, TEST)]
        assert risks == pytest.approx([row.empirical_risk, row.test_risk])
        assert row.bound == gibbs_bound(row.empirical_risk, max(row.complexity, -10.5), 150, 0.05)
    assert torch.equal(flat(found.model(3)), flat(found.model(found.table.iloc[3])))
    first = found.table.iloc[:2].bound
    assert rf"${first.mean():.3f} \pm {first.std(ddof=0):.3f}$" in found.to_latex()
    assert r"par\_norm" in found.to_latex() and len(found.plot().axes) == 3
    assert "δ = 0.05" in found.plot().get_supxlabel() and "not guarantees" in repr(found)


def test_records_follow_the_data_the_model_and_the_measure(run, tmp_path):
    def decayed(rate):
        return lambda h: h.risk() + rate * h.layers["0.weight"].square().sum()

    first = run(small, DATA, measures=["risk", decayed(0.1)])
    again = run(small, (DATA[0].numpy(), DATA[1]), measures=["risk", decayed(0.1)], delta=0.01)
    assert (first.computed, again.computed) == (8, 0) and (
        again.table.bound > first.table.bound
    ).all()
    assert run(small, DATA, measures=["risk", decayed(0.2)]).computed == 4
    changed = DATA[0].clone()
    changed[149, 3] += 1e-3
    assert run(small, (changed, DATA[1])).computed == 4

    class Net(nn.Linear):
        gain = 1

        def forward(self, x):
            return self.gain * super().forward(x)

    assert run(lambda: Net(4, 3), DATA).computed == 4
    Net.gain = 2
    assert run(lambda: Net(4, 3), DATA).computed == 4

    weights = flat(first.model(0))
    for path in tmp_path.glob(".weights/*.npz"):
        path.unlink()
    assert torch.equal(flat(first.model(0)), weights)  # alone now, and in a batch then


SEEN = []


def spy(h):
    SEEN.append((h.inputs[:, 0].tolist(), h.layers["0.weight"].shape, h.weights.shape, h.logits()))
    assert torch.equal(h.labels, DATA[1][h.inputs[:, 0].long()])
    return h.risk()


def test_a_measure_sees_one_network_and_a_priors_chain_only_the_priors_examples(run, monkeypatch):
    monkeypatch.setattr(
        "pacgibbs.engine.objective.Setting.value", lambda *_: 0.0
    )  # a bound reads both halves
    numbered = torch.cat([torch.arange(150.0)[:, None], DATA[0][:, 1:]], 1)
    SEEN.clear()
    run(small, (numbered, DATA[1]), measures=[spy], prior_ratios=[0.2], seeds=1)
    prior = set(torch.randperm(150, generator=stream(0, "split"))[:30].tolist())
    sides = [{row in prior for row in rows} for rows, *_ in SEEN]
    assert {True} in sides and {False} in sides and {True, False} not in sides
    assert all((a, b, c.shape) == ((5, 4), (1, 43), (len(r), 3)) for r, a, b, c in SEEN)


def test_two_partials_of_one_function_keep_their_own_priors(run, store):
    def decayed(rate, h):
        return h.risk() + rate * h.weights.square().sum()

    both, one = [partial(decayed, 0.0), partial(decayed, 0.01)], replace(SMOKE, data=(TINY,))

    def in_a_sweep(chosen):
        return run(small, DATA, measures=chosen, prior_ratios=[0.5], seeds=1).table

    def on_the_grid(chosen):
        shared = {"profile": one, "protocol": "released", "alpha_indices": (4,), "prior_ratio": 0.5}
        runs = [
            r
            for m in chosen
            for role in ("posterior", "prior")
            for r in grids.chains(**shared, measure=m, role=role)
        ]
        compute_here(runs, store)
        return tables.corollary_5(Study(records=store.folder).table(runs), 0.5, 0.05)

    for table_of in (in_a_sweep, on_the_grid):
        together, apart = table_of(both), pd.concat([table_of([each]) for each in both])
        assert together.complexity.tolist() == apart.complexity.tolist()
        assert together.measure.unique().tolist() == ["decayed (1)", "decayed (2)"]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = PaperNetwork().layers

    forward = PaperNetwork.forward


FIXED = network.initial_weights(stream("fixed"))
MATRIX = torch.randn(7790, 2, generator=stream("matrix"))  # in float32, unlike a bound's weights
VALUES = []


def mixed(h):
    """Notes its value at fixed weights whenever it is shown the whole sample."""
    if len(h.labels) == 70:
        lead = h.logits(FIXED).gather(1, h.labels[:, None]).mean()
        last = h.layers["layers.3.weight"].numel() * h.inputs.square().mean()
        VALUES.append(float((h.risk(FIXED) + lead + last / 2500).detach()))
    return h.risk() + 1e-3 * (h.weights @ MATRIX).square().sum()


def test_a_measure_has_one_value_through_every_entry_and_either_model(run, store, task):
    data = replace(TINY, examples=70)
    x, y = (torch.from_numpy(each) for each in vars(load(data)[0]).values())
    logits = network.logits(FIXED, x)
    expected = network.bounded_cross_entropy(logits, y).mean() + logits[range(70), y].mean()
    chains = grids.chains(replace(SMOKE, data=(data,)), "released", (4,), measure=mixed)
    calls = [partial(compute_here, chains, store)]
    for factory in (PaperNetwork, Plain):
        calls.append(
            partial(run, factory, (x, y), measures=[mixed], alphas=[70], seeds=1, epochs=1)
        )
        calls.append(partial(certify_gibbs, factory, (x, y), measure=mixed, alpha=1, epochs=1))
    for call in calls:
        VALUES.clear()
        call()
        assert (
            VALUES and pytest.approx([float(expected + x.square().mean())] * len(VALUES)) == VALUES
        )


@pytest.fixture(params=["small", "paper"])
def example(request, task):
    """A task, weights, and a function from weights to logits that owes nothing to the library."""
    if request.param == "paper":
        train = Split(task.train.inputs[:6], task.train.labels[:6])
        return Task(task.model, train), 2 * FIXED, lambda w: network.logits(w, train.inputs.to(w))

    def logits(w):
        hidden = (DATA[0][:6].to(w) @ w[:20].view(5, 4).T + w[20:25]).tanh()
        return hidden @ w[25:40].view(3, 5).T + w[40:]

    with seeded(stream(0)):
        model = ModuleModel(small(), Call())
    return Task(model, Split(DATA[0][:6], DATA[1][:6])), 3 * model.weights(), logits


def by_definition(name, w, logits, labels, shapes):
    def gradient(value):
        return torch.autograd.grad(value, w, create_graph=True)[0]

    scores = logits(w)
    if name == "margin":
        leads = [
            s[y] - torch.cat([s[:y], s[y + 1 :]]).max() for s, y in zip(scores, labels, strict=True)
        ]
        return sum(max(1 - lead, 0 * lead) for lead in leads) / len(labels)
    if name == "gradient_norm":
        return gradient(network.bounded_cross_entropy(scores, labels).mean()).norm()
    if name == "fisher_rao":
        losses = -scores.log_softmax(1)[range(len(labels)), labels]
        each = torch.stack([gradient(loss) for loss in losses])
        return (each @ w).square().mean()  # wᵀ F w, with F the mean outer product
    parts = w.split([math.prod(shape) for shape in shapes])
    matrices = [part.view(s[0], -1) for part, s in zip(parts, shapes, strict=True) if len(s) > 1]
    return math.prod(torch.linalg.eigvalsh(m @ m.T)[-1].sqrt() for m in matrices)


@pytest.mark.parametrize("name", [n for n, each in BUILT_IN.items() if not each.batched])
def test_a_shipped_measure_and_its_gradient_match_the_definition(example, name, monkeypatch):
    monkeypatch.setattr("pacgibbs.engine.model.AT_ONCE", 4)  # so that the examples go in two parts
    monkeypatch.setattr("pacgibbs.engine.model.paper.AT_ONCE", 4)
    (task, start, logits), measure = example, measures.named(name)
    w, every = start.double().requires_grad_(), task.train.every
    expected = by_definition(name, w, logits, task.train.labels, task.model.shapes.values())
    assert task.whole(measure, start, start, every, RELEASED) == pytest.approx(
        expected.item(), 1e-4
    )

    rows = torch.stack([start, start / 2]).requires_grad_()
    batch = Batch(torch.arange(2), every.expand(2, -1), OwnStreams([stream(0), stream(1)]))
    values = one_at_a_time(task, measure, start, start, every, RELEASED)(rows, rows, batch)
    found, true = torch.autograd.grad(values.sum(), rows)[0][0], torch.autograd.grad(expected, w)[0]
    assert values[0].item() == pytest.approx(expected.item(), 1e-4)
    assert (found - true).norm() < 1e-3 * true.norm()


def test_a_measure_may_differentiate_in_any_of_the_usual_ways(example):
    task, start, _ = example

    def by_layer(h):
        parts = torch.autograd.grad(h.risk().sum(), list(h.layers.values()), create_graph=True)
        return sum(part.square().sum() for part in parts).sqrt()

    def transformed(h):
        return torch.func.grad(lambda w: h.risk(w).sum())(h.weights).norm()

    every, rows = task.train.every, start[None].requires_grad_()
    batch = Batch(torch.arange(1), every[None], OwnStreams([stream(0)]))
    found = []
    for measure in (measures.gradient_norm, by_layer, transformed):
        value = one_at_a_time(task, measure, start, start, every, RELEASED)(rows, rows, batch)
        whole = task.whole(measure, start, start, every, RELEASED)
        found.append([value.item(), whole, torch.autograd.grad(value, rows)[0].norm().item()])
    assert np.allclose(found, found[0], rtol=1e-3)


def test_a_measure_that_needs_only_the_risk_keeps_the_kernel(task, monkeypatch):
    monkeypatch.setattr(network, "logits", None)
    rows, every = FIXED[None].clone().requires_grad_(), task.train.every

    def sharpness(h):
        return h.risk(1.1 * h.weights) - h.risk() + h.layers["layers.0.bias"].sum()

    evaluate = one_at_a_time(task, sharpness, FIXED, FIXED, every, RELEASED)
    evaluate(rows, rows, Batch(torch.arange(1), every[None], OwnStreams([]))).backward()
    assert rows.grad.isfinite().all() and rows.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"measures": ["sharp"]}, "measure must be one of"),
        ({"measures": [lambda h: h.weights]}, "scalar"),
        ({"measures": ["gap"]}, "measure must be one of"),
        ({"measures": []}, "measures is empty"),
        ({"alphas": [0]}, "alphas"),
        ({"prior_ratios": [1]}, "prior_ratios"),
        ({"seeds": 0}, "seeds"),
        ({"method": "mala"}, "method"),
        ({"steps": 10}, "steps with"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(run, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        run(small, DATA, **change)
    assert not any(tmp_path.iterdir())


PROGRAM = """
import sys, torch
from pacgibbs import sweep

class Net(torch.nn.Linear):
    pass

def leaning(h):
    return h.risk() + 0.01 * h.logits().square().mean()

x = torch.randn(640, 4, generator=torch.Generator().manual_seed(0))
found = sweep(
    lambda: Net(4, 2), (x, x[:, 0] > 0), measures=["risk", "par_norm", "margin", leaning],
    betas=[0.5, 0.9], seeds=2, epochs=8, records=sys.argv[1], jobs=2, device="cpu",
)
print(found.computed, found.table.bound.sum())
"""


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_ends_where_a_whole_one_does(tmp_path):
    def start(folder):
        command = [sys.executable, "-c", PROGRAM, tmp_path / folder]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)

    process = start("killed")
    wait_until(lambda: len(list(tmp_path.glob("killed/*/*.json"))) >= 10)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    kept = len(list(tmp_path.glob("killed/*/*.json")))
    resumed, whole = (each.communicate()[0].split() for each in [start("killed"), start("whole")])
    assert 0 < int(resumed[0]) == 70 - kept and whole == ["70", resumed[1]]
