"""ν on a task: what `chains.sample` descends, and what is measured at a chain's end.

The paper's grid, a sweep and `certify_gibbs` all set their chains up here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pacgibbs import measures
from pacgibbs.engine.chains import Batch, Chain, Draw, Objective
from pacgibbs.engine.model.paper import PaperModel
from pacgibbs.engine.one_at_a_time import one_at_a_time
from pacgibbs.engine.task import Evaluation, Scores, Task, roughened
from pacgibbs.engine.traits import BUILT_IN, Traits, by_name, why_nan
from pacgibbs.gibbs import Nu, start_name
from pacgibbs.measures import Measure
from pacgibbs.protocols import Protocol
from pacgibbs.support.validation import one_of, probability


@dataclass(frozen=True, kw_only=True)
class TaskNu(Nu):
    """ν, with what the engine must know to compute it for many chains."""

    traits: Traits
    protocol: Protocol

    def split(self) -> tuple[float, "TaskNu | None"]:
        """The risk's share of ν, and the rest, if there is any."""
        if self.measure is measures.risk or self.beta == 1:
            return 1.0, None
        return float(self.beta or 0), replace(self, beta=None)

    def on_batches(self, task: Task, start: Tensor, reference: Tensor, index: Tensor) -> Evaluation:
        """For chains that read `index`. A measure of one network is first tried at `start`."""
        if task.plain is not task and self.measure is not measures.risk:
            used = task.model.as_used
            at_start, at_reference = used(torch.stack([start, reference])).detach()
            inner = self.on_batches(task.plain, at_start, at_reference, index)
            return lambda weights, references, batch: inner(used(weights), used(references), batch)
        if not self.traits.batched:
            return one_at_a_time(task, self, start, reference, index, self.protocol)

        def evaluate(weights: Tensor, references: Tensor, batch: Batch) -> Tensor:
            beta, anchor = (
                each[batch.chains] if isinstance(each, Tensor) else each
                for each in (self.beta, self.anchor)
            )
            h = task.on_batch(weights, references, batch, self.protocol)
            return replace(self, beta=beta, anchor=anchor)(h)

        may_be_negative = self.measure is measures.path_norm and not isinstance(
            task.model, PaperModel
        )
        if may_be_negative and math.isnan(
            task.whole(self.measure, start, reference, index, self.protocol)
        ):
            raise ValueError(f"path_norm is NaN at the start: {why_nan('path_norm')}")
        return evaluate


def nu_of(
    measure: str | Measure, beta: float | None, protocol: Protocol, has_test_set: bool = False
) -> TaskNu:
    """From a built-in measure's name, or from a function."""
    beta = None if beta is None else float(probability("beta", beta))
    if callable(measure := by_name(measure)):
        return TaskNu(
            measure, beta, traits=getattr(measure, "_traits", Traits()), protocol=protocol
        )
    usable = [name for name, each in BUILT_IN.items() if has_test_set or not each.reads_test_set]
    one_of("measure", measure, usable)
    return TaskNu(measures.named(measure), beta, traits=BUILT_IN[measure], protocol=protocol)


@dataclass(frozen=True)
class Setting:
    """What the chains of one seed share."""

    task: Task
    protocol: Protocol
    sample: Tensor  # the indices of S
    prior_sample: Tensor  # those of S′, which may be empty
    initial: Callable[[str], Tensor]  # the initialisation that has this name; always the same one

    def start(self, role: str) -> Tensor:
        return self.initial(start_name(role, self.protocol))

    def chain(self, role: str, alpha: float, seed: str, start: Tensor | None = None) -> Chain:
        """A "prior" chain runs on S′. With no S′ it is Equation 9's, which reads S."""
        examples = self.prior_sample if role == "prior" and len(self.prior_sample) else self.sample
        return Chain(self.start(role) if start is None else start, alpha, examples, seed)

    def value(self, measure: Measure, weights: Tensor, index: Tensor | None = None) -> float:
        """The measure on a whole sample, which is S unless `index` is given."""
        index = self.sample if index is None else index
        train, test = self.task.all_scores(weights)
        reference, scores = self.initial("reference"), train.on(index)
        return self.task.whole(measure, weights, reference, index, self.protocol, scores, test)

    def measured(self, nu: Measure, weights: Tensor, start: Tensor, role: str) -> dict[str, float]:
        """All that Corollaries 4 and 5 need to know of a chain's end."""
        train, test = self.task.all_scores(weights)
        values = risks("sample", train.on(self.sample)) | (risks("test", test) if test else {})
        values["nu"] = self.value(nu, weights)
        if len(self.prior_sample):
            values |= risks("prior_sample", train.on(self.prior_sample))
            values["prior_nu"] = self.value(nu, weights, self.prior_sample)
        elif role == "posterior":
            values["uniform_nu"] = self.value(nu, self.initial("uniform draw"))
        return values | {"distance_moved": float((weights - start).double().norm())}


def objective_of(
    nu: TaskNu, settings: Sequence[Setting], chains: Sequence[Chain], rough: bool = False
) -> Objective:
    """What `sampler.sample` descends, for chains that each have their setting."""
    references = torch.stack([setting.initial("reference") for setting in settings])
    task = roughened(settings[0].task) if rough else settings[0].task
    evaluate = nu.on_batches(task, chains[0].start, references[0], chains[0].examples)
    return lambda weights, batch: evaluate(weights, references[batch.chains], batch)


def risks(name: str, found: Scores) -> dict[str, float]:
    return {f"{name}_error": float(found.error.mean()), f"{name}_loss": float(found.loss.mean())}


def summary(draw: Draw, values: Mapping[str, Any]) -> dict[str, Any]:
    """The search's result, and `values` unless the chain diverged or one of them overflowed."""
    search = {"step_size": draw.step_size, "trials": draw.trials}
    if draw.diverged_in or not all(
        torch.tensor(v, dtype=torch.float64).isfinite().all() for v in values.values()
    ):
        return {"diverged": True, "diverged_in": draw.diverged_in, **search}
    return {"diverged": False, **search, **values}


def risk_objective(task: Task) -> Objective:
    return lambda weights, batch: task.loss(weights, batch.examples)
