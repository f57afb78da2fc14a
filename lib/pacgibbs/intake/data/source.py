"""Any form of data as one stream of blocks, with the inputs as the user's own loop sees them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data as loading

from pacgibbs.intake.data import forms, rows
from pacgibbs.intake.data.loaders import Pass
from pacgibbs.intake.data.rows import Inputs
from pacgibbs.intake.data.tables import Headings, Names
from pacgibbs.support.precision import BLOCK

_FORMS = "data must be a pair (x, y), a Dataset or a DataLoader"


@dataclass(frozen=True)
class Block:
    inputs: Inputs
    labels: NDArray[Any]
    whole: bool = False  # the user's code made this batch, and it must not be cut or joined
    digests: list[bytes] = field(default_factory=list, init=False)  # kept by `row_digests`

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_rows(self) -> bool:
        """False for packed sequences, graphs, and batches that put time first."""
        return all(rows.length(column) == len(self) for column in rows.columns(self.inputs))

    def taken(self, index: slice | Tensor) -> "Block":
        where = index if isinstance(index, slice) else index.numpy()
        return Block(rows.taken(self.inputs, index), self.labels[where])


class Source:
    """Iterate over this once. Ordinary batches are cut and joined into blocks of `size`, so that a
    loader's own batch size cannot affect rounding.
    """

    def __init__(self, data: Any, size: int = BLOCK, columns: Sequence[Names] = ()) -> None:
        self.size, self.count, self.headings = size, 0, Headings(columns)
        self.total: int | None = None
        self.flat = False  # three or more items in a row, of which the last is taken for the label
        self.loader: Pass | None = None
        self._blocks = self._opened(data)

    def __iter__(self) -> Iterator[Block]:
        for block in self._blocks:
            self.count += len(block)
            yield block
        if not self.count:
            raise ValueError("data is empty")

    def batch(self, batch: Any, whole: bool) -> Block:
        x, y = self._parted(batch)
        labels = forms.labels_of(y)
        # The usual collation gives a list for several inputs, and never for a list of tensors.
        several = not whole or isinstance(x, tuple) or rows.length(x) != len(labels)
        block = Block(
            self.headings.matched(forms.structured(x, len(labels), several), y), labels, whole
        )
        if not whole and not block.has_rows:
            raise ValueError(f"a batch has {len(labels)} labels, but not as many of each input")
        return block

    def _opened(self, data: Any) -> Iterable[Block]:
        if isinstance(data, loading.DataLoader):
            self.loader = loader = Pass(data)
            with suppress(TypeError):
                self.total = len(loader.sampler)
            blocks = (self.batch(batch, loader.custom) for batch in loader)
            return blocks if loader.custom else _recut(blocks, self.size)
        if isinstance(data, Mapping) or forms.is_arrays(data):
            return self._from_arrays(*self._parted(data))
        array = hasattr(data, "ndim") and not hasattr(data, "features")
        if isinstance(data, str | bytes) or array or rows.foreign(data) is not None:
            raise ValueError(f"{_FORMS}, not a {type(data).__name__}")
        indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
        if isinstance(data, loading.Dataset) or (indexed and not forms.is_batches(data)):
            self.total = len(data) if isinstance(data, Sized) else None
            self.loader = Pass(loading.DataLoader(data, BLOCK, collate_fn=list))
            self.loader.custom = False
            batches = (map(self._parted, examples) for examples in self.loader)
            return _recut((block for each in batches for block in _collated(each)), self.size)
        if isinstance(data, Iterable):
            return (self.batch(batch, True) for batch in data)
        raise ValueError(f"{_FORMS}, not a {type(data).__name__}")

    def _parted(self, item: Any) -> tuple[Any, Any]:
        self.flat |= isinstance(item, tuple | list) and len(item) > 2
        return forms.parted(item)

    def _from_arrays(self, x: Any, y: Any) -> Iterable[Block]:
        labels = forms.labels_of(y)
        inputs = self.headings.matched(forms.structured(x, len(labels), several=False), y)
        lengths = [rows.length(column) for column in rows.columns(inputs)]
        if None in lengths or not lengths:
            raise ValueError("in data = (x, y), both must be arrays with one row for each example")
        if wrong := [each for each in lengths if each != len(labels)]:
            raise ValueError(f"data has {wrong[0]} inputs but {len(labels)} labels")
        self.total = len(labels)
        if any(map(forms.is_ragged, rows.columns(inputs))):
            examples = ((rows.mapped(lambda c, i=i: c[i], inputs), y) for i, y in enumerate(labels))
            return _recut((b for each in examples for b in _collated([each])), self.size)
        return _cut(inputs, labels, self.size)


def _collated(examples: Iterable[tuple[Any, Any]]) -> Iterator[Block]:
    """Blocks of one shape each. What is not an array, such as text, stays in a list."""

    def array(value: Any) -> Any:
        return (
            rows.as_tensor(value)
            if forms.shape_of(value) or isinstance(value, int | float)
            else value
        )

    def stack(*values: Any) -> Any:
        return torch.stack(values) if isinstance(values[0], Tensor) else rows.as_tensor([*values])

    def outline(example: tuple[Inputs, Any]) -> str:
        return repr(rows.mapped(forms.shape_of, example[0]))

    parted = ((rows.mapped(array, _one(x)), y) for x, y in examples)
    for _, group in groupby(parted, outline):
        inputs, labels = zip(*group, strict=True)
        y = torch.stack(labels) if isinstance(labels[0], Tensor) else labels
        yield Block(rows.mapped(stack, *inputs), forms.labels_of(y))


def _one(x: Any) -> Inputs:
    """One example's inputs. A tuple of plain numbers is one row, and not several inputs."""
    if isinstance(x, tuple) and all(isinstance(each, int | float) for each in x):
        return list(x)
    return x.toarray().ravel() if hasattr(x, "toarray") else x


def _cut(inputs: Inputs, labels: NDArray[Any], size: int) -> Iterator[Block]:
    quick = rows.mapped(lambda c: rows.as_scipy(c) if rows.is_sparse(c) else c, inputs)

    def as_given(part: Any, column: Any) -> Any:
        was_torch = isinstance(column, Tensor) and rows.is_sparse(column)
        return rows.as_torch_sparse(part) if was_torch else part

    for first in range(0, len(labels), size):
        index = slice(first, first + size)
        yield Block(rows.mapped(as_given, rows.taken(quick, index), inputs), labels[index])


def _recut(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    def merged(parts: Sequence[Block]) -> Block:
        labels = np.concatenate([part.labels for part in parts])
        return Block(rows.joined([part.inputs for part in parts]), labels)

    for _, group in groupby(blocks, lambda block: rows.form(block.inputs)):
        held: list[Block] = []
        count = 0
        for block in group:
            held.append(block)
            if (count := count + len(block)) >= size:
                block, count = merged(held), count % size
                for first in range(0, len(block) - count, size):
                    yield block.taken(slice(first, first + size))
                held = [block.taken(slice(len(block) - count, None))] if count else []
        if count:
            yield merged(held)
