"""Scoring a model that was trained here, and issuing its certificate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pacgibbs.certificates import arithmetic, checks, explanation, scoring
from pacgibbs.certificates.certificate import Certificate
from pacgibbs.certificates.issuing import issue
from pacgibbs.certificates.scoring import Scored
from pacgibbs.intake.copying import moved
from pacgibbs.intake.data.labels import Classes
from pacgibbs.intake.problem import Problem
from pacgibbs.intake.tally import Tally
from pacgibbs.support.progress import bar


def score_trained(problem: Problem, weights: Tensor) -> Scored:
    """The model with these weights, and the errors that this very model makes on the sample."""
    index, options, fresh = problem.sample, problem.options, problem.fresh
    unregistered = (*fresh.unregistered, *problem.unregistered)
    training = checks.Training(
        problem.model.layers(weights), options.independent_weights, unregistered
    )
    tally = Tally(Classes(problem.names), options.single_output, options.loss)
    module, data = moved(problem.module(weights), problem.task.device), problem.examples
    with bar("scoring", len(index), options.progress, "example") as shown:
        blocks = data.blocks(index)
        found = scoring.score(
            module, blocks, fresh.call, lambda: data.findings, tally, shown, training
        )
    # A buffer that was set here must be stored, even if the state dict leaves it out.
    saved = module.state_dict().keys()
    extra = [
        name
        for name, buffer in fresh.module.named_buffers()
        if name not in saved
        and not (name in fresh.supplied and checks.equal(buffer, fresh.supplied[name]))
    ]
    known = found.behaviour | {"buffers": extra, "tensors": data.were_tensors}
    return replace(found, model=moved(found.model, "cpu"), behaviour=known)


def issue_trained(
    problem: Problem,
    scored: Scored,
    *,
    method: str,
    delta: float,
    complexity: float,
    settings: Mapping[str, Any],
    assumptions: Sequence[str],
    cautions: Sequence[str] = (),
    **fields: Any,
) -> Certificate:
    """For a model that was trained here. The bound follows from the parts that are given."""
    options, count = problem.options, scored.count
    flags = {"standardise": options.standardise, "independent_examples": scored.findings.declared}
    usual = {"prior_examples": len(problem.prior_sample)}
    usual["independent_weights"] = options.independent_weights
    settings = usual | {name: True for name, chosen in flags.items() if chosen} | dict(settings)
    risk = min(count.total / count.n, 1)
    if options.loss:
        assumptions = [*assumptions, "The loss was fixed without looking at the scored examples."]
    observed = {"unscaled": True} if _is_unscaled(problem) else {}
    if 0 < blind_total(scored) <= count.total:
        observed["learned_nothing"], cautions = True, [*cautions, explanation.LEARNED_NOTHING]
    return issue(
        scored,
        sample=problem.sample,
        examples=len(problem.examples.labels),
        cautions=cautions,
        method=method,
        bound=arithmetic.trained_bound(method, risk, count.n, delta, complexity, settings),
        delta=delta,
        complexity=complexity,
        settings=settings,
        assumptions=assumptions,
        observed=observed,
        **fields,
    )


def start_assumption(problem: Problem) -> str:
    if problem.options.independent_weights:
        return "The caller declared that the supplied weights are independent of the data."
    return "The weights were drawn afresh, and the model's code holds nothing from the data."


def blind_total(scored: Scored) -> float:
    """Nearly the loss of the commonest label, or of another example's prediction."""
    count = scored.count
    if scored.tally.loss:
        return 0.97 * scored.tally.mismatched
    return 0.95 * (count.n - max(count.examples.values()))


def _is_unscaled(problem: Problem) -> bool:
    """Whether a table's columns differ widely in spread, or lie far from 0 for theirs."""
    x = problem.examples.inputs
    if problem.options.standardise or not isinstance(x, Tensor) or x.ndim != 2 or len(x) < 2:
        return False
    tokens = any(isinstance(each, nn.Embedding) for each in problem.fresh.module.modules())
    x = x[:1000].double()
    return not tokens and bool(x.square().mean(0).sqrt().max() > 10 * x.std(0).median())
