"""Scoring a model for a certificate. Every method ends here, and so meets `checks.CHECKS`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from pacgibbs.certificates import behaviour, probes
from pacgibbs.certificates.checks import CHECKS, Evidence, Training, trial_of
from pacgibbs.intake import own_call
from pacgibbs.intake.calling import Call, find_call, is_light, rounds_by_batch, uncompiled
from pacgibbs.intake.copying import evaluated_copy, registered
from pacgibbs.intake.data import rows
from pacgibbs.intake.data.examples import are_tensors
from pacgibbs.intake.data.labels import Classes, class_names
from pacgibbs.intake.data.reading import Findings, Reading, row_sums
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.heads import reading_of
from pacgibbs.intake.reads import Reads
from pacgibbs.intake.returned import classes_of, columns_of
from pacgibbs.intake.tally import Count, Tally
from pacgibbs.intake.user_loss import Loss
from pacgibbs.support.precision import BLOCK, exact_float32
from pacgibbs.support.progress import bar
from pacgibbs.support.randomness import seeded, stream

_LARGE_BLOCK = 1024  # an estimator's call, or a light module's, costs much more than its rows do
_SINGLY = (
    "Dynamic quantisation rounds by the whole batch, so each example was scored alone. "
    "The bound is for the model called in that way."
)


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
    trial = trial_of(first)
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
    trial = trial_of(first)
    call = replace(call, singly=rounds_by_batch(model) and first.has_rows)
    with uncompiled(), exact_float32():
        with seeded(stream("checks")):
            scored, twin = evaluated_copy(model), evaluated_copy(model)
            reads = Reads(scored)
            reading = reading_of(call(scored, trial.inputs, reads), reads)
            on_trial = own_call.require_repeatable(scored, call, trial)
        warnings = _note_reading(tally, reading)
        if call.singly:
            warnings.append(_SINGLY)

        spots, shapes = own_call.Spots(), set()
        sums: dict[str, Any] = defaultdict(float)
        for block in chain([first], rest):
            # Branches may read other values on other examples, so all of them are watched.
            outputs = call(scored, block.inputs, reads if training else None)
            if block is first:
                on_first = own_call.values_of(outputs, len(block))
            spots.add(block, outputs)
            tally.add(outputs, block)
            for each, values in tally.latest.items():
                sums[each] += row_sums(block, values)
            shapes.add(probes.row_shapes(block.inputs))
            shown.update(len(block))

        with seeded(stream("checks")):
            seen = Evidence(
                own=model,
                scored=scored,
                twin=twin,
                call=call,
                reads=reads,
                training=training,
                data=findings(),
                first=first,
                on_trial=on_trial,
                on_first=on_first,
                spots=spots,
                tally=tally,
                outline=probes.outline_of(first.inputs, list(shapes)),
            )
            doubts = [doubt for check in CHECKS for doubt in check(seen) or ()]
    read_as = None if tally.loss else "labels" if tally.gives_labels else tally.reading
    found = behaviour.behaviour_of(twin, call, seen.outline, seen.responses, read_as)
    if trace := behaviour.trace_of(twin, found):
        # A model may branch on the length of its input, and the probes have only one.
        found |= {"unused": trace.unused, "operations": trace.digest if len(shapes) == 1 else None}
    return Scored(
        model=scored,
        tally=tally,
        behaviour=found,
        findings=seen.data,
        device=next(iter(registered(scored).values()), torch.empty(0)).device.type,
        doubts=tuple(doubts),
        warnings=tuple(warnings),
        sums=sums[tally.reading].round(6).tolist(),
        tried=spots.kept
        or [(replace(first, inputs=rows.copied(first.inputs), whole=True), on_first)],
    )


def score_held_out(
    model: Any,
    data: Any,
    *,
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


def _note_reading(tally: Tally, reading: str | None) -> list[str]:
    if tally.loss or tally.single_output or not reading:
        return []
    tally.single_output = reading
    return [
        f"The model ends in a sigmoid, so its output is read as a {reading.replace('_', '-')}, "
        f'with class 1 above even odds. Pass single_output="{reading}" to say so yourself.'
    ]
