"""The manual's table of the three guarantees on small samples.

Usage: python -m tools.which_call
"""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegressionCV
from torch import nn

from pacgibbs import certify_annealed, certify_gaussian, certify_holdout
from pacgibbs.data import Data, load

SIZES = (200, 16), (1000, 32), (1000, 128), (5000, 128)  # examples, and dimensions
SAMPLES = 5
UNSAMPLED = slice(30_000, None)  # these images fix the features


def compared(x: Any, y: Any, test_x: Any, test_y: Any, seed: int) -> dict[str, tuple[float, float]]:
    """Each call's bound and test error."""
    half, head = len(y) // 2, partial(nn.Linear, x.shape[1], 10)
    tuned = LogisticRegressionCV(cv=3, scoring="neg_log_loss").fit(x[:half], y[:half])
    held_out = certify_holdout(tuned, (x[half:], y[half:]), progress=False)
    found = {"Hold-out": (held_out.bound, np.mean(tuned.predict(test_x) != test_y))}
    for name, certify in (("Gaussian", certify_gaussian), ("Annealed", certify_annealed)):
        drawn = certify(head, (x, y), seed=seed, device="cpu", progress=False)
        found[name] = drawn.bound, np.mean(drawn.model(test_x).argmax(1).numpy() != test_y)
    return found


def main() -> None:
    train, test = load(Data("fashion-mnist", "full"))
    pixels, test_pixels = (each.images.reshape(len(each.labels), -1) for each in (train, test))
    pca = PCA(128, random_state=0).fit(pixels[UNSAMPLED])
    x, test_x = pca.transform(pixels), pca.transform(test_pixels)
    print("| Examples | Dimensions | Hold-out | Gaussian | Annealed | Hold-out is tightest |")
    for count, width in SIZES:
        results = []
        for seed in range(SAMPLES):
            rows = slice(seed * count, (seed + 1) * count)
            sample = x[rows, :width], train.labels[rows]
            results.append(compared(*sample, test_x[:, :width], test.labels, seed))
        table = pd.DataFrame(results)
        means = (np.mean([*table[name]], 0) for name in table)
        cells = " | ".join(f"{bound:.3f} / {error:.3f}" for bound, error in means)
        wins = sum(min(each, key=each.__getitem__) == "Hold-out" for each in results)
        print(f"| {count:,} | {width} | {cells} | {wins} of {SAMPLES} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
