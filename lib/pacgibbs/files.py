"""Writing files so that a crash or a second writer never leaves half of one."""

import os
import uuid
from pathlib import Path

import platformdirs


class NewerFormatError(RuntimeError):
    """A later release wrote this. It is left as it is."""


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


def cache_folder() -> Path:
    """Where downloads and compiled kernels go: PACGIBBS_CACHE, or the user's cache."""
    chosen = os.environ.get("PACGIBBS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("pacgibbs")
