"""A pack: the published records of one kind, as sorted lines that each begin with their key.

Every line is JSON, and has its own format version and checksum. Any union of two packs is a pack,
so git can merge them by keeping both sides.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from pacgibbs.support.files import write_atomically

_KEY = re.compile(rb'\{"key": "(\w+)", ')
_UNKEYED = ""  # lines that have lost their key. They are kept, for someone to mend.


def read(path: Path) -> Mapping[str, list[bytes]]:
    """Each key's records. A merge may leave several, and one that repeats exactly comes first."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return _read(path, status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=32)
def _read(path: Path, *_version: int) -> dict[str, list[bytes]]:
    found: dict[str, list[bytes]] = {}
    for line in filter(None, path.read_bytes().splitlines()):
        if start := _KEY.match(line):
            found.setdefault(start[1].decode(), []).append(b"{" + line[start.end() :])
        else:
            found.setdefault(_UNKEYED, []).append(line)
    for records in found.values():
        if len(records) > 1:
            records.sort(key=lambda each: b'"exact": true' not in each)
    return found


def write(path: Path, new: Mapping[str, bytes]) -> None:
    """Add these records. Each takes the place of those under its key."""
    records = {**read(path), **{key: [record] for key, record in new.items()}}
    lines = records.pop(_UNKEYED, [])[:]
    for key in sorted(records):
        lines += [b'{"key": "%s", %s' % (key.encode(), each[1:]) for each in records[key]]
    write_atomically(path, b"\n".join([*lines, b""]))
