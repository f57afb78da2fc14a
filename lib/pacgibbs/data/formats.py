"""Reading IDX and Keras files, and recognising their content."""

import gzip
import hashlib
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Parts = dict[str, NDArray[np.uint8]]

KERAS_NAMES = {
    "train-images": "x_train",
    "train-labels": "y_train",
    "t10k-images": "x_test",
    "t10k-labels": "y_test",
}
PARTS = tuple(KERAS_NAMES)

# SHA-256 of each uncompressed IDX file, so that how a copy was packed does not matter.
CHECKSUMS = {
    "mnist": {
        "train-images": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "t10k-images": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    },
    "fashion-mnist": {
        "train-images": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "train-labels": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "t10k-images": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "t10k-labels": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
}


class DataError(RuntimeError):
    """A data file is missing, damaged, or not the data set that was asked for."""


def file_name(part: str) -> str:
    return f"{part}-idx{3 if part.endswith('images') else 1}-ubyte"


def idx_header(array: NDArray[np.uint8]) -> bytes:
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)


def checksum(array: NDArray[np.uint8]) -> str:
    """The SHA-256 that the array has as an IDX file."""
    return hashlib.sha256(idx_header(array) + array.tobytes()).hexdigest()


def read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        content = path.read_bytes()
        if content[:2] == b"\x1f\x8b":  # by content, since browsers unpack and keep the name
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or unreadable ({error})") from error
    if content[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03") or len(content) < 16:
        raise DataError(f"{path} is not an IDX file")
    start = 4 + 4 * content[3]
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    if len(content) != start + math.prod(shape):
        expected = start + math.prod(shape)
        raise DataError(f"{path} is truncated or padded: {len(content)} bytes, not {expected}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_npz(path: Path) -> Parts:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return {part: archive[name].astype(np.uint8) for part, name in KERAS_NAMES.items()}
    except (
        OSError,
        EOFError,
        KeyError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise DataError(f"{path} is truncated or not a Keras archive ({error})") from error
