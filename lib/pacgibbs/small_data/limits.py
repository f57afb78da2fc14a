"""The best that Catoni's bound can do on a made-up setting, with one β for all its atoms."""

import numpy as np
from scipy.optimize import minimize_scalar

from pacgibbs.small_data.settings import DELTA, Atoms
from pacgibbs.support.validation import Array


def mean_catoni(atoms: Atoms, beta: Array | float, capped: bool) -> Array:
    """The paper leaves the formula uncapped, although a risk cannot exceed 1."""
    beta = np.asarray(beta)[..., None]
    exponent = beta * atoms.risks + (np.asarray(atoms.kls) - np.log(DELTA)) / atoms.n
    return np.minimum(np.expm1(-exponent) / np.expm1(-beta), 1 if capped else np.inf).mean(-1)


def best_catoni(atoms: Atoms, capped: bool) -> tuple[float, float]:
    """The least mean bound, and its β."""
    grid = np.geomspace(1e-3, 50, 2000)  # the capped mean has several local minima
    best = int(mean_catoni(atoms, grid, capped).argmin())
    found = minimize_scalar(
        lambda beta: mean_catoni(atoms, beta, capped),
        bounds=(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]),
        options={"xatol": 1e-9},
    )
    return float(found.fun), float(found.x)
