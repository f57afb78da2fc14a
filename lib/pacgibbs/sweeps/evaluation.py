"""`evaluate`: any measures on any trained models."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pacgibbs import measures as built_in
from pacgibbs.engine.task import Task
from pacgibbs.engine.traits import BUILT_IN, by_name, why_nan
from pacgibbs.hypotheses import Hypotheses
from pacgibbs.intake import returned
from pacgibbs.intake.copying import copy_on
from pacgibbs.intake.data.examples import Examples, gathered
from pacgibbs.intake.data.labels import Classes, class_names
from pacgibbs.intake.digest import name_of
from pacgibbs.intake.in_use import with_weights_in_use
from pacgibbs.intake.module import ModuleModel
from pacgibbs.intake.problem import Options, Problem, prepared
from pacgibbs.intake.reads import address
from pacgibbs.intake.selection import with_measured
from pacgibbs.intake.user_loss import Loss
from pacgibbs.measures import Measure
from pacgibbs.protocols import PROTOCOLS, Protocol
from pacgibbs.support.arguments import explained
from pacgibbs.support.progress import bar
from pacgibbs.support.randomness import stream
from pacgibbs.support.validation import one_of

_RISKS = ("empirical_risk", "test_risk", "generalisation_gap")
_NEEDS_REFERENCE = "reads the starting weights: pass references, with each model as it began"
_MOST_WARNINGS = 6


@explained
def evaluate(
    models: nn.Module | Iterable[nn.Module] | Mapping[Any, nn.Module],
    data: Any,
    test: Any = None,
    *,
    measures: Sequence[str | Measure] | Mapping[str, str | Measure] | None = None,
    references: Any = None,
    parameters: str | Iterable[str] | None = None,
    protocol: str = "released",
    loss: Loss | None = None,
    classes: Iterable[Any] | None = None,
    single_output: str | None = None,
    device: str = "auto",
    progress: bool = True,
) -> pd.DataFrame:
    """Compute complexity measures, and risks, for models that are already trained.

    Args:
        models: One trained module, a dict by name, or any iterable of them.
        data: The examples that they were trained on: a pair `(x, y)`, a Dataset or a DataLoader.
        measures: Names or functions, as a list or as a dict by column. By default every built-in
            measure that applies.
        references: The weights from which training began, for a measure that reads them: a module
            or a state dict, for all the models or for each.
        parameters: Which the measures read: names of parameters or of submodules, in which `*`
            stands for anything. By default the trainable ones, or all if none is.

    Returns:
        A DataFrame with a row for each model. It has a column for each measure, `empirical_risk`,
        and with `test` also `test_risk` and `generalisation_gap`. A built-in measure that cannot
        be had for a model is NaN. A warning says why, and so does `attrs["reasons"]`.
        `attrs["weights"]` has the number of weights that were read of each model.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> table = evaluate({"mine": torch.nn.Linear(3, 2)}, data, measures=["par_norm", "margin"])
        >>> list(table)
        ['par_norm', 'margin', 'empirical_risk']
    """
    one_of("protocol", protocol, PROTOCOLS)
    options = Options(
        classes=classes,
        single_output=single_output,
        device=device,
        loss=loss,
        independent_weights=True,
        progress=False,
    )
    wanted, rows = _measures(measures), {}
    reasons: dict[tuple[Any, str], str] = {}
    counts: dict[Any, int] = {}
    patterns = parameters if isinstance(parameters, str | None) else list(parameters)
    examples = tested = columns = None
    total = len(models) if isinstance(models, list | tuple | Mapping) else None
    with bar("evaluating", total, progress, "model") as shown:
        # One at a time, since a generator may load the next weights into the same module.
        for name, model, start in _with_references(_by_name(models), references):
            if examples is None:
                columns = returned.columns_of(model)
                examples = gathered(data, True, progress, columns)
                if test is not None:
                    tested = gathered(test, True, progress, examples.findings.columns)
            if returned.columns_of(model) != columns:
                raise ValueError(f"model {name!r} was certified on other columns than the first")
            _require_apart(start, model)
            rows[name], lacking, counts[name] = _row(
                with_measured(model, patterns),
                start,
                examples,
                tested,
                options,
                wanted,
                PROTOCOLS[protocol],
            )
            reasons |= {(name, measure): why for measure, why in lacking.items()}
            shown.update()
    if not rows:
        raise ValueError("models is empty")
    for (name, measure), why in list(reasons.items())[:_MOST_WARNINGS]:
        warnings.warn(f"{measure} is NaN for model {name!r}: {why}", stacklevel=2)
    table = pd.DataFrame(rows.values(), pd.Index(list(rows)))
    table = table[[*(c for c in table if c not in _RISKS), *(c for c in _RISKS if c in table)]]
    table.attrs["reasons"] = {f"{name}: {measure}": why for (name, measure), why in reasons.items()}
    table.attrs["weights"] = counts
    return table


def _by_name(models: Any) -> Iterator[tuple[Any, nn.Module]]:
    if isinstance(models, nn.Module) or not isinstance(models, Iterable):
        models = [models]
    for name, each in models.items() if isinstance(models, Mapping) else enumerate(models):
        if not isinstance(each, nn.Module):
            raise ValueError(f"model {name!r} must be a torch.nn.Module, not {type(each).__name__}")
        if next(each.parameters(), None) is None:
            raise ValueError(f"model {name!r} has no parameters to measure")
        yield name, each


def _with_references(
    models: Iterable[tuple[Any, nn.Module]], references: Any
) -> Iterator[tuple[Any, nn.Module, Any]]:
    """Each model with its starting weights, which are a module, a state dict or None."""
    is_state = isinstance(references, Mapping) and all(map(torch.is_tensor, references.values()))
    if references is None or is_state or isinstance(references, nn.Module):
        yield from ((name, model, references) for name, model in models)
        return
    unequal = "references must be one module, or one for each model"
    by_name = dict(references) if isinstance(references, Mapping) else None
    rest = iter(references if by_name is None else by_name.values())
    for name, model in models:
        start = next(rest, None)
        start = start if by_name is None else by_name.get(name)
        if start is None:
            raise ValueError(f"{unequal}, but {name!r} has none")
        yield name, model, start
    if next(rest, None) is not None:
        raise ValueError(f"{unequal}, but there are more")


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


def _row(
    model: nn.Module,
    start: Any,
    examples: Examples,
    tested: Examples | None,
    options: Options,
    wanted: Mapping[str, str | Measure] | None,
    protocol: Protocol,
) -> tuple[dict[str, float], dict[str, str], int]:
    """One model's values, the reason for each that is NaN, and how many weights they read."""
    declared = returned.classes_of(model)
    classes = Classes(class_names(options.classes), declared, examples.findings.categories)
    with prepared(model, examples, options, stream("evaluate"), classes) as problem:
        plain = problem.model.plain
        task = Task(plain, problem.task.train, problem.split_of(tested) if tested else None)
        weights = plain.weights()
        train, test = task.all_scores(weights)
        _require_clear_output(problem, train.logits)
        reference = torch.full_like(weights, math.nan)
        if start is not None:
            reference = _flat(start, model, plain).to(weights)

        def value(measure: Measure, reference: Tensor) -> float:
            def as_float(h: Hypotheses) -> Tensor:  # nothing is descended, so any will do
                return torch.as_tensor(measure(h), dtype=torch.float64)

            return task.whole(as_float, weights, reference, task.train.every, protocol, train, test)

        shared = task.measurer(weights, reference, task.train.every, protocol, train, test)
        obstacles = {name: _obstacle(name, problem, start, tested) for name in BUILT_IN}
        if wanted is None:
            wanted = {name: name for name, why in obstacles.items() if not why}
        row, reasons = {}, {}
        for name, given in wanted.items():
            if not isinstance(given := by_name(given), str):
                row[name] = value(given, reference)
                lacks_start = start is None and math.isnan(row[name])
                if lacks_start and not math.isnan(value(given, weights / 2)):
                    raise ValueError(f"the measure {name} {_NEEDS_REFERENCE}")
                continue
            measure = built_in.named(given)
            if obstacles[given]:
                raise ValueError(f"the measure {given} {obstacles[given]}")
            try:
                row[name] = shared(measure)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                row[name], reasons[name] = math.nan, str(error).partition("\n")[0]
            if math.isnan(row[name]):
                reasons.setdefault(name, why_nan(given))
    row["empirical_risk"] = float(train.error.mean())
    if test:
        row["test_risk"] = float(test.error.mean())
        row["generalisation_gap"] = row["test_risk"] - row["empirical_risk"]
    return row, reasons, len(weights)


def _require_apart(start: Any, model: nn.Module) -> None:
    """A `state_dict()` is no copy: it moves with the model as that trains."""
    state = start.state_dict() if isinstance(start, nn.Module) else start
    tensors = (
        [each for each in state.values() if torch.is_tensor(each)]
        if isinstance(state, Mapping)
        else []
    )
    trained = {address(each) for each in model.parameters() if each.requires_grad and each.numel()}
    if trained and trained <= set(map(address, tensors)):
        raise ValueError(
            "a reference shares its memory with the model, so it holds today's weights and not the "
            "starting ones. Keep copy.deepcopy(model.state_dict()) before training."
        )


def _require_clear_output(problem: Problem, logits: Tensor) -> None:
    fresh, options = problem.fresh, problem.options
    is_unclear = fresh.outputs == 1 and not (options.loss or options.single_output or fresh.reading)
    if is_unclear and 0 <= logits[:, 1].min() <= logits[:, 1].max() <= 1:
        raise ValueError(
            "a model's single output lies in [0, 1], but it does not end in a sigmoid. Pass "
            'single_output="probability" for class 1 above 0.5, or "logit" for above 0.'
        )


def _obstacle(name: str, problem: Problem, start: Any, tested: Examples | None) -> str:
    """What the call lacks for a built-in measure, if anything."""
    traits = BUILT_IN[name]
    if traits.reads_reference and start is None:
        return _NEEDS_REFERENCE
    if traits.reads_test_set and tested is None:
        return "reads a test set: pass one"
    if traits.needs_classes and not problem.scores_classes:
        return "needs classes, and a score for each"
    return ""


def _flat(start: Any, model: nn.Module, plain: ModuleModel) -> Tensor:
    """The weights that were in use at the start."""
    if isinstance(start, Mapping) and start.keys() == model.state_dict().keys():
        state, start = start, copy_on(model, "cpu")  # it may hold the model's masks
        start.load_state_dict(state)
    state = start
    if isinstance(start, nn.Module):
        state = with_weights_in_use(start, plain.way.masks).state_dict()
    for name, shape in plain.shapes.items():
        found = state.get(name) if isinstance(state, Mapping) else None
        if not isinstance(found, Tensor) or found.shape != shape:
            raise ValueError(
                f"a reference must be like its model, but has no {name!r} of shape {shape}"
            )
    return torch.cat([state[name].detach().flatten() for name in plain.shapes])
