"""Telling copied rows from rows that repeat by chance. Rows are equal if their inputs are.

Each row leaves one 8-byte hash. A small sample of rows shows how much variety the inputs have, and
so how many repeats independent draws would give: many for three yes/no columns, none for pictures.
"""

import hashlib
import math
import pickle
from array import array
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from pacgibbs.intake.data import rows, tables
from pacgibbs.intake.data.source import Block

_SAMPLE, _WIDTH = 256, 256  # rows in the sample, and the columns that they are folded into
_LABEL_BITS = np.uint64(8)
_FEW = 32  # so few distinct rows look like categories, whatever numbers stand for them
_CHUNK = 2**14


class Repeats:
    def __init__(self) -> None:
        self._hashes = array("Q")
        self._sample: dict[int, NDArray[np.float64]] = {}

    def add(self, block: Block) -> None:
        columns = [c for c in rows.columns(block.inputs) if rows.length(c) == len(block)]
        if not columns:  # packed or time-first batches have no rows to compare
            return
        inputs = np.zeros(len(block), np.uint64)
        for part in (part for column in columns for part in matrices_of(column)):
            inputs = _mixed(inputs + _row_hashes(part))
        labels = _mixed(sum(map(_row_hashes, matrices_of(block.labels))))
        tagged = inputs << _LABEL_BITS | labels >> (np.uint64(64) - _LABEL_BITS)
        self._hashes.frombytes(tagged.tobytes())
        if len(self._sample) < _SAMPLE:
            new = {h: i for i, h in enumerate(inputs.tolist()) if h not in self._sample}
            chosen = list(new.values())[: _SAMPLE - len(self._sample)]
            if chosen:
                sample = rows.taken(tuple(columns), torch.tensor(chosen))
                parts = [part for column in sample for part in matrices_of(column, coarse=True)]
                self._sample |= zip(new, _folded(parts), strict=False)

    def doubts(self) -> list[str]:
        """Raises if the counts rule out independent draws, and doubts if they are only unlikely."""
        hashes = np.frombuffer(self._hashes, np.uint64)
        hashes.sort()
        n, (repeated, most, distinct, divisors) = len(hashes), _census(hashes)
        if (surplus := n - distinct) <= n / 1000:
            return []
        for divisor, count in divisors:
            # Independent draws give a count that is a multiple of k at most half the time.
            if divisor > 1 and count >= 20:
                raise ValueError(
                    f"rows were copied: {count:,} different examples each appear a multiple of "
                    f"{divisor} times. A bound needs independent examples, so pass the data as it "
                    "was before any oversampling."
                )
        by_chance = n**2 / 2 * math.exp(-_variety(np.stack([*self._sample.values()])))
        if distinct <= _FEW or repeated <= 2 + 5 * by_chance:
            return []
        return [
            f"{surplus:,} of the {n:,} rows are copies of others (one appears {most} times), "
            "more than independent draws would give for inputs this varied. Pass the data as it "
            "was before any oversampling."
        ]


def _census(hashes: NDArray[np.uint64]) -> tuple[int, int, int, list[tuple[int, int]]]:
    """From sorted hashes: how many inputs repeat, the largest count, and how many differ.

    Last, for each label, since a class may be copied alone: its counts' common divisor and number.
    """
    repeated = most = distinct = start = 0
    divisors, numbers = np.zeros(256, np.int64), np.zeros(256, np.int64)
    while start < len(hashes):  # in chunks that end with an input, to need little memory
        last = hashes[min(start + _CHUNK, len(hashes)) - 1] | np.uint64(255)
        part = hashes[start : (start := int(hashes.searchsorted(last, "right")))]
        _, copies = np.unique(part >> _LABEL_BITS, return_counts=True)
        repeated, most = repeated + int((copies > 1).sum()), max(most, int(copies.max()))
        distinct += len(copies)
        values, counts = np.unique(part, return_counts=True)
        labels = (values & np.uint64(255)).astype(np.int64)
        np.gcd.at(divisors, labels, counts)
        numbers += np.bincount(labels, minlength=256)
    return repeated, most, distinct, list(zip(divisors.tolist(), numbers.tolist(), strict=True))


def _variety(sample: NDArray[np.float64]) -> float:
    """A low estimate of −ln Pr[two independent rows are equal], from rows that all differ."""
    count, information = len(sample), 0.0
    distances = np.zeros((count, count), np.float32)
    for column in sample.T:
        differs = column[:, None] != column
        agreement = 1 - differs.sum() / max(count * (count - 1), 1)
        surprise = -np.log(1 - differs.mean(1))  # of each row's value
        if agreement < 0.01:  # too rare to count, so go by the spacing of the values
            low, high = np.quantile(column, [0.25, 0.75])
            agreement = max(agreement, 1 / (1 + (high - low) / _spacing(np.unique(column))))
            surprise = np.maximum(surprise, -math.log(agreement))
        information -= math.log(agreement)
        distances += surprise.astype(np.float32)[:, None] * differs
    # Columns may depend on each other. If they do, rows have near neighbours.
    np.fill_diagonal(distances, np.inf)
    return min(information, math.log(count) + float(np.median(distances.min(1))))


def _spacing(values: NDArray[np.float64]) -> float:
    """The step of the grid on which these sorted values lie, or else single precision's."""
    gaps = np.sort(np.diff(values))[:32]
    finest = float(np.abs(values).mean()) * 2**-23
    steps = sorted((gaps[0], 1, 0.1, 0.01, 0.001), reverse=True)
    fitting = (
        s
        for s in steps
        if s <= 1.05 * gaps[0] and np.allclose(gaps / s, np.round(gaps / s), 0, 0.05)
    )
    return max(next(fitting, 0), finest)


def matrices_of(column: Any, coarse: bool = False) -> list[Any]:
    """Numbers [rows, anything], dense or sparse, that are equal just where the rows are.

    If `coarse`, a short word has few values, since it may well name a category.
    """
    if rows.is_sparse(column):
        return [rows.as_scipy(column)]
    if tables.names_of(column) and rows.as_numpy(column).dtype == object:
        return [m for each in tables.series_of(column) for m in matrices_of(each, coarse)]
    values = rows.as_tensor(column) if isinstance(column, list) else column
    values = np.fromiter(values, object) if isinstance(values, list) else rows.as_numpy(values)
    values = values.reshape(len(values), -1)
    if values.dtype.kind in "biuf":
        return [values]
    codes = np.array([_code(value, coarse) for value in values.ravel().tolist()], np.float64)
    return [codes.reshape(len(values), -1)]


def _code(value: Any, coarse: bool) -> int:
    if isinstance(value, str | int | float):
        content = str(value).encode(errors="replace")
    else:
        content = value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value)
    code = int.from_bytes(hashlib.blake2b(content, digest_size=6).digest(), "little")
    return code % 512 if coarse and len(content) <= 24 else code


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(values: Any) -> NDArray[np.uint64]:
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(31)) * np.uint64(multiplier)
    return values ^ values >> np.uint64(31)


def _row_hashes(part: Any) -> NDArray[np.uint64]:
    """Trailing zeros change nothing, so that rows padded to different lengths still match."""
    if sparse.issparse(part):
        terms = _mixed(part.data.astype(np.float64).view(np.uint64))
        terms *= _mixed(part.indices.astype(np.uint64) + np.uint64(1)) | np.uint64(1)
        sums = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
        return sums[part.indptr[1:]] - sums[part.indptr[:-1]]
    raw = np.ascontiguousarray(part).view(np.uint8)
    if spare := -raw.shape[1] % 8:
        raw = np.concatenate([raw, np.zeros((len(raw), spare), np.uint8)], axis=1)
    words = raw.view(np.uint64)
    spread = words >> np.uint64(29)  # otherwise two changes of sign could cancel
    spread ^= words
    return spread @ _multipliers(words.shape[1])


def _folded(parts: list[Any]) -> NDArray[np.float64]:
    """Each row in `_WIDTH` columns. Wider ones wrap around, and add up."""
    folded, offset = np.zeros((parts[0].shape[0], _WIDTH)), 0
    for part in parts:
        width = part.shape[1]
        places = (np.arange(width), (np.arange(width) + offset) % _WIDTH)
        fold = sparse.csr_array((np.ones(width), places), (width, _WIDTH))
        for row in range(0, len(folded), 16):
            sums = part[row : row + 16].astype(np.float64) @ fold
            folded[row : row + 16] += sums.toarray() if sparse.issparse(sums) else sums
        offset += width
    return np.nan_to_num(folded, posinf=0, neginf=0)
