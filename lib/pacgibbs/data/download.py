"""Downloading a full data set through torchvision, with a timeout and more than one mirror."""

import http.client
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pacgibbs.data.formats import CHECKSUMS, PARTS, DataError, Parts, checksum, file_name, read_idx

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
    from torchvision.datasets.utils import download_url

    path, failures = folder / f"{file_name(part)}.gz", []
    # torchvision takes no timeout, but its sockets inherit this one.
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        for mirror in mirrors(name):
            path.unlink(missing_ok=True)
            try:
                download_url(mirror + path.name, folder, path.name)
                array = read_idx(path)
                if checksum(array) == CHECKSUMS[name][part]:
                    return array
                failures.append(f"{mirror}: wrong checksum")
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                failures.append(f"{mirror}: {error}")
    finally:
        socket.setdefaulttimeout(previous)
    raise DataError("\n  ".join([f"Downloading {path.name} failed:", *failures]))
