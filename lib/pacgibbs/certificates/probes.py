"""Made-up inputs in the form of the user's, from an outline of shapes, types and names alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from pacgibbs.intake.data import rows, tables
from pacgibbs.intake.data.rows import Inputs

Outline = dict[str, Any]
Numbers = Callable[[Outline, tuple[int, int]], NDArray[Any]]  # for one column, in this shape
# Nothing may be known of the data's scale, so there is a set of probes at each of these.
_SPREADS = (None, 1, 30, 2000, 50_000)  # of floats. None is uniform on [0, 1].
_LIMITS = (2, 8, 100, 256, 2000)  # of whole numbers, which may be indices
SETS = len(_SPREADS)
_VALUES = 2**19  # in one set of probes, at most
_WIDEST = 2**26  # values in one example. A JSON may ask for any number.
_LENGTH = 32  # of an axis along which the examples differ
_WORDS = "the a not very good bad yes no one two red small new free you it".split()  # noqa: SIM905


def outline_of(inputs: Inputs, shapes: Sequence[Sequence[tuple[int, ...]]] = ()) -> Outline:
    """`shapes` has those of a row of each column, for every form of block that was seen."""
    seen = iter(zip(*shapes, strict=True))

    def outline(part: Any) -> Outline:
        if isinstance(part, Mapping):
            return {"kind": "dict", "names": [*part], "parts": [*map(outline, part.values())]}
        if isinstance(part, tuple):
            return {"kind": "tuple", "parts": [*map(outline, part)]}
        found, others = _column(part), next(seen, ())
        for axis, sizes in enumerate(zip(*others, strict=False)):
            if len(set(sizes)) > 1:  # one example's length is not for a certificate to tell
                found["shape"][axis] = _LENGTH
        return found

    return outline(inputs)


def row_shapes(inputs: Inputs) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(getattr(column, "shape", ())[1:]) for column in rows.columns(inputs))


def without_ranges(outline: Outline) -> Outline:
    """From an outline of format 2."""
    kept = {name: value for name, value in outline.items() if name != "ranges"}
    return kept | ({"parts": [*map(without_ranges, kept["parts"])]} if "parts" in kept else {})


def _column(column: Any) -> Outline:
    if (names := tables.names_of(column)) is not None:
        parts = [_column(each) for each in tables.series_of(column)]
        library = type(column).__module__.partition(".")[0]
        return {"kind": "table", "library": library, "names": names, "parts": parts}
    if rows.is_sparse(column):
        kind, matrix = (
            "sparse tensor" if torch.is_tensor(column) else "sparse",
            rows.as_scipy(column),
        )
        return {"kind": kind, "shape": [matrix.shape[1]], "dtype": str(matrix.dtype)}
    kind = "tensor" if isinstance(column, Tensor) else "list" if type(column) is list else "array"
    kind, numbers = "series" if hasattr(column, "iloc") else kind, rows.as_tensor(column)
    if not isinstance(numbers, Tensor) or not numbers.ndim:
        return {"kind": kind, "shape": [*getattr(column, "shape", ())[1:]], "dtype": "text"}
    dtype = str(numbers.dtype).removeprefix("torch.")
    return {"kind": kind, "shape": [*numbers.shape[1:]], "dtype": dtype}


def probe_set(outline: Outline, number: int, most: int, jitter: float = 0) -> Inputs:
    """The same rows at every call. `jitter` moves the floats by that share, as rounding might."""
    # These generators never change with numpy's version.
    random = np.random.RandomState(number)
    nudges = np.random.RandomState(SETS) if jitter else None

    def numbers(column: Outline, size: tuple[int, int]) -> NDArray[Any]:
        values, spread = random.random_sample(size), _SPREADS[number]
        if "float" not in column["dtype"]:
            values = np.floor(values * _LIMITS[number])
        else:
            values = values if spread is None else spread * random.standard_normal(size)
            if nudges:
                values = values * (1 + jitter * nudges.choice((-1, 1), size))
        return values * (random.random_sample(size) < 0.2) if "sparse" in column["kind"] else values

    return drawn(outline, most, numbers, random)


def require_narrow(outline: Outline) -> None:
    if _width(outline) > _WIDEST:
        raise ValueError(f"a probe of over {_WIDEST:,} values does not fit in a certificate")


def drawn(outline: Outline, most: int, numbers: Numbers, random: np.random.RandomState) -> Inputs:
    require_narrow(outline)
    count = min(max(_VALUES // max(_width(outline), 1), 4), most)

    def part(outline: Outline) -> Inputs:
        if "parts" not in outline:
            return _drawn_column(outline, count, numbers, random)
        parts = [part(each) for each in outline["parts"]]
        if outline["kind"] == "tuple":
            return tuple(parts)
        named = dict(zip(outline["names"], parts, strict=True))
        if outline["kind"] == "dict":
            return named
        if outline.get("library") in ("polars", "pyarrow"):
            return nw.from_dict(named, backend=outline["library"]).to_native()
        return _pandas().DataFrame(named)

    return part(outline)


def _width(outline: Outline) -> int:
    return sum(map(_width, outline["parts"])) if "parts" in outline else math.prod(outline["shape"])


def _drawn_column(
    outline: Outline, count: int, numbers: Numbers, random: np.random.RandomState
) -> Any:
    kind, size = outline["kind"], (count, math.prod(outline["shape"]))
    if outline["dtype"] == "text":
        texts = [" ".join(random.choice(_WORDS, 3)) for _ in range(math.prod(size))]
        values = np.array(texts, object).reshape(count, *outline["shape"])
    else:
        values = numbers(outline, size).reshape(count, *outline["shape"])
        if kind == "tensor":
            return torch.from_numpy(values).to(getattr(torch, outline["dtype"]))
        values = values.astype(outline["dtype"])
    if kind.startswith("sparse"):
        matrix = sparse.csr_matrix(values)
        return matrix if kind == "sparse" else rows.as_torch_sparse(matrix)
    if kind == "series":
        return _pandas().Series(values)
    return values.tolist() if kind == "list" else values


def _pandas() -> Any:
    import pandas as pd  # only someone who passed a table pays for this import

    return pd
