"""Reading a user's examples, in whatever form they come, each exactly once."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

# Every loader is cut into blocks of this size, so that its own batch size cannot affect rounding.
BLOCK = 128
Block = tuple[Tensor, Tensor]

_REMEDY = "A bound needs each example once: pass a loader with no sampler, or the data set itself."


def blocks(data: Any) -> Iterator[Block]:
    """Inputs and whole-number labels, a block at a time. The last block may be smaller."""
    held: list[Block] = []
    count = 0
    for batch in _batches(data):
        x, y = _checked(batch, count)
        count += len(y)
        held.append((x, y))
        if sum(len(labels) for _, labels in held) >= BLOCK:
            x, y = _joined(held)
            whole = len(y) - len(y) % BLOCK
            yield from zip(x[:whole].split(BLOCK), y[:whole].split(BLOCK), strict=True)
            held = [(x[whole:], y[whole:])] if whole < len(y) else []
    if not count:
        raise ValueError("data is empty")
    if sum(len(labels) for _, labels in held):
        yield _joined(held)


def gather(data: Any) -> Block:
    """All the examples, as a copy in memory."""
    return _joined(list(blocks(data)))


def _joined(parts: list[Block]) -> Block:
    if len(shapes := {tuple(x.shape[1:]) for x, _ in parts}) > 1:
        raise ValueError(f"inputs must all have one shape, but these have {sorted(shapes)}")
    return torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts])


def _batches(data: Any) -> Iterable[Any]:
    if isinstance(data, loading.DataLoader):
        return _from_loader(data)
    if isinstance(data, tuple | list) and len(data) == 2 and not _is_example(data[1]):
        return _from_pair(*data)
    if isinstance(data, loading.Dataset | list):
        return _from_loader(loading.DataLoader(data, BLOCK))  # type: ignore[arg-type]
    raise ValueError(
        f"data must be a pair (x, y), a Dataset or a DataLoader, not a {type(data).__name__}"
    )


def _is_example(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and np.shape(item[0]) != np.shape(item[1])


def _from_pair(x: Any, y: Any) -> Iterator[Block]:
    if not all(isinstance(each, Sized) and getattr(each, "ndim", 1) for each in (x, y)):
        raise ValueError("in data = (x, y), both must be arrays with one row for each example")
    if len(x) != len(y):
        raise ValueError(f"data has {len(x)} inputs but {len(y)} labels")
    inputs, labels = (getattr(each, "iloc", each) for each in (x, y))  # a table, by position
    for first in range(0, len(y), BLOCK):
        yield inputs[first : first + BLOCK], labels[first : first + BLOCK]


def _from_loader(loader: loading.DataLoader[Any]) -> Iterable[Any]:
    """The loader's batches, read in this process: workers would each repeat an iterable."""
    dataset, collate = loader.dataset, loader.collate_fn
    if loader.batch_sampler is None:
        raise ValueError("the loader has batch_size=None. Give it one, or pass its data set.")
    if isinstance(dataset, loading.IterableDataset):
        return loading.DataLoader(
            dataset, loader.batch_size, collate_fn=collate, drop_last=loader.drop_last
        )
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, loading.WeightedRandomSampler) or getattr(sampler, "replacement", False):
        raise ValueError(f"the loader resamples, through a {type(sampler).__name__}. {_REMEDY}")
    once = _each_once(loader.batch_sampler, dataset)
    return loading.DataLoader(dataset, batch_sampler=once, collate_fn=collate)


def _each_once(batches: Iterable[Any], dataset: Any) -> Iterator[Any]:
    seen: dict[int, bytearray] = {}  # one bit for each example of each underlying data set
    for batch in batches:
        for index in batch:
            source, place = _origin(dataset, int(index))
            if id(source) not in seen:
                seen[id(source)] = bytearray(len(source) // 8 + 1)
            bits, mask = seen[id(source)], 1 << place % 8
            if bits[place // 8] & mask:
                raise ValueError(f"the data resamples: example {place} is repeated. {_REMEDY}")
            bits[place // 8] |= mask
        yield batch


def _origin(dataset: Any, index: int) -> tuple[Any, int]:
    """The data set and position that an index finally names."""
    if not -len(dataset) <= index < len(dataset):
        raise ValueError(f"the loader asks for example {index}, of only {len(dataset)}")
    index %= len(dataset)
    if isinstance(dataset, loading.Subset):
        return _origin(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, loading.ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _origin(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.array(values, order="C")
        return torch.from_numpy(array.astype(np.float64) if array.dtype == object else array)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers in one array: {error}") from error


def _checked(batch: Any, first: int) -> Block:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError("each example must be a pair (input, label)")
    x, y = _tensor("inputs", batch[0]), _tensor("labels", batch[1]).cpu()
    if not x.ndim or not y.ndim or len(y) != len(x) or y.numel() != len(x):
        raise ValueError(
            f"labels must be one class number for each input, not of shape {tuple(y.shape)} for "
            f"inputs of shape {tuple(x.shape)}. For one-hot labels, take the argmax."
        )
    if not (finite := x.isfinite()).all():
        example = first + int((~finite).nonzero()[0, 0])
        raise ValueError(f"inputs must be finite, but example {example} has NaN or infinity")
    y = y.reshape(-1).double()
    if (bad := ~(y.isfinite() & (y == y.floor()) & (y >= 0) & (y < 2**31))).any():
        raise ValueError(
            f"labels must be whole numbers in the range from 0 up, but example "
            f"{first + int(bad.nonzero()[0])} has {float(y[bad][0]):g}"
        )
    return x, y.long()
