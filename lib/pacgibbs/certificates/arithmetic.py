"""From a certificate's parts to its bound. Issuing, reading and verifying all come here."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pacgibbs.bounds import gibbs_budget, kl_inverse
from pacgibbs.small_data.holdout_bounds import LEVELS, betting_bound, binomial_tail_bound
from pacgibbs.support.prices import FORMS, SCALES, price
from pacgibbs.support.validation import one_of

if TYPE_CHECKING:
    from pacgibbs.certificates.certificate import Certificate

_SLACK = 1e-8  # a bisection ends within 1e-9


def holdout_bound(part: Mapping[str, Any], delta: float) -> float:
    """`part` has `n`, and the `errors` or a loss's `levels`."""
    if not part["n"]:
        return 1.0
    if "levels" in part:
        return betting_bound(part["levels"], part["n"], delta)
    return float(binomial_tail_bound(part["errors"], part["n"], delta))


def fixed_price(method: str, n: int, delta: float, settings: Mapping[str, Any]) -> float:
    """The nats that a method which trains pays beside its complexity."""
    one_of("method", method, ("gaussian", "annealed", "gibbs"))
    if method == "gibbs":
        return n * float(gibbs_budget(0, n, delta))
    if method == "annealed":  # its choices are among the parts of its complexity
        return price(n, delta)
    choices = math.log(len(settings["prior_scales"]))
    if "layer_scales" in settings:
        choices = len(settings["layer_scales"]) * math.log(len(SCALES)) + math.log(FORMS)
    return price(n, delta) + (choices + settings.get("unit_price", 0))


def trained_bound(
    method: str, risk: float, n: int, delta: float, complexity: float, settings: Mapping[str, Any]
) -> float:
    return float(kl_inverse(risk, (complexity + fixed_price(method, n, delta, settings)) / n))


def require_consistent(certificate: "Certificate", parts: Mapping[str, Any]) -> None:
    """Raises unless every bound follows from what else the certificate says."""
    risk, n, settings = certificate.empirical_risk, certificate.n, certificate.settings
    if certificate.method != "holdout":
        bound = trained_bound(
            certificate.method, risk, n, certificate.delta, certificate.complexity, settings
        )
        _require("bound", certificate.bound, bound)
        if terms := settings.get("complexity_parts"):
            _require("complexity", certificate.complexity, sum(terms.values()))
        if certificate.rigorous and (certificate.method == "gibbs" or certificate.complexity < 0):
            raise ValueError("the certificate says that it is rigorous, which its method is not")
        return
    share = certificate.delta / (1 + len(certificate.class_bounds))
    if "loss" not in settings:
        _require("empirical risk", risk, settings["errors"] / n)
        expected = holdout_bound({"n": n, "errors": settings["errors"]}, share)
    elif "levels" in parts:
        if not risk <= np.diff(LEVELS) @ parts["levels"] / n + _SLACK:
            raise ValueError("the certificate's empirical risk is more than its counts allow")
        expected = holdout_bound({"n": n, "levels": parts["levels"]}, share)
    else:  # Chernoff's, as in format 2
        expected = float(kl_inverse(risk, -math.log(share) / n))
    _require("bound", certificate.bound, expected)
    # Format 2 kept no counts by class.
    for label, part in zip(certificate.class_bounds, parts.get("classes", ()), strict=False):
        own = certificate.class_bounds[label]
        _require(f"bound for class {label!r}", own, holdout_bound(part, share))


def _require(name: str, stated: float, expected: float) -> None:
    if not math.isclose(stated, expected, rel_tol=_SLACK, abs_tol=_SLACK):
        raise ValueError(
            f"the certificate's {name} is {stated:.6g}, but its parts give {expected:.6g}"
        )
