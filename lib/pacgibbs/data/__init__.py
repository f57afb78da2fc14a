"""MNIST and Fashion-MNIST: an embedded sample of each, and the full sets wherever they are."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pacgibbs.data.formats import CHECKSUMS, DataError, Parts, checksum, read_npz
from pacgibbs.data.sources import full_set
from pacgibbs.support.validation import one_of

DATASETS = tuple(CHECKSUMS)
SIZES = {"full": 60_000, "sample": 12_000}
SAMPLES = Path(__file__).parent / "samples"
SAMPLE_CHECKSUMS = {
    "mnist": "544b11e9-00c8ee89-8a10b85c-da62d6bb",
    "fashion-mnist": "ff77727c-0a333e8c-9de68d2e-8a1df201",
}


@dataclass(frozen=True)
class Data:
    """The first `examples` training images of a source, and its whole test set.

    The source is "full", or "sample" for every fifth image, which ships with the package.
    """

    name: str
    source: str = "sample"
    examples: int = 0  # 0 stands for all of them

    def __post_init__(self) -> None:
        one_of("name", self.name, DATASETS)
        one_of("source", self.source, SIZES)
        if not 0 <= self.examples <= SIZES[self.source]:
            raise ValueError(f"examples must lie in 1..{SIZES[self.source]}, not {self.examples}")
        object.__setattr__(self, "examples", self.examples or SIZES[self.source])


@dataclass(frozen=True)
class Images:
    images: NDArray[np.float32]  # [n, 28, 28]
    labels: NDArray[np.int64]


# What a cluster's worker was sent, by name and source. It need have no files of its own.
RECEIVED: dict[tuple[str, str], Parts] = {}


def raw(name: str, source: str) -> Parts:
    if (name, source) in RECEIVED:
        return RECEIVED[name, source]
    return full_set(name) if source == "full" else _embedded(name)


def load(data: Data, fixed_scale: bool = False) -> tuple[Images, Images]:
    """Training and test examples, standardised by the training set's mean and deviation.

    A rigorous certificate needs `fixed_scale`, which uses constants and so reads no example.
    """
    parts = raw(data.name, data.source)
    pixels = parts["train-images"][: data.examples]
    # A histogram gives exact moments without a float64 copy of the images.
    counts = sum(np.bincount(block.ravel(), minlength=256) for block in np.array_split(pixels, 20))
    levels = np.arange(256)
    centred = levels - np.average(levels, weights=counts)
    scaled = centred / np.sqrt(np.average(centred**2, weights=counts))
    standard = (levels / 64 - 1 if fixed_scale else scaled).astype(np.float32)
    return (
        Images(standard[pixels], parts["train-labels"][: data.examples].astype(np.int64)),
        Images(standard[parts["t10k-images"]], parts["t10k-labels"].astype(np.int64)),
    )


def sample_checksum(parts: Parts) -> str:
    return "-".join(checksum(parts[part])[:8] for part in sorted(parts))


def _embedded(name: str) -> Parts:
    path = SAMPLES / f"{name}.npz"
    try:
        parts = read_npz(path)
        if sample_checksum(parts) != SAMPLE_CHECKSUMS[name]:
            raise DataError(f"{path} has the wrong checksum")
    except DataError as error:
        raise DataError(f"{error}. It is part of pacgibbs: install the package again.") from error
    return parts
