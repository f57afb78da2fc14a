"""Writing files so that a crash or a second writer never leaves half of one."""

import io
import math
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class NewerFormatError(RuntimeError):
    """A later release wrote this. It is left as it is."""


class OutOfTimeError(RuntimeError):
    """The budget ran out in a loop, which has written its checkpoint."""


def write_atomically(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Arrays, version: int) -> None:
    if pickled := [name for name, each in arrays.items() if np.asarray(each).dtype.hasobject]:
        raise ValueError(f"a run's arrays must be plain, but {pickled[0]!r} holds objects")
    buffer = io.BytesIO()
    # The version goes last, so that a list of contents that is cut short lacks it.
    np.savez(buffer, **arrays, format=version)  # type: ignore[arg-type]
    write_atomically(path, buffer.getvalue())


def read_arrays(path: Path, newest: int) -> Arrays:
    """What `write_arrays` wrote. Damage of any kind is a ValueError."""
    with path.open("rb") as file:
        try:
            arrays = {}
            with zipfile.ZipFile(file) as archive:
                for name in archive.namelist():
                    # Read whole: numpy stops where a header says, maybe short of the checksum.
                    member = io.BytesIO(archive.read(name))
                    _require_whole(member)
                    arrays[name.removesuffix(".npy")] = np.load(member, allow_pickle=False)
            version = int(arrays.pop("format"))
        except MemoryError:
            raise
        except Exception as error:  # zipfile and numpy's parser raise a dozen kinds
            raise ValueError(str(error)) from error
    require_format(path, version, newest)
    return arrays


def _require_whole(member: io.BytesIO) -> None:
    """numpy sets aside whatever memory a header asks for, before it reads."""
    is_first = np.lib.format.read_magic(member) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(member)
    if math.prod(shape) * dtype.itemsize > len(member.getvalue()):
        raise ValueError(f"an array claims the shape {shape}, which is more than it holds")
    member.seek(0)


def require_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(f"{path} has format {version}. Upgrade pacgibbs to read it.")


def cache_folder() -> Path:
    """Where downloads and compiled kernels go: PACGIBBS_CACHE, or the user's cache."""
    chosen = os.environ.get("PACGIBBS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("pacgibbs")
