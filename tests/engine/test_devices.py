"""What a GPU relies on, checked without one where that is possible."""

import os
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pacgibbs import campaign, certify_gaussian, evaluate, measures, network
from pacgibbs.campaign import executors
from pacgibbs.engine import backends
from pacgibbs.engine.backends.grouped import Grouped
from pacgibbs.engine.chains import Chain, Row, run_epoch
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.engine.task import Task
from pacgibbs.experiments import grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.experiments.small_data_runs import SCALES
from pacgibbs.predictor import Predictor, initial_layers, neural_measure
from pacgibbs.protocols import RELEASED
from pacgibbs.small_data.learner import Learner, meta_train
from pacgibbs.small_data.settings import OBJECTIVES, Cnn, Mlp
from pacgibbs.small_data.tasks import draw_tasks
from pacgibbs.support.randomness import stream
from tests.conftest import DEVICES, TINY, blobs, compute_here


class Waits(TorchDispatchMode):
    """Counts the operations that would make the host wait for a device, or copy data to it."""

    NAMES = (
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "equal",
        "_linalg_check_errors",
        "lift_fresh",
    )
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += operation.__name__.partition(".")[0] in self.NAMES
        return operation(*arguments, **(options or {}))


def waits(job, *arguments):
    with Waits() as counter:
        job(*arguments)
    return counter.count


def test_the_counter_sees_a_wait():
    assert waits(float, torch.ones(())) == 1 and waits(torch.tensor, [1.0]) == 1


def test_no_step_of_an_epoch_waits_for_the_host(task):
    grouped = Task(PaperModel(Grouped(torch.device("cpu"))), task.train, task.test)
    start, ones = network.initial_weights(stream(0)), torch.ones(network.PARAMETERS)
    predictor = Predictor(ones, ones, initial_layers((len(ones), 4, 4, 4, 1), stream(1)))
    every = [measures.gap, neural_measure(predictor, True), *measures.NORMS.values()]

    def objective(weights, batch):
        h = grouped.on_batch(weights, start[None], batch, RELEASED)
        return sum(measure(h) for measure in every)

    def epoch(examples):
        chains = [Chain(start, 10, torch.arange(examples), name) for name in "ab"]
        run_epoch(objective, chains, [Row(i, start, 1e-3, "test") for i in range(2)])

    assert waits(epoch, 64) == waits(epoch, 192)


@pytest.mark.parametrize("objective", OBJECTIVES[:5])
def test_no_step_of_meta_training_waits_for_the_host(objective):
    scale, tasks = SCALES["smoke"], draw_tasks(32, 30, stream(0))

    def train(design, steps):
        recipe = replace(scale.cnn_recipe, steps=steps, batch_size=1, warm_up=0.2)
        learner = Learner(design, recipe, objective, 30, 12, stream(1))
        learner.loss(tasks)  # fills the tables that are made once
        return waits(meta_train, learner, tasks, stream(2))

    others = [Mlp(4, 3), Cnn(2, 5, 8, (2,), (2,), 2)] if objective == "catoni" else []
    assert all(train(design, 2) == train(design, 5) for design in [scale.cnn, *others])


def test_a_batch_is_sized_to_the_free_memory():
    sizes = [backends.chains_that_fit(gigabytes * 2**30) for gigabytes in (0, 1, 8, 80)]
    assert sizes == [1, 16, 128, 256]
    runs = grids.chains(replace(SMOKE, data=(TINY,)), "released", tuple(range(40)))
    assert [
        len(group) for group in campaign.planning.planned_groups(runs, 1, {type(runs[0]): 16})
    ] == [
        14,
        14,
        12,
    ]


def test_each_gpu_gets_a_worker_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    with executors.local_workers(2, gpus=2) as workers:
        jobs = [workers.executor.submit(os.getenv, "CUDA_VISIBLE_DEVICES") for _ in range(2)]
        assert [job.result() for job in jobs] == ["3", "5"]


@pytest.mark.parametrize("device", DEVICES)
def test_every_kind_of_run_works_on_the_batched_path(device, store, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(backends, "_cpu_backend", lambda: Grouped(torch.device("cpu")))
    monkeypatch.setattr("pacgibbs.experiments.loaded_task._loaded", {})
    small = replace(SMOKE, data=(replace(TINY, examples=70),), epochs=1, zoo_iterations=2)
    runs = grids.variants(small, "released", grids.predictors(small, "released")[0])
    runs += grids.chains(small, "released", (3, 4), measure="gap", beta=0.5, prior_ratio=0.5)
    runs += SCALES["smoke"].convex_runs()[:1]
    compute_here(runs, store, device=device)
    for run in campaign.with_needs(runs):
        record = store.read(run)
        assert not record.measurements["diverged"] and record.provenance["backend"] != "kernel"


def parallel(module):
    """As DataParallel is made where there is a GPU."""
    wrapped = nn.DataParallel(module)
    wrapped.device_ids, wrapped.src_device_obj = [0], torch.device("cuda", 0)
    return wrapped


@pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_data_parallel_trains_and_is_measured_like_what_it_wraps(device):
    data, usual = blobs(100, 3), {"device": device, "progress": False}
    plain, wrapped = (
        certify_gaussian(factory, data, epochs=2, posterior_steps=2, **usual)
        for factory in (lambda: nn.Linear(4, 3), lambda: parallel(nn.Linear(4, 3)))
    )
    assert wrapped.rigorous and wrapped.bound == pytest.approx(plain.bound)
    norm = float(nn.utils.parameters_to_vector(plain.model.parameters()).detach().norm())
    measured = evaluate(
        parallel(plain.model), data, measures={"norm": lambda h: h.weights.norm()}, **usual
    )
    assert measured.norm.item() == pytest.approx(norm)
