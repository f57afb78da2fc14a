"""A user's factory and examples as a Task, split at random; and from weights back to a model."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pacgibbs.engine.devices import choose_device
from pacgibbs.engine.losses import CLASSIFICATION
from pacgibbs.engine.task import Split, Task
from pacgibbs.engine.traits import Traits
from pacgibbs.intake import own_call, returned
from pacgibbs.intake.calling import Call, rounds_by_batch, uncompiled
from pacgibbs.intake.copying import evaluated_copy, moved, private_copy
from pacgibbs.intake.data import rows, tables
from pacgibbs.intake.data.examples import Examples, split_order
from pacgibbs.intake.data.labels import Classes, Labels, class_names, is_numbers
from pacgibbs.intake.data.source import Block
from pacgibbs.intake.fresh import Factory, Fresh, Standardised, build
from pacgibbs.intake.heads import READINGS, head_of
from pacgibbs.intake.module import ModuleModel
from pacgibbs.intake.stand_ins import losses_for
from pacgibbs.intake.tally import not_finite
from pacgibbs.intake.user_loss import Loss, in_our_order, require_same_losses
from pacgibbs.intake.ways import model_of
from pacgibbs.sampler import BATCH_SIZE
from pacgibbs.support.precision import exact_float32
from pacgibbs.support.progress import bar
from pacgibbs.support.randomness import seeded, stream
from pacgibbs.support.validation import checked, one_of

_GPU_FLOP = 1e8  # in a step: a few milliseconds of a core


@dataclass(frozen=True)
class Options:
    """The arguments that every method that trains a model shares."""

    prior_ratio: float = 0.0
    independent_weights: bool = False
    classes: Iterable[Any] | None = None
    standardise: bool = False
    single_output: str | None = None
    device: str = "cpu"
    progress: bool = False
    loss: Loss | None = None

    def __post_init__(self) -> None:
        checked("prior_ratio", self.prior_ratio, "lie in [0, 1)", lambda x: (x >= 0) & (x < 1))
        one_of("device", self.device, ("auto", "cpu", "cuda"))
        one_of("standardise", self.standardise, (True, False))
        one_of("single_output", self.single_output, READINGS)
        object.__setattr__(self, "loss", in_our_order(self.loss))
        object.__setattr__(self, "classes", class_names(self.classes))
        if self.standardise and not self.prior_ratio:
            raise ValueError(
                "standardise reads the prior's share of the examples, so it needs a prior_ratio "
                "above 0. With none, scale the columns by constants that you knew beforehand."
            )


@dataclass(frozen=True)
class Problem:
    task: Task
    model: ModuleModel  # the task's
    sample: Tensor  # the indices that the bound scores
    prior_sample: Tensor  # the others
    fresh: Fresh  # its module gets the buffers that the prior learns, and never runs
    examples: Examples
    names: Labels
    options: Options
    unregistered: list[str] = field(default_factory=list)  # what training read

    @property
    def readable(self) -> Tensor:
        """The examples that may settle how training goes: the prior's, if it has any."""
        return self.prior_sample if len(self.prior_sample) else self.sample

    @torch.no_grad()
    def module(self, weights: Tensor) -> nn.Module:
        """A new module on the CPU with these weights, after its own `eval()`."""
        module = private_copy(self.fresh.module)
        parameters = dict(module.named_parameters())
        for name, layer in self.model.layers(weights).items():
            parameters[name].copy_(layer)
        return evaluated_copy(module)

    def remind(self, module: nn.Module) -> nn.Module:
        """Let it take the examples as the user has them."""
        columns, were_tensors = self.examples.findings.columns, self.examples.were_tensors
        returned.remind(module, self.fresh.call, columns, self.names, were_tensors)
        return module

    def split_of(self, examples: Examples) -> Split:
        """Other examples, such as a test set, as this model reads them."""
        require_finite(self.fresh.module, self.fresh.call, examples)
        labels = targets_of(examples, Classes(self.names), self.fresh.outputs, self.options.loss)
        return split_for(self.model, examples, labels)

    @property
    def scores_classes(self) -> bool:
        """Whether the labels are classes, and the model has a score for each."""
        labels = self.task.train.labels
        are_places = labels.dtype == torch.long and labels.ndim == 1
        return not self.options.loss or (self.fresh.outputs > 1 and are_places)

    def require_suits(self, name: str, traits: Traits) -> None:
        if traits.needs_classes and not self.scores_classes:
            raise ValueError(f"the measure {name} needs classes, and a score for each")


@contextmanager
def training_context(generator: torch.Generator) -> Iterator[None]:
    with seeded(generator), torch.inference_mode(False), torch.enable_grad(), uncompiled():
        yield


@contextmanager
def prepared(
    factory: Factory,
    examples: Examples,
    options: Options,
    generator: torch.Generator,
    classes: Classes | None = None,
) -> Iterator[Problem]:
    """The problem, and the context in which to train on it."""
    if options.device == "auto" and not suits_gpu(factory, examples, options):
        options = replace(options, device="cpu")
    choose_device(options.device)  # before anything is seeded
    with training_context(generator):
        problem = prepare(factory, examples, options, generator, classes=classes)
        with exact_float32():
            yield problem


def prepare(
    factory: Factory,
    examples: Examples,
    options: Options,
    generator: torch.Generator,
    together: bool = False,
    classes: Classes | None = None,
) -> Problem:
    """Build the model, and split the examples at random. Call this inside `training_context`.

    `classes` is for a model that is trained already, and so has given its outputs a meaning.
    """
    device, count = choose_device(options.device), len(examples.labels)
    for_prior = round(options.prior_ratio * count)
    if options.prior_ratio and not 2 <= for_prior < count:
        raise ValueError(
            f"{count} examples are too few to split with prior_ratio {options.prior_ratio}"
        )
    order, few = split_order(count, generator), rows.some(examples.inputs, 8)
    fresh = build(factory, few, options.independent_weights, options.standardise)
    if isinstance(fresh.module, Standardised) and options.standardise:
        fresh.module.learn(examples.inputs[order[:for_prior]])
    if options.independent_weights:
        _require_columns(returned.columns_of(fresh.module), examples.findings.columns)
    if device.type == "cuda" and options.device == "auto" and not _runs_on(device, fresh, few):
        device = torch.device("cpu")
    placed = replace(fresh, module=moved(private_copy(fresh.module), device))
    readable = order[: for_prior or count]  # whatever settles the prior's training reads only these
    trial, block = private_copy(fresh.module), max(examples.blocks(readable[:8]), key=len)
    with seeded(stream("checks")):
        reading = options.single_output or fresh.reading
        head = head_of(lambda: fresh.call(trial, block.inputs), len(block), reading)

    classes = classes or _classes_of(examples, fresh, options)
    labels, losses = targets_of(examples, classes, fresh.outputs, options.loss), CLASSIFICATION
    if options.loss:
        as_given = _labels_behind(examples, classes, fresh.outputs)
        losses = losses_for(options.loss, labels[readable], as_given, fresh.row, head)
    train = split_for(ModuleModel(placed.module, fresh.call), examples, labels)
    with exact_float32():
        require_usable(placed.module, fresh.call, examples, bool(options.loss))
        model = model_of(placed, train.inputs, head, losses, together)
        if options.loss:
            _require_losses(options.loss, placed, model, train, examples)
        with bar("frozen layers", count, options.progress, "example") as shown:
            train = replace(train, inputs=model.remember(train.inputs, shown.update))
    prior_sample, sample = order.to(device).split([for_prior, count - for_prior])
    task, as_read = Task(model, train), examples.as_read(fresh.call.keys)
    return Problem(task, model, sample, prior_sample, fresh, as_read, classes.names, options)


def suits_gpu(factory: Factory, examples: Examples, options: Options, chains: int = 1) -> bool:
    """Whether a step has enough arithmetic to repay its launches. No clock decides, so results
    repeat.
    """
    if not torch.cuda.is_available():
        return False
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    few = rows.some(examples.inputs, 8)
    with training_context(stream("trial")):
        fresh = build(factory, few, options.independent_weights, options.standardise)
        with FlopCounterMode(display=False) as counter:
            fresh.call(fresh.module, few)
    weights = sum(each.numel() for each in fresh.module.parameters() if each.requires_grad)
    # The count leaves out some layers, such as recurrent ones, which use each weight at least once.
    each = max(counter.get_total_flops() / rows.count_of(few), 2 * weights)
    return 3 * BATCH_SIZE * chains * each >= _GPU_FLOP


def targets_of(examples: Examples, classes: Classes, outputs: int, loss: Loss | None) -> Tensor:
    """What a task holds for labels: the classes' positions, or the numbers of a regression."""
    if loss and is_numbers(examples.labels) and not classes.given:
        return torch.from_numpy(examples.labels.copy())
    positions = classes.positions(examples.labels, 0, max(outputs, 2))
    classes.finish()
    return torch.from_numpy(positions)


def _labels_behind(examples: Examples, classes: Classes, outputs: int) -> Callable[[Tensor], Any]:
    """The way back from `targets_of`, to labels with the user's own values, type and shape."""
    shape = -1, *examples.label_shape
    if not is_numbers(examples.labels):
        words = np.array(classes.names or [*map(str, range(max(outputs, 2)))], object)
        words = words if examples.labels.dtype == object else words.astype(str)
        return lambda targets: words[targets.cpu().numpy()].reshape(shape)
    if not classes.given:
        return lambda targets: targets.reshape(shape)
    numbers = torch.from_numpy(np.array(classes.names).astype(examples.labels.dtype))
    return lambda targets: numbers.to(targets.device)[targets].reshape(shape)


@torch.no_grad()
def _require_losses(
    loss: Loss, fresh: Fresh, model: ModuleModel, train: Split, examples: Examples
) -> None:
    """Hold what a task counts to the user's own loss, on their own model and labels."""
    index = torch.arange(min(len(examples.labels), 64))
    if isinstance(examples.inputs, rows.Ragged):
        index = index[examples.inputs.group[index] == 0]
    block = next(examples.blocks(index))
    twin = ModuleModel(private_copy(fresh.module), fresh.call, model.head, model.losses)
    with seeded(stream("checks")):
        counted = Task(twin, train).scores(twin.weights(), train, index.to(twin.device)).error
        outputs = fresh.call(private_copy(fresh.module), block.inputs)
        require_same_losses(loss, outputs, block, counted.cpu().numpy())


def split_for(model: ModuleModel, examples: Examples, labels: Tensor) -> Split:
    def ready(column: Any) -> Any:
        return model.call.prepared(model.module, column) if isinstance(column, Tensor) else column

    inputs = rows.each_shape(lambda group: rows.mapped(ready, group), examples.inputs)
    return Split(inputs, labels.to(model.device))


@torch.no_grad()
def require_usable(module: nn.Module, call: Call, examples: Examples, any_labels: bool) -> None:
    """The checks that can save a long training from being refused at its end."""
    require_finite(module, call, examples)
    with seeded(stream("checks")):
        copied, call = private_copy(module), replace(call, singly=rounds_by_batch(module))
        spots, trial = own_call.Spots(), examples.some(16)
        spots.add(trial, own_call.require_repeatable(copied, call, trial))
        own_call.alone(copied, call, spots.chosen(8), len(trial))
        if examples.findings.flat:
            own_call.require_one_label(copied, call, examples.some(128), any_labels)


@torch.no_grad()
def require_finite(module: nn.Module, call: Call, examples: Examples) -> None:
    """A missing value is fine if the model deals with it."""
    x, suspects = examples.inputs, set[int]()
    for number, group in enumerate(x.groups if isinstance(x, rows.Ragged) else [x]):
        for column in rows.columns(group):
            if isinstance(column, Tensor) and column.is_floating_point():
                bad = (~column.reshape(len(column), -1).sum(1).isfinite()).nonzero()[:16, 0]
                ragged = isinstance(x, rows.Ragged)
                suspects |= {*((x.group == number).nonzero()[bad, 0] if ragged else bad).tolist()}
    model = ModuleModel(private_copy(module), call) if suspects else None
    for row in sorted(suspects):
        assert model
        block: Block = next(examples.blocks(torch.tensor([row, row])))
        inputs = rows.copied(call.prepared(module, block.inputs))
        if not (model.outputs(model.weights(), inputs) < math.inf).all():
            raise not_finite(block, 0, row)


@torch.no_grad()
def _runs_on(device: torch.device, fresh: Fresh, inputs: Any) -> bool:
    try:
        fresh.call(moved(private_copy(fresh.module), device), inputs)
    except (RuntimeError, TypeError) as error:  # it makes a tensor on the CPU, say
        warnings.warn(f"Using the CPU: the model fails on the GPU ({error})", stacklevel=1)
        return False
    return True


def _require_columns(own: list[tables.Names], given: list[tables.Names]) -> None:
    if own and given and own != given:
        what = tables.difference(given[0], own[0])
        raise ValueError(f"the table has other columns than the model was certified on: {what}")


def _classes_of(examples: Examples, fresh: Fresh, options: Options) -> Classes:
    """A model that is trained here can learn any order, so words go in sorted order.

    That needs one word for each output, or the scored examples would decide what the outputs mean.
    """
    given = class_names(options.classes)
    own = returned.classes_of(fresh.module) if options.independent_weights else None
    if given or own or is_numbers(examples.labels):
        return Classes(given, own)
    words = examples.findings.categories or tuple(
        sorted({*examples.labels.ravel().tolist()}, key=str)
    )
    digits = tuple(map(str, range(max(fresh.outputs, 2))))
    return Classes(digits if set(words) < set(digits) else words)
