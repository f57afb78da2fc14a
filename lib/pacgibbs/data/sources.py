"""Finding a full data set: in PACGIBBS_DATA, the cache, Debian's package, or by download."""

import os
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pacgibbs.data.download import download
from pacgibbs.data.formats import (
    CHECKSUMS,
    PARTS,
    DataError,
    Parts,
    checksum,
    file_name,
    read_idx,
    read_npz,
)
from pacgibbs.support.files import cache_folder

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
_IDX_NAME = re.compile(r"(train|t10k)[-._](images|labels)[-._]idx[13][-._]ubyte(\.gz)?")
_NPZ_NAME = re.compile(r"(fashion[-_]?)?mnist\.npz")


def full_set(name: str) -> Parts:
    """The four verified arrays. A broken copy is an error, never a reason to look further."""
    cache = cache_folder() / "data"
    folders = [cache, DEBIAN]
    if chosen := os.environ.get("PACGIBBS_DATA"):
        folders.insert(0, Path(chosen).expanduser())
        if not folders[0].exists():
            raise DataError(
                f"PACGIBBS_DATA is {chosen}, which does not exist. Correct or unset it."
            )
    for folder in folders:
        if parts := find(name, folder):
            return parts
        if chosen and folder is folders[0]:
            _warn_of_unusable_files(name, folder)
    try:
        return download(name, cache / name)
    except DataError as error:
        searched = ", ".join(map(str, folders))
        raise DataError(f"{name} is not in {searched}.\n{error}\n{_remedy(name, PARTS)}") from error


def find(name: str, folder: Path) -> Parts | None:
    """The data set from any usual layout under `folder`, or None if there is no trace of it."""
    found: Parts = {}
    faults: dict[str, str] = {}
    expected_here = False
    owners = {digest: (n, part) for n, sums in CHECKSUMS.items() for part, digest in sums.items()}
    for path in _files(folder):
        claim = _claimed_by(path, folder)
        if claim not in (name, None):
            continue
        for part, content in _contents(path):
            owner = None if isinstance(content, str) else owners.get(checksum(content))
            # In a folder with no telling name, the other data set's files are not a fault.
            expected_here |= claim == name or owner is None or owner[0] == name
            if isinstance(content, str):
                faults[part] = content
            elif owner == (name, part):
                found[part] = content
            elif owner:
                faults[part] = f"{path} is swapped: it holds {owner[0]}'s {owner[1]}"
            else:
                faults[part] = f"{path} has the wrong checksum for {name}'s {part}"
        if len(found) == len(PARTS):
            return found
    if not expected_here:
        return None
    lacking = tuple(part for part in PARTS if part not in found)
    lines = (faults.get(part, f"{file_name(part)} is missing from {folder}") for part in lacking)
    raise DataError("\n".join([*dict.fromkeys(lines), _remedy(name, lacking)]))


def _warn_of_unusable_files(name: str, folder: Path) -> None:
    others = (
        path for path in _files(folder, usable=False) if _claimed_by(path, folder) in (name, None)
    )
    if found := [path.name for path in islice(others, 4)]:
        warnings.warn(
            f"PACGIBBS_DATA has no copy of {name} that can be used, so it is sought elsewhere. It "
            f"holds {', '.join(found)}, but only the original IDX files and Keras's .npz are read.",
            stacklevel=2,
        )


def _files(path: Path, depth: int = 4, usable: bool = True) -> Iterator[Path]:
    if not path.is_dir():
        name = path.name.lower()
        if usable == bool(_IDX_NAME.fullmatch(name) or _NPZ_NAME.fullmatch(name)):
            yield path
    elif depth and os.access(path, os.R_OK | os.X_OK):
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _files(child, depth - 1, usable)


def _claimed_by(path: Path, folder: Path) -> str | None:
    """The data set that the nearest telling name on the path points to."""
    for part in reversed((folder.name, *path.relative_to(folder).parts)):
        letters = re.sub("[^a-z]", "", part.lower().removesuffix(".npz"))
        if letters in ("fashionmnist", "fashion", "fmnist"):
            return "fashion-mnist"
        if letters == "mnist":
            return "mnist"
        if letters in ("kmnist", "qmnist", "emnist"):  # these reuse MNIST's file names
            return letters
    return None


def _contents(path: Path) -> list[tuple[str, NDArray[np.uint8] | str]]:
    """Each part that the file should hold, with its array or what is wrong with it."""
    idx = _IDX_NAME.fullmatch(path.name.lower())
    parts = (f"{idx[1]}-{idx[2]}",) if idx else PARTS
    try:
        return [(parts[0], read_idx(path))] if idx else list(read_npz(path).items())
    except DataError as error:
        return [(part, str(error)) for part in parts]


def _remedy(name: str, parts: tuple[str, ...]) -> str:
    files = "".join(f"\n  {CHECKSUMS[name][part]}  {file_name(part)}" for part in parts)
    debian = " or install Debian's dataset-fashion-mnist" if name == "fashion-mnist" else ""
    return (
        f"Put good copies, gzipped or not, in a folder {name}/ under PACGIBBS_DATA. Or move any "
        f"broken copy away, then run `make data` online{debian}. Uncompressed SHA-256:{files}"
    )
