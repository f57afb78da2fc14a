"""A certificate's JSON as text: its format, its checksum and the limits on its size."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pacgibbs.support.files import NewerFormatError

FORMAT = 5
MOST_BYTES = 2**34  # three billion weights in single precision
MOST_NESTING = 64
_LONGEST_PATH = 4096


def checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def written(content: Mapping[str, Any]) -> str:
    text = json.dumps({**content, "checksum": checksum(content)}, allow_nan=False, indent=1)
    _require_size(len(text))
    return text


def parsed(text: str | bytes | os.PathLike[str]) -> dict[str, Any]:
    if isinstance(text, os.PathLike):
        _require_size(Path(text).stat().st_size)
        text = Path(text).read_bytes()
    if not isinstance(text, str | bytes):
        raise ValueError(f"text must be a certificate's JSON or a Path, not {type(text).__name__}")
    _require_size(len(text))
    if isinstance(text, str) and len(text) < _LONGEST_PATH and not {*"{["} & {*text}:
        raise ValueError(
            f"text is not a certificate's JSON. To read a file, pass Path({text[:200]!r})."
        )
    too_deep = f"text is not a certificate: it is nested more than {MOST_NESTING} deep"
    try:
        content = json.loads(text.encode() if isinstance(text, str) else text)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"text is not a certificate's JSON: {error}") from error
    if _nesting(content) > MOST_NESTING:
        raise ValueError(too_deep)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise ValueError("text is not a certificate: it has no format version")
    if (version := content["format"]) > FORMAT:
        raise NewerFormatError(
            f"this certificate has format {version}. Upgrade pacgibbs to read it."
        )
    if content.pop("checksum", None) != checksum(content) or "weights" not in content:
        raise ValueError("the certificate is damaged or was edited: its checksum is wrong")
    return content


def _require_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"a certificate's JSON has at most {MOST_BYTES / 2**30:g} GiB, and this one has "
            f"{size / 2**30:.1f}. to_json(frozen=False) leaves frozen weights out."
        )


def _nesting(content: Any) -> int:
    depth, level = 0, [content]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth
