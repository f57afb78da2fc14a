import numpy as np
from scipy.stats import chisquare

from pacgibbs.experiments.finite import Thresholds, draw, log_gibbs


def test_true_risks_have_their_closed_form_and_samples_agree():
    task = Thresholds(cells=20, noise=0.15)
    assert np.allclose(task.true_risks, 0.15 + 0.7 * np.abs(np.arange(21) - 10) / 20)
    samples = task.empirical_risks(50, 20_000, np.random.default_rng(0))
    assert np.allclose(samples.mean(0), task.true_risks, atol=0.003)


def test_draws_follow_the_gibbs_law():
    mu = np.array([0, 1, 2.5, 0.3]) + 1000
    drawn = draw(np.tile(log_gibbs(mu), (50_000, 1)), np.random.default_rng(0))
    expected = np.exp(1000 - mu) / np.exp(1000 - mu).sum()
    assert chisquare(np.bincount(drawn), 50_000 * expected).pvalue > 0.01
