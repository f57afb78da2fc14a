"""Rebuilds the embedded samples from the full data sets, and prints their checksums."""

import numpy as np

from pacgibbs.data import DATASETS, SAMPLES, sample_checksum
from pacgibbs.data.formats import KERAS_NAMES
from pacgibbs.data.sources import full_set

if __name__ == "__main__":
    for name in DATASETS:
        parts = {part: array[::5] for part, array in full_set(name).items()}
        arrays = {KERAS_NAMES[part]: array for part, array in parts.items()}
        np.savez_compressed(SAMPLES / f"{name}.npz", **arrays)
        print(name, sample_checksum(parts))
