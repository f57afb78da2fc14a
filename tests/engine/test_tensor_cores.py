"""The rough kernel: its source on the CPU, and the rule that no bound comes from it."""

from dataclasses import replace

import pytest
import torch

import pacgibbs
from pacgibbs import network
from pacgibbs.campaign import worker
from pacgibbs.data import load
from pacgibbs.engine import backends
from pacgibbs.engine.backends import SlowPathWarning, fused, proving, tensor
from pacgibbs.experiments import grids
from pacgibbs.experiments.profiles import SMOKE
from pacgibbs.support.randomness import stream
from tests.conftest import TINY, compute_here

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` tests a real GPU"),
    pytest.mark.filterwarnings("ignore::pacgibbs.CertificateWarning"),
]
CUDA = torch.device("cuda")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_it_compiles_and_fits_an_a100(architecture):
    pytest.importorskip("cuda.bindings")
    binary, _ = fused.compiled(architecture, tensor.SOURCE)
    assert binary.startswith(b"\x7fELF") and tensor.SHARED_BYTES <= 163 * 1024
    assert f"== {tensor.SHARED_BYTES}," in tensor.SOURCE.read_text()  # the source's own assertion


@pytest.mark.parametrize(
    ("chains", "count", "weighted"), [(1, 1, False), (3, 7, True), (1, 35, True)]
)
def test_its_source_agrees_with_autograd_that_rounds_alike(driver, chains, count, weighted):
    weights, images, labels, index = proving.example(chains, count, "cpu")
    factors = torch.rand(chains, count, generator=stream(0)) if weighted else None
    truths = [
        proving.expected(weights, images, labels, index, 1 if factors is None else factors, rough)
        for rough in (True, False)
    ]
    kernel = tensor.TensorCores(fused.Fused(CUDA))
    given = [
        each if each is None else each.cuda() for each in (weights, images, labels, index, factors)
    ]
    found = kernel.logits(*given[:2], given[3]), *kernel.loss_and_gradient(*given)
    for truth, tolerance in zip(truths, (5e-3, 0.2), strict=True):
        assert all(
            (a.cpu() - b).norm() < tolerance * b.norm() for a, b in zip(found, truth, strict=True)
        )
    driver.reversed = True
    assert count != 7 or all(map(torch.equal, kernel.loss_and_gradient(*given), found[1:]))


def test_a_bad_index_or_label_gives_nan_and_spares_the_other_chains(driver):
    kernel, (weights, images, labels, _) = (
        tensor.TensorCores(fused.Fused(CUDA)),
        proving.example(5, 1, CUDA),
    )
    index = torch.tensor([[0, 100], [-1, 0], [1, 0], [0, 2], [0, 3]]).cuda()
    labels[1], labels[2] = 10, -1
    loss, gradient = kernel.loss_and_gradient(weights, images, labels, index)
    assert loss.isnan().tolist() == gradient.isnan().any(1).tolist() == [True] * 4 + [False]
    logits = kernel.logits(weights[:2], images, index[:2])
    assert logits.isnan().all(2).tolist() == [[False, True], [True, False]]
    with pytest.raises(ValueError, match=r"index must be torch.int64"):
        kernel.loss_and_gradient(weights, images, labels, index.int())


def test_it_is_used_only_where_it_has_room_and_agrees(driver, monkeypatch):
    def chosen():
        return backends.rough_backend(fused.Fused(CUDA)).name

    assert chosen() == "fused"
    driver.gpu.shared_memory_per_block_optin = 227 * 1024
    assert chosen() == "tensor"
    monkeypatch.setattr(tensor, "_order", lambda order=tensor._order(): order.roll(2))  # noqa: B008
    with pytest.warns(SlowPathWarning, match="instead of tensor cores: it disagrees"):
        assert chosen() == "fused"


class Wrong:
    """Its gradients are right, so that results can be compared. Its logits and losses are not."""

    name, calls = "wrong", 0

    def __init__(self, exact):
        self.exact, self.device = exact, exact.device

    def logits(self, *given):
        return self.exact.logits(*given).roll(1, -1)

    def loss_and_gradient(self, *given):
        Wrong.calls += 1
        loss, gradient = self.exact.loss_and_gradient(*given)
        return loss - 100, gradient


@pytest.fixture
def plant(monkeypatch):
    def wrong(exact):
        return exact if isinstance(exact, Wrong) else Wrong(exact)

    def planted():
        Wrong.calls = 0
        for module in ("engine.model.paper", "experiments.loaded_task"):
            monkeypatch.setattr(f"pacgibbs.{module}.rough_backend", wrong)
        monkeypatch.setattr("pacgibbs.experiments.loaded_task._loaded", {})

    return planted


SMALL = replace(SMOKE, data=(TINY,))


def test_no_chains_errors_or_mu_come_from_rough_logits(plant, store):
    runs = grids.chains(SMALL, "released", (0, 4)) + grids.variants(SMALL, "released", "dist_l2")
    runs += grids.chains(SMALL, "released", (4,), measure="gap", beta=0.9)
    runs += grids.chains(SMALL, "released", (4,), role="prior", prior_ratio=0.5)
    plant()
    for run in runs:
        compute_here([run], store)
    names = [store.read(run).provenance["backend"] for run in runs]
    assert [name == "wrong" for name in names] == [0, 1, 0, 0, 0, 1] and Wrong.calls
    # The search reads the wrong losses, so a chain may end elsewhere. Score that end afresh.
    x, y = (torch.from_numpy(each) for each in vars(load(TINY)[0]).values())
    for run in runs:
        inputs = {need: store.read_weights(need) for need in run.needs}
        ((record, arrays),) = worker.execute([run], inputs, "cpu", True)
        logits, found = network.logits(torch.from_numpy(arrays["weights"]), x), record.measurements
        shares = {"sample": run.m / 200, "prior_sample": 1 - run.m / 200}
        truths = (logits.argmax(1) != y).double(), network.bounded_cross_entropy(logits, y)
        for name, truth in zip(("error", "loss"), truths, strict=True):
            mean = sum(share * found.get(f"{part}_{name}", 0) for part, share in shares.items())
            assert mean == pytest.approx(float(truth.mean()), abs=1e-5)
        assert run.measure != "risk" or found["nu"] == pytest.approx(found["sample_loss"])


@pytest.mark.parametrize(
    "certify",
    [
        lambda *given: pacgibbs.certify_annealed(*given, steps=30, measure="margin", beta=0.9),
        lambda *given: pacgibbs.certify_gaussian(*given, epochs=2, posterior_steps=3),
        lambda *given: pacgibbs.certify_gaussian(*given, prior_ratio=0, posterior_steps=9),
    ],
)
def test_no_certificates_errors_or_bound_come_from_rough_logits(plant, certify):
    train, _ = load(TINY, fixed_scale=True)
    exact = certify(network.PaperNetwork, (train.images, train.labels))
    plant()
    assert certify(network.PaperNetwork, (train.images, train.labels)) == exact and Wrong.calls
