"""The GPU path without a GPU: the kernel's own source on the CPU, behind a stand-in driver."""

import json
import re
import subprocess
import sys
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pacgibbs
from pacgibbs import campaign, measures, network
from pacgibbs.campaign.executors import Workers
from pacgibbs.campaign.planning import planned_groups
from pacgibbs.engine import backends
from pacgibbs.engine.backends import SlowPathWarning, fused, proving
from pacgibbs.engine.backends.grouped import Grouped
from pacgibbs.engine.chains import Chain, Row, run_epoch
from pacgibbs.engine.devices import choose_device
from pacgibbs.engine.objective import nu_of
from pacgibbs.engine.streams import CountedStreams
from pacgibbs.engine.task import load_task
from pacgibbs.experiments.study import Study
from pacgibbs.protocols import RELEASED
from pacgibbs.small_data.settings import Cnn
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.randomness import seed_of, stream
from tests.conftest import TINY, blobs
from tests.pinned import one_of_each_kind
from tests.pretend_driver import Driver
from tools import figures, gpu_check
from tools.notebooks import ROOT

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU has tests of its own"),
    pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning"),
]
CUDA = torch.device("cuda")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_the_kernel_compiles_with_no_spills_and_fits_a_t4(architecture):
    pytest.importorskip("cuda.bindings")
    binary, report = fused.compiled(architecture)
    assert (
        binary.startswith(b"\x7fELF") and fused.SHARED_BYTES <= 64 * 1024 and "smem" not in report
    )
    assert re.findall(r"(\d+) bytes (?:stack frame|spill)", report) == ["0"] * 9
    assert f"== {fused.SHARED_BYTES}," in fused.SOURCE.read_text()  # the source's own assertion


def test_an_empty_compiler_log_leaves_pythons_own_bytes_alone(tmp_path):
    pytest.importorskip("cuda.bindings")
    (source := tmp_path / "empty.cu").write_text("")
    program = f"""
from pathlib import Path
from pacgibbs.engine.backends import fused
nvrtc = fused.bindings()[1]
compile = nvrtc.nvrtcCompileProgram
nvrtc.nvrtcCompileProgram = lambda program, _, options: compile(program, 1, options[:1])  # quietly
assert len(fused.compiled("sm_90", Path({str(source)!r}))[1]) == 1
assert [bytes([byte])[0] for byte in range(256)] == [*range(256)]
assert [chr(byte).encode()[0] for byte in range(128)] == [*range(128)]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_stand_in_has_the_real_drivers_calls():
    real = pytest.importorskip("cuda.bindings.driver")
    assert all(hasattr(real, name) for name in vars(Driver) if name.lower().startswith("cu"))
    assert real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == 8


@pytest.mark.parametrize(("chains", "count"), [(1, 1), (3, 7), (2, 17)])
@pytest.mark.parametrize(("labelled", "weighted"), [(1, 0), (0, 0), (1, 1), (0, 1)])
def test_the_kernels_source_agrees_with_autograd(driver, chains, count, labelled, weighted):
    weights, pictures, labels, index = proving.example(chains, count, "cpu")
    exact = weights.double().requires_grad_()
    logits = torch.stack(
        [network.logits(*p) for p in zip(exact, pictures.double()[index], strict=True)]
    )
    terms = network.bounded_cross_entropy(logits, labels[index]) if labelled else logits
    factors = torch.rand(terms.shape, generator=stream(0)) if weighted else torch.ones(terms.shape)
    loss = (terms * factors).flatten(1).sum(1) / count
    expected = logits, loss, *torch.autograd.grad(loss.sum(), exact)

    backend = fused.Fused(CUDA)
    weights, pictures, labels, index, factors = (
        t.cuda() for t in (weights, pictures, labels, index, factors)
    )
    given = pictures, labels if labelled else None, index, factors if weighted else None
    found = backend.logits(weights, pictures, index), *backend.loss_and_gradient(weights, *given)
    for ours, true in zip(found, expected, strict=True):
        assert (ours.cpu() - true).abs().max() < 1e-5 * true.abs().max()
    driver.reversed = True
    assert all(map(torch.equal, backend.loss_and_gradient(weights, *given), found[1:]))


def test_a_chain_is_untouched_by_its_neighbours_even_broken_ones(driver):
    backend, (weights, pictures, labels, index) = fused.Fused(CUDA), proving.example(3, 9, CUDA)
    alone = backend.loss_and_gradient(weights[2:], pictures, labels, index[2:])
    weights[0], index[1, 4] = torch.nan, 100
    loss, gradient = backend.loss_and_gradient(weights, pictures, labels, index)
    assert (
        loss[:2].isnan().all()
        and torch.equal(loss[2:], alone[0])
        and torch.equal(gradient[2:], alone[1])
    )
    with pytest.raises(ValueError, match="on cuda"):
        backend.logits(weights.cpu(), pictures, index)


def test_the_kernel_is_used_if_it_agrees(driver):
    assert backends.choose_backend("auto").name == "fused"


def test_each_gpu_has_its_own_kernel_and_the_thread_gets_its_context_back(driver, monkeypatch):
    first = backends.choose_backend("cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    second = backends.choose_backend("cuda")
    assert (first.device.index, second.device.index, second.name) == (0, 1, "fused")
    driver.context = second._program._context
    weights, images, _, index = proving.example(1, 3, first.device)
    first.logits(weights, images, index)  # the stand-in refuses a launch in another's context
    assert driver.context == second._program._context != first._program._context


def test_rocm_is_told_that_the_kernel_is_not_for_it(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.warns(SlowPathWarning, match="ROCm"):
        assert backends.choose_backend("cuda").name == "grouped"


@pytest.mark.parametrize("fault", ["disagrees", "cannot run"])
def test_otherwise_the_user_is_told_once(driver, monkeypatch, fault):
    driver.runs, driver.status = fault != "disagrees", 209 * (fault == "cannot run")
    with pytest.warns(SlowPathWarning, match=fault) as said:
        assert [backends.choose_backend("auto").name for _ in range(2)] == ["grouped"] * 2
    assert len(said) == 1


def test_a_gpu_that_torch_cannot_drive_is_passed_over(monkeypatch):
    def fails(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fails)
    with pytest.warns(UserWarning, match="cannot drive this GPU.*no kernel image"):
        assert choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match="cannot drive"):
        choose_device("cuda")


def test_counted_numbers_are_splitmix_and_are_normal_uniform_and_independent():
    published = 6457827717110365317, 3203168211198807973  # its first outputs for the seed 1234567
    first = CountedStreams(torch.tensor([1234567]))._bits(3)[0, 1:]
    assert tuple(value % 2**64 for value in first.tolist()) == published
    keys = torch.tensor([seed_of(i) for i in range(3)])
    noises = CountedStreams(keys).normals(torch.zeros(3, 5000), [True] * 3)
    steps = torch.stack([next(noises) for _ in range(10)])
    assert stats.kstest(steps.flatten(), "norm").pvalue > 0.01
    assert (steps.flatten(0, 1).corrcoef() - torch.eye(30)).abs().max() < 0.06
    halves = steps.view(-1, 2).T  # of one hash
    assert max(abs(each.corrcoef()[0, 1]) for each in (halves, halves.abs())) < 0.012
    assert torch.equal(next(CountedStreams(keys[2:]).normals(steps[0, :1], [True])), steps[0, 2:])
    assert (
        stats.chisquare(CountedStreams(keys).integers(7, 3000).flatten().bincount()).pvalue > 0.01
    )
    assert CountedStreams(keys).orders(9).sort().values.tolist() == [[*range(9)]] * 3


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += not operation.is_view  # a view launches nothing
        return operation(*arguments, **(options or {}))


def epoch(task, measure, beta, chains, steps):
    start = network.initial_weights(stream(0)).cuda()
    every = [Chain(start, 1e4, torch.arange(64 * steps, device=CUDA) % 200, str(i)) for i in chains]
    evaluate = nu_of(measure, beta, RELEASED, True).on_batches(
        task, start, start, every[0].examples
    )
    references, rows = (
        start.expand(len(every), -1),
        [Row(i, start, 1e-2, "a") for i in range(len(every))],
    )
    return run_epoch(lambda w, batch: evaluate(w, references[batch.chains], batch), every, rows)


@pytest.mark.parametrize("measure", ["risk", "gap", *measures.NORMS])
def test_a_step_is_at_most_41_operations_and_never_waits(driver, gpu, measure):
    task, driver.runs = load_task(TINY, fused.Fused(CUDA)), False

    def counts(chains, steps):
        gpu.waits.clear()
        with Operations() as operations:
            epoch(task, measure, None if measure == "risk" else 0.5, range(chains), steps)
        return operations.count + 4 * steps, gpu.waits.total()  # with the kernel's launches

    counts(1, 1)  # makes the tables that are made once
    for chains in (2, 30):
        (short, waits), (long, more_waits) = counts(chains, 8), counts(chains, 16)
        assert (long - short) / 8 <= 41 and waits == more_waits


def test_a_measure_may_pass_in_weights_that_it_keeps_on_the_cpu(driver, task):
    kept = network.initial_weights(stream("kept"))

    def measure(h):
        return h.risk() + h.risk(kept) + h.logits(kept).mean() + h.response_to_ones(kept[None])

    def value(task):
        own = 2 * kept.to(task.device)
        return task.whole(measure, own, own, task.train.every[:9], RELEASED)

    assert value(load_task(TINY, fused.Fused(CUDA))) == pytest.approx(value(task), rel=1e-5)


def test_a_chains_random_numbers_do_not_depend_on_its_neighbours(gpu):
    task = load_task(TINY, Grouped(CUDA))
    alone, beside = (epoch(task, "gap", 0.5, chains, 2)[-1][0] for chains in ([2], [0, 1, 2]))
    assert torch.equal(alone, beside)


def test_most_of_the_papers_cost_is_planned_in_large_batches():
    notebooks = [each for each in figures.all_notebooks() if each.is_numbered]
    runs = campaign.with_needs(figures.plan(Study(), notebooks))
    groups = planned_groups(runs, 1, dict.fromkeys(map(type, runs), 256))
    costs = [(len(g), sum(r.cost for r in g)) for g in groups if g[0].kind in ("chain", "zoo")]
    assert sum(cost for size, cost in costs if size >= 64) >= 0.8 * sum(cost for _, cost in costs)


class Here(Executor):
    """On this very thread, which alone is under CUDA's rules."""

    def __init__(self, *_):
        pass

    def submit(self, job, *arguments):
        (future := Future()).set_result(job(*arguments))
        return future


def test_every_kind_of_run_keeps_to_the_rules(gpu, store):
    runs = campaign.with_needs(one_of_each_kind())
    campaign.compute(runs, store, device="cuda", jobs=1, executor=Here(), progress=False)
    assert not any(store.read(run).measurements.get("diverged") for run in runs)
    assert {store.read(run).provenance["processor"] for run in runs} == {"pretend"}


MATRIX = torch.ones(66, 2)


def holds_a_cpu_tensor(h):
    return h.risk() + 1e-3 * (h.weights @ MATRIX).square().sum() + 0 * h.inputs.mean()


def normalised():
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3), nn.PReLU(3)
    )


CERTIFIERS = {
    "gaussian": lambda n: partial(
        pacgibbs.certify_gaussian, epochs=1, posterior_steps=n, standardise=True
    ),
    "by layer": lambda n: partial(pacgibbs.certify_gaussian, prior_ratio=0, posterior_steps=n),
    "annealed": lambda n: partial(pacgibbs.certify_annealed, steps=n, alpha=300),
    "pilots": lambda n: partial(
        pacgibbs.certify_annealed, steps=50 + n, measure=holds_a_cpu_tensor
    ),
    "gibbs": lambda n: partial(
        pacgibbs.certify_gibbs, epochs=2, measure=holds_a_cpu_tensor, alpha=9
    ),
}


@pytest.mark.parametrize("name", CERTIFIERS)
def test_every_certificate_keeps_to_the_rules_and_its_steps_never_wait(gpu, name, monkeypatch):
    data, waits = blobs(100, 3), []
    for steps in (13, 13, 20):
        gpu.waits.clear()
        found = CERTIFIERS[name](steps)(normalised, data, device="cuda", progress=False)
        waits.append(gpu.waits.copy())
    assert waits[2] and not waits[2] - waits[1]
    assert found.rigorous == (name != "gibbs") and not next(found.model.parameters()).is_cuda
    assert pacgibbs.Certificate.from_json(found.to_json(), normalised()) == found
    on_gpu = pacgibbs.certify_holdout(
        pacgibbs.Certificate.from_json(found.to_json(), normalised()).model.cuda(), data
    )
    assert on_gpu.rigorous and (found.n == 50 or on_gpu.empirical_risk == found.empirical_risk)


def test_both_kinds_of_sweep_keep_to_the_rules(gpu, tmp_path, monkeypatch):
    @contextmanager
    def here(jobs, gpus):
        yield Workers(Here(), lambda: 1)

    monkeypatch.setattr("pacgibbs.campaign.scheduling.local_workers", here)
    grid = {"measures": ["risk", "margin"], "alphas": [50], "seeds": 2, "device": "cuda"}
    sgld, annealed = (
        pacgibbs.sweep(
            normalised, blobs(70, 3), blobs(9, 3, 1), records=tmp_path, **grid, **method
        ).table
        for method in ({"epochs": 1}, {"method": "annealed", "steps": 5})
    )
    assert annealed.bound.notna().all()
    reasons = sgld.reason[sgld.bound.isna()]  # so short a chain may end with a negative budget
    assert len(reasons) < 2 and all("budget" in each for each in reasons)
    assert sgld.test_risk.notna().all() and annealed.test_risk.notna().all()


def test_a_model_that_cannot_move_runs_on_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr("pacgibbs.intake.problem._GPU_FLOP", 0)

    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x - torch.ones(4))

    with pytest.warns(UserWarning, match="fails on the GPU"):
        pacgibbs.certify_gaussian(
            Shifted(4, 3), blobs(70, 3), epochs=1, posterior_steps=0, independent_weights=True
        )


def test_scoring_is_in_true_float32_whatever_the_user_has_set(request):
    conv, seen = torch.backends.cudnn.conv, set()
    for owner, value in ((torch.backends.cuda.matmul, "tf32"), (torch.backends.cudnn.rnn, "ieee")):
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = value  # after which torch.backends.cudnn.flags raises

    class Watcher(nn.Linear):
        def forward(self, x):
            if len(x) > 8:  # the first few rows only show how to call it
                seen.add((conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))
            return super().forward(x)

    pacgibbs.certify_gaussian(lambda: Watcher(4, 3), blobs(70, 3), epochs=1, posterior_steps=1)
    assert seen == {("ieee", "ieee")} and torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert proving.disagreement(Grouped(torch.device("cpu"))) < 1e-5
    with exact_float32():
        assert torch.backends.cudnn.deterministic
    assert conv.fp32_precision == "tf32" and not torch.backends.cudnn.deterministic


def test_cuda_is_started_before_its_generator_is_seeded(gpu, monkeypatch):
    started, fork_rng = [], torch.random.fork_rng

    def watched(*arguments, **options):
        started.append(any("devices.py" in place for place in gpu.waits))
        return fork_rng(*arguments, **options)

    monkeypatch.setattr(torch.random, "fork_rng", watched)
    pacgibbs.certify_gaussian(normalised, blobs(70, 3), epochs=1, posterior_steps=0, device="cuda")
    assert len(started) > 2 and all(started[1:])  # the first is the reading of the data, on the CPU


@pytest.mark.slow
def test_the_gpu_check_runs_from_end_to_end(capture, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "WIDTH", 4)
    monkeypatch.setattr(gpu_check, "DESIGN", Cnn(2, 5, 8, (2,), (2,), 2))
    monkeypatch.setattr(gpu_check, "ThreadPoolExecutor", Here)
    monkeypatch.setattr(gpu_check, "run_tests", lambda: "passed")
    monkeypatch.setattr(gpu_check, "certify", partial(gpu_check.certify, 128, 5))
    monkeypatch.setitem(sys.modules, "posteriors", None)
    with pytest.raises(SystemExit, match=r"failed:\nthe CUDA kernel is not in use$"):
        gpu_check.main((1, 2), 1, tmp_path)
    result = json.loads((tmp_path / "gpu.json").read_text())
    assert len(result["runs"]) >= 8 and len(result["certificates"]) == 4
    assert (
        len(result["estimated_hours"]["everything"]) >= 9
        and result["estimated_hours"]["first_paper"]["predictor"] > 0
        and result["ms_per_step"]["plain"]["2"] > 0
    )


@pytest.mark.slow
def test_with_no_gpu_the_check_says_so_and_fails(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "tools" / "gpu_check.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and done.stderr.startswith("There is no GPU to check")
