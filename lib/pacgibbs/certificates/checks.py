"""Scoring a model for a certificate. Every method ends here, where four things are checked.

1. Nothing that has seen the scored examples gets in unpaid.
2. The weights that are scored and returned are those that the bound pays for.
3. The errors counted are those of the user's own call, on every example.
4. The certificate vouches only for the model that it scored.

What is known to fail raises a ValueError. What cannot be told becomes a doubt, and a certificate
with a doubt is not rigorous.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pacgibbs.certificates import behaviour, probes
from pacgibbs.intake import own_call
from pacgibbs.intake.calling import Call, find_call, is_light, rounds_by_batch, uncompiled
from pacgibbs.intake.copying import evaluated_copy, registered
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.examples import are_tensors
from pacgibbs.intake.data.labels import Classes, class_names
from pacgibbs.intake.data.reading import Findings, Reading, row_sums
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.fresh import DECLARE
from pacgibbs.intake.heads import reading_of
from pacgibbs.intake.reads import Reads, address
from pacgibbs.intake.returned import classes_of, columns_of
from pacgibbs.intake.tally import Count, Tally
from pacgibbs.intake.user_loss import Loss, require_same_losses
from pacgibbs.support.precision import BLOCK, exact_float32
from pacgibbs.support.progress import bar
from pacgibbs.support.randomness import seeded, stream

_TRIAL = 16  # examples on which a model is tried again
_LARGE_BLOCK = 1024  # an estimator's call, or a light module's, costs much more than its rows do
_SINGLY = (
    "Dynamic quantisation rounds by the whole batch, so each example was scored alone. "
    "The bound is for the model called in that way."
)


@dataclass(frozen=True)
class Training:
    """What is known of a model that was trained here."""

    paid_for: Mapping[str, Tensor]  # the trainable parameters
    declared: bool  # the caller vouches for all its other values
    unregistered: tuple[str, ...]  # what its initialisation and its training read


@dataclass(frozen=True)
class Scored:
    model: Any
    tally: Tally
    behaviour: behaviour.Behaviour
    findings: Findings
    device: str
    doubts: tuple[str, ...]
    warnings: tuple[str, ...]  # which leave the guarantee standing
    sums: list[float]  # which stand for every prediction, or with a loss for every loss
    tried: list[tuple[Block, Any]]  # some of the examples, with their outputs

    @property
    def count(self) -> Count:
        return self.tally.count


def call_for(model: Any, first: Block, classifies: bool) -> Call:
    trial = _trial(first)
    if not isinstance(model, nn.Module) and not isinstance(trial.inputs, tuple | Mapping):
        return Call("untouched")  # there is only one way, and its own error says most
    with uncompiled(), seeded(stream("checks")):
        return find_call(evaluated_copy(model), trial.inputs, len(trial), classifies)


@torch.no_grad()
def score(
    model: Any,
    blocks: Iterable[Block],
    call: Call,
    findings: Callable[[], Findings],
    tally: Tally,
    shown: Any,
    training: Training | None = None,
) -> Scored:
    """Score a private copy of `model` on `blocks`. `findings` is asked for after the last."""
    first = next(rest := iter(blocks))
    trial, call = _trial(first), replace(call, singly=rounds_by_batch(model) and first.has_rows)
    with uncompiled(), exact_float32():
        with seeded(stream("checks")):
            # The twin meets the probes before any example, and so shows what examples change.
            scored, twin = evaluated_copy(model), evaluated_copy(model)
            reads, twin_reads = Reads(scored), Reads(twin)
            reading = reading_of(call(scored, trial.inputs, reads), reads)
            at_first = own_call.require_repeatable(scored, call, trial)
        warnings = _note_reading(tally, reading)
        if call.singly:
            warnings.append(_SINGLY)

        spots, shapes, of_first = own_call.Spots(), set(), None
        sums: dict[str, Any] = defaultdict(float)
        for block in chain([first], rest):
            # Branches may read other values on other examples, so all of them are watched.
            outputs = call(scored, block.inputs, reads if training else None)
            of_first = own_call.values_of(outputs, len(block)) if block is first else of_first
            spots.add(block, outputs)
            tally.add(outputs, block)
            for each, values in tally.latest.items():
                sums[each] += row_sums(block, values)
            shapes.add(probes.row_shapes(block.inputs))
            shown.update(len(block))

        with seeded(stream("checks")):
            data, outline = findings(), probes.outline_of(first.inputs, list(shapes))
            doubts = _unpaid_values(reads, training) + _changes(twin, scored, training)
            before = behaviour.responses(twin, call, outline, behaviour.usable_sets())
            read_as = None if tally.loss else "labels" if tally.gives_labels else tally.reading
            found = behaviour.behaviour_of(twin, call, outline, before, read_as)
            after = behaviour.responses(scored, call, outline, list(before))
            again = own_call.values_of(call(scored, trial.inputs), len(trial))
            if not (behaviour.agree(before, after) and own_call.same(at_first, again)):
                raise ValueError(
                    "the model changed while it was being scored: it learns from the examples that "
                    "it is shown. Turn off any adaptation or memory in evaluation mode."
                )
            call(twin, trial.inputs, twin_reads)
            own_call.require_its_columns(twin, call, first)
            if data.flat and not training:
                own_call.require_one_label(twin, call, first, bool(tally.loss))
            doubts += data.doubts
            doubts += _own_call(model, scored, twin, call, (first, of_first), spots, data)
            if tally.loss and tally.first_losses is not None:
                with own_call.borrowed(model):
                    own = call(model, first.inputs)
                require_same_losses(tally.loss, own, first, tally.first_losses)
    tally.classes.finish()
    doubts += _unclear_outputs(tally, model) + _shared_values(reads, twin_reads)
    if trace := behaviour.trace_of(twin, found):
        # A model may branch on the length of its input, and the probes have only one.
        found |= {"unused": trace.unused, "operations": trace.digest if len(shapes) == 1 else None}
    tried = spots.kept or [(replace(first, inputs=rows.copied(first.inputs), whole=True), of_first)]
    device = next(iter(registered(scored).values()), torch.empty(0)).device.type
    said, total = (tuple(doubts), tuple(warnings)), sums[tally.reading].round(6).tolist()
    return Scored(scored, tally, found, data, device, *said, total, tried)


def score_held_out(
    model: Any,
    data: Any,
    classes: Iterable[Any] | None,
    single_output: str | None,
    loss: Loss | None,
    by_class: bool,
    independent_examples: bool,
    progress: bool,
) -> Scored:
    """The model on all of `data`, which is read a block at a time."""
    is_module = isinstance(model, nn.Module)
    inputs = data[0] if isinstance(data, tuple) and data else None
    size = BLOCK if is_module and not is_light(model, inputs) else _LARGE_BLOCK
    reading = Reading(data, independent_examples, size, columns_of(model))
    first = next(blocks := iter(reading))
    call = call_for(model, first, loss is None)
    reading.keys = call.keys
    names = Classes(class_names(classes), classes_of(model), reading.source.headings.categories)
    tally = Tally(names, single_output, loss, is_module, by_class)
    with bar("scoring", reading.source.total, progress, "example") as shown:
        found = score(model, chain([first], blocks), call, reading.findings, tally, shown)
    return replace(found, behaviour=found.behaviour | {"tensors": are_tensors(first)})


def _trial(first: Block) -> Block:
    return first.taken(slice(_TRIAL)) if first.has_rows and not first.whole else first


# 1. Nothing that has seen the scored examples gets in unpaid.


def _unpaid_values(reads: Reads, training: Training | None) -> list[str]:
    if training is None or training.declared:
        return []
    if not (found := list(dict.fromkeys((*reads.unregistered(), *training.unregistered)))):
        return []
    return [
        f"The model reads values that are neither parameters nor buffers: {'; '.join(found[:4])}. "
        f"They were not drawn afresh, and may have been fitted to the data. {DECLARE} To have "
        "them trained, make them parameters of the model."
    ]


# 2. The weights that are scored and returned are those that the bound pays for.


def _changes(model: Any, scored: Any, training: Training | None) -> list[str]:
    expected = registered(model) | dict(training.paid_for if training else {})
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


def _own_call(
    model: Any,
    scored: Any,
    twin: Any,
    call: Call,
    first: tuple[Block, Any],
    spots: own_call.Spots,
    data: Findings,
) -> list[str]:
    """The user's object is called only after a copy has borne the same treatment."""
    batch, ways, doubts = len(first[0]), data.regroupings, []
    # A batch that puts time first may seem to have rows, but its parts do not.
    parts = (part for way in ways or () for _, apart in way for part in apart)
    by_rows = all(part.has_rows for part in parts) and (spots.kept or (ways is None and batch > 1))
    if by_rows:
        own_call.alone(twin, call, spots.chosen(8), batch)
    with own_call.borrowed(model):
        own_call.require_same_as_copy(model, call, *first)
        if by_rows:
            doubts += own_call.alone(model, call, spots.chosen(), batch)
        if ways is not None:
            doubts += own_call.regrouped(scored, model, call, ways)
    return list(dict.fromkeys(doubts))


def _note_reading(tally: Tally, reading: str | None) -> list[str]:
    if tally.loss or tally.single_output or not reading:
        return []
    tally.single_output = reading
    return [
        f"The model ends in a sigmoid, so its output is read as a {reading.replace('_', '-')}, "
        f'with class 1 above even odds. Pass single_output="{reading}" to say so yourself.'
    ]


def _unclear_outputs(tally: Tally, model: Any) -> list[str]:
    doubts = []
    regressor = tally.is_single and hasattr(model, "predict") and not isinstance(model, nn.Module)
    if tally.is_ambiguous() or (regressor and not tally.single_output):
        doubts.append(
            f"The model's single output was read as a {tally.reading}, but that is a guess: it "
            'does not end in a sigmoid. Pass single_output="probability" for class 1 above 0.5, '
            'or "logit" for above 0.'
        )
    if tally.width and (seen := max(tally.count.examples) + 1) in tally.other_widths - {
        tally.width
    }:
        doubts.append(
            f"The model's first output was read as {tally.width} scores, but the labels suit "
            f"another of its outputs, with {seen}. Return the scores first."
        )
    return doubts


# 4. The certificate vouches only for the model that it scored.


def _shared_values(reads: Reads, twin_reads: Reads) -> list[str]:
    """A tensor that two private copies both read is private to neither."""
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
