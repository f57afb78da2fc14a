"""`evaluate`: any measures on any trained models."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pacgibbs import measures as built_in
from pacgibbs.arguments import explained
from pacgibbs.devices import choose_device, exact_float32
from pacgibbs.intake import returned, rows
from pacgibbs.intake.calling import as_matrix, ends_in_sigmoid, find_call
from pacgibbs.intake.copying import copy_on, private_copy
from pacgibbs.intake.digest import name_of
from pacgibbs.intake.examples import Examples, gathered
from pacgibbs.intake.fresh import Fresh
from pacgibbs.intake.labels import Classes, class_names
from pacgibbs.intake.module import ModuleModel, model_of
from pacgibbs.intake.problem import (
    Options,
    require_finite,
    require_usable,
    scores_classes,
    split_for,
    suits_gpu,
    targets_of,
    training_context,
)
from pacgibbs.intake.tally import READINGS
from pacgibbs.intake.user_loss import Loss, losses_for, require_loss
from pacgibbs.losses import CLASSIFICATION
from pacgibbs.measure_names import BUILT_IN
from pacgibbs.measures import Measure
from pacgibbs.progress import bar
from pacgibbs.protocols import PROTOCOLS, Protocol
from pacgibbs.randomness import stream
from pacgibbs.task import Task
from pacgibbs.validation import one_of

_RISKS = ("empirical_risk", "test_risk", "generalisation_gap")
_NEEDS_REFERENCE = "reads the starting weights: pass references, with each model as it began"


@explained
def evaluate(
    models: nn.Module | Iterable[nn.Module] | Mapping[Any, nn.Module],
    data: Any,
    test: Any = None,
    *,
    measures: Sequence[str | Measure] | Mapping[str, str | Measure] | None = None,
    references: Any = None,
    protocol: str = "released",
    loss: Loss | None = None,
    classes: Iterable[Any] | None = None,
    single_output: str | None = None,
    device: str = "auto",
    progress: bool = True,
) -> pd.DataFrame:
    """Compute complexity measures, and risks, for models that are already trained.

    Args:
        models: One trained module, a list of them, or a dict by name.
        data: The examples that they were trained on: a pair `(x, y)`, a Dataset or a DataLoader.
        measures: Names or functions, as a list or as a dict by column. By default every built-in
            measure that applies.
        references: The weights from which training began, for a measure that reads them: a module
            or a state dict, for all the models or for each.

    Returns:
        A DataFrame with a row for each model. It has a column for each measure, `empirical_risk`,
        and with `test` also `test_risk` and `generalisation_gap`.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> table = evaluate({"mine": torch.nn.Linear(3, 2)}, data, measures=["par_norm", "margin"])
        >>> list(table)
        ['par_norm', 'margin', 'empirical_risk']
    """
    one_of("protocol", protocol, PROTOCOLS)
    one_of("single_output", single_output, READINGS)
    require_loss(loss)
    named, names = _by_name(models), class_names(classes)
    starts, wanted = _references(references, named), _measures(measures)
    columns = returned.columns_of(next(iter(named.values())))
    examples = gathered(data, True, progress, columns)
    tested = None if test is None else gathered(test, True, progress, examples.findings.columns)
    first = next(iter(named.values()))
    trains = any(each.requires_grad for each in first.parameters())
    narrow = device == "auto" and trains and not suits_gpu(first, examples, Options(0, True))
    chosen, found = choose_device("cpu" if narrow else device), []
    with (
        training_context(stream("evaluate")),
        bar("evaluating", len(named), progress, "model") as shown,
    ):
        for name, module in named.items():
            if returned.columns_of(module) != columns:
                raise ValueError(f"model {name!r} was certified on other columns than the first")
            task = _task(module, examples, tested, names, single_output, loss, chosen)
            with exact_float32():
                found.append(_row(task, starts.get(name), wanted, PROTOCOLS[protocol]))
            shown.update()
    table = pd.DataFrame(found, pd.Index(list(named)))
    return table[[*(c for c in table if c not in _RISKS), *(c for c in _RISKS if c in table)]]


def _by_name(models: Any) -> dict[Any, nn.Module]:
    several = isinstance(models, Iterable) and not isinstance(models, nn.Module)
    named = (
        dict(models)
        if isinstance(models, Mapping)
        else dict(enumerate(models if several else [models]))
    )
    if not named:
        raise ValueError("models is empty")
    for name, each in named.items():
        if not isinstance(each, nn.Module):
            raise ValueError(
                f"model {name!r} must be a torch.nn.Module, not a {type(each).__name__}"
            )
    return named


def _references(references: Any, models: Mapping[Any, nn.Module]) -> dict[Any, Any]:
    """Each model's starting weights, as a module or a state dict."""
    if references is None:
        return {}
    is_mapping = isinstance(references, Mapping)
    if isinstance(references, nn.Module) or (
        is_mapping and all(map(torch.is_tensor, references.values()))
    ):
        return dict.fromkeys(models, references)
    listed: Any = references if is_mapping else list(references)
    if len(listed) != len(models) or (is_mapping and listed.keys() != models.keys()):
        raise ValueError(f"references must be one module, or one for each of {list(models)}")
    return dict(listed) if is_mapping else dict(zip(models, listed, strict=True))


def _measures(measures: Any) -> dict[str, str | Measure] | None:
    if measures is None or isinstance(measures, Mapping):
        pairs = None if measures is None else list(measures.items())
    else:
        listed = [measures] if isinstance(measures, str) or callable(measures) else list(measures)
        names = [name_of(each) for each in listed]
        pairs = [
            (f"{name} ({names[: i + 1].count(name)})" if names.count(name) > 1 else name, each)
            for i, (name, each) in enumerate(zip(names, listed, strict=True))
        ]
    for name, _ in pairs or ():
        if name in _RISKS:
            raise ValueError(f"a measure cannot be named {name!r}, which is another column")
    return None if pairs is None else dict(pairs)


def _task(
    trained: nn.Module,
    examples: Examples,
    tested: Examples | None,
    names: Any,
    single_output: str | None,
    loss: Loss | None,
    device: torch.device,
) -> Task:
    module, few = copy_on(trained, device), rows.some(examples.inputs, 8)
    if not any(each.requires_grad for each in module.parameters()):  # frozen for inference
        module.requires_grad_(True)
    if not any(True for _ in module.parameters()):
        raise ValueError("a model has no parameters to measure")
    call = find_call(trial := private_copy(module), few, rows.count_of(few))
    outputs = as_matrix(call(trial, few), rows.count_of(few)).shape[1]
    sigmoid = ends_in_sigmoid(trial, call, few)
    probability = single_output == "probability" or (sigmoid and not single_output)
    classes = Classes(names, returned.classes_of(trained), examples.findings.categories)
    labels = targets_of(examples, classes, outputs, loss)
    losses = losses_for(loss, labels, outputs, probability) if loss else CLASSIFICATION
    require_usable(module, call, examples, bool(loss))
    plain, test = ModuleModel(module, call), None
    train = split_for(plain, examples, labels)
    if outputs == 1 and not (loss or single_output or sigmoid):
        _require_logits(plain, train.inputs, train.every)
    if tested:
        require_finite(module, call, tested)
        test = split_for(plain, tested, targets_of(tested, Classes(classes.names), outputs, loss))
    fresh = Fresh(module, call, outputs, sigmoid, True, (), {})
    return Task(model_of(fresh, train.inputs, probability, losses, False), train, test)


def _require_logits(model: ModuleModel, x: Any, index: Tensor) -> None:
    scores = model.scores(model.weights()[None], x, index[None])[0, :, 1]
    if 0 <= scores.min() <= scores.max() <= 1:
        raise ValueError(
            "a model's single output lies in [0, 1], but it does not end in a sigmoid. Pass "
            'single_output="probability" for class 1 above 0.5, or "logit" for above 0.'
        )


def _row(
    task: Task, start: Any, wanted: Mapping[str, str | Measure] | None, protocol: Protocol
) -> dict[str, float]:
    assert isinstance(task.model, ModuleModel)
    weights = task.model.weights()
    train, test = task.all_scores(weights)
    reference = (
        torch.full_like(weights, math.nan) if start is None else _flat(start, task).to(weights)
    )
    obstacles = {name: _obstacle(name, task, train.logits.shape[1], start) for name in BUILT_IN}
    wanted = (
        {name: name for name, why in obstacles.items() if not why} if wanted is None else wanted
    )

    def value(measure: Measure, reference: Tensor) -> float:
        def as_float(
            h: built_in.Hypotheses,
        ) -> Tensor:  # nothing is descended, so any number will do
            return torch.as_tensor(measure(h), dtype=torch.float64)

        return task.whole(as_float, weights, reference, task.train.every, protocol, train, test)

    row = {}
    for name, given in wanted.items():
        if isinstance(given, str) and obstacles.get(given):
            raise ValueError(f"the measure {given} {obstacles[given]}")
        measure = built_in.named(given, protocol) if isinstance(given, str) else given
        row[name] = value(measure, reference)
        if start is None and math.isnan(row[name]) and not math.isnan(value(measure, weights / 2)):
            raise ValueError(f"the measure {name} {_NEEDS_REFERENCE}")
    row["empirical_risk"] = float(train.error.mean())
    if test:
        row["test_risk"] = float(test.error.mean())
        row["generalisation_gap"] = row["test_risk"] - row["empirical_risk"]
    return row


def _obstacle(name: str, task: Task, outputs: int, start: Any) -> str:
    """Why a built-in measure does not apply, if it does not."""
    traits, matrices = BUILT_IN[name], any(len(shape) > 1 for shape in task.model.shapes.values())
    reasons = {
        _NEEDS_REFERENCE: traits.reads_reference and start is None,
        "reads a test set: pass one": traits.reads_test_set and task.test is None,
        "needs classes, and a score for each": traits.needs_classes
        and not scores_classes(task, outputs),
        "needs a matrix of weights": name == "spectral_product" and not matrices,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _flat(start: Any, task: Task) -> Tensor:
    state = start.state_dict() if isinstance(start, nn.Module) else start
    for name, shape in task.model.shapes.items():
        if (
            not isinstance(state, Mapping)
            or tuple(getattr(state.get(name), "shape", [-1])) != shape
        ):
            raise ValueError(
                f"a reference must be like its model, but has no {name!r} of shape {shape}"
            )
    return torch.cat([state[name].detach().flatten() for name in task.model.shapes])
