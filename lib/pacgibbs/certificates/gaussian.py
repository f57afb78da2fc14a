"""A rigorous certificate for one exact draw from a Gaussian posterior.

By Theorem 1 and Lemma 14 of Viallard et al. (2024), and a union over k priors π, with probability
at least 1 − δ over the n examples and h ~ ρ,

    kl(R_S(h)‖R_D(h)) ≤ (ln₊(ρ(h)/π(h)) + ln(2k√n/δ))/n.

ρ may depend on the examples in any way, but must be settled before h is drawn.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pacgibbs.annealing.fitting import fit_gaussians
from pacgibbs.annealing.target import Target
from pacgibbs.bounds import kl_inverse
from pacgibbs.certificates import training
from pacgibbs.certificates.certificate import Certificate
from pacgibbs.certificates.issuing import INDEPENDENT_EXAMPLES
from pacgibbs.certificates.trained import issue_trained, score_trained, start_assumption
from pacgibbs.certificates.units import Units, units_of
from pacgibbs.engine.streams import on_device
from pacgibbs.intake.data.examples import gathered
from pacgibbs.intake.fresh import Factory
from pacgibbs.intake.problem import Options, Problem, prepared
from pacgibbs.intake.user_loss import Loss
from pacgibbs.support.arguments import explained
from pacgibbs.support.prices import SCALES, price
from pacgibbs.support.progress import Forecast, bar, ticking
from pacgibbs.support.randomness import stream
from pacgibbs.support.validation import one_confidence, positive, whole_number

_TRIAL_EXAMPLES = 10_000


@dataclass(frozen=True)
class Posterior:
    """Normal(centre + scale × shift, (scale × spread)²), for the prior Normal(centre, scale²)."""

    centre: Tensor
    scale: float
    shift: Tensor
    log_spread: Tensor

    def weights(self, noise: Tensor) -> Tensor:
        return self.centre + self.scale * self._standardised(noise)

    def log_ratio(self, noise: Tensor) -> float:
        """ln(ρ(h)/π(h)) at h = weights(noise)."""
        each = (self._standardised(noise).square() - noise.square()) / 2 - self.log_spread
        return float(each.sum())

    def divergence(self) -> Tensor:
        variance_term = torch.expm1(2 * self.log_spread) - 2 * self.log_spread
        return (self.shift.square() + variance_term).sum() / 2

    def _standardised(self, noise: Tensor) -> Tensor:
        return self.shift + self.log_spread.to(noise.dtype).exp() * noise


@explained
def certify_gaussian(
    factory: Factory,
    data: Any,
    delta: float = 0.05,
    *,
    prior_ratio: float = 0.5,
    prior_scales: Sequence[float] | None = None,
    independent_weights: bool = False,
    epochs: int | None = None,
    lr: float = 0.01,
    posterior_steps: int | None = None,
    loss: Loss | None = None,
    seed: int = 0,
    device: str = "auto",
    name: str | None = None,
    classes: Iterable[Any] | None = None,
    standardise: bool = False,
    single_output: str | None = None,
    independent_examples: bool = False,
    progress: bool = True,
) -> Certificate:
    """Train a model, draw it exactly from a Gaussian posterior, and bound its risk.

    Args:
        prior_scales: The prior's standard deviations to try; the bound pays for the choice. By
            default 0.001, 0.01 and 0.1, or with no prior data a scale for each layer.
        epochs: The passes that train the prior's centre. By default 10; or, on a small share,
            about 1,000 steps with a weight decay that the share itself chooses.
        posterior_steps: Adam's steps on the posterior, for each scale.

    Returns:
        A `Certificate`, whose `model` is the network that was drawn.

    Example:
        >>> import torch
        >>> x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
        >>> data = x, x[:, 0] > 0
        >>> certificate = certify_gaussian(lambda: torch.nn.Linear(3, 2), data, epochs=20)
        >>> certificate.rigorous and certificate.bound < 0.2
        True
    """
    delta, learned = one_confidence(delta), bool(prior_ratio)
    by_layer = prior_scales is None and not learned
    usual = (0.001, 0.01, 0.1) if prior_scales is None else prior_scales
    scales = positive("prior_scales", usual).ravel().tolist()
    if not scales:
        raise ValueError("prior_scales is empty")
    lr, seed = float(positive("lr", lr)), whole_number("seed", seed)
    epochs = None if epochs is None else whole_number("epochs", epochs, least=1)
    steps = None if posterior_steps is None else whole_number("posterior_steps", posterior_steps)

    options = Options(
        prior_ratio=prior_ratio,
        independent_weights=independent_weights,
        classes=classes,
        standardise=standardise,
        single_output=single_output,
        device=device,
        progress=progress,
        loss=loss,
    )
    examples, generator = gathered(data, independent_examples, progress), stream(seed, "gaussian")
    with prepared(factory, examples, options, generator) as problem:
        n, others, draw = len(problem.sample), problem.prior_sample, stream(seed, "the draw")
        units = units_of(problem) if prior_scales is None else Units()  # those are absolute
        # Only the default's many passes over a small share need a guard against overfitting.
        decays = epochs is None and len(others) >= 16 and training.default_epochs(len(others)) > 10
        epochs = (epochs or training.default_epochs(len(others))) if learned else 0
        if steps is None:
            steps = min(max(n // 4, 1500), 15_000) if by_layer else 200 if learned else 1000
        total = training.steps_of(epochs, len(others)) + steps * (1 if by_layer else len(scales))
        forecast = Forecast(total, "`epochs` and `posterior_steps` set the budget.", progress)
        search = _Search(problem, units, steps, price(n, delta) + units.price, generator, forecast)
        centre, decay = training.first_weights(problem, units), 0.0
        if decays:
            centre, decay = training.fit_with_decay(
                problem, others, epochs, lr, generator, units, forecast
            )
        elif learned:
            centre = training.fit(problem, others, epochs, lr, generator, units, forecast)
        drawn = (
            _by_layer(search, centre, draw)
            if by_layer
            else _one_scale(search, centre, scales, draw)
        )
        # The draw is in float64. Rounding it to the model's precision is a step of the hypothesis.
        scored = score_trained(problem, units.apply(drawn.weights))

    source = f"{len(others):,} other examples" if learned else "no examples"
    settings = {"posterior_steps": steps, "epochs": epochs, "lr": lr, "seed": seed}
    settings |= {"weight_decay": decay} if decays else {}
    return issue_trained(
        problem,
        scored,
        method="gaussian",
        name=name,
        delta=delta,
        proven=True,
        complexity=max(drawn.log_ratio, 0.0),
        assumptions=(
            INDEPENDENT_EXAMPLES,
            start_assumption(problem),
            f"The prior read {source}. The choice {drawn.chosen} is paid for; no "
            "other choice is. To pick among k calls, with other settings or seeds, give each δ/k.",
        ),
        settings=drawn.settings | settings | units.settings,
    )


@dataclass(frozen=True)
class _Search:
    """What the search for a posterior works with. Its weights are in `units`."""

    problem: Problem
    units: Units
    steps: int
    price: float
    generator: torch.Generator
    forecast: Forecast


@dataclass(frozen=True)
class _Drawn:
    weights: Tensor
    log_ratio: float
    chosen: str
    settings: dict[str, Any]  # `arithmetic` reads the price of the choice from these


def _by_layer(search: _Search, start: Tensor, draw: torch.Generator) -> _Drawn:
    """The posterior from which `certify_annealed` starts."""
    problem, steps = search.problem, search.steps
    target = Target(problem.task, problem.sample, units=search.units.factors)
    centre = training.untrained_centre(problem, start)
    own = stream(int(torch.randint(2**62, (), generator=search.generator)), device=start.device)
    with bar("posterior", steps, problem.options.progress) as shown:
        tick = ticking(shown, search.forecast)
        q = fit_gaussians(target, start, centre, steps, search.price, own, tick=tick).gaussians
    noise, scales = _noise(q.mean, draw), q.scales.tolist()
    chosen = "of a scale for each layer"
    if search.units.price:
        chosen += ", and of their units,"
    settings = {"prior_scales": list(SCALES), "layer_scales": scales}
    return _Drawn(q.weights(noise), float(q.log_ratio(noise)), chosen, settings)


def _one_scale(
    search: _Search, centre: Tensor, scales: list[float], draw: torch.Generator
) -> _Drawn:
    search = replace(search, price=search.price + math.log(len(scales)))
    zero = torch.zeros_like(centre)
    candidates = [Posterior(centre, scale, zero, zero) for scale in scales]
    if search.steps:
        candidates += [_learn(search, prior) for prior in candidates]
    best = min(candidates, key=lambda posterior: _expected_bound(search, posterior))
    noise, chosen = _noise(centre.double(), draw), f"among {len(scales)} prior scales"
    settings = {"prior_scales": scales, "chosen_scale": best.scale}
    return _Drawn(best.weights(noise), best.log_ratio(noise), chosen, settings)


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    drawn = torch.randn(like.shape, generator=generator, dtype=like.dtype, device=generator.device)
    return drawn.to(like.device)


def _learn(search: _Search, prior: Posterior) -> Posterior:
    """Descend a smooth relaxation of the bound, from the prior."""
    problem, steps = search.problem, search.steps
    free = [torch.zeros_like(prior.centre, requires_grad=True) for _ in range(2)]
    posterior = Posterior(prior.centre, prior.scale, *free)
    # Adam moves every weight by about its rate, and all that jitter is paid for in the KL.
    lr = min(0.05, len(prior.centre) ** -0.5)
    optimiser = torch.optim.Adam(free, lr, fused=True)
    # A uniform guess then costs about 1.
    to_error_scale = 1 if problem.options.loss else 4 / math.log(max(problem.fresh.outputs, 2))
    sample, generator = problem.sample, on_device(search.generator, problem.task.device)
    with bar(f"posterior at scale {prior.scale:g}", steps, problem.options.progress) as shown:
        for step, batch in enumerate(training.minibatches(sample, steps, generator)):
            optimiser.param_groups[0]["lr"] = lr * (1 - step / steps)
            drawn = search.units.apply(posterior.weights(_noise(prior.centre, generator)))
            loss = problem.task.loss(drawn[None], batch[None])[0]
            half_budget = (posterior.divergence() + search.price) / (2 * len(sample))
            optimiser.zero_grad()
            training.descend(
                ((to_error_scale * loss + half_budget).sqrt() + half_budget.sqrt()).square()
            )
            optimiser.step()
            shown.update()
            search.forecast.tick()
    return Posterior(prior.centre, prior.scale, *(each.detach() for each in free))


def _expected_bound(search: _Search, posterior: Posterior) -> float:
    """A guess from trial draws, which are thrown away."""
    problem, price, generator = search.problem, search.price, search.generator
    task, index = problem.task, problem.sample[:_TRIAL_EXAMPLES]
    draws = range(min(16, _TRIAL_EXAMPLES // len(index)))
    trials = (posterior.weights(_noise(posterior.centre, generator)) for _ in draws)
    error = float(
        torch.stack(
            [task.scores(search.units.apply(w), task.train, index).error for w in trials]
        ).mean()
    )
    budget = (max(float(posterior.divergence()), 0) + price) / len(problem.sample)
    return math.inf if math.isnan(budget + error) else float(kl_inverse(error, budget))
