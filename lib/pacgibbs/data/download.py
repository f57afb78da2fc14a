"""Downloading a full data set from torchvision's mirrors and one more."""

import http.client
import shutil
import tempfile
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray

from pacgibbs.data.formats import CHECKSUMS, PARTS, DataError, Parts, checksum, file_name, read_idx
from pacgibbs.support.files import write_atomically

TIMEOUT_SECONDS = 20.0
_FURTHER_MIRRORS = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "fashion-mnist": "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
}


def mirrors(name: str) -> list[str]:
    from torchvision.datasets import MNIST, FashionMNIST  # slow to import, and rarely needed

    return [*(MNIST if name == "mnist" else FashionMNIST).mirrors, _FURTHER_MIRRORS[name]]


def download(name: str, folder: Path) -> Parts:
    """Fetch and verify all four files. `folder` appears only when it is complete."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
        staged = Path(scratch, name)
        parts = {part: _fetch(name, part, staged) for part in PARTS}
        try:
            staged.rename(folder)
        except OSError:  # another process finished first
            for file in staged.iterdir():
                shutil.move(file, folder / file.name)
    return parts


def _fetch(name: str, part: str, folder: Path) -> NDArray[np.uint8]:
    path, failures = folder / f"{file_name(part)}.gz", []
    for mirror in mirrors(name):
        try:
            with urlopen(mirror + path.name, timeout=TIMEOUT_SECONDS) as response:
                write_atomically(path, response.read())
            array = read_idx(path)
            if checksum(array) == CHECKSUMS[name][part]:
                return array
            failures.append(f"{mirror}: wrong checksum")
        except (OSError, DataError, http.client.HTTPException) as error:
            failures.append(f"{mirror}: {error}")
    raise DataError("\n  ".join([f"Downloading {path.name} failed:", *failures]))
