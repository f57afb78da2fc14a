"""make bench-calls: time what the library promises of whole calls."""

import json
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

from pacgibbs import certify_annealed, certify_holdout, sweep
from pacgibbs.campaign.worker import processor
from pacgibbs.support.files import write_atomically
from tools.notebooks import ROOT


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def digits() -> tuple[np.ndarray, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    return x / 8 - 0.5, y


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def table(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    return x, (x[:, 0] > 0).astype(int)


def holdouts() -> dict[str, float]:
    """Each whole call, and beside it the model's own predictions, which no check can spare."""
    x, y = table(600_000, 20)
    fitted, module = LogisticRegression().fit(x[:1000], y[:1000]), nn.Linear(20, 2)
    certify = partial(certify_holdout, data=(x, y), progress=False)
    return {
        "hold-out of an estimator": seconds(partial(certify, fitted)),
        "its predictions alone": seconds(partial(fitted.predict, x)),
        "hold-out of a module": seconds(partial(certify, module)),
        "its outputs alone": seconds(partial(module, torch.from_numpy(x))),
    }


def budgets() -> dict[str, float]:
    certify = partial(certify_annealed, seconds=10, progress=False)
    calls = {
        "the digits": partial(certify, mlp, digits()),
        "Linear(2000, 2)": partial(certify, lambda: nn.Linear(2000, 2), table(4000, 2000)),
        "a prior split": partial(certify, mlp, digits(), prior_ratio=0.5),
    }
    return {f"seconds=10, {name}": seconds(call) for name, call in calls.items()}


def sweeps() -> dict[str, float]:
    """The example of docs/library.md."""
    (x, y), grid = (
        digits(),
        {"measures": ["risk", "dist_l2", "margin"], "betas": [0.99], "seeds": 3},
    )
    with tempfile.TemporaryDirectory() as folder:
        data = (x[:1400], y[:1400]), (x[1400:], y[1400:])
        call = partial(sweep, mlp, *data, records=folder, progress=False, **grid)
        return {"sweep": seconds(call), "the same sweep again": seconds(call)}


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        times = holdouts() | budgets() | sweeps()
    result = {"format": 1, "processor": processor(torch.device("cpu")), "seconds": times}
    write_atomically(ROOT / "build" / "bench_calls.json", json.dumps(result, indent=2) + "\n")
    for name, each in times.items():
        print(f"{name:32}{each:7.2f} s")


if __name__ == "__main__":
    main()
