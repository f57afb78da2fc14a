"""The compression bound and its algorithm, as their notebook defines them."""

import numpy as np
import pytest

from tools.notebooks import drawing
from tools.quotes import plotted

DEFINED = drawing("pick_to_learn").definitions({"profile": "smoke"})
bound, pick_to_learn = DEFINED["compression_bound"], DEFINED["pick_to_learn"]


def test_the_bound_is_the_published_one_and_ours_reaches_its_target():
    assert bound(1180, 43_200, 0.005) == pytest.approx(0.0306, abs=5e-5)
    assert bound(50, 50, 0.05) == 1
    assert plotted("pick_to_learn", method="Pick-to-Learn").item() <= 0.019


def test_the_bound_fails_less_often_than_delta_and_the_share_that_was_picked_more_often():
    """Most examples are one easy point. A fifth are new, with one of ten labels at random."""
    random, delta, outcomes = np.random.default_rng(0), 0.1, []
    for _ in range(300):
        x, y, easy = (
            random.normal(size=(60, 30)),
            random.integers(10, size=60),
            random.random(60) < 0.8,
        )
        x[easy], y[easy] = np.eye(30)[0], 0
        picked, model = pick_to_learn(x / np.linalg.norm(x, axis=1)[:, None], y, 5, 1e-3)
        risk = 0.2 * 0.9 + 0.8 * (model(np.eye(30)[:1]).argmax() != 0)
        outcomes.append((risk > bound(len(picked), 60, delta), risk > len(picked) / 60))
    of_bound, of_share = np.mean(outcomes, 0)
    assert of_bound < delta < of_share


@pytest.mark.parametrize("seed", range(3))
def test_the_picked_examples_alone_give_the_same_model_in_any_order(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(300, 6))
    x, y = (
        x / np.linalg.norm(x, axis=1, keepdims=True),
        (x + 0.2 * random.normal(size=x.shape)).argmax(1),
    )
    picked, model = pick_to_learn(x, y, 1, 1e-2)
    others = np.setdiff1d(range(300), picked)
    assert 0 < len(picked) < 200 and (model(x[others]).argmax(1) == y[others]).all()
    alone = random.permutation(picked)
    again, same = pick_to_learn(x[alone], y[alone], 1, 1e-2)
    assert alone[again].tolist() == picked and np.array_equal(same(x), model(x))
