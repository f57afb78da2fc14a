"""What a sweep runs on: a factory and its examples, keyed by their code and their content."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pacgibbs.intake.data import rows
from pacgibbs.intake.data.examples import Examples, split_order
from pacgibbs.intake.data.labels import Labels
from pacgibbs.intake.digest import digest
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, Problem, prepare, training_context
from pacgibbs.intake.usercode import is_users
from pacgibbs.support.randomness import stream

_TRIAL = 64
# Such a loss was given other labels up to release 0.3.0, whose records must not be found.
_OWN_LABELS = "the labels as given"
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Subject:
    data: str  # digests, which are all that a record holds of it
    model: str
    factory: Factory = field(compare=False, repr=False)
    examples: Examples = field(compare=False, repr=False)
    test: Examples | None = field(compare=False, repr=False)
    options: Options = field(compare=False, repr=False)
    names: Labels = field(default=None, compare=False)  # of the classes

    def problem(self, prior_ratio: float, seed: int, device: torch.device) -> Problem:
        """The task, with this seed's split. It has the test set, if there is one."""
        options = replace(self.options, prior_ratio=prior_ratio, device=device.type)
        with training_context(stream("sweep")):
            found = prepare(self.factory, self.examples, options, stream(seed, "split"), True)
            test = found.split_of(self.test) if self.test else None
        return replace(found, task=replace(found.task, test=test))

    def trial(self) -> Problem:
        """The same on a few examples, on the CPU. They are ones that seed 0 scores at any ratio."""
        last = split_order(len(self.examples.labels), stream(0, "split"))[-_TRIAL:]
        test = self.test and self.test.taken(torch.arange(min(len(self.test.labels), _TRIAL)))
        options = replace(self.options, classes=self.names)
        small = replace(self, examples=self.examples.taken(last), test=test, options=options)
        return small.problem(0.5 if options.standardise else 0, 0, CPU)


def subject_of(
    factory: Factory, examples: Examples, test: Examples | None, options: Options
) -> tuple[Subject, Problem]:
    """Also builds the model once, so that bad input is refused before any worker starts."""
    unkeyed = Subject("", "", factory, examples, test, options)
    problem = unkeyed.problem(options.prior_ratio, 0, CPU)
    module = problem.fresh.module
    # The built model shows what the factory's own text may not, such as a class defined elsewhere.
    classes = [kind for kind in dict.fromkeys(map(type, module.modules())) if is_users(kind)]
    supplied = module.state_dict() if options.independent_weights else None
    choices = options.independent_weights, problem.names, options.standardise, options.single_output
    loss: list[Any] = [options.loss] if options.loss else []
    if loss and (problem.names or examples.label_shape == (1,)):
        loss.append(_OWN_LABELS)
    model = digest((factory, classes, problem.task.model.shapes, supplied, choices, *loss))
    data = digest([each and (_content(each.inputs), each.labels) for each in (examples, test)])
    return replace(unkeyed, data=data, model=model, names=problem.names), problem


def _content(inputs: Any) -> Any:
    if isinstance(inputs, rows.Ragged):
        return [*map(_content, inputs.groups), inputs.group]
    return rows.mapped(
        lambda c: (c.shape, c.data, c.indices, c.indptr) if rows.is_sparse(c) else c, inputs
    )
