"""Which examples a learned measure has seen. Corollary 5's prior must not read those it scores."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from pacgibbs.intake.data.examples import Examples
from pacgibbs.intake.data.reading import row_digests

_LEARNED_PRIOR = (
    "A prior that is learned by SGLD follows the measure, and must not read the scored examples."
)


@dataclass(frozen=True)
class Seen:
    digest: str | None  # of the whole set, which is all that a file keeps
    rows: frozenset[bytes] | None = None


# Kept apart from the measures, whose contents are a sweep's key.
SEEN: WeakKeyDictionary[Any, Seen] = WeakKeyDictionary()


def seen_in(examples: Examples) -> Seen:
    blocks = examples.blocks(torch.arange(len(examples.labels)))
    rows = frozenset(digest for block in blocks for digest in row_digests(block))
    return Seen(examples.findings.digests["set"], rows)


def require_unseen(measure: Any, examples: Examples) -> list[str]:
    """Raises if the measure learned from these examples. Returns a doubt if that cannot be told."""
    seen = next((each for known, each in SEEN.items() if known is measure), None)
    if seen is None:
        return []
    own = seen_in(examples)
    assert own.rows
    # Rows with little variety are shared by chance. So many that they repeat here say nothing.
    varied = len(own.rows) == len(examples.labels)
    shared = len(own.rows & (seen.rows or frozenset()))
    if seen.digest == own.digest or (shared and varied):
        raise ValueError(
            f"the measure {measure.name!r} learned from these examples. {_LEARNED_PRIOR} Learn it "
            "on other examples, set prior_ratio to 0, or use annealing, which allows this."
        )
    if seen.rows is not None and not shared:
        return []
    return [f"The measure {measure.name!r} may have seen some of these examples. {_LEARNED_PRIOR}"]
