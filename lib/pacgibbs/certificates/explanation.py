"""A certificate in words: its parts, a hold-out for comparison, and likely remedies."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pacgibbs.bounds import kl_inverse
from pacgibbs.certificates.arithmetic import trained_bound
from pacgibbs.small_data.holdout_bounds import binomial_tail_bound
from pacgibbs.support.printing import chance, rounded_up

if TYPE_CHECKING:
    from pacgibbs.certificates.certificate import Certificate

LEARNED_NOTHING = (
    "The model has learned nothing: it does about as well as one that ignores its inputs. "
    "explain() says what to try."
)


class Explanation(str):
    """Text that a notebook shows with its line breaks."""

    def __repr__(self) -> str:
        return str(self)


def explained(
    certificate: "Certificate", headline: str, observed: Mapping[str, Any]
) -> Explanation:
    risk, n = certificate.empirical_risk, certificate.n
    delta, bound = certificate.delta, certificate.bound
    method, settings = certificate.method, certificate.settings
    if "loss" in settings:
        held_out = bound if method == "holdout" else float(kl_inverse(risk, -math.log(delta) / n))
    else:
        held_out = float(binomial_tail_bound(round(risk * n), n, delta))
    # What the same formula gives with a complexity of 0. A hold-out has none to take away.
    free = bound if method == "holdout" else trained_bound(method, risk, n, delta, 0, settings)
    free = min(free, bound)
    parts = [
        ("error", risk, f"on the {n:,} examples that were scored"),
        ("sampling margin", free - risk, f"for having only {n:,}, at δ = {chance(delta)}"),
        ("complexity", bound - free, f"for learning from them: {certificate.complexity:.1f} nats"),
    ]
    lines = [headline, *(f"  {name:17}{value:.4f}  {why}" for name, value, why in parts)]
    for name, nats in certificate.settings.get("complexity_parts", {}).items():
        lines.append(f"    {name:15}{nats:.1f} nats")
    paragraphs = [
        f"A hold-out of {n:,} examples with the same error would give {rounded_up(held_out):.4f}.",
        *_remedies(certificate, observed, free - risk, bound - free),
        *(each for each in certificate.warnings if each != LEARNED_NOTHING),
    ]
    lines += [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, 96)]
    printable = ("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    return Explanation("\n".join(printable))


def _remedies(
    certificate: "Certificate", observed: Mapping[str, Any], margin: float, complexity: float
) -> Iterator[str]:
    risk, settings = certificate.empirical_risk, certificate.settings
    baseline = observed.get("majority_error")
    if observed.get("constant"):
        which = "the majority class" if math.isclose(risk, baseline or 0) else "one class"
        yield f"The model only predicts {which}, so it has learned nothing from the inputs."
    elif baseline and risk > 0.9 * baseline:
        yield f"Always predicting the majority class would do about as well, at {baseline:.4f}."
    if observed.get("unscaled") and risk > margin / 2:
        yield (
            "The columns lie far from 0 or differ widely in spread, which hinders training. Pass "
            "standardise=True, with a prior_ratio above 0."
        )
    elif observed.get("learned_nothing"):
        yield _to_learn(settings)
    shares = [f"{each / max(certificate.bound, 1e-12):.0%}" for each in (risk, margin, complexity)]
    if risk >= max(margin, complexity) and not observed.get("learned_nothing"):
        trained_here = certificate.method != "holdout"
        advice = (
            "give it more examples, or try another model" if trained_here else "improve the model"
        )
        yield f"The error is {shares[0]} of the bound: {advice}."
    if margin >= min(max(risk, complexity), certificate.bound / 5):
        yield (
            f"The sampling margin is {shares[1]} of the bound. Four times the examples would about "
            "halve it."
        )
    if complexity > max(risk, margin):
        yield f"The complexity is {shares[2]} of the bound. " + (
            "Give the prior more data, or use a smaller model."
            if settings.get("prior_examples")
            else "A prior that learns from half of the examples (prior_ratio=0.5) usually removes "
            "most of it, and a smaller model some."
        )


def _to_learn(settings: Mapping[str, Any]) -> str:
    if settings.get("measure", "risk") != "risk":
        beta = settings.get("beta") or 0
        return f"The measure may outweigh the risk. Try beta={1 - (1 - beta) / 100:g}."
    if not settings.get("prior_examples"):
        return (
            "With no prior data, everything that a model learns is paid for, and here that cost "
            "more than it gained. Pass prior_ratio=0.5, so that half of the examples teach it for "
            "free."
        )
    return (
        "The prior's training found nothing that carries over to other examples. See whether any "
        "model does: train one in your own way, and pass it to certify_holdout."
    )
