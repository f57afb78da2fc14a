"""What is asked of a model once it has been scored. Four things must hold.

1. Nothing that has seen the scored examples gets in unpaid.
2. The weights that are scored and returned are those that the bound pays for.
3. The errors counted are those of the user's own call, on every example.
4. The certificate vouches only for the model that it scored.

What is known to fail raises a ValueError. What cannot be told becomes a doubt, and a certificate
with a doubt is not rigorous.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs.certificates import behaviour, probes
from pacgibbs.intake import own_call
from pacgibbs.intake.calling import Call
from pacgibbs.intake.copying import registered
from pacgibbs.intake.data.reading import Findings
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.fresh import DECLARE
from pacgibbs.intake.reads import Reads, address
from pacgibbs.intake.tally import Tally
from pacgibbs.intake.user_loss import require_same_losses

_TRIAL = 16  # examples on which a model is tried again


@dataclass(frozen=True)
class Training:
    """What is known of a model that was trained here."""

    paid_for: Mapping[str, Tensor]  # the trainable parameters
    declared: bool  # the caller vouches for all its other values
    unregistered: tuple[str, ...]  # what its initialisation and its training read


@dataclass(frozen=True)
class Evidence:
    own: Any  # the user's object
    scored: Any  # the copy that met the examples
    twin: Any  # a copy that has not run, and so shows what examples change
    call: Call
    reads: Reads  # of `scored`
    training: Training | None
    data: Findings
    first: Block
    on_trial: Any  # the outputs on `trial_of(first)`, before the scoring
    on_first: Any
    spots: own_call.Spots
    tally: Tally
    outline: probes.Outline

    @cached_property
    def responses(self) -> dict[int, Any]:
        """The twin's, to made-up inputs."""
        return behaviour.responses(self.twin, self.call, self.outline, behaviour.usable_sets())


def trial_of(first: Block) -> Block:
    return first.taken(slice(_TRIAL)) if first.has_rows and not first.whole else first


# 1. Nothing that has seen the scored examples gets in unpaid.


def _unpaid_values(seen: Evidence) -> list[str]:
    if seen.training is None or seen.training.declared:
        return []
    if not (
        found := list(dict.fromkeys([*seen.reads.unregistered(), *seen.training.unregistered]))
    ):
        return []
    return [
        f"The model reads values that are neither parameters nor buffers: {'; '.join(found[:4])}. "
        f"They were not drawn afresh, and may have been fitted to the data. {DECLARE} To have "
        "them trained, make them parameters of the model."
    ]


def _require_no_memory(seen: Evidence) -> None:
    trial = trial_of(seen.first)
    after = behaviour.responses(seen.scored, seen.call, seen.outline, list(seen.responses))
    again = own_call.values_of(seen.call(seen.scored, trial.inputs), len(trial))
    if not (behaviour.agree(seen.responses, after) and own_call.same(seen.on_trial, again)):
        raise ValueError(
            "the model changed while it was being scored: it learns from the examples that "
            "it is shown. Turn off any adaptation or memory in evaluation mode."
        )


# 2. The weights that are scored and returned are those that the bound pays for.


def _changed_weights(seen: Evidence) -> list[str]:
    scored, training = seen.scored, seen.training
    expected = registered(seen.twin) | dict(training.paid_for if training else {})
    buffers = dict(scored.named_buffers()) if isinstance(scored, nn.Module) else {}
    changed = [
        name
        for name, tensor in registered(scored).items()
        if name in expected and not equal(tensor, expected[name])
    ]
    for name in (name for name in changed if name in buffers):
        raise ValueError(
            f"the model changed its buffer {name!r} while it was being scored. "
            "Update it in training mode only."
        )
    return [
        f"The model rewrites its parameter {name!r} as it runs, so the weights that are returned "
        "are not quite those that were certified. Apply the constraint to a copy instead."
        for name in changed[:1]
    ]


def equal(one: Tensor, other: Tensor) -> bool:
    if nn.parameter.is_lazy(other):
        return True
    one, other = (
        each.dequantize() if each.is_quantized else each.to_dense() for each in (one, other)
    )
    return one.shape == other.shape and torch.equal(one.nan_to_num(), other.to(one).nan_to_num())


# 3. The errors counted are those of the user's own call, on every example.


def _require_clear_inputs(seen: Evidence) -> None:
    own_call.require_its_columns(seen.twin, seen.call, seen.first)
    if seen.data.flat and not seen.training:
        own_call.require_one_label(seen.twin, seen.call, seen.first, bool(seen.tally.loss))


def _other_outputs(seen: Evidence) -> list[str]:
    """The user's object is called only after a copy has borne the same treatment."""
    call, spots, batch, ways = seen.call, seen.spots, len(seen.first), seen.data.regroupings
    # A batch that puts time first may seem to have rows, but its parts do not.
    parts = (part for way in ways or () for _, apart in way for part in apart)
    by_rows = all(part.has_rows for part in parts) and (spots.kept or (ways is None and batch > 1))
    if by_rows:
        own_call.alone(seen.twin, call, spots.chosen(8), batch)
    with own_call.borrowed(seen.own):
        own_call.require_same_as_copy(seen.own, call, seen.first, seen.on_first)
        doubts = own_call.alone(seen.own, call, spots.chosen(), batch) if by_rows else []
        if ways is not None:
            doubts += own_call.regrouped(seen.scored, seen.own, call, ways)
    return list(dict.fromkeys(doubts))


def _require_own_losses(seen: Evidence) -> None:
    if seen.tally.loss and seen.tally.first_losses is not None:
        with own_call.borrowed(seen.own):
            outputs = seen.call(seen.own, seen.first.inputs)
        require_same_losses(seen.tally.loss, outputs, seen.first, seen.tally.first_losses)


def _unclear_outputs(seen: Evidence) -> list[str]:
    tally, model, doubts = seen.tally, seen.own, []
    regressor = tally.is_single and hasattr(model, "predict") and not isinstance(model, nn.Module)
    if tally.is_ambiguous() or (regressor and not tally.single_output):
        doubts.append(
            f"The model's single output was read as a {tally.reading}, but that is a guess: it "
            'does not end in a sigmoid. Pass single_output="probability" for class 1 above 0.5, '
            'or "logit" for above 0.'
        )
    other_widths = tally.other_widths - {tally.width}
    if tally.width and (labels := max(tally.count.examples) + 1) in other_widths:
        doubts.append(
            f"The model's first output was read as {tally.width} scores, but the labels suit "
            f"another of its outputs, with {labels}. Return the scores first."
        )
    return doubts


# 4. The certificate vouches only for the model that it scored.


def _shared_values(seen: Evidence) -> list[str]:
    """A tensor that two private copies both read is private to neither."""
    reads, twin_reads = seen.reads, Reads(seen.twin)
    seen.call(seen.twin, trial_of(seen.first).inputs, twin_reads)
    others = {address(tensor) for tensor in twin_reads.strays}
    shared = [tensor for tensor in reads.strays if address(tensor) in others]
    modules = reads.model.modules() if isinstance(reads.model, nn.Module) else ()
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        shared = [tensor for tensor in shared if tensor.requires_grad]  # a graph's constants
    return [
        f"The model reads {reads.named(tensor)} that could not be copied with it, so "
        "certificate.model will change if that does. Make it an attribute of the model."
        for tensor in shared[:1]
    ]


# The order matters: the twin's weights are read before it runs, and it is probed before it meets
# an example.
CHECKS: tuple[Callable[[Evidence], Iterable[str] | None], ...] = (
    _unpaid_values,
    _changed_weights,
    _require_no_memory,
    _require_clear_inputs,
    lambda seen: seen.data.doubts,
    _other_outputs,
    _require_own_losses,
    lambda seen: seen.tally.classes.finish(),
    _unclear_outputs,
    _shared_values,
)
