"""From a scored model and its bound to a Certificate."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pacgibbs.certificates.certificate import Certificate, warn_caller
from pacgibbs.certificates.provenance import provenance_of
from pacgibbs.certificates.scoring import Scored
from pacgibbs.intake.digest import name_of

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
    sample: Tensor | None = None,
    examples: int | None = None,
    **fields: Any,
) -> Certificate:
    """`proven` says whether the method gives a guarantee. A doubt from the checks takes it away.

    `sample` names the rows that were scored, of so many `examples`, if that was not all of them.
    """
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
    said = (*scored.doubts, *scored.warnings, *cautions)
    for sentence in said:
        warn_caller(sentence)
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
        provenance=provenance_of(scored, sample, examples or count.n),
        _observed=observed,
        _behaviour=scored.behaviour | {"columns": scored.findings.columns},
        _loss=tally.loss,
        _tried=scored.tried,
        **fields,
    )
