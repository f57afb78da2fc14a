"""All of a user's examples in memory, for the calls that train or that read them many times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.labels import one_each
from pacgibbs.intake.data.reading import DECLARE_EXAMPLES, Findings, Reading, only
from pacgibbs.intake.data.repeats import Repeats
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.data.tables import Names
from pacgibbs.support.precision import BLOCK
from pacgibbs.support.progress import bar
from pacgibbs.support.randomness import seeded, stream


@dataclass(frozen=True)
class Examples:
    inputs: Any
    labels: Any  # as given, except that a column is flat
    findings: Findings
    were_tensors: bool
    label_shape: tuple[int, ...]  # of one example's label, as given

    def labels_at(self, index: Tensor) -> Any:
        """As the user has them."""
        return self.labels[index.numpy()].reshape(-1, *self.label_shape)

    def blocks(self, index: Tensor) -> Iterator[Block]:
        for part in index.cpu().split(BLOCK):
            for places, inputs in rows.pieces(self.inputs, part):
                yield Block(inputs, self.labels_at(part[places]))

    def some(self, count: int) -> Block:
        """The first few of the first shape."""
        x, places = self.inputs, torch.arange(len(self.labels))
        places = places[x.group == 0] if isinstance(x, rows.Ragged) else places
        return Block(rows.some(x, count), self.labels_at(places[:count]))

    def taken(self, index: Tensor) -> "Examples":
        inputs, labels = zip(*((b.inputs, b.labels) for b in self.blocks(index)), strict=True)
        joined = np.concatenate(labels).reshape(-1, *self.labels.shape[1:])
        return replace(self, inputs=rows.stacked(inputs), labels=joined)

    def as_read(self, keys: Sequence[str] | None) -> "Examples":
        """With the doubts of a model that reads only these entries: an id must not hide copies."""
        if keys is None or self.findings.doubts:
            return self
        repeats = Repeats()
        for block in self.blocks(torch.arange(len(self.labels))):
            repeats.add(only(block, keys))
        doubts = tuple(doubt + DECLARE_EXAMPLES for doubt in repeats.doubts())
        declared = self.findings.declared
        return self if declared else replace(self, findings=replace(self.findings, doubts=doubts))


def gathered(
    data: Any,
    independent_examples: bool = False,
    progress: bool = False,
    columns: Sequence[Names] = (),
) -> Examples:
    """Call this outside `seeded`, so that data that is simulated is new each time."""
    reading = Reading(data, independent_examples, BLOCK, columns)
    parts, labels, tensors = [], [], True
    with bar("reading", reading.source.total, progress, "example") as shown:
        for block in reading:
            if not block.has_rows:
                raise ValueError(
                    "to be split and trained on, every input must have one row for each example. "
                    "Put the batch axis first, and pack sequences inside the model."
                )
            tensors &= are_tensors(block)
            parts.append(rows.mapped(_stored, block.inputs))
            labels.append(block.labels)
            shown.update(len(block))
    given = np.concatenate(labels)
    flat = one_each(given, 0) if given.size == len(given) else given  # a loss may take several
    return Examples(rows.stacked(parts), flat, reading.findings(), tensors, given.shape[1:])


def are_tensors(block: Block) -> bool:
    return all(isinstance(c, Tensor) and not rows.is_sparse(c) for c in rows.columns(block.inputs))


def _stored(column: Any) -> Any:
    return rows.as_scipy(column) if rows.is_sparse(column) else rows.as_tensor(column)


def split_order(count: int, generator: torch.Generator) -> Tensor:
    """The prior takes the first of these. The order never depends on the examples."""
    return torch.randperm(count, generator=generator)


def scored_rows(count: int, scored: int, seed: int, method: str) -> Tensor:
    """The rows that a certificate of this method and seed scores."""
    with seeded(generator := stream(seed, method)):
        return split_order(count, generator)[count - scored :]
