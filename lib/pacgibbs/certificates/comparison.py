"""Is this the model that was certified? It is told by what it does, and never by what it holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from pacgibbs.certificates import behaviour, format_2, weights
from pacgibbs.certificates.behaviour import Behaviour
from pacgibbs.intake import own_call
from pacgibbs.intake.copying import private_copy
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.source import Block

Tried = Sequence[tuple[Block, Any]]  # scored examples, each with the outputs that it got


@dataclass(frozen=True)
class Verdict:
    kind: Literal["another", "same", "untold"]
    reason: str = ""


def without_data(
    known: Behaviour, odd: Sequence[str], tried: Tried, copied: Any, own: Any
) -> Verdict:
    """`copied` is a copy of `own`, and `odd` names its weights that are not as they were stored."""
    trace = behaviour.trace_of(copied, known)
    unused = trace.unused if trace else known.get("unused", [])
    # An adapter that was merged uses other tensors than before, to compute the same.
    if known.get("unused", unused) == unused and (used := [n for n in odd if n not in unused]):
        return Verdict("another", f"its {used[0]!r} has other values, another type, or other ties")
    probing = format_2 if "responses" in known else behaviour
    if known and probing.responds_otherwise(known, private_copy(copied), own):
        return Verdict("another", "it gives other outputs on the certificate's probe inputs")
    if tried and (verdict := _on_examples(known, tried, copied)):
        return verdict
    if trace and trace.digest and trace.digest == known.get("operations"):
        return Verdict("same")
    if known.get("operations"):
        return Verdict("untold", "it runs other operations, as another version of torch may too")
    return Verdict("untold", "the certificate has no list of operations that is the whole model")


def other_weights(copied: Any, stored: weights.Weights, *stored_as: Any) -> list[str]:
    """Weights under other names say nothing of what the model computes."""
    found = weights.encoded(copied, *stored_as) if isinstance(copied, nn.Module) else {}
    return weights.differing(found, stored) if found.keys() == stored.keys() else []


def _on_examples(known: Behaviour, tried: Tried, copied: Any) -> Verdict | None:
    call, reading, alike = behaviour.call_of(known), known["reading"], True
    with behaviour.quietly():
        for block, expected in _in_batches(tried):
            try:
                found = own_call.values_of(call(copied, block.inputs), len(block))
            except Exception as error:  # the user's code may raise anything
                return Verdict("another", f"it fails on examples that were scored, with {error!r}")
            if reading:
                equal = behaviour.choices(found, reading) == behaviour.choices(expected, reading)
            else:
                equal = own_call.same(expected, found, 1e-6)
            if not equal and not own_call.same(expected, found):
                return Verdict("another", "it gives other outputs on examples that were scored")
            alike &= equal
    return Verdict("same") if alike else None  # rounding may have been all


def _in_batches(tried: Tried) -> Tried:
    batches: list[tuple[Block, Any]] = []
    for _, group in groupby(tried, lambda pair: (rows.form(pair[0].inputs), pair[0].whole)):
        blocks, outputs = zip(*group, strict=True)
        if blocks[0].whole or not all(map(_can_be_joined, rows.columns(blocks[0].inputs))):
            batches += zip(blocks, outputs, strict=True)
        else:
            joined = Block(rows.joined([b.inputs for b in blocks]), np.zeros(len(blocks)))
            batches.append((joined, rows.joined(outputs)))
    return batches


def _can_be_joined(column: Any) -> bool:
    return isinstance(column, Tensor | np.ndarray | list) or hasattr(column, "iloc")
