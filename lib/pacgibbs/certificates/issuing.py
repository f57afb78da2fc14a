"""From a scored model and its bound to a Certificate."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from pacgibbs.certificates import arithmetic, explanation
from pacgibbs.certificates.certificate import Certificate, warn_caller
from pacgibbs.certificates.checks import Scored
from pacgibbs.certificates.provenance import provenance_of
from pacgibbs.intake.digest import name_of
from pacgibbs.intake.problem import Problem

INDEPENDENT_EXAMPLES = (
    "The examples are independent draws from the distribution on which the model will be used, "
    "and any preprocessing was fixed without seeing those that were scored."
)


def issue(
    scored: Scored,
    *,
    name: str | None,
    proven: bool,
    settings: Mapping[str, Any],
    assumptions: Sequence[str],
    cautions: Sequence[str] = (),
    observed: Mapping[str, Any] | None = None,
    problem: Problem | None = None,
    **fields: Any,
) -> Certificate:
    """`proven` says whether the method gives a guarantee. A doubt from the checks takes it away."""
    count, tally, model = scored.count, scored.tally, scored.model
    settings, assumptions, observed = dict(settings), list(assumptions), dict(observed or {})
    if tally.loss:
        settings["loss"] = name_of(tally.loss)
    if tally.classes.names:
        settings["classes"] = list(tally.classes.names)
        if not tally.gives_labels and not tally.loss:
            assumptions.append(f"The model's classes are, in order, {settings['classes']}.")
    if tally.single_output or tally.reading == "probability":
        settings["single_output"] = tally.single_output or tally.reading
    if len(count.examples) > 1 and not tally.loss:
        observed["majority_error"] = 1 - max(count.examples.values()) / count.n
        observed["constant"] = len(count.predicted) == 1
    if problem and 0 < blind_total(scored) <= count.total:
        observed["learned_nothing"], cautions = True, [*cautions, explanation.LEARNED_NOTHING]
    said = (*scored.doubts, *scored.warnings, *cautions)
    for sentence in said:
        warn_caller(sentence)
    rows = (problem.sample, len(problem.examples.labels)) if problem else (None, count.n)
    inner = model.model if settings.get("standardise") else model
    return Certificate(
        name=str(name or getattr(inner, "__name__", type(inner).__name__)),
        empirical_risk=min(count.total / count.n, 1),
        n=count.n,
        rigorous=proven and not scored.doubts,
        assumptions=tuple(assumptions),
        warnings=said,
        settings=settings,
        model=model,
        provenance=provenance_of(scored, *rows),
        _observed=observed,
        _behaviour=scored.behaviour | {"columns": scored.findings.columns},
        _loss=tally.loss,
        _tried=scored.tried,
        **fields,
    )


def issue_trained(
    problem: Problem,
    scored: Scored,
    *,
    method: str,
    delta: float,
    complexity: float,
    settings: Mapping[str, Any],
    assumptions: Sequence[str],
    **fields: Any,
) -> Certificate:
    """For a model that was trained here. The bound follows from the parts that are given."""
    options, count = problem.options, scored.count
    flags = {"standardise": options.standardise, "independent_examples": scored.findings.declared}
    usual = {"prior_examples": len(problem.prior_sample)}
    usual["independent_weights"] = options.independent_weights
    settings = usual | {name: True for name, chosen in flags.items() if chosen} | dict(settings)
    parts = min(count.total / count.n, 1), count.n, delta, complexity, settings
    if options.loss:
        assumptions = [*assumptions, "The loss was fixed without looking at the scored examples."]
    return issue(
        scored,
        problem=problem,
        method=method,
        bound=arithmetic.trained_bound(method, *parts),
        delta=delta,
        complexity=complexity,
        settings=settings,
        assumptions=assumptions,
        observed={"unscaled": True} if _is_unscaled(problem) else {},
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
