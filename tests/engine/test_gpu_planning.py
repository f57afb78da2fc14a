"""What goes to a GPU, in which batches, and what stays on the cores."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from pacgibbs import PaperNetwork, campaign, certify_gaussian
from pacgibbs.campaign import Outcome, Run, worker
from pacgibbs.campaign.executors import Workers
from pacgibbs.campaign.store import Record
from pacgibbs.engine import chains as engine
from pacgibbs.engine.objective import TaskNu
from pacgibbs.engine.traits import NEURAL
from pacgibbs.experiments import chains, grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.runs import SgdRun
from pacgibbs.experiments.study import Study
from pacgibbs.predictor import Predictor, initial_layers
from pacgibbs.protocols import DESCRIBED, RELEASED
from pacgibbs.support.randomness import stream
from tests.conftest import TINY, blobs, compute_here
from tools import figures, gpu_plan

no_real_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to have one")
SMALL = replace(SMOKE, data=(TINY,), seeds=range(2))


def test_a_gpu_gets_all_of_a_zoos_predictors_at_once():
    runs = figures.first_papers_runs(Study())
    assert sum(run.kind == "zoo" for run in runs) == 2 * 5029
    assert [len(g) for g in gpu_plan.groups_of(runs) if g[0].kind == "predictor"] == [22, 22]


def test_most_of_quick_stays_on_the_cores():
    runs = campaign.with_needs(figures.plan(Study("quick"), figures.all_notebooks()))
    assert sum(run.suits_gpu for run in runs) < 0.05 * len(runs)


PREDICTORS = grids.predictors(replace(SMALL, batch_sizes=(8, 16)), "released")


@pytest.mark.parametrize(
    "runs",
    [
        [
            SgdRun(data=TINY, seed=s, most_epochs=4, least_epochs=e)
            for s in range(4)
            for e in (None, 2)
        ],
        [replace(each, stopping=rule) for rule in ("mismatched", None) for each in PREDICTORS],
    ],
    ids=["h_SGD", "predictors"],
)
def test_runs_that_advance_together_on_a_gpu_end_as_they_do_apart(runs, store):
    assert len({run.wide_family for run in runs}) == 1 < len({run.family for run in runs})
    compute_here(runs, store)
    inputs = {need: store.read_weights(need) for run in runs for need in run.needs}
    for run, (record, _) in zip(runs, worker.execute(runs, inputs, "cpu"), strict=True):
        assert record.measurements == store.read(run).measurements


def test_the_chains_of_several_predictors_each_descend_their_own(store):
    runs = [run for each in PREDICTORS[:3] for run in grids.variants(SMALL, "described", each)][1:]
    assert len({run.wide_family for run in runs}) == 1
    compute_here([need for run in runs for need in run.needs], store)
    inputs = {need: store.read_weights(need) for run in runs for need in run.needs}
    assert not any(
        record.measurements["diverged"] for record, _ in worker.execute(runs, inputs, "cpu")
    )

    ones, owners, anchors = torch.ones(5), [0, 2, 2, 1, 2], torch.rand(5, generator=stream(0))
    predictors = [
        Predictor(ones + i, ones / 3, initial_layers((5, 4, 4, 4, 1), stream(i))) for i in range(3)
    ]
    objective = chains._of_many_predictors(
        predictors, owners, TaskNu(None, traits=NEURAL, protocol=DESCRIBED, anchor=anchors)
    )
    for rows in ([0, 1, 2, 3, 4], [1, 1, 1, 4, 4, 4], [2, 2, 3, 3, 4, 4]):  # as a search has them
        weights = torch.randn(len(rows), 5, generator=stream(1)).requires_grad_()
        each = [
            predictors[owners[i]].predict(w[None]) - anchors[i]
            for i, w in zip(rows, weights, strict=True)
        ]
        found = (
            objective(weights, engine.Batch(torch.tensor(rows), None, ())),
            torch.cat(each).abs(),
        )
        torch.testing.assert_close(*found)
        torch.testing.assert_close(*(torch.autograd.grad(value.sum(), weights) for value in found))


@no_real_gpu
def test_an_epoch_on_a_gpu_neither_waits_nor_works_for_each_chain(gpu, monkeypatch):
    named, seed_of = [], engine.seed_of
    monkeypatch.setattr(engine, "seed_of", lambda *name: named.append(name) or seed_of(*name))

    def counts(epochs):
        start, every = torch.ones(3).cuda(), torch.arange(64).cuda()
        chains = [engine.Chain(start, 1e6, every, str(i)) for i in range(30)]
        gpu.waits.clear(), named.clear()
        engine.sample(
            lambda w, _: w.square().sum(1) / 4, chains, RELEASED.schedule, epochs, snapshots=[2]
        )
        return gpu.waits.total(), len(named)

    (waits, names), (more_waits, more_names) = counts(2), counts(12)
    assert more_waits == waits and more_names == names + 10


@no_real_gpu
@pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
def test_auto_keeps_a_small_model_on_the_cpu_and_sends_the_papers_to_the_gpu(gpu):
    short = {"epochs": 1, "posterior_steps": 0, "prior_scales": [0.01], "progress": False}
    small = certify_gaussian(lambda: nn.Linear(4, 3), blobs(70, 3), **short)
    assert small.provenance["device"] == "cpu" and not gpu.waits
    images = torch.rand(20, 28, 28), torch.arange(20) % 10
    assert certify_gaussian(PaperNetwork, images, **short).provenance["device"] == "pretend"


@dataclass(frozen=True, kw_only=True)
class Sized(Run):
    kind = "sized"
    wide: bool
    cost: float = 1

    @property
    def suits_gpu(self):
        return self.wide

    @classmethod
    def execute(cls, runs, inputs, device):
        return [Outcome({})]


def test_under_auto_the_cores_work_beside_the_gpu(store, monkeypatch):
    pools, spans = [], {}

    @contextlib.contextmanager
    def workers(jobs, gpus):
        pools.append((jobs, gpus))
        with ThreadPoolExecutor(1) as executor:
            yield Workers(executor, lambda: jobs)

    def execute(runs, inputs, device, *_):
        spans[device] = None
        deadline = time.monotonic() + 30
        while len(spans) < 2 and time.monotonic() < deadline:  # each waits for the other to start
            time.sleep(0.01)
        return [(Record({"device": device, "together": len(spans) == 2}, {}), {})]

    monkeypatch.setattr("pacgibbs.campaign.scheduling.local_workers", workers)

    def prepare(kinds, device):
        if device != "cpu":  # in exclusive-process mode, the parent must not open the GPU
            assert threading.current_thread() is not threading.main_thread()
        return "cpu" if device == "cpu" else "cuda"

    monkeypatch.setattr(worker, "prepare", prepare)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(worker, "execute", execute)
    monkeypatch.setattr(worker, "rooms", lambda kinds, device: [8])
    campaign.compute(runs := [Sized(wide=True), Sized(wide=False)], store, progress=False)
    found = [store.read(run).measurements for run in runs]
    assert found == [{"device": each, "together": True} for each in ("cuda", "cpu")]
    assert pools == [(1, 1), (1, 1), (1, 0)]


def test_a_long_campaign_says_its_price_first(store, capsys):
    compute_here([Sized(wide=False)], store)
    assert "rough estimate" not in capsys.readouterr().err
    compute_here([Sized(wide=False, cost=1.8e6)], store)
    assert "about 60 minutes, by a rough estimate" in capsys.readouterr().err
