"""A certificate from examples that the model has never seen."""

import warnings
from typing import Any

from torch import nn

from pacgibbs.certificates import examples, models
from pacgibbs.certificates.certificate import Certificate, CertificateWarning
from pacgibbs.holdout import binomial_tail_bound
from pacgibbs.randomness import seeded, stream
from pacgibbs.validation import one_confidence


def certify_holdout(
    model: nn.Module, data: Any, delta: float = 0.05, *, name: str | None = None
) -> Certificate:
    """The binomial-tail bound on a trained classifier's error rate.

    `data` is a pair `(x, y)`, a Dataset or a DataLoader. It must have played no part in training
    or choosing the model, which nothing here can check. It is read a block at a time.
    """
    delta = one_confidence(delta)
    frozen = models.frozen_copy(model)
    with seeded(stream("holdout")):
        count = models.count_errors(frozen, examples.blocks(data))
    for doubt in count.warnings:
        warnings.warn(doubt, CertificateWarning, stacklevel=2)
    return Certificate(
        method="holdout",
        name=str(name or type(model).__name__),
        bound=float(binomial_tail_bound(count.errors, count.n, delta)),
        empirical_risk=count.errors / count.n,
        n=count.n,
        delta=delta,
        rigorous=True,
        complexity=0.0,
        assumptions=(
            models.INDEPENDENT_EXAMPLES,
            "These examples played no part in training, tuning or choosing the model. To choose "
            "among k models by their certificates, give each δ/k.",
        ),
        warnings=count.warnings,
        settings={"errors": count.errors},
        model=frozen,
    )
