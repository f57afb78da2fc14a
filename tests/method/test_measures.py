import math

import numpy as np
import pytest
import torch
from scipy.signal import correlate2d

from pacgibbs import hypothesis_of, measures, network
from pacgibbs.engine.chains import Batch
from pacgibbs.engine.streams import OwnStreams
from pacgibbs.gibbs import Nu
from pacgibbs.protocols import DESCRIBED, RELEASED
from pacgibbs.support.randomness import stream

W, V = (network.initial_weights(stream(role)) for role in "wv")


def weights_only(weights, reference, protocol):
    """The plain `h`, in float64."""
    model, image = network.PaperNetwork().double(), torch.zeros(1, 28, 28).double()
    given = torch.zeros(1), weights.double(), reference.double()
    return hypothesis_of(model, image, *given, protocol=protocol.name)


def on_batch(task, weights, protocol, reference=V):
    batch = Batch(torch.tensor([0]), torch.arange(37).unsqueeze(0), OwnStreams([stream("batch")]))
    return task.on_batch(weights.unsqueeze(0), reference.unsqueeze(0), batch, protocol)


def path_norm_by_scipy(weights):
    parts = np.split(weights.double().numpy() ** 2, np.cumsum(network.TENSOR_SIZES))
    maps = np.ones((1, 28, 28))
    for layer, stride in enumerate((1, 2, 1, 1)):
        filters, padded = (
            parts[2 * layer].reshape(10, -1, 5, 5),
            np.pad(maps, ((0, 0), (1, 1), (1, 1))),
        )
        sums = [
            sum(correlate2d(m, f, "valid") for m, f in zip(padded, each, strict=True))
            for each in filters
        ]
        maps = (np.array(sums) + parts[2 * layer + 1][:, None, None])[:, ::stride, ::stride]
    return maps.mean((1, 2)).sum()


@pytest.mark.parametrize(
    ("protocol", "sizes"), [(RELEASED, [250, 10] + [2500, 10] * 3), (DESCRIBED, [260] + [2510] * 3)]
)
def test_norms_of_constant_weights_have_closed_forms(task, protocol, sizes):
    w, v, layers = torch.full((7790,), 0.5), torch.full((7790,), -0.25), len(sizes)
    expected = {
        "dist_fro": 0.75**2 * 7790 if protocol is RELEASED else 0.75 * sum(map(math.sqrt, sizes)),
        "dist_l2": 0.75 * math.sqrt(7790),
        "par_norm": 0.25 * 7790,
        "sum_fro": layers * 0.25 * math.prod(sizes) ** (1 / layers),
        "path_norm": path_norm_by_scipy(w),
    }
    for h in (weights_only(w, v, protocol), on_batch(task, w, protocol, v)):
        assert {n: f(h).item() for n, f in measures.NORMS.items()} == pytest.approx(
            expected, rel=1e-5
        )


@pytest.mark.parametrize("protocol", [RELEASED, DESCRIBED])
@pytest.mark.parametrize("name", measures.NORMS)
def test_a_norms_gradient_while_sampling_matches_finite_differences(task, protocol, name):
    norm, weights = measures.NORMS[name], W.clone().requires_grad_()
    norm(on_batch(task, weights, protocol)).backward()
    direction = torch.randn(7790, generator=stream("direction")).double() * 1e-6
    ahead, behind = (
        norm(weights_only(W.double() + d, V, protocol)).item() for d in (direction, -direction)
    )
    assert (weights.grad.double() @ direction).item() == pytest.approx(
        (ahead - behind) / 2, rel=1e-3
    )


def test_path_norm_of_random_weights(task):
    assert measures.path_norm(on_batch(task, W, RELEASED)).item() == pytest.approx(
        path_norm_by_scipy(W), rel=1e-5
    )


def test_gap_and_its_regularised_form_agree_with_autograd(task):
    weights, exact = W.clone().requires_grad_(), W.double().requires_grad_()
    value = Nu(measures.gap, 0.3)(on_batch(task, weights, RELEASED))

    def risk(split, index):
        return network.bounded_cross_entropy(
            network.logits(exact, split.inputs[index].double()), split.labels[index]
        ).mean()

    train = risk(task.train, torch.arange(37))
    test = risk(task.test, torch.randint(2000, (37,), generator=stream("batch")))
    expected = 0.3 * train + 0.7 * (test - train).abs()
    (value + expected).backward()
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (weights.grad - exact.grad).norm() < 2e-3 * exact.grad.norm()


@pytest.mark.parametrize("protocol", [RELEASED, DESCRIBED])
@pytest.mark.parametrize("name", [*measures.NORMS, "gap"])
@pytest.mark.parametrize("point", [V, torch.zeros(7790)], ids=["at the reference", "at zero"])
def test_gradients_are_finite_at_distance_zero(task, protocol, name, point):
    measure = {**measures.NORMS, "gap": measures.gap}[name]
    anchor = measure(on_batch(task, point.clone().requires_grad_(), protocol)).detach()
    for form in (measure, Nu(measure, 0.5), Nu(measure, anchor=anchor)):
        weights = point.clone().requires_grad_()
        form(on_batch(task, weights, protocol)).backward()
        assert weights.grad.isfinite().all()


def test_the_anchored_form_is_a_distance():
    h = weights_only(torch.ones(7790), V, RELEASED)
    assert [Nu(measures.par_norm, anchor=a)(h).item() for a in (7000, 7790, 8000)] == [
        790,
        0,
        210,
    ]
