"""The run store: a folder with one small JSON file for each finished run. See docs/records.md."""

import json
import uuid
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pacgibbs.campaign.run import Arrays, Run, key_of
from pacgibbs.support.files import read_arrays, require_format, write_arrays, write_atomically

FORMAT = 1
_MANIFEST_HEADER = f"# pacgibbs manifest, format {FORMAT}"


class DamagedRecordWarning(UserWarning):
    """A stored file is not what was written, so its run counts as missing."""


@dataclass(frozen=True)
class Record:
    measurements: dict[str, Any]
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Store:
    folder: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder).expanduser())

    def path(self, run: Run) -> Path:
        return self.folder / f"{run.kind}/{run.key}.json"

    def read(self, run: Run) -> Record | None:
        """The run's record, or None if it is missing or damaged."""
        path = self.path(run)
        try:
            return _parse(path, run)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, RecursionError) as error:
            _warn_damaged(path, error)
            return None

    def write(self, run: Run, record: Record) -> None:
        content = {"format": FORMAT, "run": run.description, **vars(record)}
        line = json.dumps({**content, "checksum": key_of(content)}, allow_nan=False)
        write_atomically(self.path(run), line + "\n")

    def set_aside(self, run: Run) -> None:
        """Move a record that is no longer true, and its weights, to `.stale`."""
        folder, mark = self.folder / ".stale", uuid.uuid4().hex[:8]
        write_atomically(folder / ".gitignore", "*\n")
        for path in (self.path(run), self.weights_path(run)):
            with suppress(FileNotFoundError):
                path.replace(folder / f"{run.key}-{mark}{path.suffix}")

    def weights_path(self, run: Run) -> Path:
        return self.folder / ".weights" / f"{run.key}.npz"

    def read_weights(self, run: Run) -> Arrays | None:
        """The arrays that later runs need from this one, or None if missing or damaged."""
        path = self.weights_path(run)
        try:
            return read_arrays(path, FORMAT)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            _warn_damaged(path, error)
            return None

    def write_weights(self, run: Run, arrays: Arrays) -> None:
        write_atomically(self.weights_path(run).with_name(".gitignore"), "*\n")
        write_arrays(self.weights_path(run), arrays, FORMAT)

    def checkpoint_folder(self, runs: Iterable[Run]) -> Path:
        """Where runs that advance together save their loops."""
        together = key_of({"runs": [run.key for run in runs]})
        return self.folder.absolute() / ".checkpoints" / together

    def prepare(self) -> None:
        """Make the folder for checkpoints. A store that cannot be written shows here."""
        try:
            write_atomically(self.folder / ".checkpoints" / ".gitignore", "*\n")
        except OSError as error:
            raise OSError(f"cannot write to the store {self.folder}: {error.strerror}") from error

    def is_empty(self) -> bool:
        return next(self.folder.glob("*/*.json"), None) is None

    def manifest(self) -> frozenset[str] | None:
        """The keys of the published runs, or None if this store has never been published."""
        path = self.folder / "manifest.txt"
        if not path.exists():
            return None
        header, *keys = path.read_text().splitlines() or [""]
        if header != _MANIFEST_HEADER:
            raise ValueError(f"{path} does not start with {_MANIFEST_HEADER!r}")
        return frozenset(keys)

    def publish(self, runs: Iterable[Run]) -> int:
        """Add those of `runs` that have finished to the manifest. Returns how many are new."""
        old = self.manifest() or frozenset()
        keys = old | {run.key for run in runs if self.read(run)}
        lines = [_MANIFEST_HEADER, *sorted(keys), ""]
        write_atomically(self.folder / "manifest.txt", "\n".join(lines))
        return len(keys - old)


def _parse(path: Path, run: Run) -> Record:
    # If two branches computed one run, git's union merge keeps both lines. The first stands.
    content = json.loads(path.read_bytes().partition(b"\n")[0])
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("it has no format version")
    require_format(path, content["format"], FORMAT)
    if content.pop("checksum", None) != key_of(content):
        raise ValueError("its checksum is wrong")
    if content["run"] != run.description:
        raise ValueError("it describes another run")
    return Record(content["measurements"], content["provenance"])


def _warn_damaged(path: Path, error: Exception) -> None:
    message = f"{path} is damaged ({error}). Its run counts as missing, to be computed again."
    warnings.warn(message, DamagedRecordWarning, stacklevel=3)
