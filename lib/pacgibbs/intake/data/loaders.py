"""Running a user's DataLoader as their own loop would, but over every example, and only once."""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as loading

from pacgibbs.support.randomness import seeded, stream

_REMEDY = "A bound needs each example once: pass a loader with no sampler, or the data set itself."
# With these, the caller has named the examples, or they are chosen without being looked at.
_PLAIN_SAMPLERS = (
    *(list, tuple, range, np.ndarray, torch.Tensor, loading.SubsetRandomSampler),
    *(loading.SequentialSampler, loading.RandomSampler, loading.DistributedSampler),
)
_KEPT = 200  # examples, to be batched again


class Pass:
    """One pass over a loader, in this process: workers would each repeat an iterable data set."""

    def __init__(self, loader: loading.DataLoader[Any]) -> None:
        if loader.batch_sampler is None:
            raise ValueError("the loader has batch_size=None. Give it one, or pass its data set.")
        self.loader, self.fetched, self.finished = loader, 0, False
        self.streams = isinstance(loader.dataset, loading.IterableDataset)
        self.sampler: Any = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
        if isinstance(self.sampler, loading.WeightedRandomSampler) or getattr(
            self.sampler, "replacement", False
        ):
            name = type(self.sampler).__name__
            raise ValueError(f"the loader resamples, through a {name}. {_REMEDY}")
        usual = type(loader) is loading.DataLoader and loader.collate_fn is loading.default_collate
        # Whether code of the user's sees a whole batch, and so could let its examples mix.
        self.custom = not usual
        self.first_batches: list[list[Any]] = []

    def __iter__(self) -> Iterator[Any]:
        batches: Any = copy.copy(self.loader.batch_sampler)
        if hasattr(batches, "drop_last"):
            batches.drop_last = False
        order = batches if self.streams else self._each_once(batches)
        return iter(self._changed(batch_sampler=order, collate_fn=self._collate))

    def remade(self, batches: Sequence[Sequence[Any]]) -> list[Any]:
        """What the loader makes of these examples, in these batches."""
        examples = [example for batch in batches for example in batch]
        places = iter(range(len(examples)))
        order = [list(islice(places, len(batch))) for batch in batches]
        return list(self._changed(dataset=examples, batch_sampler=order, _dataset_kind=0))

    def doubts(self, delivered: int) -> list[str]:
        """After the pass: reasons to think that the examples delivered are not all of the data."""
        if delivered > self.fetched > 0:
            raise ValueError(
                f"the loader made {delivered:,} rows of {self.fetched:,} examples. A bound needs "
                "each example once: turn off whatever adds crops or copies to a batch."
            )
        if not self.fetched:  # a subclass that fetches in a way of its own
            size = len(self.loader.dataset) if isinstance(self.loader.dataset, Sized) else delivered
            complete = delivered == size
        elif self.streams:
            complete = delivered == self.fetched
        else:
            named = isinstance(self.sampler, _PLAIN_SAMPLERS)
            named &= self.sampler is self.loader.batch_sampler or self.fetched == len(self.sampler)
            size = self.fetched if named else len(self.loader.dataset)  # type: ignore[arg-type]
            complete = self.finished and delivered == size
        if complete:
            return []
        return [
            f"The loader delivered {delivered:,} examples, which is not all of its data, and "
            "those left out may be the hard ones. Pass the data set itself, or a Subset."
        ]

    def _changed(self, **changes: Any) -> Iterable[Any]:
        """A copy, and not a new loader, so that a subclass's own code still runs."""
        changed = copy.copy(self.loader)
        single = {"num_workers": 0, "timeout": 0, "persistent_workers": False, "pin_memory": False}
        vars(changed).update(single, drop_last=False, generator=stream("loader"), **changes)
        return changed

    def _collate(self, examples: list[Any]) -> Any:
        if self.custom and self.fetched < _KEPT:
            self.first_batches.append(list(examples[:_KEPT]))
        self.fetched += len(examples)
        try:
            return self.loader.collate_fn(examples)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"the loader cannot make a batch of its examples ({error}). Give the data set a "
                "transform that makes tensors, such as ToTensor(), or the loader a collate_fn."
            ) from error

    def _each_once(self, batches: Iterable[Any]) -> Iterator[Any]:
        with seeded(stream("shuffle")):  # a shuffle must not use up the caller's random numbers
            rest = iter(batches)
            first = list(islice(rest, 1))
        seen: dict[int, bytearray] = {}  # one bit for each example of each underlying data set
        for batch in chain(first, rest):
            for index in batch:
                source, place = _origin(self.loader.dataset, int(index))
                if id(source) not in seen:
                    seen[id(source)] = bytearray(len(source) // 8 + 1)
                bits, mask = seen[id(source)], 1 << place % 8
                if bits[place // 8] & mask:
                    raise ValueError(f"the data resamples: example {place} is repeated. {_REMEDY}")
                bits[place // 8] |= mask
            yield batch
        self.finished = True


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
