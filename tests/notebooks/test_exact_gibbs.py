"""The notebook that joins the two papers, against enumeration."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy

from pacgibbs import catoni_bound
from pacgibbs.small_data.tasks import balanced_functions, basis
from pacgibbs.support.randomness import stream
from tools.notebooks import ROOT, drawing


@pytest.fixture(scope="module")
def notebook():
    return drawing("small_data_exact").definitions({"profile": "smoke"})


@pytest.mark.parametrize("seed", range(5))
def test_the_closed_form_is_catonis_bound_at_its_best_posterior(notebook, seed):
    rng = np.random.default_rng(seed)
    prior, errors, beta = rng.dirichlet(np.ones(40)), rng.integers(0, 9, 40), rng.uniform(0.5, 4)

    def bound_of(posterior):
        return catoni_bound(posterior @ errors / 30, entropy(posterior, prior), 30, 0.1, beta)

    posterior, z = notebook["gibbs_posterior"](prior, errors, beta)
    found = notebook["closed_form"](z, 30, beta)
    assert found == pytest.approx(bound_of(posterior))
    others = rng.dirichlet(np.ones(40), 100)
    assert all(bound_of(0.9 * posterior + 0.1 * other) > found for other in others)


def test_the_stored_jumps_give_the_errors_and_votes_of_the_functions_themselves(notebook):
    jumps, counts = notebook["class_of"](50)
    drawn = balanced_functions(50, stream("the class"))
    labels = (drawn @ basis(drawn.new_tensor(np.linspace(-2, 2, 1025)[1::2])).T).sign().numpy()
    labels = np.vstack([labels, -labels, labels[:, ::-1], -labels[:, ::-1]])
    rng = np.random.default_rng(0)
    cells, given = rng.integers(512, size=30), rng.choice([-1.0, 1.0], 30)
    errors, expected = (
        notebook["errors_on"](jumps, cells, given),
        (labels[:, cells] != given).sum(1),
    )
    assert sorted(np.repeat(errors, counts)) == sorted(expected)
    vote = notebook["mean_label"](jumps, notebook["prior_of"](counts, errors, 0.7))
    assert vote == pytest.approx(np.average(labels, 0, np.exp(-0.7 * expected)))


def test_the_exact_posterior_reaches_its_targets():
    rows = pd.read_csv(ROOT / "paper_figures" / "small_data_exact.csv")
    best = rows.query("method == 'catoni'").groupby("n").bound_mean.min()
    assert best[30] < 0.20 and best[60] < 0.112
