"""Corollaries 4 and 5 for your own model and measure, with SGLD standing in for exact draws."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pacgibbs import measures, network
from pacgibbs.bounds import gibbs_budget, kl_inverse
from pacgibbs.certificates import models
from pacgibbs.certificates.certificate import Certificate, CertificateWarning
from pacgibbs.certificates.flat import Flat, default_epochs, prepare
from pacgibbs.measures import Hypotheses, Measure
from pacgibbs.protocols import PROTOCOLS, Protocol
from pacgibbs.randomness import seeded, stream
from pacgibbs.sampler import BATCH_SIZE, Batch, Chain, sample
from pacgibbs.validation import one_confidence, one_of, positive, probability, whole_number

_APPROXIMATE = (
    "The theorem needs exact draws from the Gibbs distribution and from the prior. These came "
    "from SGLD, which is approximate by an unknown margin, so the bound may be too low."
)


class SamplingError(ValueError):
    """The chains plainly did not sample their distribution, so there is no bound."""


def certify_gibbs(
    factory: models.Factory,
    data: Any,
    delta: float = 0.05,
    *,
    measure: str | Measure = "risk",
    beta: float | None = None,
    alpha: float | None = None,
    prior_ratio: float = 0.0,
    prior_alpha: float | None = None,
    independent_weights: bool = False,
    epochs: int | None = None,
    protocol: str = "released",
    seed: int = 0,
    device: str = "auto",
    name: str | None = None,
) -> Certificate:
    """Sample a model ∝ exp(−α ν) by SGLD, and estimate its bound. This is never a guarantee.

    ν is `measure`: "risk", the name of one of the paper's five norms, or your own function of a
    `Hypotheses` that holds one network. With `beta` it is β risk + (1 − β) measure.

    With `prior_ratio` 0 the prior is a fresh initialisation (Corollary 4). Otherwise it is
    ∝ exp(−α′ ν) on that share of the examples (Corollary 5). Each α defaults to its sample's size.

    Chains always start afresh. `independent_weights` keeps the factory's buffers and frozen
    parameters, and declares that they owe nothing to `data`.
    """
    delta, seed = one_confidence(delta), whole_number("seed", seed)
    one_of("protocol", protocol, PROTOCOLS)
    rules = PROTOCOLS[protocol]
    nu, label = _shape(measure, beta, rules)
    epochs = None if epochs is None else whole_number("epochs", epochs, least=1)
    if prior_alpha is not None and not prior_ratio:
        raise ValueError("prior_alpha needs a prior_ratio above 0")

    generator = stream(seed, "gibbs")
    with seeded(generator), torch.inference_mode(False), torch.enable_grad():
        problem = prepare(factory, data, prior_ratio, independent_weights, device, generator)
        flat, own, other = problem.flat, problem.sample, problem.prior_sample
        alpha = float(positive("alpha", len(own) if alpha is None else alpha))
        epochs = epochs or default_epochs(len(own))
        reference, start, second_start, h_prime = (_initialisation(flat) for _ in range(4))
        if rules.starts_at_reference:
            start, h_prime = reference, reference if len(other) else h_prime
        shape = _Shape(flat, nu, reference, rules)
        shape.require_gradient(start, own[:BATCH_SIZE])

        h = shape.draw(Chain(start, alpha, own, f"{seed} posterior"), epochs)
        second = shape.draw(Chain(second_start, alpha, own, f"{seed} second"), epochs)
        prior_term = 0.0
        if len(other):
            given = len(other) if prior_alpha is None else prior_alpha
            prior_alpha = float(positive("prior_alpha", given))
            h_prime = shape.draw(Chain(h_prime, prior_alpha, other, f"{seed} prior"), epochs)
            prior_term = prior_alpha * (shape.whole(h_prime, other) - shape.whole(h, other))
        at_h, at_second, at_prime = (shape.whole(each, own) for each in (h, second, h_prime))
        complexity = alpha * (at_prime - at_h) - prior_term
        budget = float(gibbs_budget(complexity, len(own), delta))
        if budget < 0:
            raise SamplingError(
                f"the kl budget is negative ({budget:.3g}), which exact draws almost never give. "
                "SGLD has not sampled the Gibbs distribution: try more epochs or another alpha."
            )
        model, count = flat.count(h, own)
        second_risk = float((flat.scores(second, own).argmax(1) != flat.y[own]).double().mean())

    risk = count.errors / count.n
    doubts = count.warnings + _disagreement(alpha * (at_h - at_second), risk, second_risk, len(h))
    doubts += _stillness(float((h - start).norm()), float((second_start - start).norm()))
    for doubt in doubts:
        warnings.warn(doubt, CertificateWarning, stacklevel=2)
    declared = (
        "The caller declared that the buffers and frozen weights are independent of the data."
    )
    prior = (
        f"The prior is a Gibbs distribution on {len(other):,} other examples (Corollary 5)."
        if len(other)
        else "A fresh initialisation stands in for a draw from a uniform prior (Corollary 4)."
    )
    return Certificate(
        method="gibbs",
        name=str(name or type(model).__name__),
        bound=float(kl_inverse(risk, budget)),
        empirical_risk=risk,
        n=count.n,
        delta=delta,
        rigorous=False,
        complexity=complexity,
        assumptions=(
            _APPROXIMATE,
            models.INDEPENDENT_EXAMPLES,
            prior,
            f"The measure ({label}) and α were chosen without looking at the scored examples.",
            *([declared] if independent_weights else []),
        ),
        warnings=doubts,
        settings={
            "measure": label,
            "beta": None if beta is None else float(beta),
            "alpha": alpha,
            "prior_alpha": prior_alpha,
            "prior_examples": len(other),
            "independent_weights": independent_weights,
            "epochs": epochs,
            "protocol": protocol,
            "seed": seed,
        },
        model=model,
    )


def _shape(measure: str | Measure, beta: float | None, rules: Protocol) -> tuple[Measure, str]:
    if callable(measure):
        label = getattr(measure, "__name__", type(measure).__name__)
        function = measures.single_valued(measure)
    else:
        built_in = {"risk": measures.risk, **measures.norms(rules)}
        one_of("measure", measure, list(built_in))
        label, function = measure, built_in[measure]
    if beta is None:
        return function, label
    return measures.regularised(function, float(probability("beta", beta))), label


def _initialisation(flat: Flat) -> Tensor:
    models.redraw(flat.model, keep_fixed=True)
    return flat.weights()


@dataclass(frozen=True)
class _Shape:
    """ν for one network at a time, so that a measure cannot mix chains by mistake."""

    flat: Flat
    nu: Measure
    reference: Tensor
    rules: Protocol

    def _value(self, weights: Tensor, risk: Callable[[], Tensor]) -> Tensor:
        def no_test_set() -> Tensor:
            raise ValueError("the measure reads test_risk, but a certificate has no test set")

        def response_to_ones(values: Tensor) -> Tensor:
            return self.flat.outputs(values[0], torch.ones_like(self.flat.x[:1])).sum(1)

        rows = weights[None], self.reference[None].to(weights.dtype)
        sizes = self.flat.layer_sizes(self.rules.splits_biases)
        once = cache(lambda: risk().reshape(1))
        return self.nu(Hypotheses(*rows, sizes, once, no_test_set, response_to_ones))

    def _on_batch(self, weights: Tensor, index: Tensor) -> Tensor:
        return self._value(weights, lambda: self.flat.loss(weights, index))

    def require_gradient(self, weights: Tensor, index: Tensor) -> None:
        weights = weights.clone().requires_grad_()
        value = self._on_batch(weights, index)
        if not value.isfinite().all():
            raise ValueError(f"the measure must be finite, but starts at {float(value.detach())}")
        found = value.requires_grad and torch.autograd.grad(value, weights, allow_unused=True)
        if not found or found[0] is None:
            raise ValueError("the measure must be differentiable in the weights, but is detached")
        if not found[0].isfinite().all():
            raise ValueError("the measure must be differentiable, but its gradient is not finite")

    def draw(self, chain: Chain, epochs: int) -> Tensor:
        def objective(weights: Tensor, batch: Batch) -> Tensor:
            return self._on_batch(weights[0], batch.examples[0])

        (end,) = sample(objective, [chain], self.rules.schedule, epochs)
        if end.diverged_in:
            raise SamplingError(
                f"a chain diverged in epoch {end.diverged_in}, from a first step size of "
                f"{end.step_size:g}. Check that the measure is bounded below, and scale the inputs."
            )
        return end.weights

    @torch.no_grad()
    def whole(self, weights: Tensor, index: Tensor) -> float:
        """ν on a whole sample. In float64, since α multiplies it."""
        scores = self.flat.scores(weights, index).double()
        risk = network.bounded_cross_entropy(scores, self.flat.y[index]).mean()
        try:
            value = float(self._value(weights.double(), lambda: risk))
        except RuntimeError:  # the measure multiplies by float32 matrices of its own
            value = float(self._value(weights, lambda: risk.to(weights.dtype)))
        if not (math.isfinite(value) and risk.isfinite()):
            raise SamplingError(
                "a chain diverged: the measure or the outputs are not finite at its end"
            )
        return value


def _disagreement(mu_gap: float, risk: float, second_risk: float, size: int) -> tuple[str, ...]:
    # If μ is convex in d weights, its variance under exact draws is at most d.
    if abs(mu_gap) <= 4 * math.sqrt(2 * size) and abs(risk - second_risk) <= 0.1:
        return ()
    return (
        f"Two chains from different starts disagree: their errors are {risk:.3f} and "
        f"{second_risk:.3f}, and their μ differ by {abs(mu_gap):.0f}. They have not mixed.",
    )


def _stillness(moved: float, between_starts: float) -> tuple[str, ...]:
    if moved > 0.05 * between_starts:
        return ()
    return (
        f"The chain has barely moved: by {moved:.2g}, where two initialisations lie "
        f"{between_starts:.2g} apart. Its end is no draw from the Gibbs distribution.",
    )
