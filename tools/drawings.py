"""Holding the committed figures to what the published records give now."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.image import imread

from pacgibbs.experiments.gallery import sections_of
from pacgibbs.experiments.study import stem

_SHADE = 0.1  # by which rounding may change a pixel at the edge of a line
_DECIMAL = re.compile(rb"(\d+\.\d+)")
_STREAM = re.compile(rb">>\nstream\n(.*?)\nendstream", re.S)


def verdict_of(figure: int | str, drawn: Path, committed: Path, exact: bool) -> str:
    """On its CSV, its table, its pictures and its part of the gallery, under either protocol."""
    own = re.compile(rf"{stem(figure)}(_described|_paper)?")
    files = (path for folder in (drawn, committed) for path in folder.glob(f"{stem(figure)}*.*"))
    names = sorted({path.name for path in files if own.fullmatch(path.stem)})
    odd = [name for name in names if not _is_same(drawn / name, committed / name, exact)]
    new, old = (sections_of(folder / "README.md") for folder in (drawn, committed))
    if any(new.get(name) != old.get(name) for name in new | old if own.fullmatch(name)):
        odd.append("its part of the gallery")
    return _said(odd) if names else "differs: it has no files"


def _said(odd: Iterable[str]) -> str:
    return f"differs: {listed}" if (listed := ", ".join(odd)) else "the same"


def _is_same(new: Path, old: Path, exact: bool) -> bool:
    """Off an exact platform, a PNG may differ by a shade, and a PDF is not compared."""
    if not (new.exists() and old.exists()):
        return False
    if new.read_bytes() == old.read_bytes():
        return True
    if new.suffix == ".pdf":
        return not exact or _is_same_pdf(new.read_bytes(), old.read_bytes())
    if exact or new.suffix != ".png":
        return False
    one, other = imread(new), imread(old)
    return one.shape == other.shape and bool(np.abs(one - other).max() <= _SHADE)


def _is_same_pdf(new: bytes, old: bytes) -> bool:
    """Between AVX2 and AVX-512, a coordinate can differ in its last digit."""
    try:
        one, other = _DECIMAL.split(_contents(new)), _DECIMAL.split(_contents(old))
    except zlib.error:
        return False
    return one[::2] == other[::2] and all(
        abs(float(a) - float(b)) < 1e-4 for a, b in zip(one[1::2], other[1::2], strict=True)
    )


def _contents(pdf: bytes) -> bytes:
    """With its streams inflated, and without the lengths and offsets that follow from them."""
    inflated = _STREAM.sub(lambda found: zlib.decompress(found[1]), pdf)
    return re.sub(rb"obj\n\d+\nendobj|\d{10} 00000 n|startxref\n\d+", b"", inflated)
