"""`Neural` and `learn_measure`, as a user calls them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from pacgibbs import Neural, PaperNetwork, certify_annealed, evaluate, learn_measure, sweep
from pacgibbs.data import DATASETS
from pacgibbs.support.files import NewerFormatError, read_arrays, write_arrays
from pacgibbs.sweeps import learning
from pacgibbs.sweeps.learned import PRETRAINED

X, Y = load_digits(return_X_y=True)
DIGITS = X / 8 - 0.5, Y
SHORT = {"trainings": 150, "steps": 200, "epochs": 60, "progress": False}


def make_model():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


@pytest.fixture(scope="module")
def learned():
    with pytest.warns(UserWarning, match="loses to .*size"):
        return learn_measure(make_model, DIGITS, name="mine", **SHORT)


@pytest.mark.parametrize("dataset", DATASETS)
def test_a_shipped_predictor_is_small_and_beats_a_constant(dataset):
    neural = Neural.pretrained(dataset)
    assert (PRETRAINED / f"{dataset}.npz").stat().st_size < 3e6
    assert neural.scores.error.neural < neural.scores.error.constant
    assert "better than a constant" in neural.verdict


def test_a_prediction_is_that_of_the_files_arrays_in_plain_numpy():
    arrays, model = read_arrays(PRETRAINED / "mnist.npz", 1), PaperNetwork()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    values = weights / np.linalg.norm(weights) * arrays.pop("scale") + arrays.pop("shift")
    layers = [each for name, each in arrays.items() if name != "outline"]
    for matrix, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        values = matrix @ values + bias
        values = np.maximum(values, 0.01 * values)
    expected = (layers[-2] @ values + layers[-1]).item() ** 2
    assert Neural.pretrained("mnist").predict(model) == pytest.approx(expected, rel=1e-3, abs=1e-7)


def test_another_architecture_is_refused_in_words():
    with pytest.raises(ValueError, match=r"another architecture.*learn_measure"):
        Neural.pretrained("mnist").predict(make_model())
    with pytest.raises(ValueError, match="another architecture"):
        evaluate(make_model(), DIGITS, measures=[Neural.pretrained("mnist")], progress=False)


def test_a_saved_measure_opens_whole_and_a_damaged_or_newer_file_is_named(learned, tmp_path):
    learned.save(path := tmp_path / "mine.npz")
    again, model = Neural.load(path), make_model()
    assert again.predict(model) == learned.predict(model) and repr(again) == repr(learned)
    write_arrays(newer := tmp_path / "newer.npz", read_arrays(path, 1), 2)
    with pytest.raises(NewerFormatError):
        Neural.load(newer)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"mine\.npz is not a saved Neural"):
        Neural.load(path)


def test_a_learned_measure_beats_a_constant_and_works_in_each_call(learned, tmp_path, workers_here):
    assert "better than a constant" in learned.verdict
    model = make_model()
    table = evaluate(model, DIGITS, measures=[learned], progress=False)
    assert table.mine[0] == pytest.approx(learned.predict(model), rel=1e-4)
    grid = {"measures": [learned], "betas": [0.9], "alphas": [1000], "seeds": 1, "epochs": 2}
    swept = sweep(make_model, DIGITS, records=tmp_path, progress=False, **grid)
    assert set(swept.table.measure) == {"mine"} and swept.table.bound.notna().all()
    short = {"measure": learned, "beta": 0.9, "steps": 100, "progress": False}
    assert certify_annealed(make_model, DIGITS, **short).rigorous


@pytest.mark.slow
def test_a_control_with_shuffled_gaps_is_reported_as_having_learned_nothing(monkeypatch):
    def shuffled(*arguments):
        seen, new = zoos(*arguments)
        others = [seen[i] for i in np.random.default_rng(0).permutation(len(seen))]
        pairs = zip(seen, others, strict=True)
        return [replace(own, weights=other.weights) for own, other in pairs], new

    zoos = learning._zoos
    monkeypatch.setattr(learning, "_zoos", shuffled)
    with pytest.warns(UserWarning, match="learned nothing"):
        learn_measure(make_model, DIGITS, **SHORT)


def test_learning_leaves_the_callers_randomness_alone_and_repeats():
    tiny, before = SHORT | {"trainings": 13, "steps": 5, "epochs": 1}, torch.get_rng_state()
    with pytest.warns(UserWarning):
        first, second = (learn_measure(make_model, DIGITS, **tiny) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before) and first.scores.equals(second.scores)
