"""One pass over a user's data, and what it shows: copies, gaps, its digest and its batching."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.repeats import Repeats, matrices_of
from pacgibbs.intake.data.source import Block, Source
from pacgibbs.intake.data.tables import Names
from pacgibbs.support.precision import BLOCK
from pacgibbs.support.randomness import seeded, stream

DECLARE_EXAMPLES = " If they are independent draws as they are, pass independent_examples=True."
_PADDED = 200  # examples that are tried without their padding

# A batch as the user's code made it, and the same examples in smaller batches.
Regrouping = tuple[Block, list[Block]]


@dataclass(frozen=True)
class Findings:
    doubts: tuple[str, ...]
    declared: bool  # the caller vouches that the examples are independent draws
    flat: bool  # the label was taken to be the last of three or more items
    columns: list[Names]  # of each table
    categories: tuple[Any, ...] | None
    digests: dict[str, str]  # of the examples as a "set", and in their "order"
    # If the user's code made the batches: ways to part them, the finest first. It may find none.
    regroupings: list[list[Regrouping]] | None


class Reading:
    """Iterate over this once, and then ask for its `findings`."""

    def __init__(
        self,
        data: Any,
        independent_examples: bool,
        size: int = BLOCK,
        columns: Sequence[Names] = (),
    ) -> None:
        if not isinstance(independent_examples, bool):
            raise ValueError(
                f"independent_examples must be True or False, not {independent_examples!r}"
            )
        self.source, self.declared = Source(data, size, columns), independent_examples
        self.keys: Sequence[str] | None = None  # the entries of a dict that the model reads
        self._repeats, self._sum, self._chain = Repeats(), 0, hashlib.sha256()
        self._batches: list[Block] = []
        self._forms: set[Any] = set()

    def __iter__(self) -> Iterator[Block]:
        for block in self.source:
            yield block
            self._repeats.add(only(block, self.keys))
            for digest in row_digests(block):
                self._sum += int.from_bytes(digest)
                self._chain.update(digest)
            if block.whole:
                form = rows.form(block.inputs)
                second_form = len(self._forms) == 1 and form not in self._forms
                if second_form or sum(map(len, self._batches)) < _PADDED:
                    self._batches.append(replace(block, inputs=rows.copied(block.inputs)))
                self._forms.add(form)

    def findings(self) -> Findings:
        source = self.source
        found = self._repeats.doubts()
        found += source.loader.doubts(source.count) if source.loader else []
        doubts = () if self.declared else tuple(doubt + DECLARE_EXAMPLES for doubt in found)
        digests = {"set": f"{self._sum % 2**256:064x}", "order": self._chain.hexdigest()}
        with seeded(stream("checks")):
            regroupings = self._regroupings()
        columns, categories = source.headings.columns, source.headings.categories
        return Findings(
            doubts, self.declared, source.flat, columns, categories, digests, regroupings
        )

    def _regroupings(self) -> list[list[Regrouping]] | None:
        loader = self.source.loader
        if loader and loader.first_batches:
            return [way for size in (1, 2) if (way := self._remade(size))]
        if all(len(block) == 1 for block in self._batches):
            return None
        if not all(block.has_rows for block in self._batches):
            return []
        return [_unpadded(self._batches)] if len(self._forms) > 1 else None

    def _remade(self, size: int) -> list[Regrouping]:
        """The loader's first batches, and the same examples `size` at a time."""
        loader, found = self.source.loader, []
        assert loader

        def made(examples: list[Any]) -> list[Block]:
            with suppress(Exception):  # the user's code may raise anything, or drop a bad example
                return [self.source.batch(each, True) for each in loader.remade([examples])]
            return []

        for batch in loader.first_batches:
            *starts, last = range(0, max(len(batch) - size + 1, 1), size)
            groups = [*(batch[start : start + size] for start in starts), batch[last:]]
            together, apart = made(batch), [b for group in groups for b in made(group) if len(b)]
            if len(together) != 1 or len(together[0]) != sum(map(len, apart)):
                return []
            found.append((together[0], apart))
        return found if size == 1 or any(len(apart) > 1 for _, apart in found) else []


def only(block: Block, keys: Sequence[str] | None) -> Block:
    """Without the entries, such as an id, that the model is not given."""
    return block if keys is None else replace(block, inputs={k: block.inputs[k] for k in keys})


def _unpadded(batches: Sequence[Block]) -> list[Regrouping]:
    """Rows of ready-made batches that differ in width, each with and without its padding.

    The padding is what most rows end in. If that is wrong, the outputs differ, which is a doubt.
    """
    shapes = zip(
        *([np.shape(c)[1:2] for c in rows.columns(b.inputs)] for b in batches), strict=True
    )
    varies = [len(set(each)) > 1 for each in shapes]
    singles = [b.taken(slice(i, i + 1)) for b in batches for i in range(len(b))][:_PADDED]

    def steps(single: Block) -> list[str]:
        parts = (
            c[0].tolist() for c, v in zip(rows.columns(single.inputs), varies, strict=True) if v
        )
        return [repr(each) for each in zip(*parts, strict=True)]

    def stripped(single: Block, filler: str) -> Block:
        kept = max((i for i, step in enumerate(steps(single)) if step != filler), default=0) + 1
        flags = iter(varies)
        return replace(
            single, inputs=rows.mapped(lambda c: c[:, :kept] if next(flags) else c, single.inputs)
        )

    with suppress(ValueError, IndexError, AttributeError):  # they differ in some other way
        ((filler, _),) = Counter(steps(single)[-1] for single in singles).most_common(1)
        return [(single, [stripped(single, filler)]) for single in singles]
    return []


def row_digests(block: Block) -> list[bytes]:
    """One for each example. The numbers' type and their container change nothing."""
    if block.digests:
        return block.digests
    columns = [*rows.columns(block.inputs), block.labels]
    if not block.has_rows:
        columns = [c.reshape(1, -1) for c in columns if isinstance(c, Tensor | np.ndarray)]
    parts = [_row_bytes(part) for column in columns for part in matrices_of(column)]
    block.digests.extend(hashlib.sha256(b"".join(row)).digest() for row in zip(*parts, strict=True))
    return block.digests


def row_sums(block: Block, values: NDArray[Any]) -> NDArray[np.float64]:
    """Eight sums of a value for each example, with weights that only its own digest gives.

    Added over a pass, they tell whether any example got another value, whatever the order.
    """
    digests = np.frombuffer(b"".join(row_digests(block)), "<i4").reshape(-1, 8)
    return values @ np.resize(digests / 2**31, (len(values), 8))


def _row_bytes(part: Any) -> list[bytes]:
    if sparse.issparse(part):
        part = sparse.csr_array(part, dtype=np.float64).sorted_indices()
        entries = np.stack([part.indices, part.data], 1)
        return [each.tobytes() for each in np.split(entries, part.indptr[1:-1])]
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(part, np.float32)
    found = [row.tobytes() for row in single]
    if part.dtype != np.float32:  # only the rows that single precision cannot hold take more bytes
        for row in np.flatnonzero(((single != part) & (part == part)).any(1)).tolist():
            found[row] = part[row].astype(np.float64).tobytes()
    return found
