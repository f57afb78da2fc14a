"""A toy task on which everything in the theorems is exact: true risks, densities and draws.

The input is one of a few equally likely cells on a line. The label says whether the cell lies in
the upper half, and is flipped with probability `noise`. Hypothesis t predicts 1 from cell t up.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from pacgibbs.support.validation import Array


@dataclass(frozen=True)
class Thresholds:
    cells: int = 20
    noise: float = 0.15

    @property
    def losses(self) -> Array:
        """The 0-1 loss of each hypothesis on each possible example, as [examples, hypotheses]."""
        predicts_one = np.arange(self.cells)[:, None] >= np.arange(self.cells + 1)
        return np.concatenate([predicts_one, ~predicts_one]).astype(np.float64)

    @property
    def chances(self) -> Array:
        """The probability of each possible example: every cell with label 0, then with label 1."""
        one = np.where(np.arange(self.cells) >= self.cells / 2, 1 - self.noise, self.noise)
        return np.concatenate([1 - one, one]) / self.cells

    @property
    def true_risks(self) -> Array:
        return self.chances @ self.losses

    def empirical_risks(self, m: int, trials: int, rng: np.random.Generator) -> Array:
        """Every hypothesis's risk on `trials` independent samples of size m, one row apiece."""
        return rng.multinomial(m, self.chances, trials) @ self.losses / m


def log_gibbs(mu: Array) -> Array:
    """The log-probabilities of the Gibbs law ∝ exp(−μ) along the last axis."""
    return log_softmax(-mu, axis=-1)


def draw(log_probabilities: Array, rng: np.random.Generator) -> NDArray[np.intp]:
    """One exact draw from each row, by the Gumbel-max trick."""
    return np.argmax(log_probabilities + rng.gumbel(size=log_probabilities.shape), axis=-1)


def at(values: Array, hypotheses: NDArray[np.intp]) -> Array:
    """Each row's value for its own drawn hypothesis. A single row serves all the draws."""
    rows = np.broadcast_to(values, (len(hypotheses), values.shape[-1]))
    return rows[np.arange(len(hypotheses)), hypotheses]
