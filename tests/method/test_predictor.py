import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pacgibbs.engine.backends.dense import frozen_linear, linear
from pacgibbs.engine.neural import InBlocks, arrays_of, predictor_from
from pacgibbs.engine.neural_training import Training, train_together
from pacgibbs.predictor import balancing_weights, initial_layers, merged_bins, train
from pacgibbs.support.randomness import stream


def test_small_bins_merge_upwards_and_the_top_one_downwards():
    gaps = torch.tensor(
        [0.0] * 900 + [0.11] * 4 + [0.31] * 4 + [0.51] * 2 + [0.71] * 87 + [1.0] * 3
    )
    assert merged_bins(gaps).tolist() == [0] * 900 + [1] * 10 + [2] * 90


@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=400))
def test_bins_are_ordered_large_enough_and_equally_likely(values):
    gaps = torch.tensor(sorted(values))
    bins = merged_bins(gaps)
    assert (bins.diff() >= 0).all() and torch.bincount(bins).min() >= 0.01 * len(gaps)
    assert np.allclose(torch.bincount(bins, balancing_weights(gaps)), 1 / (bins.max().item() + 1))


def fit_predictors(weights, gaps, generator, stoppings, epochs, **settings):
    train_together([training := Training(weights, gaps, generator, stoppings, **settings)], epochs)
    return training.results()


def fit_predictor(weights, gaps, generator, **settings):
    return fit_predictors(weights, gaps, generator, [None], **settings)[0]


@pytest.fixture(scope="module")
def learnable():
    weights = torch.randn(900, 12, generator=stream("weights"))
    gaps = 0.3 * (weights[:, 0] / weights.norm(dim=1)).abs()
    fit = fit_predictor(
        weights[:700],
        gaps[:700],
        stream("fit"),
        width=32,
        epochs=30,
        batch_size=32,
        val_ratio=0.3,
        lr=3e-3,
    )
    return fit, weights, gaps


def test_it_learns_a_gap_that_can_be_learned(learnable):
    fit, weights, gaps = learnable
    error = (fit.predictor.predict(weights[700:]) - gaps[700:]).abs().mean()
    assert error < 0.4 * (gaps[700:] - gaps.median()).abs().mean()


def test_early_stopping_returns_the_best_epoch_and_not_the_last():
    weights, gaps = torch.randn(100, 30, generator=stream(1)), torch.rand(100, generator=stream(2))
    fit = fit_predictor(
        weights, gaps, stream(3), width=32, epochs=40, batch_size=16, val_ratio=0.5, lr=1e-2
    )
    held = torch.randperm(100, generator=stream(3))[:50]
    error = (fit.predictor.predict(weights[held]) - gaps[held]).abs().mean().item()
    assert fit.best_epoch < 40 and error == pytest.approx(min(fit.validation_errors))


def test_mismatched_stopping_goes_by_the_wrong_labels_and_prefers_a_flatter_predictor(learnable):
    _, weights, gaps = learnable
    settings = {"width": 32, "batch_size": 32, "val_ratio": 0.3, "lr": 3e-3}

    def fits(epochs):
        return fit_predictors(
            weights, gaps, stream(3), [None, stream(4)], epochs=epochs, **settings
        )

    held = torch.randperm(len(gaps), generator=stream(3))[: round(0.3 * len(gaps))]
    resample = torch.multinomial(
        balancing_weights(gaps[held]), len(held), True, generator=stream(4)
    )

    def criterion(fit):
        return (fit.predictor.predict(weights[held[resample]]) - gaps[held]).abs().mean()

    sound, slipped = fits(12)
    assert slipped.best_epoch < sound.best_epoch
    assert all(criterion(slipped) <= criterion(fits(n)[0]) + 1e-6 for n in (1, 2, 4, 8, 12))
    assert slipped.predictor.predict(weights).std() < sound.predictor.predict(weights).std()


def test_training_never_copies_the_zoo():
    weights, gaps = (
        torch.randn(5000, 40, generator=stream(1)),
        torch.rand(5000, generator=stream(2)),
    )
    settings = {"width": 4, "epochs": 1, "batch_size": 256, "val_ratio": 0.5, "lr": 1e-3}
    rows, sizes = list(weights), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))
            return result

    with Watch():
        found = fit_predictor(rows, gaps, stream(3), **settings)
    assert max(sizes) < weights.numel() / 9
    whole = fit_predictor(weights, gaps, stream(3), **settings)
    assert found.validation_errors == whole.validation_errors


@pytest.mark.parametrize("normalise", [True, False])
def test_saved_arrays_compute_the_papers_architecture(learnable, normalise):
    fit, weights, _ = learnable
    predictor = predictor_from(arrays_of(fit.predictor))
    hidden = [layer for inputs in (12, 32, 32) for layer in (nn.Linear(inputs, 32), nn.LeakyReLU())]
    model = nn.Sequential(*hidden, nn.Linear(32, 1))
    nn.utils.vector_to_parameters(
        torch.cat([p.flatten() for p in predictor.layers]), model.parameters()
    )
    inputs = weights / weights.norm(dim=1, keepdim=True) if normalise else weights
    expected = model(inputs * predictor.scale + predictor.shift).squeeze(1) ** 2
    assert torch.allclose(predictor.predict(weights, normalise), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("width", [16, 1024])
def test_a_chains_gradient_does_not_depend_on_its_neighbours(width):
    shapes = [
        (7790,),
        (7790,),
        (width, 7790),
        (width,),
        *[(width, width), (width,)] * 2,
        (1, width),
        (1,),
        (40, 7790),
    ]
    scale, shift, *layers, weights = (
        torch.randn(shape, generator=stream(i)) / 30 for i, shape in enumerate(shapes)
    )

    def last_gradient(count):
        rows = weights[-count:].clone().requires_grad_()
        InBlocks(scale, shift, layers).predict(rows).sum().backward()
        return rows.grad[-1]

    assert all(torch.equal(last_gradient(count), last_gradient(1)) for count in (3, 16, 30, 40))


@pytest.fixture(params=["AVX2", "AVX512"])
def either_arrangement(request, monkeypatch):
    """Both ways of multiplying by a frozen layer run on any processor."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


@pytest.mark.parametrize("normalise", [True, False])
def test_a_wide_predictor_gives_a_row_the_same_bits_in_any_batch(either_arrangement, normalise):
    layers = initial_layers((400, 300, 300, 300, 1), stream("layers"))
    predictor = InBlocks(torch.ones(400), torch.zeros(400), layers)
    weights = torch.randn(21, 400, generator=stream("weights"), requires_grad=True)
    together = predictor.predict(weights, normalise)
    (gradients,) = torch.autograd.grad(together.sum(), weights)
    for row in (0, 9, 20):
        alone = predictor.predict(weights[row : row + 1], normalise)
        (gradient,) = torch.autograd.grad(alone.sum(), weights)
        assert alone[0] == together[row] and torch.equal(gradient[row], gradients[row])


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("rows", [1, 16, 37])
def test_the_fast_dense_layers_agree_with_autograd(either_arrangement, frozen, rows):
    shapes = [(rows, 301), (257, 301), (257,), (rows, 257)]
    *given, outer = (torch.randn(shape, generator=stream(i)) for i, shape in enumerate(shapes))
    inputs, matrix, bias = (each.requires_grad_() for each in given)
    expected = nn.functional.linear(inputs.double(), matrix.double(), bias.double()).float()
    found = frozen_linear(matrix, bias, 16)(inputs) if frozen else linear(inputs, matrix, bias)
    assert torch.allclose(found, expected, atol=1e-4)
    varied = given[:1] if frozen else given
    gradients = (torch.autograd.grad(each, varied, outer) for each in (found, expected))
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(*gradients, strict=True))


def test_the_plain_training_gives_the_engines_predictor(learnable):
    _, weights, gaps = learnable
    settings = {"width": 8, "epochs": 4, "batch_size": 64, "val_ratio": 0.3, "lr": 1e-3}
    plain = train(weights, gaps, stream("same"), **settings)
    engines = fit_predictor(weights, gaps, stream("same"), **settings).predictor
    assert torch.allclose(plain.predict(weights), engines.predict(weights), atol=1e-5)
