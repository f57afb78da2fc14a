"""A certificate from examples that the model has never seen."""

from collections.abc import Iterable
from typing import Any

from pacgibbs.certificates import arithmetic, provenance, scoring
from pacgibbs.certificates.certificate import Certificate
from pacgibbs.certificates.issuing import INDEPENDENT_EXAMPLES, issue
from pacgibbs.intake.heads import READINGS
from pacgibbs.intake.tally import Tally
from pacgibbs.intake.user_loss import Loss, in_our_order
from pacgibbs.support.arguments import explained
from pacgibbs.support.validation import one_confidence, one_of


@explained
def certify_holdout(
    model: Any,
    data: Any,
    delta: float = 0.05,
    *,
    name: str | None = None,
    classes: Iterable[Any] | None = None,
    loss: Loss | None = None,
    per_class: bool = False,
    single_output: str | None = None,
    independent_examples: bool = False,
    progress: bool = True,
) -> Certificate:
    """Bound the risk of a model that is already trained, on examples that it has never seen.

    `data` must have played no part in training or choosing the model, which nothing here can check.
    The error rate gets the binomial-tail bound, and any other `loss` a bound by betting.

    Args:
        model: A torch module, a fitted estimator, or a function of a batch of inputs.
        per_class: Also bound the risk within each class. All the bounds then share δ.

    Returns:
        A `Certificate`, whose `model` is a copy of yours.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> certificate = certify_holdout(lambda x: x[:, 0] > 0, data)
        >>> certificate.empirical_risk, round(certificate.bound, 4)
        (0.0, 0.005)
    """
    delta = one_confidence(delta)
    one_of("single_output", single_output, READINGS)
    if isinstance(model, type) or not (callable(model) or hasattr(model, "predict")):
        raise ValueError(
            "model must be a torch.nn.Module, a fitted estimator with a predict method, or a "
            f"function, not {model.__name__ if isinstance(model, type) else type(model).__name__}"
        )
    loss = in_our_order(loss)
    scored = scoring.score_held_out(
        model,
        data,
        classes=classes,
        single_output=single_output,
        loss=loss,
        by_class=per_class,
        independent_examples=independent_examples,
        progress=progress,
    )
    labels = _every_class(scored.tally) if per_class else ()
    parts, share = provenance.parts_of(scored.tally, len(labels)), delta / (1 + len(labels))
    settings: dict[str, Any] = {} if loss else {"errors": parts["errors"]}
    unseen = "training, tuning or choosing the model"
    if loss:
        unseen += " or the loss"
    return issue(
        scored,
        method="holdout",
        name=name,
        bound=arithmetic.holdout_bound(parts, share),
        class_bounds={
            label: arithmetic.holdout_bound(part, share)
            for label, part in zip(labels, parts["classes"], strict=True)
        },
        _parts=parts,
        delta=delta,
        proven=True,
        complexity=0.0,
        assumptions=(
            INDEPENDENT_EXAMPLES,
            f"These examples played no part in {unseen}. To choose among k models by their "
            "certificates, give each δ/k.",
        ),
        settings=settings | ({"independent_examples": True} if independent_examples else {}),
    )


def _every_class(tally: Tally) -> tuple[Any, ...]:
    """Their number sets each one's share of δ, so it must not be read off the examples."""
    if not (
        labels := tally.classes.names or tally.classes.declared or tuple(range(tally.width or 0))
    ):
        raise ValueError("per_class needs classes=[...]: the model does not say which there are")
    return labels
