"""The run store: a small JSON file for each new run, and a pack of published ones for each kind.

See docs/records.md.
"""

import json
import uuid
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from pacgibbs.campaign import packs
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

    @property
    def is_from_gpu(self) -> bool:
        """A CPU's name ends with its instructions, after a comma."""
        return "," not in self.provenance.get("processor", ",")


@dataclass(frozen=True)
class Store:
    folder: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder).expanduser())

    def path(self, run: Run) -> Path:
        return self.folder / f"{run.kind}/{run.key}.json"

    def pack_path(self, kind: str) -> Path:
        return self.folder / f"{kind}.jsonl"

    def read(self, run: Run) -> Record | None:
        """The run's record, or None if it is missing, damaged or stale."""
        return self._packed(run) or self._loose(run)

    def _packed(self, run: Run) -> Record | None:
        path = self.pack_path(run.kind)
        for line in packs.read(path).get(run.key, ()):
            if (record := _parsed(line, path, run)) and not run.is_stale(record.measurements, True):
                return record
        return None

    def _loose(self, run: Run) -> Record | None:
        try:
            # If two branches computed one run, git's union merge keeps both lines. One counts.
            line = self.path(run).read_bytes().partition(b"\n")[0]
        except (FileNotFoundError, NotADirectoryError):
            return None
        record = _parsed(line, self.path(run), run)
        if record and run.is_stale(record.measurements, False):
            is_listed = run.key in (self._listed() or ())
            return record if is_listed and not run.is_stale(record.measurements, True) else None
        return record

    def write(self, run: Run, record: Record) -> None:
        if self.path(run).exists():  # it is damaged or stale
            self._put_away(run, self.path(run))
        write_atomically(self.path(run), _line(run, record) + b"\n")

    def set_aside(self, run: Run) -> None:
        """Move a record that is no longer true, and its weights, to `.stale`."""
        self._put_away(run, self.path(run), self.weights_path(run))

    def _put_away(self, run: Run, *paths: Path) -> None:
        folder, mark = self.folder / ".stale", uuid.uuid4().hex[:8]
        write_atomically(folder / ".gitignore", "*\n")
        for path in paths:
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
        return not any(self.folder.glob("*.jsonl")) and not any(self.folder.glob("*/*.json"))

    def was_published(self) -> bool:
        return any(self.folder.glob("*.jsonl")) or (self.folder / "manifest.txt").exists()

    def published(self) -> frozenset[str] | None:
        """The keys of the published runs, or None if this store has never been published."""
        if not self.was_published():
            return None
        return frozenset(self._listed() or ()).union(*map(packs.read, self.folder.glob("*.jsonl")))

    def damaged(self) -> list[str]:
        """The lines of the packs that are no whole record, whichever run they are for."""
        found = []
        for path in sorted(self.folder.glob("*.jsonl")):
            for key, lines in packs.read(path).items():
                found += [
                    f"{key or 'a line'} in {path}" for each in lines if not _is_whole(each, key)
                ]
        return found

    def _listed(self) -> list[str] | None:
        """Up to release 0.4.0, published records stayed loose and a manifest listed them."""
        path = self.folder / "manifest.txt"
        if not path.exists():
            return None
        header, *keys = path.read_text().splitlines() or [""]
        if header != _MANIFEST_HEADER:
            raise ValueError(f"{path} does not start with {_MANIFEST_HEADER!r}")
        return keys

    def publish(self, runs: Iterable[Run]) -> int:
        """Pack those of `runs` that have finished. Returns how many are new."""
        old = self.published() or frozenset()
        loose = [run for run in runs if self.path(run).exists()]
        found = {
            run: record for run in loose if not self._packed(run) and (record := self._loose(run))
        }
        self.replace(found)
        for run in loose:  # only now, so that a kill loses nothing
            if run in found or self._packed(run) == self._loose(run):
                self.path(run).unlink(missing_ok=True)
        return len({run.key for run in found} - old)

    def replace(self, records: Mapping[Run, Record]) -> None:
        """Put these into the packs, in the place of any that their runs have there."""
        for kind in {run.kind for run in records}:
            new = {run.key: _line(run, each) for run, each in records.items() if run.kind == kind}
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".packs.lock"):
                packs.write(self.pack_path(kind), new)


def _line(run: Run, record: Record) -> bytes:
    content = {"format": FORMAT, "run": run.description, **vars(record)}
    return json.dumps({**content, "checksum": key_of(content)}, allow_nan=False).encode()


def _parsed(line: bytes, path: Path, run: Run) -> Record | None:
    try:
        content = json.loads(line)
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise ValueError("it has no format version")
        require_format(path, content["format"], FORMAT)
        if content.pop("checksum", None) != key_of(content):
            raise ValueError("its checksum is wrong")
        if content["run"] != run.description:
            raise ValueError("it describes another run")
    except (ValueError, RecursionError) as error:
        _warn_damaged(path if path.stem == run.key else f"{run.key} in {path}", error)
        return None
    return Record(content["measurements"], content["provenance"])


def _is_whole(line: bytes, key: str) -> bool:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        content = json.loads(line)
        return content.pop("checksum") == key_of(content) and key_of(content["run"]) == key
    return False


def _warn_damaged(path: Path | str, error: Exception) -> None:
    message = f"{path} is damaged ({error}). Its run counts as missing, to be computed again."
    warnings.warn(message, DamagedRecordWarning, stacklevel=3)
